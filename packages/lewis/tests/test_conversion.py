"""The checkpoints and logits in `fairseq/` were written by fairseq itself."""

import json
import os
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoModelForSequenceClassification, AutoTokenizer

from lewis import InputError
from lewis.conversion import import_checkpoint

FIXTURE_DIRECTORY = Path(__file__).with_name("fairseq")
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
SOURCE, TARGET = "the soup was <mask> .", "the soup was bad ."

pytestmark = pytest.mark.download


@pytest.mark.parametrize("name", ["roberta", "roberta-2019", "roberta-omegaconf"])
def test_a_classifier_gives_fairseqs_logits(tmp_path, name):
    import_checkpoint(
        FIXTURE_DIRECTORY / f"{name}.pt",
        FIXTURE_DIRECTORY / "dict.txt",
        tmp_path,
        labels=["pos", "neg"],
    )
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    logits = model(**AutoTokenizer.from_pretrained(tmp_path)(SOURCE, return_tensors="pt")).logits
    torch.testing.assert_close(logits, torch.tensor(EXPECTED["roberta"]))
    assert model.config.id2label == {0: "pos", 1: "neg"}


def test_bart_gives_fairseqs_log_probabilities(tmp_path):
    import_checkpoint(FIXTURE_DIRECTORY / "bart.pt", FIXTURE_DIRECTORY / "dict.txt", tmp_path)
    model = AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    tokenizer, gpt2 = map(AutoTokenizer.from_pretrained, (tmp_path, "openai-community/gpt2"))
    logits = model(**tokenizer(SOURCE, text_target=TARGET, return_tensors="pt")).logits
    symbols = [
        line.split()[0] for line in (FIXTURE_DIRECTORY / "dict.txt").read_text().splitlines()
    ]
    names = [gpt2.convert_ids_to_tokens(int(s)) if s.isdigit() else s for s in symbols]
    rows = tokenizer.convert_tokens_to_ids(["<s>", "<pad>", "</s>", "<unk>", *names, "<mask>"])
    common = [i for i, row in enumerate(rows) if i == 3 or row != tokenizer.unk_token_id]
    actual = logits[..., [rows[i] for i in common]].log_softmax(-1)
    torch.testing.assert_close(actual, torch.tensor(EXPECTED["bart"])[..., common].log_softmax(-1))


def test_a_pickled_function_call_is_refused(tmp_path):
    class PickledCall:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    torch.save({"model": {}, "args": PickledCall()}, tmp_path / "call.pt")
    with pytest.raises(InputError, match="no code is run"):
        import_checkpoint(tmp_path / "call.pt", FIXTURE_DIRECTORY / "dict.txt", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["call.pt"]


def test_missing_labels_a_wrong_dictionary_and_a_used_output_are_refused(tmp_path):
    with pytest.raises(InputError, match="2 classes; name them with --labels"):
        import_checkpoint(
            FIXTURE_DIRECTORY / "roberta.pt", FIXTURE_DIRECTORY / "dict.txt", tmp_path / "out"
        )
    (tmp_path / "dict.txt").write_text("13 5\n")
    with pytest.raises(InputError, match="makes 5 tokens"):
        import_checkpoint(FIXTURE_DIRECTORY / "bart.pt", tmp_path / "dict.txt", tmp_path / "out")
    with pytest.raises(InputError, match="is in use"):
        import_checkpoint(FIXTURE_DIRECTORY / "bart.pt", FIXTURE_DIRECTORY / "dict.txt", tmp_path)
