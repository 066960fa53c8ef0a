"""Splits validation data from training data."""

import random
from collections.abc import Callable, Iterable, Sequence

from steertext_shared.errors import InputError


def select_validation_keys(keys: Iterable[str], seed: int, item_name: str) -> set[str]:
    """Sample 5% of the unique `keys`, from 1 to 200. `item_name` is a plural, for the error."""
    unique_keys = sorted(set(keys))
    if len(unique_keys) < 2:
        raise InputError(f"training needs at least two different {item_name}, or validation data")
    return set(random.Random(seed).sample(unique_keys, min(200, max(1, len(unique_keys) // 20))))


def split_validation[Item](
    items: Sequence[Item], key: Callable[[Item], str], seed: int, item_name: str
) -> tuple[list[Item], list[Item]]:
    """Return the training and validation items. Those with the same `key` are in the same split."""
    validation_keys = select_validation_keys(map(key, items), seed, item_name)
    training_items = [item for item in items if key(item) not in validation_keys]
    return training_items, [item for item in items if key(item) in validation_keys]
