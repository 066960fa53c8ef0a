"""Token counts, and the decoding vocabulary of each language."""

from collections.abc import Mapping, Sequence
from itertools import batched, chain

import numpy as np

from xnlg.data.directory import DataDirectory
from xnlg.text.codec import Codec

# A language's vocabulary excludes a token that is this many times more frequent in another.
_FOREIGN_FREQUENCY_RATIO = 20
# Tokens rarer than one in this many are mostly parts of names, and are never excluded.
_RARE_TOKEN_INTERVAL = 20_000


def count_tokens(
    data: DataDirectory, codec: Codec, languages: Sequence[str]
) -> dict[str, np.ndarray]:
    """Return each language's token counts in the training data, with shape [vocab_size]."""
    counts = {language: np.zeros(codec.vocab_size, np.int64) for language in languages}
    for language in languages:
        for texts in batched(data.read_texts(language), 4096, strict=False):
            token_ids = np.fromiter(chain.from_iterable(codec.encode(texts, language)), np.int64)
            counts[language] += np.bincount(token_ids, minlength=codec.vocab_size)
    return counts


def build_decoding_vocabularies(counts: Mapping[str, np.ndarray]) -> dict[str, dict[int, int]]:
    """Return each language's counts by token id, most frequent first, without foreign tokens."""
    frequencies = {language: row / row.sum() for language, row in counts.items() if row.any()}
    max_frequency = np.max(list(frequencies.values()), 0) if frequencies else np.zeros(0)
    is_rare = max_frequency * _RARE_TOKEN_INTERVAL < 1
    vocabularies = {}
    for language, frequency in frequencies.items():
        row = counts[language] * ((frequency * _FOREIGN_FREQUENCY_RATIO > max_frequency) | is_rare)
        token_ids = np.argsort(-row, kind="stable")[: np.count_nonzero(row)]
        vocabularies[language] = dict(zip(token_ids.tolist(), row[token_ids].tolist(), strict=True))
    return vocabularies
