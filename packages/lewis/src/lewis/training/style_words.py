"""Uses the trained classifier to find a sentence's style words and to filter sentences."""

from collections.abc import Sequence
from functools import cached_property
from itertools import compress

from lewis.config import CLASSIFIER
from lewis.edits.masking import WordCounts, build_mask_templates, mask_words, select_style_words
from lewis.edits.words import Words
from lewis.modeling.classifier import Classifier
from lewis.modeling.serialization import load_model
from lewis.training.run import Run
from steertext_shared.errors import InputError

_LAYER_SELECTION_SENTENCES = 128  # per style


class StyleWordDetector:
    def __init__(self, run: Run) -> None:
        loaded = load_model(run.directory / CLASSIFIER, "classifier", run.device_config.dtype)
        self.classifier = Classifier(loaded, run.device_config)
        self.config = run.recipe.synthesis
        self.corpus = run.corpus
        self.layer = self.config.layer
        layer_count = loaded.model.config.num_hidden_layers
        if self.layer >= layer_count:
            raise InputError(f"the classifier has layers 0 to {layer_count - 1}, not {self.layer}")
        if self.layer < 0:
            scores = self._score_layers(layer_count)
            summary = " ".join(f"{score:.2f}" for score in scores)
            run.log(f"source style probability after masking, by layer: {summary}")
            self.layer = scores.index(min(scores))

    @cached_property
    def word_counts(self) -> WordCounts:
        return WordCounts(self.corpus.train)

    def _score_layers(self, layer_count: int) -> list[float]:
        """Return the source style's mean probability after masking by each layer's attention."""
        samples = [
            (style, words)
            for style, sentences in self.corpus.validation.items()
            for words in sentences[:_LAYER_SELECTION_SENTENCES]
        ]
        attention = self.classifier.compute_attention([words for _, words in samples])
        scores = []
        for layer in range(layer_count):
            templates = [
                mask_words(words, self._select_words(words, weights[layer]))
                for (_, words), weights in zip(samples, attention, strict=True)
            ]
            predictions = zip(samples, self.classifier.predict_styles(templates), strict=True)
            scores.append(sum(row[style] for (style, _), row in predictions) / len(samples))
        return scores

    def _select_words(self, words: Words, attention: Sequence[float]) -> list[int]:
        return select_style_words(words, attention, include_punctuation=not self.config.minimal)

    def _compute_attention(self, sentences: Sequence[Words]) -> list[list[float]]:
        return [weights[self.layer] for weights in self.classifier.compute_attention(sentences)]

    def find_style_words(self, sentences: Sequence[Words]) -> list[list[int]]:
        """Return the indices of each sentence's style words, in descending order of attention."""
        attention = self._compute_attention(sentences)
        return list(map(self._select_words, sentences, attention, strict=True))

    def build_templates(self, sentences: Sequence[Words], style: str) -> list[list[Words]]:
        """Return each sentence's templates, in the order in which to try them."""
        if not self.config.minimal:
            templates = map(mask_words, sentences, self.find_style_words(sentences), strict=True)
            return [[template] for template in templates]
        return [
            build_mask_templates(
                words, attention, [self.word_counts.compute_salience(word, style) for word in words]
            )
            for words, attention in zip(sentences, self._compute_attention(sentences), strict=True)
        ]

    def match_style(self, sentences: Sequence[Words], style: str) -> list[bool]:
        """For each sentence, whether `style` is the argmax and reaches `config.confidence`."""
        return [
            probabilities[style] >= max(self.config.confidence, *probabilities.values())
            for probabilities in self.classifier.predict_styles(sentences)
        ]

    def filter_sentences(self, sentences: Sequence[Words], style: str) -> list[Words]:
        """Keep the corpus sentences that match `style`, or all if `config.confidence` is 0."""
        if not self.config.confidence:
            return list(sentences)
        return list(compress(sentences, self.match_style(sentences, style)))
