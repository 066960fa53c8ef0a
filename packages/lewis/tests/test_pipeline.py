import itertools
import random
from dataclasses import replace

import pytest
import torch

from lewis import Editor, InputError, Request, TransferConfig
from lewis.edits.operations import (
    apply_edits,
)
from lewis.edits.protection import find_protected_spans
from lewis.edits.words import (
    split_words,
)

EDITING_CONFIG = TransferConfig(strength=0.7, confidence=1, templates=3, retries=1, beam_size=3)
FRAGMENTS = [
    "The soup",
    "was",
    "COLD",
    "ca n't",
    "it’s",
    "👍",
    "<mask>",
    "</s>",
    "好",
    "é",
    "\x1b[1m",
]


def build_texts(count):
    rng = random.Random(0)
    separators = [" ", " ", "  ", ", ", ". ", "\n", "\t", "\u00a0"]
    return [
        "".join(rng.choice(FRAGMENTS) + rng.choice(separators) for _ in range(size))
        for size in rng.choices(range(8), k=count)
    ]


def test_the_edits_account_for_every_change_and_cover_whole_words(editor):
    results = editor.transfer(build_texts(40), "glad", EDITING_CONFIG)
    assert sum(bool(result.edits) for result in results) > 10
    for result in results:
        assert apply_edits(result.source, result.edits) == result.text
        spans = split_words(result.source).spans
        interior_offsets = {offset for start, end in spans for offset in range(start + 1, end)}
        for edit, next_edit in itertools.zip_longest(result.edits, result.edits[1:]):
            assert result.source[edit.start : edit.end] == edit.old != edit.new
            assert next_edit is None or edit.end <= next_edit.start
            assert not {edit.start, edit.end} & interior_offsets
        assert "\ufffd" not in result.text


@pytest.mark.parametrize("baseline", [False, True])
def test_protected_text_never_changes(build_editor, baseline):
    editor = build_editor(baseline=baseline)
    config = replace(EDITING_CONFIG, strength=1)
    sources = [f"{text} Joe’s  Diner, Ltd {text}" for text in build_texts(20)]
    results = editor.transfer(sources, "sad", config, protect=["joe's diner, ltd"])
    assert baseline or any(result.edits for result in results)
    assert all("Joe’s  Diner, Ltd" in result.text for result in results)


def test_addresses_prices_and_list_markers_never_change(editor):
    literals = [
        "1. ",
        "https://x.org/a?Query=Bad",
        "\n- ",
        "a+b@x.org",
        "www.x.org/bad-tea",
        "$5.99",
    ]
    text = "{}The tea at {} was bad.{}Mail {} or see {} for {} soup".format(*literals)
    for to in editor.styles:
        result = editor.transfer(text, to, replace(EDITING_CONFIG, strength=1))
        assert result.edits and result.text.startswith("1. ")
        assert all(part in result.text for part in literals)
        assert not editor.transfer("😡😡 !!!", to, replace(EDITING_CONFIG, strength=1)).edits


@pytest.mark.parametrize(
    ("text", "phrase", "span"),
    [("i do n't", "Don’t", (2, 8)), ("cafe\u0301", "café", (0, 5)), ("Joe's", "joe", (0, 3))],
)
def test_a_phrase_matches_any_spelling_variant(text, phrase, span):
    assert find_protected_spans(text, phrase) == [span]


def test_a_span_can_be_protected_and_a_misspelled_phrase_is_refused(editor):
    assert (
        "the soup"
        in editor.transfer("so the soup is", "glad", EDITING_CONFIG, protect=[(3, 11)]).text
    )
    with pytest.raises(InputError, match="'sou' is to be protected"):
        editor.transfer("the soup", "sad", protect=["sou"])
    with pytest.raises(InputError, match="cannot protect 0 to 99"):
        editor.transfer("the soup", "sad", protect=[(0, 99)])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_result_depends_on_neither_its_batch_nor_its_device(editor, build_editor, device):
    configs = itertools.cycle([EDITING_CONFIG, replace(EDITING_CONFIG, beam_size=2, strength=0.9)])
    styles = itertools.cycle(["glad", "sad", "SAD"])
    requests = [Request(text, next(styles), (), next(configs)) for text in build_texts(16)]
    expected = [next(editor.stream([request])).text for request in requests]
    assert [result.text for result in build_editor(device).stream(requests)] == expected


@pytest.mark.parametrize("to", ["glad", "sad"])
def test_probability_and_failed_match_the_classifier(editor, corpus_texts, to):
    results = editor.transfer(corpus_texts["glad"][:30], to, replace(EDITING_CONFIG, strength=0.2))
    predictions = editor.classifier.classify([result.text for result in results])
    assert any(result.failed == (to == "glad") for result in results)
    for result, prediction in zip(results, predictions, strict=True):
        assert result.probability == pytest.approx(prediction[to], abs=1e-4)
        assert result.failed == (prediction[to] < 0.5)


def test_text_in_the_target_style_and_strength_0_are_not_edited(editor, corpus_texts):
    sources = corpus_texts["glad"][:30]
    source_probabilities = [prediction["sad"] for prediction in editor.classifier.classify(sources)]
    threshold = sum(sorted(source_probabilities)[14:16]) / 2
    results = editor.transfer(sources, "sad", replace(EDITING_CONFIG, confidence=threshold))
    pairs = zip(results, source_probabilities, strict=True)
    assert {probability > threshold for result, probability in pairs if result.edits} == {False}
    assert not any(r.edits for r in editor.transfer(sources, "sad", TransferConfig(strength=0)))


def test_an_unknown_style_lists_the_available_styles(editor):
    with pytest.raises(InputError, match="no style 'mad'; use glad, sad"):
        editor.transfer("tea", "mad")


@pytest.mark.parametrize("role", ["classifier", "tagger", "generator", "fluency"])
def test_a_nan_output_is_an_error_that_names_precision(build_editor, corpus_texts, role):
    editor = build_editor()
    models = {
        "classifier": editor.classifier.encoder.module,
        "tagger": editor.tagger.encoder.module,
        "generator": editor.generator.language_model.module,
        "fluency": editor.fluency_scorer.module,
    }
    models[role].get_input_embeddings().weight.data.fill_(torch.nan)
    with pytest.raises(InputError, match="--precision"):
        for style in editor.styles:
            editor.transfer(corpus_texts["glad"][:4], style, EDITING_CONFIG)


@pytest.fixture(scope="module")
def starter():
    return Editor.from_pretrained(device="cpu")


@pytest.mark.download
def test_the_starter_edits_prose_and_tokenized_text_equally(starter):
    tokens, prose = starter.transfer(
        [
            "the soup was cold and the staff were rude .",
            "The soup was cold and the staff were rude.",
        ],
        "positive",
    )
    assert [edit.old for edit in tokens.edits] == ["cold", "rude"]
    assert prose.text == tokens.text.capitalize().replace(" .", ".")
    assert not prose.failed and prose.probability > 0.9


@pytest.mark.download
def test_the_starter_edits_only_the_sentences_that_need_it(starter):
    result = starter.transfer("The pizza was amazing!  Our waiter was rude.\n", "positive")
    assert [sentence.status for sentence in result.sentences] == ["unchanged", "changed"]
    assert result.text.startswith("The pizza was amazing!  Our waiter was ")


@pytest.mark.download
def test_the_starter_returns_alternatives_and_reports_failure(starter):
    result = starter.transfer("The room was clean.", "negative", TransferConfig(num=3))
    assert len({candidate.text for candidate in (result, *result.alternatives)}) == 3
    protected_result = starter.transfer(
        "The worst meal ever.", "positive", protect=["The worst meal ever."]
    )
    assert protected_result.failed
