"""The paper's input corruptions: masking for MLM, and noise for denoising auto-encoding."""

from collections.abc import Sequence
from random import Random

IGNORE_INDEX = -100


def mask_tokens(
    token_ids: Sequence[int], mask_id: int, vocab_size: int, rng: Random
) -> tuple[list[int], list[int]]:
    """Return MLM inputs and labels.

    15% of the tokens after the first are selected, and at least one. Of these, 80% become
    `mask_id` and 10% a random token. `DataCollatorForLanguageModeling` has the same rates, but it
    can select no token, and its different random draws would change every seeded or resumed run.
    """
    inputs = list(token_ids)
    labels = [IGNORE_INDEX] * len(token_ids)
    candidates = range(1, len(token_ids))
    for index in [index for index in candidates if rng.random() < 0.15] or [rng.choice(candidates)]:
        labels[index] = token_ids[index]
        if (sample := rng.random()) < 0.9:
            inputs[index] = mask_id if sample < 0.8 else rng.randrange(vocab_size)
    return inputs, labels


def add_noise(token_ids: Sequence[int], mask_id: int, rng: Random) -> list[int]:
    """Move each token by at most 2 positions, delete 10% of them, and mask 10% of the rest."""
    order = sorted(range(len(token_ids)), key=lambda index: index + rng.uniform(0, 3))
    remaining = [token_ids[index] for index in order if rng.random() >= 0.1]
    remaining = remaining or [rng.choice(token_ids)]
    return [mask_id if rng.random() < 0.1 else token for token in remaining]
