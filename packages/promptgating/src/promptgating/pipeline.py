"""`Generator`: validates and tokenizes requests, and passes them to the decoder."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any, overload

from promptgating.config import BART, GenerateConfig, TranslateConfig, get_translation_limit
from promptgating.decoding.decoder import EncodedRequest, sample_continuations, search_translations
from promptgating.decoding.sampling import TokenSets
from promptgating.modeling.backbone import get_backbone_fingerprint, load_backbone
from promptgating.modeling.gates import Gating
from promptgating.plugins.library import Library, PluginSources, PluginTexts, list_sources
from promptgating.types import Request, Result, merge_constraints
from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.decoding.processors import ProcessorArgument, Processors
from steertext_shared.errors import InputError, check_range
from steertext_shared.hardware.devices import resolve_device
from steertext_shared.io.files import with_line_context

_Inputs = str | Request | Iterable[str | Request]


class Generator:
    """A backbone that generates with any plugins that were trained on it."""

    def __init__(
        self, model: LanguageModel, library: Library, fingerprint: Sequence[float]
    ) -> None:
        self.model = model
        self.tokenizer = model.tokenizer
        self.library = library
        self.fingerprint = fingerprint

    @classmethod
    def from_pretrained(
        cls,
        name: str | None = None,
        *,
        library: Library | PluginSources = (),
        device: str = "auto",
        precision: str = "auto",
    ) -> Generator:
        """`library` has files or directories of plugins, which can then be used by name.

        `name` is the backbone. By default it is the library's, or else the starters'.
        """
        library = library if isinstance(library, Library) else Library(library)
        device_config = resolve_device(device, precision)
        name = name or next((plugin.backbone for plugin in library.plugins), BART)
        model, tokenizer = load_backbone(str(name), device_config.dtype)
        fingerprint = get_backbone_fingerprint(model)  # before the weights are packed
        language_model = LanguageModel.from_owned_model(model, tokenizer, device_config)
        return cls(language_model, library, fingerprint)

    @overload
    def generate(self, openings: str | Request = "", /, **options: Any) -> Result: ...
    @overload
    def generate(self, openings: list[str] | list[Request], /, **options: Any) -> list[Result]: ...
    def generate(
        self,
        openings: _Inputs = "",
        /,
        *,
        plugins: PluginSources = (),
        keywords: str | Sequence[str] = (),
        constraints: Mapping[str, str] | None = None,
        batch_size: int | None = None,
        logits_processor: ProcessorArgument = None,
        **settings: Any,
    ) -> Result | list[Result]:
        """Continue an opening, or each of a list. `settings` are fields of `GenerateConfig`."""
        config = GenerateConfig(**settings)
        defaults = Request("", list_sources(plugins), keywords, constraints or {}, config)
        return self._decode_inputs(openings, defaults, batch_size, logits_processor)

    @overload
    def translate(self, sources: str | Request, /, **options: Any) -> Result: ...
    @overload
    def translate(self, sources: list[str] | list[Request], /, **options: Any) -> list[Result]: ...
    def translate(
        self,
        sources: _Inputs,
        /,
        *,
        plugins: PluginSources = (),
        keywords: str | Sequence[str] = (),
        tense: str | None = None,
        via: str | None = None,
        constraints: Mapping[str, str] | None = None,
        batch_size: int | None = None,
        logits_processor: ProcessorArgument = None,
        **settings: Any,
    ) -> Result | list[Result]:
        """`via` is the sentence in a third language. `settings` are fields of `TranslateConfig`."""
        constraints = merge_constraints(constraints or {}, tense=tense, via=via)
        config = TranslateConfig(**settings)
        defaults = Request("", list_sources(plugins), keywords, constraints, config)
        return self._decode_inputs(sources, defaults, batch_size, logits_processor)

    def stream(
        self,
        requests: Sequence[Request],
        *,
        batch_size: int | None = None,
        only: slice = slice(None),
        sample_counts: Counter[str] | None = None,
        logits_processor: ProcessorArgument = None,
    ) -> Iterator[Result]:
        """Validate all `requests`, then yield results in order. A `TranslateConfig` translates.

        Only `requests[only]` are decoded, with the results that they have among all requests.
        Calls that share one `sample_counts`, which they update, give the results of a single call.
        """
        check_range("batch_size", batch_size, 1)
        if not requests:
            return iter(())
        processors = Processors(logits_processor, self.tokenizer, len(requests))
        plugin_texts = [request.select_plugins(self.library) for request in requests]
        plugins = dict.fromkeys(plugin for texts in plugin_texts for plugin in texts)
        for plugin in plugins:
            plugin.check_backbone(self.fingerprint, self.model.module.name_or_path)
        gating = Gating(self.model.module, self.model.tokenizer, plugins).requires_grad_(False)
        encoded_requests = []
        for index, (request, texts) in enumerate(zip(requests, plugin_texts, strict=True)):
            with with_line_context(request.line):
                encoded_requests.append(_encode_request(gating, index, request, texts, processors))
        sample_counts = Counter() if sample_counts is None else sample_counts
        seeded = [_assign_seeds(request, sample_counts) for request in encoded_requests]
        return self._decode_requests(gating, seeded[only], batch_size, processors)

    @cached_property
    def _token_sets(self) -> TokenSets:
        return TokenSets(self.model.tokenizer, self.model.vocabulary_size, self.model.module.device)

    def _decode_requests(
        self,
        gating: Gating,
        requests: list[EncodedRequest],
        batch_size: int | None,
        processors: Processors,
    ) -> Iterator[Result]:
        for is_translation, group in groupby(
            requests, lambda r: isinstance(r.config, TranslateConfig)
        ):
            if is_translation:
                yield from search_translations(
                    self.model, gating, list(group), batch_size, processors
                )
            else:
                yield from sample_continuations(
                    self.model, gating, self._token_sets, list(group), batch_size, processors
                )

    def _decode_inputs(
        self,
        inputs: _Inputs,
        defaults: Request,
        batch_size: int | None,
        logits_processor: ProcessorArgument,
    ) -> Result | list[Result]:
        rows = [inputs] if isinstance(inputs, str | Request) else inputs
        requests = [defaults.merge_row(row) for row in rows]
        config_type = type(defaults.config)
        if any(type(request.config) is not config_type for request in requests):
            raise InputError(f"Request.config must be a {config_type.__name__} in this method")
        results = list(
            self.stream(requests, batch_size=batch_size, logits_processor=logits_processor)
        )
        return results[0] if isinstance(inputs, str | Request) else results


def _encode_request(
    gating: Gating, index: int, request: Request, plugin_texts: PluginTexts, processors: Processors
) -> EncodedRequest:
    config = request.config or GenerateConfig()
    max_new_tokens = processors.resolve_token_limit(config.max_new_tokens)
    start_ids = tuple(gating.get_token_ids(next(iter(plugin_texts)).start))
    input_ids = tuple(gating.build_input_ids(plugin_texts))
    text_ids = gating.encode_text(request.text.rstrip())
    token_budget = gating.max_length - len(start_ids)
    if isinstance(config, TranslateConfig):
        default_limit = max(config.min_new_tokens, get_translation_limit(len(text_ids)))
        limit = min(max_new_tokens or default_limit, token_budget)
        processors.resolve_token_limit(limit)  # refuses a limit above `token_budget`
        config = replace(config, max_new_tokens=limit)
        return EncodedRequest(index, "", [], plugin_texts, input_ids, start_ids, config)
    if len(text_ids) + config.max_new_tokens > token_budget:
        raise InputError(
            f"the opening has {len(text_ids)} tokens, and the model's output is limited to "
            f"{token_budget}; shorten it, or lower max_new_tokens"
        )
    return EncodedRequest(index, request.text, text_ids, plugin_texts, input_ids, start_ids, config)


def _assign_seeds(request: EncodedRequest, sample_counts: Counter[str]) -> EncodedRequest:
    """A duplicate of an earlier request gets the next sample indices, as if `num` were larger."""
    if isinstance(request.config, TranslateConfig):
        return request
    plugins = sorted((plugin.identity, texts) for plugin, texts in request.plugin_texts.items())
    key = repr((request.config.seed, request.opening_ids, plugins))
    sample_indices = range(sample_counts[key], sample_counts[key] + request.config.num)
    sample_counts[key] = sample_indices.stop
    return replace(request, seeds=[f"{key} {index}" for index in sample_indices])
