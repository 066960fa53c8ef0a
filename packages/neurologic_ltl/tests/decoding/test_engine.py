"""`CompiledConstraints` against the reference implementation, without a model."""

import random
from itertools import accumulate, compress, product

import pytest
import torch

from neurologic_ltl import ConstraintCompiler, ConstraintSpec, SearchConfig
from neurologic_ltl.decoding.engine import token_tables
from neurologic_ltl.logic.symbols import NEXT_CONTEXT, PADDING, encode_character
from neurologic_ltl.modeling import SearchVocabulary

from ..random_formulas import (
    build_random_conjunction,
    build_random_formula,
    build_random_rules,
    build_random_text,
)
from ..reference import evaluate_formula, list_phrases
from ..small_vocabularies import ALL_BYTES, END_TOKEN, FIRST_TOKEN, TEXT_PIECES, build_tokenizer


@pytest.fixture(scope="module")
def compiler():
    return ConstraintCompiler(build_tokenizer(TEXT_PIECES + ALL_BYTES))


@pytest.fixture(autouse=True)
def use_inference_mode():
    with torch.inference_mode():
        yield


def iterate_tokenizations(vocabulary, data):
    if not data:
        yield ()
    for token, piece in vocabulary.pieces.items():
        if data and data.startswith(piece):
            for rest in iterate_tokenizations(vocabulary, data[len(piece) :]):
                yield token, *rest


def choose_tokenization(rng, vocabulary, data):
    tokens = []
    while data:
        tokens.append(rng.choice([t for t, p in vocabulary.pieces.items() if data.startswith(p)]))
        data = data[len(vocabulary.pieces[tokens[-1]]) :]
    return tokens


def iterate_states(constraints, inputs, sequences):
    """Yield the state after each column of `sequences`, which are padded with end tokens."""
    state = constraints.initial_state.select_rows(torch.tensor(inputs))
    width = max(map(len, sequences)) + 1
    for tokens in torch.tensor([[*s, *[END_TOKEN] * (width - len(s))] for s in sequences]).T:
        state = constraints.advance(state, tokens)
        yield state


def build_formulas(rng, count):
    return [rng.choice([build_random_formula, build_random_conjunction])(rng) for _ in range(count)]


@pytest.mark.parametrize(
    ("constraint", "settings", "context", "text", "expected"),
    [
        ("snow", {}, "The", " snow", True),
        ("snow", {}, "The", " snowmobile", False),
        ("snow", {}, "The", "snow", False),
        ("snow", {}, "The ", "snow", True),
        ("!cat", {}, "The", " Cat", False),
        ("!cat", {}, "The", " cat.", False),
        ("!cat", {}, "The", " cab", True),
        ("naïve", {}, "The", " naïve", True),
        ("北京", {}, "我爱", "北京", True),
        ('"🎂"', {}, "The", " a🎂", True),
        ('!"🎂"', {}, "The", " a🎂", False),
        ('!"it\'s"', {}, "The", " It’s", False),
        ("!izmir", {}, "The", " İzmir", False),
        ("", {"ban": "🎉"}, "The", " a🎉", False),
        ("", {"ban": "🎉"}, "The", " a🎂", True),
        ("", {"ban": "https://"}, "The", " https://a", False),
        ("", {"ban": "https://"}, "The", " https:/a", True),
        ("", {"ban": "the cat"}, "A", " the cat", False),
    ],
)
def test_result_is_independent_of_tokenization(
    decoder, constraint, settings, context, text, expected
):
    specs = [ConstraintSpec(constraint, 100, context)]
    constraints = ConstraintCompiler(decoder.vocabulary).compile(specs, SearchConfig(**settings))
    sequences = list(iterate_tokenizations(decoder.vocabulary, text.encode()))
    states = iterate_states(constraints, [0] * len(sequences), sequences)
    assert set(torch.stack([state.is_valid for state in states]).all(0).tolist()) == {expected}


def test_a_longer_word_is_valid_unless_a_token_ends_at_the_banned_word(decoder):
    vocabulary = decoder.vocabulary
    constraints = ConstraintCompiler(vocabulary).compile([ConstraintSpec("!cat", 100, "The")])
    sequences = list(iterate_tokenizations(vocabulary, b" catalog"))
    states = iterate_states(constraints, [0] * len(sequences), sequences)
    expected = [" cat" not in accumulate(vocabulary.decode([t]) for t in s) for s in sequences]
    assert torch.stack([state.is_valid for state in states]).all(0).tolist() == expected
    assert any(expected)


def test_sentence_end_is_detected_in_any_script(compiler):
    sentences = ["Yes.", "Why?”", "好。", "好吗？", "好！"]
    texts = [*sentences, "Yes", "Yes,", "Dr.", "好", "."]
    constraints = compiler.compile([ConstraintSpec("", 20)])
    sequences = [compiler.vocabulary.encode_shortest(text.encode()) for text in texts]
    states = list(iterate_states(constraints, [0] * len(texts), sequences))
    for row, (text, tokens) in enumerate(zip(texts, sequences, strict=True)):
        assert constraints.is_sentence_end(states[len(tokens) - 1])[row] == (text in sentences)


@pytest.mark.parametrize("seed", range(2))
def test_advance_matches_reference_for_any_tokenization(compiler, seed):
    rng = random.Random(seed)
    rules = build_random_rules(rng)
    formulas = build_formulas(rng, 20)
    specs = [ConstraintSpec(formula, 200) for formula in formulas]
    constraints = compiler.compile(specs, SearchConfig(**rules))
    inputs = [index for index, error in enumerate(constraints.errors) if not error] * 6
    texts = [build_random_text(rng, list_phrases(formulas[index])) for index in inputs]
    sequences = [choose_tokenization(rng, compiler.vocabulary, text.encode()) for text in texts]
    for length, state in enumerate(iterate_states(constraints, inputs, sequences), 1):
        for index, tokens, actual in zip(inputs, sequences, state.is_satisfied, strict=True):
            if length <= len(tokens):
                text = compiler.vocabulary.decode_bytes(tokens[:length]).decode(errors="replace")
                formula = formulas[index]
                expected = "\ufffd" not in text and evaluate_formula(formula, text, **rules)
                assert actual == expected, (str(formula), text, rules)


def choose_adversarial_tokens(rng, constraints, state, strategies):
    """Return a valid token for each row: a random one, or that with the costliest plan."""
    common_tokens = range(FIRST_TOKEN, FIRST_TOKEN + len(TEXT_PIECES))
    all_tokens = range(constraints.tables.tokens.size)
    other_tokens = [
        [*rng.sample(common_tokens, 8), *rng.sample(all_tokens, 3), END_TOKEN] for _ in strategies
    ]
    fallback_tokens = constraints.get_fallback_tokens(state)
    tokens = torch.column_stack([fallback_tokens, state.plan_token, torch.tensor(other_tokens)])
    mask = constraints.compute_mask(state, tokens)
    assert mask[:, 0].all(), f"invalid fallback tokens in rows {(~mask[:, 0]).nonzero().tolist()}"
    rows = torch.arange(len(tokens)).repeat_interleave(tokens.shape[1])
    costs = constraints.advance(state.select_rows(rows), tokens.flatten()).plan_cost.view_as(tokens)
    noise = torch.tensor([rng.random() for _ in rows]).view_as(tokens)
    is_delaying = torch.tensor([strategy == "delay" for strategy in strategies])[:, None]
    scores = noise + is_delaying * (costs - (tokens == END_TOKEN).long())
    return tokens.gather(1, scores.masked_fill(~mask, -torch.inf).argmax(1, keepdim=True))[:, 0]


@pytest.mark.parametrize("planner", ["additive", "joint"])
@pytest.mark.parametrize("seed", range(2))
def test_the_guarantee_holds_for_any_valid_tokens(compiler, planner, seed):
    rng = random.Random(f"{planner}{seed}")
    rules = build_random_rules(rng)
    context = rng.choice(["", "c a", "Ab. ", "北"])
    config = SearchConfig(**rules, include_prompt=rng.random() < 0.3)
    formulas = build_formulas(rng, 30)
    probe = compiler.compile([ConstraintSpec(f, 200, context) for f in formulas], config)
    specs = [
        ConstraintSpec(formula, max(1, cost + slack), context)
        for index, (formula, cost) in enumerate(
            zip(formulas, probe.initial_state.plan_cost.tolist(), strict=True)
        )
        if not probe.errors[index] and cost <= 16
        if (index in probe.tables.joint_planners) == (planner == "joint")
        for slack in (0, 2, 9)
    ]
    constraints = compiler.compile(specs, config)
    assert not any(constraints.errors)
    if planner == "additive":  # a tight budget can move a formula to the joint planner
        joint_indices = constraints.tables.joint_planners
        specs = [spec for index, spec in enumerate(specs) if index not in joint_indices]
        constraints = compiler.compile(specs, config)
    assert bool(constraints.tables.joint_planners) == (planner == "joint")

    inputs = list(range(len(specs))) * 2
    strategies = ["random"] * len(specs) + ["delay"] * len(specs)
    state = constraints.initial_state.select_rows(torch.tensor(inputs))
    sequences = [[] for _ in inputs]
    rows = torch.arange(len(inputs))
    while len(rows):
        row_strategies = [strategies[row] for row in rows]
        tokens = choose_adversarial_tokens(rng, constraints, state, row_strategies)
        for row, token in zip(rows.tolist(), tokens.tolist(), strict=True):
            sequences[row].append(token)
        state = constraints.advance(state, tokens)
        is_active = ~state.is_finished & (state.remaining_tokens > 0)
        rows = rows[is_active]
        state = state.select_rows(is_active.nonzero()[:, 0])
    for index, tokens in zip(inputs, sequences, strict=True):
        text = context * config.include_prompt + compiler.vocabulary.decode_bytes(tokens).decode()
        formula = specs[index].constraint
        assert len(tokens) <= specs[index].max_new_tokens
        assert evaluate_formula(formula, text, **rules), (str(formula), text, rules)


@pytest.mark.parametrize("step", [97, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_character_arrays_equal_encode_character(step):
    kinds, symbols, contexts = token_tables._build_character_arrays()
    for code_point in {*range(0x80, 0x3100), *range(0x3100, 0x110000, step)}:
        is_surrogate = 0xD800 <= code_point < 0xE000
        kind, expected = (None, b"") if is_surrogate else encode_character(chr(code_point))
        if is_surrogate or len(expected) > symbols.shape[1]:
            assert kinds[code_point] == token_tables.INVALID_KIND, hex(code_point)
        else:
            actual = kinds[code_point], symbols[code_point].tobytes().rstrip(PADDING)
            assert actual == (kind, expected), hex(code_point)
            assert contexts[code_point] == NEXT_CONTEXT[kind]


def test_filler_word_is_independent_of_vocabulary_order(tokenizer):
    specs = [ConstraintSpec("!and & !the & !then & !so & !it", 9)]  # the default filler words
    vocabularies = [SearchVocabulary(tokenizer) for _ in range(2)]
    vocabularies[1].pieces = dict(reversed(vocabularies[1].pieces.items()))
    first, second = (ConstraintCompiler(v).compile(specs).tables.formulas[0] for v in vocabularies)
    assert first.filler_word == second.filler_word is not None


def test_each_set_of_satisfied_clauses_has_its_own_group(compiler):
    words = ["cat", "dog", "owl", "bee", "elk", "fox"]
    constraints = compiler.compile([ConstraintSpec(" & ".join(words), 100)])
    groups = set()
    for mask in product([False, True], repeat=len(words)):
        state = constraints.initial_state
        data = f"{' '.join(compress(words, mask))}.".encode()
        for token in next(iterate_tokenizations(compiler.vocabulary, data)):
            state = constraints.advance(state, torch.tensor([token]))
        groups.add(state.progress.group.item())
    assert len(groups) == 2 ** len(words)


def test_a_beam_does_not_commit_to_a_keyword_when_the_bonus_falls(compiler):
    constraints = compiler.compile([ConstraintSpec("fox", 100)], is_single_text=False)
    log_probs = torch.zeros(1, len(compiler.vocabulary.tokenizer))

    def propose_candidates(state, bonus):
        arguments = state, log_probs.clone(), 1
        return constraints.propose_candidates(*arguments, phrase_bonus=torch.tensor([bonus]))[0]

    first = propose_candidates(constraints.initial_state, 16.0)
    column = first.biases.masked_fill(first.log_probs.isinf(), 0).argmax(1)
    state = constraints.advance(
        constraints.initial_state, first.tokens[0, column], first.biases[0, column]
    )
    assert state.phrase_pointers.any()
    assert propose_candidates(state, 4.0).biases.max() == 4
