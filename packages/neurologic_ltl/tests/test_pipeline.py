import itertools

import pytest
import torch

from neurologic_ltl import (
    InputError,
    Match,
    NeuroLogic,
    SearchConfig,
    UnsatisfiableError,
    satisfies,
)
from neurologic_ltl.config import DEFAULT_TOKEN_BUDGET
from neurologic_ltl.data.requests import build_request
from neurologic_ltl.logic.parser import parse
from tiny_models import build_tiny_model, build_tiny_tokenizer

MODEL_TYPES = ["gpt2", "llama", "bart", "t5", "bloom"]
FORMULAS = [
    "snow",
    "!cat",
    '"one two one three"',
    '"a b c d" | "b c e"',
    "(fox | hen) & hen",
    "!fox | hen",
    '(!stir U cheese) & stir & (!oil U "olive oil")',
    "G(dog -> X saw) & dog & X X fox",
    "starts(oak) & count(dog) == 2 & words() <= 6 & ends(hen)",
    "",
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.parametrize(
    "options", [{"beam_size": 1}, {"beam_size": 4, "lookahead": 2}, {"prune_factor": 30}]
)
def test_batched_results_satisfy_formulas_and_match_unbatched(model_type, options, device):
    tokenizer = build_tiny_tokenizer(byte_level=model_type != "t5")
    model = build_tiny_model(model_type, len(tokenizer)).to(device)
    decoder = NeuroLogic.from_model(model, tokenizer)
    prompts = ["The cat" + " and a dog" * (row % 3) for row in range(len(FORMULAS))]
    results = decoder.generate(
        prompts, constraints=FORMULAS, max_new_tokens=18, batch_size=len(prompts), **options
    )
    # Each formula is compared under each of the options, with one of the model types.
    for row in range(MODEL_TYPES.index(model_type), len(FORMULAS), len(MODEL_TYPES)):
        expected = decoder.generate(prompts[row], FORMULAS[row], max_new_tokens=18, **options)
        assert results[row].text == expected.text
    for formula, result in zip(FORMULAS, results, strict=True):
        assert satisfies(tokenizer.decode(result.tokens, skip_special_tokens=True), formula)
        for match in result.matches:
            assert result.text[match.start : match.end].lower().split() == match.phrase.split()


@pytest.mark.parametrize("budget", range(13, 20))
def test_utf8_sequences_are_never_truncated(decoder, budget):
    result = decoder.generate("The", "naïve & 北京", beam_size=2, max_new_tokens=budget)
    assert decoder.vocabulary.decode_bytes(result.tokens).decode() == result.text
    assert {match.phrase for match in result.matches} == {"naïve", "北京"}


@pytest.mark.parametrize(
    ("constraint", "budget", "cause"),
    [
        ("oak & !oak", 20, "contradictory"),
        ("(a before b) & (!a U b)", 20, "contradictory"),
        ('"olive oil" & !oil', 20, "contradictory"),
        (" & ".join(f"w{i}" for i in range(40)) + " & X a & X b", 500, "contradictory"),
        (" & ".join(f"(w{i} | oak)" for i in range(16)) + " & oak & !oak", 99, "contradictory"),
        ("".join(f"w{i} before (" for i in range(30)) + "a" + ")" * 30, 200, "too complex"),
        ("cat & dog & fox", 2, "no plan fits"),
        (" & ".join(f"w{i}" for i in range(40)), 100, "no plan fits"),
        ("count(oak) == 2 & count(oak) > 2", 20, "contradictory"),
        ("words() < 2 & cat & dog", 20, "contradictory"),
        ("starts(cat) & starts(dog)", 20, "contradictory"),
        ("words() >= 30", 20, "no plan fits"),
    ],
)
def test_unsatisfiable_error_names_its_cause(decoder, constraint, budget, cause):
    with pytest.raises(UnsatisfiableError, match=f"^{cause}: "):
        decoder.generate("The", constraint, max_new_tokens=budget)


@pytest.mark.parametrize("temperature", [None, 1])
def test_an_unsatisfiable_row_does_not_affect_its_batch(decoder, temperature):
    too_complex = "".join(f"w{i} before (" for i in range(30)) + "a" + ")" * 30
    formulas = ["a", "oak & !oak", too_complex, "count(cat) == 9"]
    options = {"max_new_tokens": 3, "temperature": temperature}
    succeeded, *failed = decoder.generate(["The"] * 4, constraints=formulas, **options)
    assert succeeded.text == decoder.generate("The", "a", **options).text
    assert [(result.satisfied, result.text, result.error.split(":")[0]) for result in failed] == [
        (False, "", cause) for cause in ("contradictory", "too complex", "no plan fits")
    ]


def test_a_disjunction_of_many_clauses_is_planned(decoder):
    formula = "oak | " + " & ".join(f"(a{i} | !b{i})" for i in range(20)) + " & hen"
    assert satisfies(
        decoder.generate("The", formula, beam_size=2, max_new_tokens=3).text, "oak|hen"
    )


@pytest.mark.parametrize(
    "formula",
    [
        "prefix(cat) & !cat & !cats",
        "substring(ing) & !ing",
        '!substring(".") & sentences() == 2',
        "cat & dog & words() == 2 & sentences() == 2 & paragraphs() == 2",
    ],
)
def test_plan_can_use_longer_words_and_other_punctuation(decoder, formula):
    assert satisfies(decoder.generate("The", formula, beam_size=2, max_new_tokens=5).text, formula)


def test_error_names_out_of_vocabulary_phrase():
    tokenizer = build_tiny_tokenizer(byte_level=False)
    decoder = NeuroLogic.from_model(build_tiny_model("t5", len(tokenizer)), tokenizer)
    with pytest.raises(UnsatisfiableError, match="cannot write '北京'"):
        decoder.generate("The", "cat & 北京")


def test_plan_overlaps_phrases_to_fit_the_budget(decoder):
    size = len(decoder.vocabulary.encode_shortest(b" the cat sat"))
    result = decoder.generate("A", '"the cat" & "cat sat"', max_new_tokens=size)
    assert (result.text.lower(), result.forced) == (" the cat sat", True)


def test_the_guarantee_overrides_stop_strings_bans_and_blocking(decoder):
    options = {"stop": ".", "ban": "cat", "no_repeat_ngram_size": 1, "prune_factor": 1}
    result = decoder.generate("A", '"cat. cat. cat" & dog', max_new_tokens=12, **options)
    assert "cat. cat. cat" in " ".join(result.text.lower().split())


@pytest.mark.parametrize("constraint", [None, "dog"])
def test_a_stop_string_ends_the_text(decoder, constraint):
    result = decoder.generate("The", constraint, stop="a", beam_size=50, length_penalty=0)
    assert result.stop_reason == "stop"
    assert result.text.index("a") == len(result.text) - 1


def test_no_constraint_is_plain_beam_search(tokenizer):
    model = build_tiny_model("gpt2", len(tokenizer))
    inputs = tokenizer("The cat", return_tensors="pt")
    expected = model.generate(**inputs, num_beams=4, max_new_tokens=9)[
        0, inputs.input_ids.shape[1] :
    ]
    result = NeuroLogic.from_model(model, tokenizer).generate(
        "The cat", beam_size=4, max_new_tokens=9, no_repeat_ngram_size=0
    )
    assert list(result.tokens) == expected.tolist()


@pytest.mark.parametrize("constraint", [None, "!oak", "cat | dog"])
def test_a_ban_holds_unless_the_constraint_needs_the_token(decoder, constraint):
    letters = tuple("abcefhijklmnpqrstuvwxyz")
    result = decoder.generate("The", constraint, ban=letters, beam_size=1, min_new_tokens=9)
    assert result.text
    assert not set(result.text) & set(letters)


@pytest.mark.parametrize(("prompt", "text"), [("The cat,", " dog"), ("The cat, ", "dog")])
def test_phrase_can_continue_after_prompt_punctuation(decoder, prompt, text):
    size = len(decoder.vocabulary.encode_shortest(text.encode()))
    result = decoder.generate(
        prompt, 'G(cat -> "cat, dog")', include_prompt=True, max_new_tokens=size
    )
    assert result.text.split() == ["dog"]


def test_results_are_distinct(decoder):
    best = decoder.generate("The", "cat", num=5, max_new_tokens=6)
    assert len({result.text for result in (best, *best.alternatives)}) == 5


def test_formula_applies_to_prompt_only_with_include_prompt(decoder):
    assert satisfies(decoder.generate("The cat", "cat").text, "cat")
    result = decoder.generate("The cat", '"cat sat"', include_prompt=True, max_new_tokens=1)
    assert result.matches == (Match("cat sat", -3, 4),)
    with pytest.raises(UnsatisfiableError, match="contradictory"):
        decoder.generate("The cat", "!cat", include_prompt=True)


def test_a_chat_template_is_used_unless_turned_off():
    tokenizer = build_tiny_tokenizer()
    model = build_tiny_model("llama", len(tokenizer))
    expected = NeuroLogic.from_model(model, tokenizer).generate("<s>hen:")
    tokenizer.chat_template = "<s>{{ messages[0].content }}:"
    decoder = NeuroLogic.from_model(model, tokenizer)
    assert decoder.generate("hen").tokens == expected.tokens
    assert decoder.generate("hen", chat=False).tokens != expected.tokens


def test_the_default_budget_grows_with_the_constraint(decoder):
    result = decoder.generate("The", " & ".join(f"w{i}" for i in range(15)), beam_size=2)
    assert len({match.phrase for match in result.matches}) == 15
    assert len(result.tokens) > DEFAULT_TOKEN_BUDGET


def test_a_prompt_is_never_truncated(decoder):
    with pytest.raises(InputError, match="the context window is 1024"):
        decoder.generate(" cat" * 1020, max_new_tokens=10)


def test_a_batch_that_runs_out_of_memory_is_halved(tokenizer, monkeypatch):
    decoder = NeuroLogic.from_model(build_tiny_model("gpt2", len(tokenizer)), tokenizer)
    prompts = [" ".join(words) for words in itertools.permutations(["cat", "dog", "fox"])]
    expected = [result.text for result in decoder.generate(prompts, "hen", max_new_tokens=5)]
    prefill = decoder.language_model.prefill

    def prefill_with_memory_limit(batch):
        if len(batch) > 2:
            raise torch.OutOfMemoryError
        return prefill(batch)

    monkeypatch.setattr(decoder.language_model, "prefill", prefill_with_memory_limit)
    assert [
        result.text for result in decoder.generate(prompts, "hen", max_new_tokens=5)
    ] == expected


def test_stream_applies_each_requests_config(decoder):
    configs = [SearchConfig(beam_size=size, max_new_tokens=3 + size) for size in (1, 1, 4)]
    results = decoder.stream(build_request("The", parse("cat"), config) for config in configs)
    expected = [decoder.generate("The", "cat", config=config).tokens for config in configs]
    assert [result.tokens for result in results] == expected
