"""`Generator` and `Translator`."""

from statistics import fmean
from unittest import mock

import pytest

from xnlg import GenerateConfig, Generator, InputError, Request
from xnlg.pipeline.translator import Translator
from xnlg.text.languages import Direction


@pytest.mark.parametrize(
    ("task", "request_", "message"),
    [
        ("questions", Request("? a", direction="en-en"), "no name, number or long word"),
        ("questions", Request("a", "a", None, "en-en", GenerateConfig(num=4)), "from 1 to 3"),
        ("headlines", Request("cat", "cat", direction="en-en"), "takes no answer"),
        ("headlines", Request("cat"), "give a direction"),
        ("headlines", Request("cat", direction="en-de"), "no language 'de'"),
        ("translation", Request("cat " * 511, direction="en-fr"), "511 tokens"),
    ],
)
def test_invalid_requests_are_refused(random_models, task, request_, message):
    with pytest.raises(InputError, match=message):
        Generator.from_pretrained(random_models[task]).generate(request_)


def test_generate_warns_of_a_truncated_source(random_models):
    generator = Generator.from_pretrained(random_models["headlines"])
    with mock.patch("xnlg.pipeline.generator.logger") as logger:
        generator.generate(["cat", "cat " * 7], direction="en-en")
    logger.warning.assert_called_once_with("1 long text(s) truncated; see Result.cut")


def test_pivoting_reports_omitted_sentences_and_truncated_translations(random_models):
    generator = Generator.from_pretrained(random_models["questions"])
    translator = Translator(
        Generator.from_pretrained(random_models["translation"]),
        config=GenerateConfig(min_new_tokens=1, max_new_tokens=1),
    )
    config = GenerateConfig(min_new_tokens=2)
    requests = [
        Request("Chat vit. Poule vit.", "Poule", direction="fr-en", config=config),
        Request("cat", "cat", direction="en-fr", config=config),
    ]
    results = translator.stream_through_pivot(generator, requests, "en")
    assert [(result.cut, result.stop_reason) for result in results] == [
        (True, "end"),
        (False, "length"),
    ]
    with pytest.raises(InputError, match="num is 2"):
        translator.stream_through_pivot(
            generator, [Request("cat", "cat", config=GenerateConfig(num=2))], "en"
        )


def test_a_source_in_the_pivot_language_is_unchanged(random_models):
    translator = Translator(Generator.from_pretrained(random_models["translation"]))
    request = Request("A hen left. A cat saw a cat.", "cat", 24)
    assert translator.translate_sources([request], [Direction("en", "en")]) == [(request, False)]


def test_every_sentence_of_a_text_is_translated(random_models):
    generator = Generator.from_pretrained(random_models["translation"])
    sentences = ["Cat saw dog.", "Hen ate.", "Fox saw hen."]
    settings = {"direction": "en-fr", "num": 2, "min_new_tokens": 2}
    *parts, result = generator.generate([*sentences, " ".join(sentences)], **settings)
    assert result.text == " ".join(part.text for part in parts)
    assert result.score == pytest.approx(fmean(part.score for part in parts), abs=1e-4)
    assert result.alternatives[0].text == " ".join(part.alternatives[0].text for part in parts)
