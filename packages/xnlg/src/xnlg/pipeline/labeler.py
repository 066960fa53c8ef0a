"""Creates model-labelled headlines for plain text."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict

from steertext_shared.errors import InputError
from xnlg.config import Reading
from xnlg.data.directory import Example
from xnlg.data.preprocessing import capitalize_first_word, match_letter_case
from xnlg.pipeline.generator import Generator
from xnlg.text.stock_codecs import T5Codec
from xnlg.types import Request

_SENTENCE_LENGTHS = range(100, 401)  # in characters; a shorter sentence needs no headline
_PROMPTED_READING = Reading(max_source=256)


def select_sentences(corpus: Iterable[Example], sample_size: int) -> list[str]:
    """Return distinct, evenly spaced sentences whose length is in `_SENTENCE_LENGTHS`."""
    texts = (example["text"] for example in corpus)
    sentences = list(dict.fromkeys(text for text in texts if len(text) in _SENTENCE_LENGTHS))
    if not sentences:
        raise InputError(
            f"the text has no sentence of {_SENTENCE_LENGTHS[0]} to {_SENTENCE_LENGTHS[-1]} "
            "characters; prepare a corpus of news articles"
        )
    count = min(sample_size, len(sentences))
    return [sentences[index * len(sentences) // count] for index in range(count)]


def label_headlines(
    generator: Generator, requests: Sequence[Request], batch_size: int | None, counts: Counter[str]
) -> Iterator[Example]:
    """Yield an example for each usable headline. The others are added to `counts`.

    A T5 model that `init` has not seen is switched to the headline prompt.
    """
    if isinstance(generator.codec, T5Codec) and not generator.config.languages:
        generator.config.task = "headlines"
        generator.config.reading = asdict(_PROMPTED_READING)
    if generator.config.task != "headlines":
        raise InputError(
            f"the model is for {generator.config.task}; give a headline model or FLAN-T5"
        )
    results = generator.stream(requests, batch_size=batch_size)
    for request, result in zip(requests, results, strict=True):
        headline = result.text.removesuffix(".")
        if result.stop_reason == "length" or not 0 < len(headline) <= len(request.text) * 2 / 3:
            counts["headlines left out as empty, unfinished or over 2/3 of their text"] += 1
        else:
            headline = match_letter_case(headline, request.text)
            yield {"text": request.text, "headline": capitalize_first_word(headline)}
