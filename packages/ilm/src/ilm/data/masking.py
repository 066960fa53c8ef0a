"""Constructing a mask from its name, and sampling valid masked examples with it."""

import random
import sys
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from ilm.config import DEFAULT_LANGUAGE, MaskConfig
from ilm.data.examples import Example, InvalidMaskError, validate_examples, validate_spans
from ilm.mask.base import MaskFn
from ilm.mask.custom import MaskProperNoun, MaskPunctuation
from ilm.mask.hierarchical import GRANULARITIES, MaskHierarchical, MaskOne
from steertext_shared.errors import InputError, check_range
from steertext_shared.io.disk_list import DiskBackedList

_BUILT_IN_MASKS = (MaskHierarchical, MaskOne, MaskPunctuation, MaskProperNoun)
_MASKS_BY_NAME = {"punctuation": MaskPunctuation, "proper-noun": MaskProperNoun}


def load_mask(config: MaskConfig, granularities: Collection[str] = GRANULARITIES) -> MaskFn:
    """`granularities` restricts the hierarchical mask."""
    name = config.mask if "." in config.mask else config.mask.lower().replace("_", "-")
    arguments = [] if config.probability is None else [config.probability]
    language = config.lang or DEFAULT_LANGUAGE
    if name in ("hierarchical", *GRANULARITIES):
        only = granularities if name == "hierarchical" else [name]
        return MaskHierarchical(
            *arguments, verse=config.verse, rates=config.rates, only=only, language=language
        )
    mask_class: Any = _MASKS_BY_NAME.get(name) or _import_mask_class(name)
    keywords = {key: value for key in ("verse", "rates") if (value := getattr(config, key))}
    if language != DEFAULT_LANGUAGE:
        if mask_class is MaskProperNoun:
            raise InputError(f"the {name} mask tags English only, not lang={language!r}")
        keywords["language"] = language
    if not (isinstance(mask_class, type) and issubclass(mask_class, MaskHierarchical)):
        keywords = {}
    if config.rates and not keywords:
        raise InputError(f"the {name} mask has no per-level probabilities; use --probability")
    methods = ("mask", "mask_types", "mask_type_serialize")
    if not all(hasattr(mask_class, method) for method in methods):
        raise InputError(f"{name} is not a mask; derive it from ilm.mask.base.MaskFn")
    try:
        return mask_class(*arguments, **keywords)
    except TypeError as error:
        raise InputError(f"cannot construct the mask {name}: {error}") from None


def _import_mask_class(qualified_name: str) -> object:
    module, _, name = qualified_name.rpartition(".")
    original_path = sys.path.copy()
    sys.path.append(str(Path.cwd()))
    try:
        return getattr(import_module(module), name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(
            f"cannot find the mask {qualified_name!r} ({error}); use hierarchical, "
            f"{', '.join(GRANULARITIES)}, punctuation, proper-noun, or module.Class"
        ) from None
    finally:
        sys.path[:] = original_path


@contextmanager
def _seed_mask(mask: MaskFn, seed: str) -> Iterator[random.Random]:
    """Yield the generator that `mask` samples from, seeded with `seed`.

    A built-in mask gets a private generator. A user's mask is documented to sample from the
    `random` module, so the global state is seeded for the call and then restored.
    """
    if type(mask) in _BUILT_IN_MASKS:
        mask.random_generator = random.Random(seed)
        yield mask.random_generator
        return
    state = random.getstate()
    random.seed(seed)
    try:
        yield MaskFn.random_generator
    finally:
        random.setstate(state)


class MaskSampler:
    """Samples valid masks. Each depends only on its document and its seed."""

    def __init__(self, config: MaskConfig, mask: MaskFn | None = None) -> None:
        self.config = config
        self.mask = mask or load_mask(config)
        self._type_names = {
            mask_type: self.mask.mask_type_serialize(mask_type).lower()
            for mask_type in self.mask.mask_types()
        }
        name = config.mask.lower()
        self.blank_types = [name] if name in GRANULARITIES else list(self._type_names.values())

    def sample_example[Output](
        self,
        document: Example,
        seed: object,
        convert_fn: Callable[[Example], Output],
        max_attempts: int = 16,
    ) -> Output:
        """Return `convert_fn` of the first masked example that raises no `InvalidMaskError`.

        The last attempt's error propagates.
        """
        for attempt in range(1, max_attempts):
            with suppress(InvalidMaskError):
                return convert_fn(self._apply_mask(document, f"{seed} {attempt} {document.text}"))
        return convert_fn(self._apply_mask(document, f"{seed} 0 {document.text}"))

    def _apply_mask(self, document: Example, seed: str) -> Example:
        config = self.config
        text = document.text
        line_count = max(0, config.keep_lines - document.first_line)
        start = sum(len(line) + 1 for line in text.split("\n", line_count)[:line_count])
        try:
            with _seed_mask(self.mask, seed) as generator:
                triples = [
                    (self._type_names[mask_type], start + offset if offset >= 0 else offset, length)
                    for mask_type, offset, length in self.mask.mask(text[start:])
                ]
                if config.max_spans is not None and len(triples) > config.max_spans:
                    triples = generator.sample(triples, config.max_spans)
        except Exception as error:
            raise InvalidMaskError(f"the mask raised {error!r:.80}") from None
        if len(triples) < config.min_spans:
            raise InvalidMaskError("too few spans")
        return Example(text, validate_spans(text, triples))


def create_examples(
    documents: Iterable[Example | str],
    config: MaskConfig | None = None,
    *,
    masks: int = 16,
    duplicates: bool = False,
    seed: int = 0,
    notes: Counter[str] | None = None,
) -> Iterator[Example]:
    """Shuffle `documents`, and yield up to `masks` examples of each.

    `notes` receives the number of dropped examples, by reason.
    """
    check_range("masks", masks, 1)
    sampler = MaskSampler(config or MaskConfig())
    sampler.config.check_used()
    skip_counts = Counter[str]() if notes is None else notes
    stored_documents = DiskBackedList(validate_examples(documents), 1)
    indices = array("q", range(len(stored_documents)))
    random.Random(seed).shuffle(indices)
    seen_examples: set[Example] = set()

    def reject_duplicate(example: Example) -> Example:
        if example in seen_examples and not duplicates:
            raise InvalidMaskError("the mask repeats another")
        seen_examples.add(example)
        return example

    for index in indices:
        document = stored_documents[index]
        seen_examples.clear()
        if document.spans is not None:
            skip_counts["examples masked again, without their spans"] += 1
        for mask_index in range(masks):
            try:
                yield sampler.sample_example(document, (seed, mask_index), reject_duplicate)
            except InvalidMaskError as error:
                skip_counts[error.counter_key] += 1
