"""Generates one variant's texts, scores them under a second model, and saves them by batch."""

import json
import math
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched, groupby
from pathlib import Path
from typing import Any

import torch

from instructions.ifeval import BASE_TOKEN_BUDGET
from instructions.tasks import Row, read_json_lines
from neurologic_ltl import NeuroLogic, SearchConfig, parse
from neurologic_ltl.types import Request
from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.decoding.scoring import compute_log_probs
from steertext_shared.hardware.devices import resolve_device
from steertext_shared.io.outputs import write_text_atomically
from steertext_shared.metrics.perplexity import PerplexityScorer

Record = dict[str, Any]
"""One line of an output file: the text, what it was generated from, and its likelihood."""

_SCORING_WINDOW = 1000
_LONG_PROMPT_CHARACTERS = 1000


@dataclass
class Runner:
    """Loads each model on first use, so that a finished variant needs none."""

    model: str
    scoring_model: str
    device: str
    precision: str
    batch_size: int

    @cached_property
    def language_model(self) -> LanguageModel:
        return LanguageModel.from_pretrained(
            self.model, device=self.device, precision=self.precision
        )

    @cached_property
    def scorer(self) -> PerplexityScorer:
        return PerplexityScorer(self.scoring_model, resolve_device(self.device, "fp32"))

    def run_variant(
        self, rows: Sequence[Row], settings: dict[str, Any], path: Path | None, *, constrained: bool
    ) -> list[Record]:
        """Return a record for each row. One in `path` is reused if its inputs are unchanged."""
        shared_inputs = {
            "models": [self.model, self.scoring_model],
            "precision": self.precision,
            "settings": settings,
        }
        inputs = {
            row.key: shared_inputs
            | {"prompt": row.prompt, "token_budget": row.token_budget}
            | {"formula": row.formula if constrained else None}
            for row in rows
        }
        saved_records = read_json_lines(path) if path and path.exists() else []
        records = {record["key"]: record for record in saved_records}
        pending_rows = [r for r in rows if records.get(r.key, {}).get("inputs") != inputs[r.key]]
        generate_batch = generate_constrained if constrained else generate_unconstrained
        for batch in split_into_batches(pending_rows, self.batch_size):
            language_model = self.language_model
            start_time = time.perf_counter()
            outputs = generate_batch(language_model, batch, settings)
            seconds = time.perf_counter() - start_time
            print(f"{len(batch)} rows in {seconds:.0f} s", file=sys.stderr, flush=True)
            for row, output in zip(batch, outputs, strict=True):
                records[row.key] = (
                    {"key": row.key, **output, "seconds": seconds / len(batch)}
                    | self.score_text(output["text"])
                    | {"inputs": inputs[row.key]}
                )
            if path:
                lines = (json.dumps(records[key], ensure_ascii=False) for key in sorted(records))
                write_text_atomically(path, "".join(line + "\n" for line in lines))
        return [records[row.key] for row in rows]

    @torch.inference_mode()
    def score_text(self, text: str) -> Record:
        """Score `text` without its prompt, in windows that fit GPT-2's context."""
        tokens = self.scorer.tokenizer.encode(text.strip(), add_special_tokens=False, verbose=False)
        windows = [
            [self.scorer.start_token, *window]
            for window in batched(tokens, _SCORING_WINDOW, strict=False)
        ]
        nll = -sum(scores.sum().item() for scores in compute_log_probs(self.scorer.module, windows))
        return {"nll": nll, "scored_token_count": len(tokens)}


def split_into_batches(rows: Sequence[Row], batch_size: int) -> Iterator[tuple[Row, ...]]:
    """Long prompts and large budgets are kept apart, since a batch's cache fits its longest row."""

    def get_group(row: Row) -> tuple[bool, bool]:
        return row.token_budget > BASE_TOKEN_BUDGET, len(row.prompt) > _LONG_PROMPT_CHARACTERS

    sorted_rows = sorted(rows, key=lambda row: (get_group(row), len(row.prompt)))
    for _, group in groupby(sorted_rows, key=get_group):
        group_rows = list(group)
        batch_count = math.ceil(len(group_rows) / batch_size)
        yield from batched(group_rows, math.ceil(len(group_rows) / batch_count), strict=False)


def generate_constrained(
    language_model: LanguageModel, rows: Sequence[Row], settings: dict[str, Any]
) -> list[Record]:
    config = SearchConfig(**{"inflect": bool(rows[0].concepts)} | settings)
    requests = [
        Request(
            row.prompt,
            parse(row.formula),
            replace(config, max_new_tokens=row.token_budget),
            index=row.key,
        )
        for row in rows
    ]
    results = NeuroLogic(language_model).stream(requests, batch_size=len(rows))
    fields = ("text", "stop_reason", "forced", "extended", "error")
    return [
        {name: getattr(result, name) for name in fields} | {"token_count": len(result.tokens)}
        for result in results
    ]


@torch.inference_mode()
def generate_unconstrained(
    language_model: LanguageModel, rows: Sequence[Row], settings: dict[str, Any]
) -> list[Record]:
    """Top-k sampling on the shared decoding step, with one random generator for each row."""
    tokenizer = language_model.tokenizer
    conversations = [[{"role": "user", "content": row.prompt}] for row in rows]
    prompts = tokenizer.apply_chat_template(
        conversations, add_generation_prompt=True, return_dict=False
    )
    state = language_model.prefill(prompts)
    generators = [torch.Generator().manual_seed(settings["seed"] * 10_000 + r.key) for r in rows]
    outputs: list[list[int]] = [[] for _ in rows]
    active_indices = list(range(len(rows)))
    while active_indices:
        log_probs, candidates = (t.cpu() for t in state.log_probs.topk(settings["top_k"]))
        probabilities = (log_probs / settings["temperature"]).softmax(-1)
        parents = []
        for parent, index in enumerate(active_indices):
            rank = torch.multinomial(probabilities[parent], 1, generator=generators[index])
            token = int(candidates[parent, rank])
            outputs[index].append(token)
            has_budget = len(outputs[index]) < rows[index].token_budget
            if has_budget and token not in language_model.end_tokens:
                parents.append(parent)
        if active_indices := [active_indices[parent] for parent in parents]:
            state.advance(parents, [outputs[index][-1] for index in active_indices])
    return [
        {
            "text": tokenizer.decode(tokens, skip_special_tokens=True),
            "stop_reason": "end" if tokens[-1] in language_model.end_tokens else "length",
            "forced": False,
            "extended": False,
            "error": None,
            "token_count": len(tokens),
        }
        for tokens in outputs
    ]
