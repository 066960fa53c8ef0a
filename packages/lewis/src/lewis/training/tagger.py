"""Stage 6: trains the tagger. One model serves all target styles."""

from dataclasses import replace

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lewis.config import CLASSIFIER
from lewis.edits.operations import Tag
from lewis.modeling.tagger import compute_tag_log_probs
from lewis.modeling.tokenization import encode_sentences
from lewis.training.extraction import read_pair_files
from lewis.training.run import Datasets, Run
from steertext_shared.io.files import Line
from steertext_shared.io.fingerprints import compute_fingerprint
from steertext_shared.models.features import TARGET, Features
from steertext_shared.training.trainer import FeatureDataset


def train_tagger(run: Run) -> None:
    splits = read_pair_files(run, "tags")

    def build_datasets(_: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Datasets:
        train_features, validation_features = (
            [_build_features(tokenizer, style_index, line) for style_index, line in lines]
            for lines in splits
        )
        return FeatureDataset.from_features(train_features), validation_features

    stage = run.recipe.tagger
    record = run.build_record("tagger", stage)
    if record.adapter and record.extends_classifier:
        classifier_metadata = run.read_finished_metadata(CLASSIFIER, "train-classifier")
        record = replace(record, made_from=compute_fingerprint(classifier_metadata))
    run.train_stage(
        "tagger", record, stage, build_datasets, inputs=splits.texts, loss_fn=_compute_losses
    )


def _build_features(tokenizer: PreTrainedTokenizerBase, style_index: int, line: Line) -> Features:
    """Only the start token and each word's last token contribute to the loss."""
    row = line.parse_json()
    try:
        words = tuple(row["source"].split())
        labels = [style_index * len(Tag) + Tag(int(label)) for label in row["label"].split()]
    except KeyError, AttributeError, TypeError, ValueError:
        raise line.build_error(
            'expected a "source", and a "label" of numbers from 0 to 3'
        ) from None
    encoded = encode_sentences(tokenizer, [words])[0]
    if len(labels) != len(encoded.token_ids):
        raise line.build_error(
            f"{len(labels)} labels for {len(encoded.token_ids)} tokens; "
            "the tagger needs the same tokenizer as the classifier"
        )
    tag_positions = set(encoded.get_tag_positions(len(words)))
    return {
        "input_ids": encoded.token_ids,
        "attention_mask": [1] * len(labels),
        "labels": labels,
        "parts": [TARGET * (position in tag_positions) for position in range(len(labels))],
    }


def _compute_losses(model: PreTrainedModel, batch: dict[str, Tensor]) -> Tensor:
    """Return each tag's negative log-probability, [batch, tokens], and 0 where there is none."""
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    log_probs = compute_tag_log_probs(logits).flatten(2).gather(2, batch["labels"][:, :, None])
    return -log_probs[:, :, 0] * (batch["parts"] > 0)
