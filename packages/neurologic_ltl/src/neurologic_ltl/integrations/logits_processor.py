"""A `LogitsProcessor` that enforces a formula, for sampling."""

from collections.abc import Sequence
from functools import lru_cache, partial

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, PreTrainedTokenizerBase
from transformers.generation import GenerationMode

from neurologic_ltl.config import SearchConfig
from neurologic_ltl.decoding.engine import CompiledConstraints, ConstraintCompiler, ConstraintSpec
from neurologic_ltl.decoding.engine.constraints import DEFAULT_CANDIDATE_COUNT
from neurologic_ltl.integrations.bound_constraint import BoundConstraint
from neurologic_ltl.integrations.generate_call import GenerateCall, find_generate_call
from neurologic_ltl.integrations.row_batch import DEFAULT_NGRAM_SIZE
from neurologic_ltl.integrations.score_driver import ScoreDriver
from neurologic_ltl.logic.clauses import Leaf, iterate_conditions
from neurologic_ltl.logic.formula import UnsatisfiableError
from neurologic_ltl.logic.parser import parse_row_constraints
from neurologic_ltl.modeling import SearchVocabulary
from steertext_shared.errors import InputError, check_range
from steertext_shared.hardware.numerics import create_overflow_error

SAMPLING_PROCESSORS = (
    transformers.EpsilonLogitsWarper,
    transformers.EtaLogitsWarper,
    transformers.LogitNormalization,
    transformers.MinPLogitsWarper,
    transformers.TemperatureLogitsWarper,
    transformers.TopHLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.TypicalLogitsWarper,
)
"""These keep at least one allowed token, and never allow a token whose score is -inf."""


class NeuroLogicLogitsProcessor(LogitsProcessor):
    """Allows only tokens after which the formula is satisfiable within `max_new_tokens`.

    `generate` must have the same `max_new_tokens`. `end_tokens` defaults to its `eos_token_id`,
    or to the tokenizer's in another decoding loop. Besides the tokens that advance a required
    phrase, only the `candidates` likeliest are allowed; `None` checks the whole vocabulary, which
    is slow. The other arguments are those of `SearchConfig`.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        constraint: object = None,
        *,
        max_new_tokens: int,
        constraints: Sequence[object] | None = None,
        end_tokens: Sequence[int] | None = None,
        pace: float | None = None,
        candidates: int | None = DEFAULT_CANDIDATE_COUNT,
        inflect: bool = False,
        case_sensitive: bool = False,
        banned: Sequence[str] = (),
        allowed: Sequence[str] | None = None,
        steering: bool = True,
        no_repeat_ngram_size: int = DEFAULT_NGRAM_SIZE,
    ) -> None:
        check_range("max_new_tokens", max_new_tokens, 1)
        check_range("candidates", candidates, 1)
        self.max_new_tokens = max_new_tokens
        self.top_k = candidates
        self.config = SearchConfig(
            max_new_tokens=max_new_tokens,
            pace=pace,
            inflect=inflect,
            case_sensitive=case_sensitive,
            banned=banned,  # type: ignore[arg-type]  # `SearchConfig` converts it to a tuple
            allowed=allowed,  # type: ignore[arg-type]
            steering=steering,
            no_repeat_ngram_size=no_repeat_ngram_size,
        )
        self.formulas = parse_row_constraints(constraint, constraints, len(constraints or [None]))
        self.vocabulary = SearchVocabulary(tokenizer)
        self.end_tokens = list(end_tokens or {tokenizer.eos_token_id} - {None})
        self._explicit_end_tokens = set(end_tokens or ())
        self._has_row_constraints = constraints is not None
        self._get_compiler = lru_cache(4)(partial(ConstraintCompiler, self.vocabulary))
        self._generation_config: GenerationConfig | None = None
        """Identifies the `generate` call of the previous step."""
        self._driver: ScoreDriver | None = None
        self._has_overflow = torch.tensor(False)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        call = find_generate_call()
        try:
            driver = self._advance_driver(call, input_ids)
            driver = driver or self._start_driver(call, input_ids, scores)
            return self._constrain_scores(call, driver, scores)
        except InputError, UnsatisfiableError:
            self._driver = None
            if call:
                call.end_stream()
            raise

    def bind_inputs(self, tokenizer: PreTrainedTokenizerBase, input_count: int) -> BoundConstraint:
        """Called by the other packages' decoding loops; see the shared `TextConstraint`."""
        formulas = self.formulas if self._has_row_constraints else self.formulas * input_count
        return BoundConstraint(
            tokenizer,
            input_count,
            formulas,
            self.config,
            self.top_k,
            self.vocabulary,
            self._get_compiler,
        )

    def _validate_call(self, call: GenerateCall, input_ids: Tensor) -> None:
        """Raise `InputError` if `call` could return a text that violates its formula."""
        mode = call.generation_config.get_generation_mode(call.assistant_model)
        if mode == GenerationMode.ASSISTED_GENERATION:
            raise InputError(
                "NeuroLogicLogitsProcessor does not support assisted generation; remove "
                "assistant_model, prompt_lookup_num_tokens, assistant_early_exit and use_mtp"
            )
        if (max_new_tokens := call.max_length - input_ids.shape[1]) != self.max_new_tokens:
            raise InputError(
                f"NeuroLogicLogitsProcessor has max_new_tokens={self.max_new_tokens}, and generate "
                f"stops after {max_new_tokens} new tokens; pass the same max_new_tokens to both"
            )
        if self._explicit_end_tokens not in (set(), set(call.eos_token_ids)):
            raise InputError(
                f"end_tokens={sorted(self._explicit_end_tokens)} differs from generate's "
                f"eos_token_id={call.eos_token_ids}; remove end_tokens"
            )
        prompt_count = len(input_ids) // call.rows_per_prompt
        if self._has_row_constraints and prompt_count != len(self.formulas):
            raise InputError(
                f"constraints has {len(self.formulas)} formulas for {prompt_count} prompts; "
                "pass one for each prompt"
            )
        if self in call.logits_processor:
            for processor in call.logits_processor[call.logits_processor.index(self) + 1 :]:
                if not isinstance(processor, SAMPLING_PROCESSORS):
                    raise InputError(
                        f"{type(processor).__name__} can override the constraint; "
                        "put NeuroLogicLogitsProcessor last in logits_processor, and only once"
                    )

    def _start_driver(
        self, call: GenerateCall | None, input_ids: Tensor, scores: Tensor
    ) -> ScoreDriver:
        if call:
            self._validate_call(call, input_ids)
            self.end_tokens = call.eos_token_ids or self.end_tokens
        if len(input_ids) % len(self.formulas):
            raise InputError(
                f"{len(input_ids)} rows are not a multiple of {len(self.formulas)} constraints"
            )
        # For an encoder-decoder, `contexts` are the decoder's tokens and `prompts` the encoder's.
        contexts = input_ids[:: call.rows_per_prompt if call else 1].tolist()
        prompts = (call and call.get_prompts()) or contexts
        decode = self.vocabulary.decode
        specs = [
            ConstraintSpec(
                self.formulas[index * len(self.formulas) // len(contexts)],
                self.max_new_tokens,
                decode(context) if self.vocabulary.is_continued(context) else "",
                decode(prompts[index]),
            )
            for index, context in enumerate(contexts)
        ]
        compiler = self._get_compiler(tuple(self.end_tokens))
        driver = ScoreDriver(compiler, specs, self.config, input_ids, scores)
        if call and (names := call.early_stopping_names) and _requires_text(driver.constraints):
            raise InputError(
                f"{names[0]} can end a text before it satisfies the formula; "
                "remove it, or use NeuroLogicSearch(stop=...)"
            )
        self._generation_config = call.generation_config if call else None
        self._has_overflow = torch.zeros((), dtype=torch.bool, device=scores.device)
        self._driver = driver
        return driver

    def _advance_driver(self, call: GenerateCall | None, input_ids: Tensor) -> ScoreDriver | None:
        """Return `None` if `input_ids` start new texts.

        Outside `generate`, they do unless they extend the previous rows, and one is unfinished.
        """
        driver = self._driver
        if not driver or (call and call.generation_config) is not self._generation_config:
            return None
        if call:
            parents = torch.arange(len(input_ids), device=input_ids.device)
            if call.generation_config.num_beams > 1:
                parents, _ = driver.find_parents(input_ids, len(input_ids) // call.rows_per_prompt)
            driver.append_tokens(input_ids, parents)
            return driver
        if (
            input_ids.shape[1] != driver.input_ids.shape[1] + 1
            or len(input_ids) % len(self.formulas)
            or driver.step + 1 == self.max_new_tokens
        ):
            return None
        parents, has_parent = driver.find_parents(input_ids, len(self.formulas))
        if not has_parent.all():
            return None
        driver.append_tokens(input_ids, parents)
        return None if driver.batch.state.is_finished.all() else driver

    def _constrain_scores(
        self, call: GenerateCall | None, driver: ScoreDriver, scores: Tensor
    ) -> Tensor:
        """Reading the overflow flag is a transfer, so inside `generate` it waits for the last step.

        While the flag is set, the end tokens are suppressed, so that this step is reached.
        """
        self._has_overflow = self._has_overflow | ~(scores.amax() < torch.inf)
        is_deferred = (
            call is not None
            and call.streamer is None
            and not call.early_stopping_names
            and 0 < driver.step < self.max_new_tokens - 1
        )
        if not is_deferred and self._has_overflow:
            raise create_overflow_error("a logit")
        output = driver.constrain_scores(scores, self.top_k or scores.shape[1])
        overflow_scores = torch.where(driver.is_end_token, -torch.inf, 0.0).to(output)
        return torch.where(self._has_overflow, overflow_scores, output)


def _requires_text(constraints: CompiledConstraints) -> bool:
    """Whether a formula has a condition that a text can violate by ending too early."""
    for formula in constraints.tables.formulas:
        for condition in iterate_conditions(formula.clause):
            if condition.role == "allow" if isinstance(condition, Leaf) else condition.low > 0:
                return True
        for leaf in formula.leaves:
            rest_states = zip(leaf.graph.is_accepting, leaf.graph.unmet_counts, strict=True)
            if any(not is_accepting and count < torch.inf for is_accepting, count in rest_states):
                return True
    return not constraints.initial_state.is_satisfied.all()
