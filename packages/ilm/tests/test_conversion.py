"""Conversion of synthetic files in the authors' published format."""

import json
import pickle
from collections import Counter

import pytest
import torch

from ilm import Example, Infiller, InputError, Span
from ilm.conversion import import_checkpoint
from ilm.data.pickles import read_pickled_examples
from ilm.mask.custom import MaskPunctuationType
from ilm.mask.hierarchical import MaskHierarchicalType
from ilm.modeling.layout import Role
from tiny_models import build_tiny_model


class FileCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def write_checkpoint(directory, tokenizer, added_token_count=7):
    model = build_tiny_model("gpt2", len(tokenizer) + added_token_count)
    legacy = {"transformer.h.0.attn.bias": torch.ones(1), "transformer.h.0.attn.masked_bias": 0}
    path = directory / "pytorch_model.bin"
    torch.save(model.state_dict() | legacy, path, _use_new_zipfile_serialization=False)
    shape = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_ctx": 1024, "vocab_size": 50257}
    (directory / "config.json").write_text(json.dumps(shape))
    tokenizer.save_pretrained(directory / "tokenizer")
    return model, {"tokenizer": str(directory / "tokenizer")}


def test_imported_checkpoint_has_same_logits(tmp_path, tokenizer):
    model, options = write_checkpoint(tmp_path, tokenizer)
    import_checkpoint(tmp_path, tmp_path / "out", **options)
    infiller = Infiller.from_pretrained(tmp_path / "out", device="cpu")
    tokens, roles = infiller.layout.encode_example(Example("The cat", (Span(4, 3, "word"),)))
    markers = [
        t - len(tokenizer) for t, r in zip(tokens, roles, strict=True) if r in (0, Role.SPAN_END)
    ]
    assert markers == [6, 0, 1]
    with torch.inference_mode():
        actual = infiller.model.module(torch.tensor([tokens])).logits
        expected = model(torch.tensor([tokens])).logits
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert "<|" not in infiller.infill("The ___ sat.").text
    with pytest.raises(InputError, match="finished run"):
        import_checkpoint(tmp_path, tmp_path / "out", **options)


def test_blank_types_are_read_from_checkpoint(tmp_path, tokenizer):
    _, options = write_checkpoint(tmp_path, tokenizer, added_token_count=3)
    with pytest.raises(InputError, match="additional_ids_to_tokens"):
        import_checkpoint(tmp_path, tmp_path / "out", **options)
    names = ["<|startofinfill|>", "<|endofinfill|>", "<|infill_proper_noun|>"]
    table = dict(enumerate(names, len(tokenizer)))
    (tmp_path / "additional_ids_to_tokens.pkl").write_bytes(pickle.dumps(table))
    import_checkpoint(tmp_path, tmp_path / "out", **options)
    infiller = Infiller.from_pretrained(tmp_path / "out", device="cpu")
    assert infiller.infill("Ask [proper_noun].").fills[0].type == "proper_noun"
    with pytest.raises(InputError, match=r"not trained on \[word\]"):
        infiller.infill("Ask [word].")


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_examples_are_sorted_and_counted(tmp_path, protocol):
    word = MaskHierarchicalType.WORD
    other = MaskPunctuationType.OTHER
    documents = [("a, b", [[(word, 3, 1), (other, 1, 1)], [], [(word, 3, 5)]])]
    (path := tmp_path / "a.pkl").write_bytes(pickle.dumps(documents, protocol))
    skip_counts = Counter()
    spans = [example.spans for example in read_pickled_examples(path, skip_counts)]
    assert spans == [(Span(1, 1, "other"), Span(3, 1, "word")), ()]
    assert skip_counts.total() == 1


@pytest.mark.parametrize("types", [(), ("custom",)])
def test_pickled_code_is_not_executed(tmp_path, tokenizer, types):
    _, options = write_checkpoint(tmp_path, tokenizer)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(FileCreator(tmp_path / "ran")))
    torch.save({"w": FileCreator(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError):
        list(read_pickled_examples(tmp_path / "a.pkl", Counter(), types))
    with pytest.raises(InputError, match="not a plain GPT-2"):
        import_checkpoint(tmp_path, tmp_path / "out", **options)
    assert not (tmp_path / "ran").exists()
