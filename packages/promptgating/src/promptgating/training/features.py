"""Filters and tokenizes the training examples of a plugin."""

import random
from collections import Counter
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from promptgating.config import BASE, KEYWORDS, Objective, Schedule
from promptgating.data.example_selection import (
    add_aspect_column,
    filter_complete_examples,
    get_plugin_texts,
    split_by_value,
)
from promptgating.data.examples import Example
from promptgating.data.token_statistics import TokenStatistics
from promptgating.modeling.gates import Gating
from promptgating.modeling.metadata import get_default_template
from promptgating.plugins.keywords import find_keyword_candidates, sample_keywords
from steertext_shared.errors import InputError
from steertext_shared.models.features import TARGET, Features

_MARKER_THRESHOLD = 0.3


@dataclass(frozen=True)
class FeatureBuilder:
    """Builds the features for training the last plugin of `gating`. The others are its bases."""

    gating: Gating
    objective: Objective
    schedule: Schedule
    marker_ids: frozenset[int] = frozenset()
    """The tokens that indicate the plugin's value."""

    @property
    def uses_restraint(self) -> bool:
        return bool(self.objective.restraint) and len(self.gating.plugins) > 1

    def with_markers(self, marker_scores: Tensor) -> FeatureBuilder:
        marker_ids = (marker_scores > _MARKER_THRESHOLD).nonzero()[:, 0].tolist()
        return replace(self, marker_ids=frozenset(marker_ids))

    def select_examples(
        self, examples: list[Example], counts: Counter[str]
    ) -> tuple[list[Example], Tensor]:
        """Return the examples to train on, and each token's marker score."""
        plugin = self.gating.plugins[-1]
        examples = add_aspect_column(examples, plugin, counts)
        positives, negatives = split_by_value(examples, plugin, counts)
        positives = filter_complete_examples(positives, self.gating.plugins, counts)
        marker_scores = torch.zeros(self.gating.vocabulary_size)
        if negatives:
            positives, marker_scores = self._select_by_log_odds(positives, negatives, counts)
        elif self.objective.keep < 1:
            raise InputError(f"keep needs a value, and examples with another {plugin.aspect}")
        return self._filter_by_length(positives, counts), marker_scores

    def _select_by_log_odds(
        self, positives: list[Example], negatives: list[Example], counts: Counter[str]
    ) -> tuple[list[Example], Tensor]:
        positive_ids = self._tokenize_texts([example.text for example in positives])
        negative_ids = self._tokenize_texts([example.text for example in negatives])
        size = self.gating.vocabulary_size
        log_odds = TokenStatistics(positive_ids, negative_ids, size).compute_log_odds(positive_ids)
        ranking = sorted(range(len(positives)), key=lambda index: -log_odds[index])
        indices = sorted(ranking[: max(2, round(len(positives) * self.objective.keep))])
        counts["less typical examples left out"] += len(positives) - len(indices)
        statistics = TokenStatistics([positive_ids[index] for index in indices], negative_ids, size)
        marker_scores = torch.tensor(statistics.compute_marker_scores())
        return [positives[index] for index in indices], marker_scores

    def _filter_by_length(self, examples: list[Example], counts: Counter[str]) -> list[Example]:
        limit = min(self.schedule.max_length, self.gating.max_length - 16)
        columns = [[example.text for example in examples]] + [
            [" ".join(get_plugin_texts(example, plugin, random.Random(0))) for example in examples]
            for plugin in self.gating.plugins
            if plugin.value is None
        ]
        rows = zip(examples, *map(self._tokenize_texts, columns), strict=True)
        filtered = [example for example, *texts in rows if max(map(len, texts)) <= limit]
        counts[f"examples over {limit} tokens left out"] += len(examples) - len(filtered)
        if not filtered:
            raise InputError(
                f"no example has at most {limit} tokens; split them, or raise --max-length"
            )
        return filtered

    def _tokenize_texts(self, texts: list[str]) -> list[list[int]]:
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return self.gating.tokenizer(texts, **options).input_ids if texts else []

    def build_features(self, example: Example, epoch: int | None) -> Features:
        """`epoch` is `None` for validation, where `Objective.company` does not apply."""
        gating = self.gating
        plugin = gating.plugins[-1]
        rng = random.Random(f"{self.schedule.seed} {epoch} {example.text}")
        plugin_texts = {p: get_plugin_texts(example, p, rng) for p in gating.plugins}
        input_ids = gating.build_input_ids(plugin_texts)
        keywords = plugin_texts[plugin] if plugin.aspect == KEYWORDS else []
        allows_context = epoch is not None and not any(plugin_texts.values())
        if allows_context and rng.random() < self.objective.company:
            keywords = self._sample_context_words(example.text, rng)
            input_ids = self._encode_context_words(keywords) + input_ids
        start_ids = gating.get_token_ids(plugin.start)
        target_ids = [*gating.encode_text(example.text), gating.tokenizer.eos_token_id]
        features = {
            "input_ids": input_ids,
            "attention_mask": [1] * len(input_ids),
            "decoder_input_ids": start_ids + target_ids[:-1],
            "labels": start_ids[1:] + target_ids,
            "parts": [0] * len(start_ids[1:]) + [TARGET] * len(target_ids),
        }
        # A key that ends in _mask or _ids would be passed to the model.
        if self.uses_restraint:
            prompt_ids = gating.prompt_ids[plugin]
            # Attention to a free-form plugin's text is not penalized.
            span = prompt_ids if plugin_texts[plugin] else gating.build_input_ids({plugin: []})
            start = input_ids.index(prompt_ids[0])
            features["is_restrained"] = [
                int(start <= index < start + len(span)) for index in range(len(input_ids))
            ]
        if self.objective.urgency and plugin.aspect != BASE:
            features["is_urgent"] = self._build_urgency_mask(keywords, features["labels"])
        return features

    def _build_urgency_mask(self, keywords: list[str], labels: list[int]) -> list[int]:
        """Mark the first marker token, and the start of each keyword's first occurrence."""
        positions = range(len(labels))
        marked = {next((index for index in positions if labels[index] in self.marker_ids), None)}
        for word in keywords:
            spellings = self.gating.encode_text(word), self.gating.encode_text(" " + word)
            matches = (i for i in positions for ids in spellings if labels[i : i + len(ids)] == ids)
            marked.add(next(matches, None))
        return [int(index in marked) for index in positions]

    def _sample_context_words(self, text: str, rng: random.Random) -> list[str]:
        """Exclude marker tokens, which would reveal the value without the plugin."""
        neutral_words = [
            word
            for word in find_keyword_candidates(text)
            if self.marker_ids.isdisjoint(self.gating.encode_text(" " + word))
        ]
        return sample_keywords(neutral_words, rng)

    def _encode_context_words(self, words: list[str]) -> list[int]:
        """Format `words` like the text of a keywords plugin, without its prompt."""
        template, separator = get_default_template(KEYWORDS, self.gating.tokenizer)
        plugin = replace(self.gating.plugins[-1], text=template, separator=separator)
        return self.gating.encode_constraint(plugin, words) if words else []
