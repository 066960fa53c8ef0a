"""The style classifier, which also provides the attention weights that select style words."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import overload

import torch
from transformers.modeling_outputs import SequenceClassifierOutput

from lewis.config import CLASSIFIER, STARTER
from lewis.edits.words import Sentence, Words, split_long_sentence, split_sentences
from lewis.modeling.serialization import LoadedModel, load_model, resolve_run_directory
from lewis.modeling.tokenization import encode_sentences
from steertext_shared.hardware.devices import DeviceConfig, resolve_device
from steertext_shared.hardware.process_state import preserve_random_state
from steertext_shared.models.encoder import Encoder

StyleProbabilities = dict[str, float]


class Classifier:
    def __init__(self, loaded: LoadedModel, device_config: DeviceConfig) -> None:
        loaded.model.set_attn_implementation("eager")  # the others return no attention weights
        self.encoder = Encoder(loaded.model, loaded.tokenizer, device_config)
        self.styles = loaded.record.styles
        self.lowercase = loaded.record.lowercase
        self.language = loaded.record.lang

    @classmethod
    @preserve_random_state()  # a new head is initialized before its weights are loaded
    def from_pretrained(
        cls, name: str | Path = STARTER, *, device: str = "auto", precision: str = "auto"
    ) -> Classifier:
        """`name` is `starter`, or a run's directory or hub name."""
        device_config = resolve_device(device, precision)
        directory = resolve_run_directory(name) / CLASSIFIER
        return cls(load_model(directory, "classifier", device_config.dtype), device_config)

    def split_sentences(self, text: str) -> list[Sentence]:
        """Split `text` into model inputs, with the language and case of the training corpus."""
        sentences = split_sentences(text, lowercase=self.lowercase, language=self.language)
        return [part for sentence in sentences for part in split_long_sentence(sentence)]

    @overload
    def classify(self, texts: str) -> StyleProbabilities: ...  # type: ignore[overload-overlap]

    @overload
    def classify(self, texts: Sequence[str]) -> list[StyleProbabilities]: ...

    def classify(self, texts: str | Sequence[str]) -> StyleProbabilities | list[StyleProbabilities]:
        """Return each style's mean probability over the sentences of a text, or of each text."""
        if isinstance(texts, str):
            return self.classify([texts])[0]
        groups = [[words for _, words in self.split_sentences(text)] or [()] for text in texts]
        predictions = iter(self.predict_styles([words for group in groups for words in group]))
        return [
            {style: sum(row[style] for row in rows) / len(rows) for style in self.styles}
            for rows in (list(islice(predictions, len(group))) for group in groups)
        ]

    def predict_styles(self, sentences: Sequence[Words]) -> list[StyleProbabilities]:
        rows = [token_ids for token_ids, _ in encode_sentences(self.encoder.tokenizer, sentences)]
        return [
            dict(zip(self.styles, probabilities.tolist(), strict=True))
            for probabilities in self.encoder.predict_probabilities(rows)
        ]

    def compute_attention(self, sentences: Sequence[Words]) -> list[list[list[float]]]:
        """Return [sentences, layers, words]: the start token's attention to each word.

        A word's value is the maximum over the heads and over the word's tokens.
        """

        def pool_heads(output: SequenceClassifierOutput) -> torch.Tensor:
            return torch.stack([layer[:, :, 0].amax(1) for layer in output.attentions], 1).cpu()

        encoded = encode_sentences(self.encoder.tokenizer, sentences)
        rows = [token_ids for token_ids, _ in encoded]
        outputs = self.encoder.map_outputs(rows, pool_heads, output_attentions=True)
        attention = []
        for words, (_, word_numbers), by_token in zip(sentences, encoded, outputs, strict=True):
            index = torch.tensor(word_numbers).expand(len(by_token), -1)
            by_word = torch.zeros(len(by_token), len(words) + 1)
            by_word.scatter_reduce_(1, index, by_token[:, : len(word_numbers)].float(), "amax")
            attention.append(by_word[:, 1:].tolist())
        return attention
