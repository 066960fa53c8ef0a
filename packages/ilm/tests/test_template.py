import random

import pytest

from ilm import Blank, InputError
from ilm.mask.template import escape_blanks, parse_template


@pytest.mark.parametrize(
    ("text", "segments", "blanks"),
    [
        ("a ___ b", ["a ", " b"], [Blank()]),
        ("a ______", ["a ", ""], [Blank()]),
        ("__init__ [words] [word count] [1]", ["__init__ [words] [word count] [1]"], []),
        ("[Word][SENTENCE]", ["", "", ""], [Blank("word"), Blank("sentence")]),
        (r"\___ \[word] C:\x", [r"___ [word] C:\x"], []),
        (r"a\\[word]", ["a\\", ""], [Blank("word")]),
        ("[Phrase words=3]", ["", ""], [Blank("ngram", 3, 3)]),
        ('[phrase require="ice cream, x"]', ["", ""], [Blank(require=("ice cream", "x"))]),
        ("[ngram words=3]", ["", ""], [Blank("ngram", 3, 3)]),
        ("[sentence words=-9 start=“A [b]”]", ["", ""], [Blank("sentence", None, 9, "A [b]")]),
        ("[word ban=a, b start=c]", ["", ""], [Blank("word", start="c", ban=("a", "b"))]),
        (
            '[ngram ban="ice cream,x" words=2-]',
            ["", ""],
            [Blank("ngram", 2, ban=("ice cream", "x"))],
        ),
    ],
)
def test_parse_template_returns_segments_and_blanks(text, segments, blanks):
    assert parse_template(text) == (segments, blanks)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[word size=3]", "size is not an option"),
        ("[ngram words=5-2]", "at least 5"),
        ("[ngram words=0]", "at least 1"),
        ("[ngram words=many]", "words=5-10"),
        ("[word words=2]", "one word"),
        ("[sentence start=Then she]", "write options as"),
        ("[word ban=a ban=b]", "twice"),
        ('[word ban="!"]', "contains no word"),
        ('[word require="!"]', "contains no word"),
        ('[word require="ice cream"]', "exceeds the blank's maximum of 1"),
        ('[phrase require="ice cream" ban=Cream]', "conflicts with"),
    ],
)
def test_invalid_options_are_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse_template(text)


def test_escaped_text_parses_without_blanks():
    generator = random.Random(0)
    pieces = ["_", "___", "\\", "[", "]", "[word]", "[ngram words=2]", " ", "a", "[word x=", '"']
    for _ in range(3000):
        text = "".join(generator.choices(pieces, k=generator.randint(0, 8)))
        assert parse_template(escape_blanks(text)) == ([text], [])
