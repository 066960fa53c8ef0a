"""`lang` applies to all sentence splitting: in masks, constraints and long documents."""

from collections import Counter
from dataclasses import replace

import pytest

from ilm import Example, InfillConfig, Infiller, MaskConfig, create_examples, evaluate
from ilm.data.splitting import split_into_short_pieces
from ilm.decoding.context import BlankQuery
from ilm.decoding.proposers.trained import TrainedProposer
from ilm.mask.template import parse_template

GERMAN = "Er kam am 3. Oktober nach Bonn."
SENTENCES = {
    "de": [GERMAN, "Dann ging er."],
    "ru": ["Он жил на ул. Ленина.", "Потом уехал."],
    "el": ["Πού είσαι;", "Είμαι εδώ."],
}


@pytest.fixture
def german_infiller(infiller):
    return Infiller(TrainedProposer(infiller.model, replace(infiller.record, lang="de")))


def build_constraint(infiller, language):
    config = InfillConfig(lang=language)
    template = parse_template("[sentence]")
    return infiller.proposer.build_search(BlankQuery(template, (), config)).constraint


@pytest.mark.parametrize(("language", "expected"), SENTENCES.items())
def test_sentence_mask_uses_language(language, expected):
    text = " ".join(expected)
    config = MaskConfig(mask="sentence", probability=1, lang=language)
    (example,) = create_examples([text], config, masks=1)
    assert [text[span.offset : span.end] for span in example.spans] == expected


@pytest.mark.parametrize(
    ("language", "sentence"), [("de", GERMAN), ("el", "Πού είσαι;"), ("hi", "वह घर गया।")]
)
def test_sentence_blank_accepts_one_sentence_of_language(infiller, language, sentence):
    constraint = build_constraint(infiller, language)
    assert all(constraint.is_viable(sentence[:length]) for length in range(len(sentence) + 1))
    assert constraint.extract_fill(sentence) == sentence
    assert not constraint.is_viable(f"{sentence} {sentence}")


def test_period_after_number_is_decided_by_next_word(infiller):
    config = InfillConfig(lang="de")
    template = parse_template("Er kam am ___ nach Bonn.")
    constraint = infiller.proposer.build_search(BlankQuery(template, (), config)).constraint
    assert constraint.is_viable(" 3.")
    assert constraint.extract_fill(" 3. Oktober") == "3. Oktober"
    assert constraint.extract_fill(" 3. Dann") is None
    assert not constraint.is_viable(" 3. Dann ging")


def test_blanks_default_to_training_language(german_infiller):
    assert build_constraint(german_infiller, None).is_viable(GERMAN)
    assert not build_constraint(german_infiller, "en").is_viable(GERMAN)


def test_evaluation_masks_whole_sentences(infiller, german_infiller):
    expected = evaluate(infiller, [GERMAN], "document").tokens
    assert evaluate(infiller, [GERMAN], "sentence").tokens < expected
    assert (
        evaluate(infiller, [GERMAN], "sentence", masking=MaskConfig(lang="de")).tokens == expected
    )
    assert evaluate(german_infiller, [GERMAN], "sentence").tokens == expected


def test_long_documents_split_between_sentences(german_infiller):
    document = Example(" ".join([GERMAN] * 200))
    pieces = split_into_short_pieces(document, "de")
    for limit in range(60, 90, 5):
        pieces += german_infiller.layout.split_documents([document], Counter(), limit)[0]
    assert all(piece.text.endswith("Bonn.") for piece in pieces)
