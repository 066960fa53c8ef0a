import random
import sys
from collections import Counter

import pytest

from ilm import Example, InputError, MaskConfig, create_examples
from ilm.cli.formatting import format_preview
from ilm.data.masking import MaskSampler
from ilm.mask.hierarchical import GRANULARITIES, MaskOne
from ilm.mask.units import find_words

PROSE = 'A Title\nMr. Fox didn\'t go. “Why?” he said.\n\n  It rained, "hard".'
VERSE = "One line. Two\nnext line\n\nlast stanza"


def get_masked_texts(text, **settings):
    example = next(create_examples([text], MaskConfig(**settings), masks=1))
    return [text[span.offset : span.end] for span in example.spans]


@pytest.mark.parametrize(
    ("text", "settings", "spans"),
    [
        (PROSE, {"mask": "document"}, [PROSE]),
        (PROSE, {"mask": "paragraph"}, ["A Title", PROSE[8:42], 'It rained, "hard".']),
        (PROSE, {"mask": "Sentence", "keep_lines": 1}, [PROSE[8:26], PROSE[27:42], PROSE[46:]]),
        (VERSE, {"mask": "paragraph", "verse": True}, ["One line. Two\nnext line", "last stanza"]),
        (VERSE, {"mask": "sentence", "verse": True}, ["One line. Two", "next line", "last stanza"]),
        ('I don\'t, "Al".', {"mask": "word"}, ["I", "do", "n't", ",", '"', "Al", '"', "."]),
        ("Hi, Al! 5", {"mask": "ilm.mask.custom.MaskPunctuation"}, [",", "!"]),
    ],
)
def test_mask_selects_expected_spans(text, settings, spans):
    assert get_masked_texts(text, probability=1, **settings) == spans


def test_words_cover_a_sentence_exactly():
    generator = random.Random(0)
    pieces = [
        *"\"'`“”’.,;()-&$ \t\u00a0",
        "''",
        "``",
        "...",
        "--",
        "cannot",
        "don't",
        "a",
        "😀",
        "'tis",
    ]
    for _ in range(2000):
        text = "".join(generator.choices(pieces, k=generator.randint(1, 9))).strip()
        words = [text[start:end] for start, end in find_words(text, (0, len(text)))]
        assert all(words)
        assert "".join(words) == "".join(text.split())


def test_rates_follow_the_probabilities():
    config = MaskConfig(probability=0.1, document_probability=0, paragraph_probability=0)
    examples = create_examples(["Go. " * 10], config, masks=1000, duplicates=True)
    counts = Counter(span.type for example in examples for span in example.spans)
    assert counts["sentence"] == pytest.approx(1000, rel=0.1)
    assert counts["word"] == pytest.approx(counts["ngram"], rel=0.15)
    assert set(counts) == {"sentence", "word", "ngram"}


def test_examples_are_seeded_distinct_and_sorted():
    config = MaskConfig(probability=0.3, min_spans=1, max_spans=2)
    state = random.getstate()
    first, repeated, other = (list(create_examples([PROSE], config, seed=s)) for s in (1, 1, 2))
    assert first == repeated != other
    assert len(set(first)) == len(first) == 16
    assert all(1 <= len(e.spans) <= 2 and list(e.spans) == sorted(e.spans) for e in first)
    assert random.getstate() == state


@pytest.mark.parametrize("mask", ["hierarchical", "punctuation"])
def test_built_in_masks_never_seed_global_random(monkeypatch, mask):
    monkeypatch.delattr(random, "seed")
    config = MaskConfig(mask=mask, probability=0.3, max_spans=2)
    assert len(list(create_examples([PROSE], config, masks=4))) == 4


def test_custom_mask_gets_seeded_random_and_state_is_restored(tmp_path, monkeypatch):
    (tmp_path / "random_mask.py").write_text(
        "import random\n"
        "from ilm.mask.base import MaskFn\n"
        "class RandomMask(MaskFn):\n"
        "    mask_types = classmethod(lambda cls: ['x'])\n"
        "    def mask(self, document): return [('x', random.randrange(len(document)), 1)]\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    config = MaskConfig(mask="random_mask.RandomMask")
    original_path = sys.path.copy()
    expected = list(create_examples([PROSE], config))
    random.random()
    state = random.getstate()
    assert list(create_examples([PROSE], config)) == expected
    assert len(expected) == 16
    assert random.getstate() == state
    assert sys.path == original_path


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_mask_one_selects_single_span(granularity):
    sampler = MaskSampler(MaskConfig(keep_lines=1), MaskOne(granularity))
    for seed in range(20):
        (span,) = sampler.sample_example(Example(PROSE), seed, lambda example: example).spans
        assert (span.type, span.offset >= 8) == (granularity, True)


@pytest.mark.parametrize(
    ("spans", "reason"),
    [
        ("[('x', 0, 2), ('x', 1, 2)]", "spans overlap"),
        ("[('x', 0, 0)]", "a span is empty"),
        ("[('x', 2, 9)]", "a span is outside its document"),
        ("1 / 0", "the mask raised ZeroDivisionError"),
        ("[('x', 0, int(self.p))]", "the mask repeats another"),
    ],
)
def test_invalid_custom_masks_are_dropped_and_counted(tmp_path, monkeypatch, spans, reason):
    module = "mask_" + "".join(filter(str.isalpha, reason))
    (tmp_path / f"{module}.py").write_text(
        "from ilm.mask.base import MaskFn\n"
        "class CustomMask(MaskFn):\n"
        "    def __init__(self, p): self.p = p\n"
        "    mask_types = classmethod(lambda cls: ['x'])\n"
        f"    def mask(self, document): return {spans}\n"
    )
    monkeypatch.chdir(tmp_path)
    skip_counts = Counter()
    config = MaskConfig(mask=f"{module}.CustomMask", probability=2)
    examples = list(create_examples(["abcd"], config, masks=3, notes=skip_counts))
    ((key, count),) = skip_counts.items()
    assert (reason in key, count + len(examples)) == (True, 3)


@pytest.mark.parametrize("name", ["wordy", "no.such.Class", "json.JSONDecoder"])
def test_unknown_mask_is_refused(name):
    with pytest.raises(InputError, match=name):
        MaskSampler(MaskConfig(mask=name))


def test_preview_escapes_control_characters():
    example = next(create_examples(["a\x1b[2J, b"], MaskConfig(mask="punctuation", probability=1)))
    assert "\x1b" not in format_preview(example, colour=False)
    assert "\x1b[1;34m,\x1b[0m" in format_preview(example, colour=True)
