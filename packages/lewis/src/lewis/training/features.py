"""Builds the training features of the BART models."""

import random

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lewis.edits.words import Words
from lewis.modeling.tokenization import Seq2SeqInput, encode_prompts, encode_sentences
from steertext_shared.models.features import Features, build_pair_features


def build_seq2seq_features(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: Seq2SeqInput, target: Words
) -> Features:
    target_ids = encode_sentences(tokenizer, [target])[0].token_ids
    return build_pair_features(model, encode_prompts(tokenizer, [prompt])[0], target_ids)


def create_example_rng(seed: int, epoch: int, index: int) -> random.Random:
    """An example's noise depends only on these arguments, so a resumed run reproduces it."""
    return random.Random(f"{seed} {epoch} {index}")
