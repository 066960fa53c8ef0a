"""Causal models that fill blanks without training: by fill-in-the-middle tokens or instruction."""

from functools import cached_property

from transformers import PreTrainedTokenizerBase

from ilm.decoding.proposers.base import CausalProposer
from ilm.decoding.proposers.stock import ContextTokens, Prompt, StockProposer
from steertext_shared.errors import InputError

_FIM_TOKENS = (
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
)
_INSTRUCTION = (
    "Replace each ___ in this text with the missing words. Reply with the whole text.\n\n"
)
_TEXT_PLACEHOLDER = "{text}"


def find_fim_ids(tokenizer: PreTrainedTokenizerBase) -> list[int] | None:
    """Return the tokens that precede the left context, the right context and the fill."""
    vocabulary = tokenizer.get_vocab()
    for names in _FIM_TOKENS:
        if all(name in vocabulary for name in names):
            return [vocabulary[name] for name in names]
    return None


def render_instruction(tokenizer: PreTrainedTokenizerBase) -> str:
    messages = [{"role": "user", "content": _INSTRUCTION + _TEXT_PLACEHOLDER}]
    try:
        return str(
            tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
        )
    except Exception as error:  # a template can raise any exception
        raise InputError(f"the model's chat template failed ({error}); use another model") from None


class FimProposer(StockProposer, CausalProposer):
    description = "a fill-in-the-middle model"
    supports_processors = True

    @cached_property
    def _fim_ids(self) -> list[int]:
        return find_fim_ids(self.tokenizer) or []

    def build_prompt(self, tokens: ContextTokens) -> Prompt:
        prefix_id, suffix_id, middle_id = self._fim_ids
        token_ids = [prefix_id, *tokens.left, suffix_id, *tokens.right, middle_id]
        return Prompt(self.enclosing_ids[0] + token_ids, [self.model.end_tokens[0]])


class InstructionProposer(StockProposer, CausalProposer):
    """The reply starts with the left context. A fill ends where the right context begins."""

    description = "an instruction model"
    context_copy_count = 2

    @cached_property
    def _template_ids(self) -> list[list[int]]:
        parts = render_instruction(self.tokenizer).partition(_TEXT_PLACEHOLDER)[::2]
        return [self.tokenizer.encode(part, add_special_tokens=False) for part in parts]

    def get_placeholder_ids(self, index: int) -> list[int]:
        return self.encode_text(" ___")

    def build_prompt(self, tokens: ContextTokens) -> Prompt:
        leading_ids, trailing_ids = self._template_ids
        text_ids = tokens.left + self.get_placeholder_ids(0) + tokens.right
        token_ids = leading_ids + text_ids + trailing_ids + tokens.left
        end_id = self.tokenizer.eos_token_id
        return Prompt(token_ids, tokens.following or [end_id])
