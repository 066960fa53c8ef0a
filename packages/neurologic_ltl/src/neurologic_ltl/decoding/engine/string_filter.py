"""Stop strings and ban strings, which match a text's bytes in every tokenization."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from neurologic_ltl.decoding.engine.state import drop_padding
from neurologic_ltl.decoding.engine.token_tables import MAX_TOKEN_SYMBOLS, TokenTables, pad_symbols
from neurologic_ltl.logic.matcher import Matcher
from neurologic_ltl.logic.matching import MatchMode, Pattern
from neurologic_ltl.logic.symbols import RESET


class StringFilter:
    """A DFA over bytes. Its last state is a sink, which a complete string leads to."""

    def __init__(self, strings: Sequence[str], tokens: TokenTables) -> None:
        self.tokens = tokens
        self.strings = [string.encode() for string in strings]
        matcher = Matcher(((Pattern(string), 0) for string in self.strings), MatchMode(True, True))
        sink = len(matcher.table)
        table = matcher.table[:, list(matcher.columns)]
        is_complete = matcher.has_match[:, matcher.columns[RESET[0]]]
        table = np.vstack([np.where(is_complete[table], sink, table), np.full(256, sink)])
        self._table = tokens.to_tensor(table.ravel() * 256)
        self._sink = sink * 256
        pieces = (tokens.vocabulary.pieces.get(token, b"") for token in range(tokens.size))
        self._pieces = [piece[:MAX_TOKEN_SYMBOLS] for piece in pieces]
        self._bytes = tokens.to_tensor(pad_symbols(self._pieces))
        all_tokens = torch.arange(tokens.size, device=tokens.device)
        self.contains_string = self.advance(torch.zeros_like(all_tokens), all_tokens)[1] > 0
        """[tokens]"""

    def advance(self, states: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next states, and the number of each token's bytes that completes a string.

        That number is 0 if none does. Otherwise the next state is the initial one.
        """
        trajectory = []
        for column in drop_padding(self._bytes[tokens]).T:
            states = self._table.index_select(0, states + column)
            trajectory.append(states)
        is_complete = states == self._sink
        lengths = (torch.stack(trajectory) != self._sink).sum(0) + 1
        return states * ~is_complete, lengths * is_complete

    @cached_property
    def may_complete(self) -> Tensor:
        """[tokens] Whether a token has the last byte of a string."""
        last_bytes = self._bytes.new_tensor([string[-1] for string in self.strings])
        return torch.isin(self._bytes, last_bytes).any(1)

    @cached_property
    def prefix_tokens(self) -> Tensor:
        """[tokens, bytes + 1] The token for each prefix that can end in a string, or else -1."""
        table = np.full((self.tokens.size, self._bytes.shape[1] + 1), -1)
        table[:, 0] = np.arange(len(table))
        last_bytes = {string[-1] for string in self.strings}
        for token in self.may_complete.nonzero().flatten().tolist():
            piece = self._pieces[token]
            table[token, len(piece)] = token
            for length in range(1, len(piece)):
                if piece[length - 1] in last_bytes:
                    prefix = self.tokens.encode_bytes(piece[:length]) or ()
                    table[token, length] = prefix[0] if len(prefix) == 1 else -1
        return self.tokens.to_tensor(table)
