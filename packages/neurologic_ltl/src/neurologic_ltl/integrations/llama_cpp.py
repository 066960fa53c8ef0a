"""A logits processor for llama-cpp-python."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NoReturn
from weakref import WeakKeyDictionary, proxy

import numpy as np
import torch
from llama_cpp import Llama, LogitsProcessorList

from neurologic_ltl.config import SearchConfig
from neurologic_ltl.integrations.call_stack import find_caller_locals
from neurologic_ltl.integrations.gguf_vocabulary import GgufVocabulary
from neurologic_ltl.integrations.request_pool import ConstraintRequest, RequestPool, ScoreRow
from neurologic_ltl.integrations.row_batch import DEFAULT_NGRAM_SIZE
from neurologic_ltl.logic.formula import UnsatisfiableError
from neurologic_ltl.logic.parser import parse_constraint
from steertext_shared.errors import InputError

_SLOT = 0
"""A `Llama` generates one text at a time."""
_METHODS_AFTER_SAMPLING = ("detokenize", "eval")
_CHAT_CRITERION_PREFIX = "Jinja2ChatFormatter."

_pools: WeakKeyDictionary[Llama, RequestPool] = WeakKeyDictionary()


class LlamaCppLogitsProcessor(LogitsProcessorList):
    """Pass it as `logits_processor` to `create_completion` or `create_chat_completion`.

    The token budget is that call's `max_tokens`. The keywords are those of `SearchConfig`.
    """

    def __init__(
        self,
        llama: Llama,
        constraint: object = None,
        *,
        pace: float | None = None,
        inflect: bool = False,
        case_sensitive: bool = False,
        banned: Sequence[str] = (),
        allowed: Sequence[str] | None = None,
        steering: bool = True,
        no_repeat_ngram_size: int = DEFAULT_NGRAM_SIZE,
    ) -> None:
        super().__init__([self._process_scores])
        self.formula = parse_constraint(constraint)
        self.config = SearchConfig(
            pace=pace,
            inflect=inflect,
            case_sensitive=case_sensitive,
            banned=banned,  # type: ignore[arg-type]  # `SearchConfig` converts it to a tuple
            allowed=allowed,  # type: ignore[arg-type]
            steering=steering,
            no_repeat_ngram_size=no_repeat_ngram_size,
        )
        self._llama = llama
        if llama not in _pools:
            _pools[llama] = RequestPool(GgufVocabulary(proxy(llama)))
        self._pool = _pools[llama]

    def extend(self, processors: Iterable[object]) -> NoReturn:
        """For `logit_bias`, llama-cpp-python calls this and then discards all processors."""
        raise InputError(
            "logit_bias, or a later processor, can disable the constraint; remove it, or call "
            "processor.insert(0, other)"
        )

    def _process_scores(self, input_ids: np.ndarray, scores: np.ndarray) -> np.ndarray:
        call = find_caller_locals("Llama._create_completion")
        try:
            if call is None:
                raise InputError(
                    "LlamaCppLogitsProcessor needs create_completion or create_chat_completion"
                )
            return self._constrain_scores(call, scores)
        except BaseException as error:  # including `KeyboardInterrupt`
            _defer_error(call["self"] if call else self._llama, error)
            return scores

    @torch.inference_mode()
    def _constrain_scores(self, call: dict[str, Any], scores: np.ndarray) -> np.ndarray:
        """`call` has the variables of `_create_completion`. `input_ids` would include drafts."""
        # llama-cpp-python counts a character's missing bytes as tokens. While this is positive, it
        # ignores `max_tokens`, and an end token drops that character from a stream.
        call["multibyte_fix"] = 0
        prompt = call["prompt_tokens"]
        output = call["completion_tokens"][not len(call["prompt"]) :]  # an empty prompt adds BOS
        if not output:
            self._pool.add_request(_SLOT, self._build_request(call))
        tensor = torch.from_numpy(scores.copy())[None]
        if not tensor.amax() < torch.inf:
            raise InputError("a logit is NaN or infinite; use another quantization of the model")
        row = ScoreRow(0, len(output), (output or prompt)[-1])
        errors = self._pool.constrain_scores(tensor, {_SLOT: [row]}, lambda _: prompt + output)
        if isinstance(error := errors.get(_SLOT), UnsatisfiableError):
            raise UnsatisfiableError(str(error).replace("max_new_tokens", "max_tokens"))
        if error:
            raise error
        return tensor[0].numpy()

    def _build_request(self, call: dict[str, Any]) -> ConstraintRequest:
        """Raise `InputError` if `call` could return a text that violates the formula."""
        if call["self"] is not self._llama:
            raise InputError("this processor is for another Llama object; construct a new one")
        if call["logits_processor"] is not self:  # in another list, `extend` would not be called
            raise InputError(
                "pass logits_processor=processor, not a list that contains it; "
                "to add another, call processor.insert(0, other)"
            )
        if self[-1] != self._process_scores:
            raise InputError("a later processor can override the constraint; put this one last")
        tokenizer = self._pool.vocabulary.tokenizer
        # A chat format adds its end tokens as stop strings, which ordinary tokens could spell.
        end_texts = [tokenizer.decode([token]) for token in tokenizer.end_tokens]
        criteria = [getattr(c, "__qualname__", "") for c in call["stopping_criteria"] or ()]
        is_refused = {
            "stop": any(text not in end_texts for text in call["stop"]),
            "stopping_criteria": any(not c.startswith(_CHAT_CRITERION_PREFIX) for c in criteria),
            "grammar, response_format or tool_choice": call["grammar"] is not None,
            # These two samplers compute NaN from a masked token.
            "typical_p": call["typical_p"] < 1,
            "mirostat_mode=1": call["mirostat_mode"] == 1,
        }
        if name := next(filter(is_refused.get, is_refused), None):
            raise InputError(f"{name} cannot be combined with a constraint; remove it")
        # `max_tokens` has been limited to the context window, and counts an empty prompt's BOS.
        budget = call["max_tokens"] - len(call["completion_tokens"])
        config = replace(self.config, ban=call["stop"])
        call["stop_sequences"].clear()  # a formula can override `ban`
        return ConstraintRequest(self.formula, config, budget, tokenizer.end_tokens)


def _defer_error(llama: Llama, error: BaseException) -> None:
    """Raise `error` from the method that receives the sampled token.

    A processor runs in a ctypes callback, whose exceptions are ignored: generation would continue
    without the constraint.
    """

    def raise_error(*args: object, **kwargs: object) -> NoReturn:
        for name in _METHODS_AFTER_SAMPLING:
            delattr(llama, name)
        raise error

    for name in _METHODS_AFTER_SAMPLING:
        setattr(llama, name, raise_error)
