"""`require=`. The weights are random, so only the search can put the phrases in a fill."""

import random

import pytest
import regex

from ilm import Blank, InputError
from ilm.decoding.constraints import FillConstraint
from ilm.mask.units import count_words

PHRASES = ["fox", "March", "olive oil", "naïve", "北京", "don't", "1999"]


@pytest.mark.parametrize("seed", range(8))
def test_every_fill_contains_the_required_phrases(infiller, seed):
    generator = random.Random(seed)
    phrases = generator.sample(PHRASES, generator.randint(1, 3))
    start = generator.choice(["", "", "Then"])
    max_words = count_words(" ".join([start, *phrases])) + generator.choice([0, 2])
    blank_type = generator.choice(["ngram", "sentence"])
    blank = Blank(blank_type, None, max_words, start, "cat", phrases)
    left = generator.choice(["", "A hen sat. ", "“"])
    samples = generator.choice([2, 6])
    best = infiller.infill([left, blank, " The end."], num=2, samples=samples, seed=seed)
    for result in (best, *best.alternatives):
        fill = result.fills[0].text
        assert fill.startswith(start) and count_words(fill) <= max_words
        for phrase in phrases:
            pattern = phrase if phrase == "北京" else rf"(?<!\p{{Latin}}){phrase}(?!\p{{Latin}})"
            assert regex.search(pattern, fill, regex.IGNORECASE)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" in March", "in March"),
        (" March's ides", "March's ides"),
        (" in march", None),
        (" Marching", None),
        (" in May", None),
    ],
)
def test_required_phrase_is_matched_as_whole_words(text, expected):
    assert FillConstraint(Blank(require="March"), "It was ", ".").extract_fill(text) == expected


def test_required_phrase_may_repeat_the_context(infiller):
    text = 'A hen sat in the snow. [phrase require="hen sat in the snow"] too.'
    assert "en sat in the snow" in infiller.infill(text, samples=2).fills[0].text


def test_phrases_that_cannot_fit_fail_the_text(infiller):
    with pytest.raises(InputError, match="relax words, start, ban or require"):
        infiller.infill("A [word require=北,京] sat.", samples=2)
