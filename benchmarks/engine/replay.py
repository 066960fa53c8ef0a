"""A decoder state that replays a real model's log-probabilities, so that no model runs."""

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

_MODEL = "distilbert/distilgpt2"
_TEXT_TOKEN_COUNT = 1024


@torch.inference_mode()
def write_replay_table(text: str, path: Path) -> None:
    """Save the model's row after the last occurrence of each token of `text`.

    Any other token gets the row of a token that occurs once, which is usually a content word.
    """
    tokenizer = AutoTokenizer.from_pretrained(_MODEL)
    model = AutoModelForCausalLM.from_pretrained(_MODEL)
    token_ids = torch.tensor(tokenizer.encode(text, truncation=True, max_length=_TEXT_TOKEN_COUNT))
    last_positions = {token: position for position, token in enumerate(token_ids.tolist())}
    tokens, counts = token_ids.unique(return_counts=True)
    positions = torch.tensor([last_positions[token] for token in tokens.tolist()])
    log_probs = model(token_ids[None], logits_to_keep=positions).logits[0].log_softmax(1)
    rare_rows = (counts == 1).nonzero()[:, 0]
    token_rows = rare_rows[torch.arange(log_probs.shape[1]) % len(rare_rows)]
    token_rows[tokens] = torch.arange(len(tokens))
    torch.save((log_probs, token_rows), path)


class ReplayState:
    """A row's log-probabilities depend only on its last token."""

    def __init__(self, table_path: Path) -> None:
        self.table, self.token_rows = torch.load(table_path)
        self.normalizer = SimpleNamespace(has_overflow=torch.tensor(False))
        self.log_probs = torch.empty(0)

    def prefill(self, prompts: Sequence[Sequence[int]]) -> ReplayState:
        self.advance((), [prompt[-1] for prompt in prompts])
        return self

    def advance(self, parents: Sequence[int], tokens: Sequence[int]) -> None:
        rows = self.token_rows[torch.tensor(tokens)]
        self.log_probs = torch.index_select(self.table, 0, rows, out=self.log_probs.resize_(0))

    def check_overflow(self) -> None:
        """The table is finite, so there is nothing to raise."""
