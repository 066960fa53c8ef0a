"""Peers of ILM: the starter's weights in a stock model, with the same token sequences as ours."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

import ilm
from harness.constants import SMOLLM
from harness.peers.stock_models import batch_by_length, compute_losses, load_model
from harness.timing import Row, RunConfig, Workload, get_texts
from steertext_shared.models.adapters import merge_adapter

STARTER_DIRECTORY = Path(ilm.__file__).with_name("starter")


@dataclass(frozen=True)
class CuedLayout:
    """ILM's `cued` layout for a text with one blank. The fields are a model's stored markers."""

    begin: list[int]
    blanks: dict[str, list[int]]
    start: list[int]
    end: int
    cue: int
    hint: int

    @classmethod
    def from_starter(cls) -> Self:
        metadata = json.loads((STARTER_DIRECTORY / "steertext.json").read_text(encoding="utf-8"))
        return cls(**metadata["settings"]["markers"])

    def build_prompt(self, left_ids: list[int], blank_type: str, right_ids: list[int]) -> list[int]:
        blank_ids = self.blanks[blank_type]
        prompt_ids = [*self.begin, *left_ids, *blank_ids, *right_ids, *self.start]
        if self.hint:
            prompt_ids += [*blank_ids, *right_ids[: self.hint], self.start[0]]
        return prompt_ids + left_ids[-self.cue :]

    def encode_example(
        self, tokenizer: PreTrainedTokenizerBase, row: Row
    ) -> tuple[list[int], list[int]]:
        """Return the prompt's and the answer's token ids, for a row with one masked span."""
        [(blank_type, offset, length)] = row["spans"]
        encoding = tokenizer(row["text"], add_special_tokens=False)
        start = encoding.char_to_token(offset)
        end = encoding.char_to_token(offset + length - 1) + 1
        token_ids = encoding.input_ids
        prompt_ids = self.build_prompt(token_ids[:start], blank_type, token_ids[end:])
        return prompt_ids, [*token_ids[start:end], self.end]


def load_starter(config: RunConfig) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    model, tokenizer = load_model(SMOLLM, config)
    merge_adapter(model, STARTER_DIRECTORY / "adapter_model.safetensors")
    return model, tokenizer


def load_fill_sampling(config: RunConfig) -> Workload:
    """Sample as many fills as `Infiller` does, without validating or ranking them."""
    model, tokenizer = load_starter(config)
    layout = CuedLayout.from_starter()
    sampling = ilm.InfillConfig()

    def encode_prompt(text: str) -> list[int]:
        left_ids, right_ids = tokenizer(text.split(" ___"), add_special_tokens=False).input_ids
        return layout.build_prompt(left_ids, "ngram", right_ids)

    def sample_fills(rows: list[Row]) -> list[str]:
        torch.manual_seed(0)
        outputs = []
        # `generate` repeats each prompt for each sample, so larger batches only add padding.
        batch_size = 4 if config.device == "cpu" else 80
        for batch in batch_by_length(map(encode_prompt, get_texts(rows)), batch_size):
            token_ids = model.generate(
                **tokenizer.pad({"input_ids": batch}, return_tensors="pt").to(model.device),
                do_sample=True,
                num_return_sequences=sampling.samples,
                temperature=sampling.temperature,
                top_k=40,
                max_new_tokens=64,
                eos_token_id=layout.end,
                pad_token_id=layout.end,
            )
            outputs += tokenizer.batch_decode(token_ids)
        return outputs

    return sample_fills


def load_loss_scoring(config: RunConfig) -> Workload:
    model, tokenizer = load_starter(config)
    layout = CuedLayout.from_starter()

    def score_examples(rows: list[Row]) -> list[float]:
        examples = (layout.encode_example(tokenizer, row) for row in rows)
        return compute_losses(
            model, [prompt_ids + answer_ids for prompt_ids, answer_ids in examples]
        )

    return score_examples
