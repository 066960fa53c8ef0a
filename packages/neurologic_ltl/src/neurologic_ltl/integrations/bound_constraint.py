"""`NeuroLogicLogitsProcessor` inside the other packages' decoding loops."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from neurologic_ltl.config import SearchConfig
from neurologic_ltl.decoding.engine import ConstraintCompiler, ConstraintSpec
from neurologic_ltl.decoding.engine.compiler import get_match_rules
from neurologic_ltl.integrations.score_driver import ScoreDriver
from neurologic_ltl.logic.clauses import accepts_text, compile_clauses
from neurologic_ltl.logic.formula import Formula
from neurologic_ltl.modeling import SearchVocabulary
from steertext_shared.decoding.processors import ProcessorFn, SearchInput, TextConstraint
from steertext_shared.errors import InputError


class BoundConstraint(TextConstraint):
    """A formula for each input of one call, however that call batches them."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        input_count: int,
        formulas: Sequence[Formula],
        config: SearchConfig,
        top_k: int | None,
        vocabulary: SearchVocabulary,
        get_compiler: Callable[[tuple[int, ...]], ConstraintCompiler],
    ) -> None:
        """`tokenizer` is the model's. `get_compiler` takes the end tokens."""
        if len(formulas) != input_count:
            raise InputError(
                f"constraints has {len(formulas)} formulas for {input_count} inputs; "
                "pass one for each input"
            )
        if (
            tokenizer is not vocabulary.tokenizer
            and tokenizer.get_vocab() != vocabulary.tokenizer.get_vocab()
        ):
            raise InputError(
                "NeuroLogicLogitsProcessor has a different tokenizer than the model; "
                "construct it with the `tokenizer` attribute of the object that you call"
            )
        assert config.max_new_tokens is not None
        self.max_new_tokens = config.max_new_tokens
        self.vocabulary = vocabulary
        self._formulas = formulas
        self._config = config
        self._top_k = top_k
        self._get_compiler = get_compiler
        rules = get_match_rules(config)
        self._clauses = {formula: compile_clauses(formula, rules) for formula in set(formulas)}

    def accepts_text(self, input_index: int, text: str) -> bool:
        return accepts_text(self._clauses[self._formulas[input_index]], text)

    def start_batch(self, inputs: Sequence[SearchInput], end_token: int) -> ProcessorFn:
        specs = [
            ConstraintSpec(self._formulas[item.input_index], self.max_new_tokens, item.context, "")
            for item in inputs
        ]
        driver: ScoreDriver | None = None

        def constrain_scores(input_ids: Tensor, scores: Tensor) -> Tensor:
            nonlocal driver
            if driver is None:
                compiler = self._select_compiler(end_token, scores.shape[1])
                driver = ScoreDriver(compiler, specs, self._config, input_ids, scores)
            elif driver.step + 1 < self.max_new_tokens:
                driver.append_tokens(input_ids, driver.find_parents(input_ids, len(specs))[0])
            else:  # ILM and LEWIS have their own token limits, which can be higher
                return scores.masked_fill(~driver.is_end_token, -torch.inf)
            return driver.constrain_scores(scores, self._top_k or scores.shape[1])

        return constrain_scores

    def _select_compiler(self, end_token: int, logit_count: int) -> ConstraintCompiler:
        """A plan must not use a token that the model has no logit for."""
        tokenizer = self.vocabulary.tokenizer
        if max(self.vocabulary.pieces) < logit_count:
            return self._get_compiler((end_token,))
        return ConstraintCompiler(SearchVocabulary(tokenizer, logit_count), [end_token])
