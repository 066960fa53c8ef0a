import pytest
import torch

from steertext_shared.decoding.processors import ProcessorBatch, Processors, SearchInput
from steertext_shared.errors import InputError
from tiny_models import build_tiny_tokenizer

INPUTS = [SearchInput(0, [7]), SearchInput(1, [8, 9])]


def build_batch(processor):
    return ProcessorBatch(Processors(processor, build_tiny_tokenizer(), 2), INPUTS, 2, width=2)


def test_every_input_keeps_its_rows_after_it_finishes():
    calls = []

    def add_row_index(input_ids, scores):
        calls.append(input_ids.tolist())
        return scores + torch.arange(4)[:, None]

    batch = build_batch(add_row_index)
    steps = [([1, 1], [[], []]), ([1, 2], [[3], [4], [5]]), ([0, 1], [[5, 6]])]
    outputs = [
        batch.process_scores(counts, torch.tensor(ids, dtype=torch.long), torch.zeros(len(ids), 1))
        for counts, ids in steps
    ]
    assert calls == [
        [[0, 7], [0, 7], [8, 9], [8, 9]],
        [[0, 7, 3], [0, 7, 3], [8, 9, 4], [8, 9, 5]],
        [[0, 7, 3, 2], [0, 7, 3, 2], [8, 9, 5, 6], [8, 9, 5, 6]],
    ]
    assert [output.flatten().tolist() for output in outputs] == [[0, 2], [0, 2, 3], [2]]


def test_invalid_processors_and_scores_are_refused():
    with pytest.raises(InputError, match="list of LogitsProcessor"):
        build_batch("cat & dog")
    batch = build_batch([lambda _, scores: scores * torch.nan])
    with pytest.raises(InputError, match="NaN"):
        batch.process_scores([1, 1], torch.zeros(2, 0, dtype=torch.long), torch.zeros(2, 3))
