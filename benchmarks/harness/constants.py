"""Models and settings that both sides of a comparison use."""

from dataclasses import dataclass

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
GPT2 = "openai-community/gpt2"
BART = "facebook/bart-base"
FLAN_T5 = "google/flan-t5-small"

TRANSLATION_TOKEN_COUNT = 16
"""Both sides generate exactly this many tokens, so a model's training cannot affect the time."""

TRANSLATION_LENGTHS = {
    "min_new_tokens": TRANSLATION_TOKEN_COUNT,
    "max_new_tokens": TRANSLATION_TOKEN_COUNT,
}

TRAINING_BATCH_SIZE = 8
LORA_RANK = 8
VALIDATION_COUNT = 4
"""The number of training rows that both sides also validate on."""


@dataclass(frozen=True)
class BeamShape:
    """A NeuroLogic comparison, in which both sides generate exactly `token_count` tokens."""

    beam_size: int
    token_count: int


DEFAULT_SHAPE = BeamShape(beam_size=5, token_count=24)
BATCH_SHAPE = BeamShape(beam_size=20, token_count=16)
