from dataclasses import replace

import pytest
import torch

from neurologic_ltl import Glossary, InputError, NeuroLogic, Term, UnsatisfiableError, satisfies
from neurologic_ltl.decoding import glossary_search
from neurologic_ltl.types import Result
from steertext_shared.tokenization.words import WORD
from tiny_models import build_tiny_model

SETTINGS = {"max_new_tokens": 12, "no_repeat_ngram_size": 3}
GLOSSARY = Glossary([Term("cat", "fox", forbidden=["hen"]), Term("olive oil", "snow", ["oak"])])
PROMPTS = ["The cat", "A dog", "Cats and olive oil"]


@pytest.fixture(scope="module", params=["gpt2", "bart"])
def model(request, tokenizer):
    model = build_tiny_model(request.param, len(tokenizer))
    model.generation_config.forced_bos_token_id = 1
    return model


@pytest.fixture(scope="module")
def translator(model, tokenizer):
    return NeuroLogic.from_model(model, tokenizer)


@pytest.mark.parametrize("settings", [{"beam_size": 3}, {"temperature": 1.0}])
def test_only_rows_with_source_terms_are_constrained(translator, settings):
    arguments = {"num": 2, "template": "cat: {text}", **settings, **SETTINGS}
    results = translator.generate(PROMPTS, "!cheese & serve", glossary=GLOSSARY, **arguments)
    assert results[1].text == translator.generate(PROMPTS, "!cheese & serve", **arguments)[1].text
    for best, sources in zip(results, (["cat"], [], ["cat", "olive oil"]), strict=True):
        assert len(best.alternatives) == 1
        for result in (best, *best.alternatives):
            assert [term.source for term in result.terms] == sources
            assert all(result.text[t.start :].lower().startswith(t.target) for t in result.terms)
            assert {match.phrase for match in result.matches} == {"serve"}
            assert not sources or satisfies(result.text, "!hen")


def test_keeps_a_translation_that_has_the_terms(translator):
    plain = translator.generate("The cat", "snow", beam_size=2, **SETTINGS)
    target = WORD.findall(plain.text)[-1]
    result = translator.generate(
        "The cat", "snow", glossary={"cat": target}, beam_size=2, **SETTINGS
    )
    assert replace(result, terms=()) == plain
    assert [(term.target, term.enforced) for term in result.terms] == [(target, False)]


def test_a_repair_is_scored_under_the_original_prompt(translator, model, tokenizer, monkeypatch):
    prompts = []

    def record_prompts(language_model, batch, search_fn=glossary_search.search_with_reasoning):
        prompts.extend(encoded.request.text for encoded in batch)
        return search_fn(language_model, batch)

    monkeypatch.setattr(glossary_search, "search_with_reasoning", record_prompts)
    best = translator.generate("The cat sat", glossary=GLOSSARY, beam_size=3, num=3, **SETTINGS)
    assert prompts == ["The cat sat", "The fox sat", "The cat sat"]
    prompt = tokenizer.encode("The cat sat")
    for result in (best, *best.alternatives):
        tokens = list(result.tokens)
        if model.config.is_encoder_decoder:
            labels = tokens[1:]  # the forced first token has no cost
            output = model(torch.tensor([prompt]), decoder_input_ids=torch.tensor([[2, *tokens]]))
        else:
            labels = tokens
            output = model(torch.tensor([prompt + tokens]))
        log_probs = output.logits[0, -len(labels) - 1 : -1].log_softmax(1)
        expected = log_probs[range(len(labels)), labels].sum().item() / len(tokens)
        assert result.score == pytest.approx(expected, abs=1e-3)
        assert result.terms[0].enforced


def test_a_row_does_not_depend_on_its_batch(decoder):
    batched, single = (
        decoder.generate(PROMPTS, glossary=GLOSSARY, beam_size=2, batch_size=size, **SETTINGS)
        for size in (3, 1)
    )
    assert [result.text for result in batched] == [result.text for result in single]


def test_reports_a_conflict_with_the_constraint(decoder):
    with pytest.raises(UnsatisfiableError, match="contradictory"):
        decoder.generate("The cat", "!fox", glossary=GLOSSARY, beam_size=2, **SETTINGS)
    with pytest.raises(InputError, match="include_prompt"):
        decoder.generate("The cat", glossary=GLOSSARY, include_prompt=True)
    with pytest.raises(InputError, match="use generate"):
        decoder.stream_text("The cat", glossary=GLOSSARY, temperature=1)


def test_inserts_a_term_where_the_repairs_append_text(translator, monkeypatch):
    def extend_repairs(language_model, batch, search_fn=glossary_search.search_with_reasoning):
        return [
            replace(result, extended="oak" in str(encoded.request.constraint), stop_reason="stop")
            for encoded, result in zip(batch, search_fn(language_model, batch), strict=True)
        ]

    monkeypatch.setattr(glossary_search, "search_with_reasoning", extend_repairs)
    monkeypatch.setattr("neurologic_ltl.decoding.encoding._TRANSLATION_LENGTH_RATIO", -20)
    arguments = {"beam_size": 2, "glossary": {"cat": "oak"}}
    draft = translator.generate("The cat", "hen & dog", **arguments | {"glossary": {}})
    result = translator.generate("The cat", "hen & dog", **arguments)
    assert result.text.replace(" oak", "").strip() == draft.text.strip() != result.text.strip()
    assert satisfies(result.text, "hen & dog & oak") and not result.extended
    # An insertion that would violate the formula is not a candidate.
    result = translator.generate("The cat", "words() == 2", **arguments)
    assert satisfies(result.text, "oak & words() == 2") and result.extended


def test_ranks_repairs_under_both_prompts(decoder, monkeypatch):
    """Under the original prompt alone, the repair with an invented word would win."""
    scores = {("The cat", " fox hen"): -1.0, ("The cat", " fox"): -1.5}
    scores |= {("The fox", " fox hen"): -2.0, ("The fox", " fox"): -1.0}

    def score_results(_, rows):
        return [replace(r, score=scores[encoded.request.text, r.text]) for encoded, r in rows]

    def search_repairs(language_model, rows):
        ((index, encoded),) = rows.items()
        text = " fox" if encoded.request.text == "The fox" else " fox hen"
        tokens = tuple(language_model.tokenizer.encode(text))
        return {index: Result(text, satisfied=True, score=-1.0, stop_reason="end", tokens=tokens)}

    monkeypatch.setattr(glossary_search, "rescore_results", score_results)
    monkeypatch.setattr(glossary_search, "_search_rows", lambda m, r: r and search_repairs(m, r))
    result = decoder.generate("The cat", glossary={"cat": "fox"}, beam_size=1, **SETTINGS)
    assert (result.text, result.score) == (" fox", -1.5)
