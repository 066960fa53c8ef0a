"""Compiles formulas for one vocabulary. Leaves are cached, so known phrases cost almost nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from neurologic_ltl.config import SearchConfig
from neurologic_ltl.decoding.engine.constraints import CompiledConstraints
from neurologic_ltl.decoding.engine.leaf_tables import CompiledFormula, LeafTables
from neurologic_ltl.decoding.engine.planning import (
    ClosedTexts,
    Plans,
    build_joint_keys,
    build_joint_state,
    find_plans,
)
from neurologic_ltl.decoding.engine.state import ConstraintState
from neurologic_ltl.decoding.engine.steering import SteeringParameters
from neurologic_ltl.decoding.engine.string_filter import StringFilter
from neurologic_ltl.decoding.engine.tables import Tables
from neurologic_ltl.decoding.engine.token_tables import TokenTables, get_opening_level
from neurologic_ltl.logic.additive_planner import (
    UNBOUNDED,
    build_additive_planner,
    merge_length_bounds,
)
from neurologic_ltl.logic.clauses import (
    Junction,
    MatchRules,
    build_match_rules,
    compile_clauses,
    iterate_leaves,
)
from neurologic_ltl.logic.formula import UnsatisfiableError
from neurologic_ltl.logic.joint_planner import JointPlanner
from neurologic_ltl.logic.lengths import get_length_counter
from neurologic_ltl.logic.matching import find_matches
from neurologic_ltl.logic.parser import parse_constraint
from neurologic_ltl.logic.segments import Tokens, find_filler_word
from neurologic_ltl.logic.symbols import (
    CLOSED_WORD,
    GAP,
    LETTER,
    encode_closed_text,
    encode_text,
)
from neurologic_ltl.modeling import SearchVocabulary

DEFAULT_PACE = 4.0
_TOKENS_PER_PLAN_TOKEN = 4
_TOKENS_PER_UNIT = (1.6, 32, 100)
"""A generous estimate for a word, a sentence and a paragraph."""
_MAX_DEFAULT_BUDGET_FOR_LIMIT = 512
_MAX_LEAVES_FOR_OVERLAP = 8
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class ConstraintSpec:
    constraint: object
    """A formula, or the authors' list of clauses."""
    max_new_tokens: int
    context: str = ""
    """The text that the new tokens continue."""
    prompt: str | None = None
    """If it names most of the required phrases, `pace` defaults to 0. By default `context`."""
    preferred_new_tokens: int | None = None
    """If set, the budget is this or what the constraint suggests, up to `max_new_tokens`."""


class ConstraintCompiler:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase | SearchVocabulary,
        end_tokens: Sequence[int] | None = None,
    ) -> None:
        """`end_tokens` defaults to the tokenizer's."""
        is_vocabulary = isinstance(tokenizer, SearchVocabulary)
        self.vocabulary: SearchVocabulary = (
            tokenizer if is_vocabulary else SearchVocabulary(tokenizer)
        )
        if end_tokens is None:
            end_tokens = [t for t in [self.vocabulary.tokenizer.eos_token_id] if t is not None]
        self._get_token_tables = cache(partial(TokenTables, self.vocabulary, end_tokens))
        self._get_string_filter = lru_cache(16)(StringFilter)
        self._get_small_leaf = lru_cache(1 << 12)(LeafTables)
        self._get_large_leaf = lru_cache(8)(LeafTables)

    def compile(
        self,
        specs: Sequence[ConstraintSpec],
        config: SearchConfig | None = None,
        *,
        device: torch.device | str = _CPU,
        is_single_text: bool = True,
        follows_source: bool = False,
    ) -> CompiledConstraints:
        """`config` gives the matching rules, the lists and the steering, for all `specs`.

        Pass `is_single_text=False` for a beam search that ranks rows by their unmet phrases,
        and `follows_source=True` for an encoder-decoder.
        """
        config = config or SearchConfig()
        rules = get_match_rules(config)
        errors: list[str | None] = [None] * len(specs)
        formulas = []
        for index, spec in enumerate(specs):
            try:
                clause = compile_clauses(parse_constraint(spec.constraint), rules)
            except UnsatisfiableError as error:
                errors[index] = str(error)
                clause = Junction(True, ())
            formulas.append(self._compile_formula(clause, config))

        while True:  # each pass moves a formula to the joint planner, or records its error
            is_joint = any(isinstance(formula.planner, JointPlanner) for formula in formulas)
            tokens = self._get_token_tables(_CPU if is_joint else torch.device(device))
            stop_filter, ban_filter = (
                self._get_string_filter(strings, tokens) if strings else None
                for strings in (config.stop, config.ban)
            )
            tables = Tables(formulas, tokens, ban_filter)
            texts = _read_contexts(tables, specs, config.include_prompt)
            for index, key in enumerate(build_joint_keys(texts).tolist() if is_joint else ()):
                if planner := tables.joint_planners.get(index):
                    try:
                        start = build_joint_state(tables, key)
                        planner.find_initial_plan(start, specs[index].max_new_tokens)
                    except UnsatisfiableError as error:
                        errors[index] = str(error)
            plans = find_plans(tables, texts)
            previous_formulas = formulas
            formulas = [
                self._revise_formula(*arguments, config)
                for arguments in zip(formulas, specs, plans.costs.tolist(), errors, strict=True)
            ]
            if all(new is old for new, old in zip(formulas, previous_formulas, strict=True)):
                break

        plan_costs = zip(plans.costs.tolist(), plans.progress.phrase_cost.tolist(), strict=True)
        budgets = list(map(_choose_token_budget, specs, formulas, plan_costs, strict=True))
        is_prompted = [
            not config.include_prompt and _names_most_phrases(spec, formula)
            for spec, formula in zip(specs, formulas, strict=True)
        ]
        paces = [
            DEFAULT_PACE * (not flag) if config.pace is None else config.pace
            for flag in is_prompted
        ]
        steering = SteeringParameters(
            torch.tensor(paces, dtype=torch.float32, device=tokens.device),
            texts.is_valid.new_tensor(is_prompted),
            texts.inputs.new_tensor(budgets),
            torch.full_like(texts.inputs, config.min_new_tokens),
            config.steering,
            is_single_text,
            follows_source,
        )
        state = _build_initial_state(tables, specs, texts, plans, steering, errors)
        return CompiledConstraints(
            tables, steering, stop_filter, ban_filter, state, budgets, errors
        )

    def _compile_formula(self, clause: Junction, config: SearchConfig) -> CompiledFormula:
        tokens = self._get_token_tables(_CPU)
        leaves = [
            (self._get_large_leaf if leaf.dfa.table.size > 1 << 16 else self._get_small_leaf)(
                leaf, tokens, config.case_sensitive
            )
            for leaf in sorted(iterate_leaves(clause), key=lambda leaf: leaf.role != "starts")
        ]
        graphs = [leaf.graph for leaf in leaves]

        def encode_unbanned(text: str) -> Tokens | None:
            is_banned = any(string in text for string in config.ban)
            return None if is_banned else tokens.encode_shortest(text)

        # A plan has a ban string only if there is no additive plan without one.
        for encode in (encode_unbanned, tokens.encode_shortest)[not config.ban :]:
            filler_word = find_filler_word(graphs, encode, self._iterate_words())
            if planner := build_additive_planner(clause, graphs, filler_word, encode):
                return CompiledFormula(clause, leaves, filler_word, planner)
        joint_planner = JointPlanner(clause, graphs, filler_word, encode)
        return CompiledFormula(clause, leaves, filler_word, joint_planner)

    def _revise_formula(
        self,
        formula: CompiledFormula,
        spec: ConstraintSpec,
        plan_cost: int,
        error: str | None,
        config: SearchConfig,
    ) -> CompiledFormula:
        """Use the joint planner if the budget may need phrases to overlap, or to omit a space."""
        if error and formula.clause.children:
            return self._compile_formula(Junction(True, ()), config)
        if isinstance(formula.planner, JointPlanner):
            return formula
        graphs = [leaf.graph for leaf in formula.leaves]
        may_overlap = (
            2 * plan_cost >= spec.max_new_tokens
            and len(graphs) <= _MAX_LEAVES_FOR_OVERLAP
            and any(not phrase.text.isalnum() for graph in graphs for phrase in graph.phrases)
        )
        if plan_cost <= min(spec.max_new_tokens, UNBOUNDED - 1) and not may_overlap:
            return formula
        encode = self._get_token_tables(_CPU).encode_shortest
        planner = JointPlanner(formula.clause, graphs, formula.filler_word, encode)
        return CompiledFormula(formula.clause, formula.leaves, formula.filler_word, planner)

    def _iterate_words(self) -> Iterator[str]:
        """Yield in token id order, since the order of `get_vocab()` differs between runs."""
        for token in sorted(self.vocabulary.pieces):
            if (piece := self.vocabulary.pieces[token]).startswith(b" "):
                yield piece[1:].decode(errors="replace")


@lru_cache(8)
def get_match_rules(config: SearchConfig) -> MatchRules:
    return build_match_rules(
        case_sensitive=config.case_sensitive,
        inflect=config.inflect,
        banned=config.banned,
        allowed=config.allowed,
    )


def _read_contexts(
    tables: Tables, specs: Sequence[ConstraintSpec], include_prompt: bool
) -> ClosedTexts:
    """Return the state after each context, which the automata read if `include_prompt` is true."""
    states = np.full((len(specs), 1 + tables.leaf_count), tables.unused_state, np.int32)
    lengths = np.zeros((len(specs), 3), int)
    for index, (spec, formula) in enumerate(zip(specs, tables.formulas, strict=True)):
        symbols = encode_closed_text(spec.context) if include_prompt else b""
        counter_state, lengths[index] = get_length_counter().advance(0, symbols)
        states[index, : 1 + len(formula.leaves)] = [
            counter_state * tables.counter_width,
            *(
                tables.leaf_starts[leaf] + leaf.leaf.dfa.advance(0, symbols) * leaf.rows.shape[1]
                for leaf in formula.leaves
            ),
        ]
    contexts = [
        CLOSED_WORD if encode_text(s.context[-1:]).context == LETTER else GAP for s in specs
    ]
    budgets = [spec.max_new_tokens for spec in specs]
    columns = range(len(specs)), states, lengths, contexts, budgets, [True] * len(specs)
    return ClosedTexts(*(tables.tokens.to_tensor(np.array(column)) for column in columns))


def _choose_token_budget(
    spec: ConstraintSpec, formula: CompiledFormula, plan_costs: tuple[int, int]
) -> int:
    if spec.preferred_new_tokens is None:
        return spec.max_new_tokens
    plan_cost, phrase_cost = plan_costs
    lows, highs = merge_length_bounds(formula.clause)
    needed_count = max(size * low for size, low in zip(_TOKENS_PER_UNIT, lows, strict=True))
    allowed_count = min(size * high for size, high in zip(_TOKENS_PER_UNIT, highs, strict=True))
    budget = max(
        spec.preferred_new_tokens,
        _TOKENS_PER_PLAN_TOKEN * (phrase_cost if any(lows) else plan_cost),
        int(max(needed_count, plan_cost)) + spec.preferred_new_tokens * any(lows),
        int(min(allowed_count, _MAX_DEFAULT_BUDGET_FOR_LIMIT)) * (allowed_count < UNBOUNDED),
    )
    return min(spec.max_new_tokens, budget)


def _names_most_phrases(spec: ConstraintSpec, formula: CompiledFormula) -> bool:
    """Whether the prompt has a phrase of over half of the leaves that need any."""
    prompt = spec.context if spec.prompt is None else spec.prompt
    phrase_lists = [leaf.graph.phrases for leaf in formula.leaves if leaf.graph.phrases]
    return 2 * sum(bool(find_matches(phrases, prompt)) for phrases in phrase_lists) > len(
        phrase_lists
    )


def _build_initial_state(
    tables: Tables,
    specs: Sequence[ConstraintSpec],
    texts: ClosedTexts,
    plans: Plans,
    steering: SteeringParameters,
    errors: Sequence[str | None],
) -> ConstraintState:
    zeros = torch.zeros_like(texts.inputs)
    plan_tokens = tables.segment_tokens[plans.pointers]
    return ConstraintState(
        inputs=texts.inputs,
        tokens=zeros - 1,
        is_valid=texts.is_valid,
        is_satisfied=plans.costs == 0,
        is_finished=texts.is_valid.new_tensor(list(map(bool, errors))),
        is_forced=zeros.bool(),
        remaining_tokens=steering.token_budget,
        plan_cost=plans.costs,
        plan_pointer=plans.pointers,
        plan_token=torch.where(plans.pointers > 0, plan_tokens, tables.parameters.filler_token),
        dfa_states=texts.dfa_states,
        context=texts.context,
        pending_character=torch.zeros_like(texts.lengths),
        lengths=texts.lengths,
        string_states=zeros.new_zeros(len(zeros), 2),
        progress=plans.progress,
        counter_phase=plans.counter_phases,
        opening_level=zeros.new_tensor([get_opening_level(s.context.encode()) for s in specs]),
        phrase_pointers=zeros.new_zeros(len(zeros), tables.options.max_count_per_token),
        first_option=zeros,
        last_bias=zeros.float(),
        idle_count=zeros + 1,
        abandoned_count=zeros,
    )
