import pytest

from ilm import Blank
from ilm.decoding.constraints import FillConstraint
from ilm.mask.template import parse_template


@pytest.mark.parametrize(("generated", "is_viable"), [("?", True), (",", False), ("? So", False)])
def test_punctuation_blank_accepts_one_mark(generated, is_viable):
    constraint = FillConstraint(
        Blank("sentence_terminal"), "Why", "", blank_types=["sentence_terminal", "other"]
    )
    assert constraint.is_viable(generated) == is_viable


@pytest.mark.parametrize(
    ("text", "generated", "fill"),
    [
        ("a [word] b", " don't", "don't"),
        ("a [word] b", " two words", None),
        ("a [word] b", " cat.", None),
        ("an un___able b", " unbelievable", "believ"),
        ("an un___able b", " unable", None),
        ("a [word ban=cat] b", " Cat", None),
        ("a [word ban=cat] b", " catalog", "catalog"),
        ("a c[word ban=cat]t b", " cat", None),
        ('a [ngram ban="ice cream"] b', " Ice  cream", None),
        ("a ___.", " red fox.", "red fox"),
        ("a ___ b", " ...", None),
        ("a ___ b", " fox.", None),
        ("a ___-year b", " fox!", None),
        ("a ___ Then", " fox.", "fox."),
        ("(see ___) b", " above)", "above"),
        ('"[sentence]" b', 'It ran."', "It ran."),
        ('"[sentence]," b', 'It ran."', "It ran"),
        ('"[sentence]" b', '"It ran."', None),
        ("A. [sentence]Then", " It ran.", "It ran. "),
        ('a [ngram start="می\u200cروم"]', " می\u200cروم", "می\u200cروم"),
        ("a ___ b", " one. Two", None),
        ("A. [sentence]", " It ran", None),
        ("A. [sentence]", " Mr. Fox ran.", "Mr. Fox ran."),
        ("A. [sentence]", " It ran. It hid.", None),
        ("A. [sentence]!", " It ran.", "It ran"),
        ("A.[sentence]", " It ran.", " It ran."),
        ("A. [sentence words=3]", " It ran.", None),
        ("A. [sentence]", " It <|endoftext|> ran.", None),
        ("A. [sentence]", " It [word] ran.", None),
        ("A. [sentence]", " It \x1b ran.", None),
        ("[paragraph]", "It ran.\nIt hid.", None),
        ("[document]", "It ran.\nIt hid.", "It ran.\nIt hid."),
        ("We saw a red fox. [sentence]", " We saw a red hen.", None),
    ],
)
def test_constraint_extracts_or_rejects_fill(text, generated, fill):
    (left, right), (blank,) = parse_template(text)
    constraint = FillConstraint(blank, left, right, no_repeat_words=4)
    is_viable = all(constraint.is_viable(generated[:size]) for size in range(len(generated) + 1))
    assert (constraint.extract_fill(generated) if is_viable else None) == fill
