"""Plugin lookup by name, file or aspect, and the checks on a combination of plugins."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

from promptgating.config import BASE, SOURCE
from promptgating.plugins.plugin import Plugin
from promptgating.plugins.serialization import SUFFIX, load_plugins
from steertext_shared.errors import InputError

PluginSource = str | Path | Plugin
"""A plugin, its name, or the path of a file or directory of plugins."""
PluginSources = PluginSource | Iterable[PluginSource]
PluginTexts = Mapping[Plugin, Sequence[str]]
"""The plugins of one row. A free-form plugin maps to its text or keywords, any other to []."""


@cache
def load_starters() -> list[Plugin]:
    return Library(Path(__file__).parent.with_name("starter")).plugins


def _load_source(source: PluginSource) -> list[Plugin]:
    if isinstance(source, Plugin):
        return [source]
    if not (path := Path(source)).is_dir():
        return load_plugins(path)
    files = sorted(file for file in path.iterdir() if file.suffix.lower() == SUFFIX)
    if not files:
        raise InputError(f"{path} has no {SUFFIX} file; give a directory of plugins")
    return [plugin for file in files for plugin in load_plugins(file)]


def list_sources(sources: PluginSources) -> list[PluginSource]:
    return [sources] if isinstance(sources, PluginSource) else list(sources)


class Library:
    """The user's `plugins`, which take precedence over starters of the same name or aspect."""

    def __init__(self, sources: PluginSources = ()) -> None:
        self._by_identity: dict[str, Plugin] = {}
        self._by_path: dict[str, list[Plugin]] = {}
        self.plugins = self._deduplicate_plugins(
            plugin for source in list_sources(sources) for plugin in _load_source(source)
        )

    def find_plugins(self, sources: PluginSources) -> list[Plugin]:
        """A path yields all plugins in it. A string may be a comma-separated list of sources."""
        return self._deduplicate_plugins(
            plugin for source in list_sources(sources) for plugin in self._resolve_source(source)
        )

    def find_plugins_or_all(self, sources: PluginSources) -> list[Plugin]:
        """The plugins of `sources`, else the library's, else the starters, with their bases."""
        plugins = self.find_plugins(sources) or self.plugins
        return self.add_bases(plugins or self._deduplicate_plugins(load_starters()))

    def select_plugins(
        self, sources: PluginSources, texts: Mapping[str, Sequence[str]]
    ) -> PluginTexts:
        """Combine `sources`, a free-form plugin for each aspect in `texts`, and their bases."""
        plugins = self.find_plugins(sources)
        for aspect in texts:
            if not any(plugin.takes_text(aspect) for plugin in plugins):
                plugins.append(self._find_free_form_plugin(aspect, plugins))
        plugins = self.add_bases(plugins)
        check_combination(plugins)
        return {plugin: _parse_texts(plugin, texts.get(plugin.aspect, ())) for plugin in plugins}

    def add_bases(self, plugins: list[Plugin]) -> list[Plugin]:
        """Return `plugins`, followed by their missing bases, transitively."""
        closure = list(plugins)
        for plugin in closure:
            if plugin.base and (base := self._find_base(plugin, closure)) not in closure:
                closure.append(base)
        return closure

    def _deduplicate_plugins(self, plugins: Iterable[Plugin]) -> list[Plugin]:
        """Map copies of a plugin to one object, since `Plugin` compares by object identity."""
        return list(dict.fromkeys(self._by_identity.setdefault(p.identity, p) for p in plugins))

    def _resolve_source(self, source: PluginSource) -> list[Plugin]:
        if isinstance(source, Plugin):
            return [source]
        name = str(source).strip()
        if isinstance(source, str) and "," in name and not Path(name).exists():
            return self.find_plugins(part for part in name.split(",") if part.strip())
        if name.lower().endswith(SUFFIX) or isinstance(source, Path) or Path(name).name != name:
            if name not in self._by_path:
                self._by_path[name] = self._deduplicate_plugins(_load_source(name))
            return self._by_path[name]
        if match := self._find_unique(
            lambda plugin: plugin.name.casefold() == name.casefold(), f"named {name}"
        ):
            return [match]
        names = dict.fromkeys(plugin.name for plugin in (*self.plugins, *load_starters()))
        raise InputError(
            f"there is no plugin {name!r}; give a {SUFFIX} file, add its directory with "
            f"--library, or use one of {', '.join(names)}"
        )

    def _find_unique(self, predicate: Callable[[Plugin], bool], description: str) -> Plugin | None:
        matches = list(filter(predicate, self.plugins))
        matches = matches or self._deduplicate_plugins(filter(predicate, load_starters()))
        if len(matches) > 1:
            raise InputError(
                f"the library has {len(matches)} plugins {description}; "
                "select one by its file with --plugin"
            )
        return matches[0] if matches else None

    def _find_free_form_plugin(self, aspect: str, selected: list[Plugin]) -> Plugin:
        """Prefer the base of a `selected` plugin."""
        bases = (self._find_base(plugin, selected) for plugin in selected if plugin.base)
        match = next((base for base in bases if base.takes_text(aspect)), None)
        match = match or self._find_unique(lambda p: p.takes_text(aspect), f"for {aspect}")
        if match is None:
            raise InputError(
                f"no plugin reads the {aspect} text; train one with --aspect {aspect}, "
                "and give it with --plugin or --library"
            )
        return match

    def _find_base(self, plugin: Plugin, selected: list[Plugin]) -> Plugin:
        name, identity = plugin.base
        for candidate in (*selected, *self.plugins, *load_starters()):
            if candidate.identity == identity:
                return self._by_identity.setdefault(identity, candidate)
        raise InputError(
            f"the plugin {plugin.name} requires the exact plugin {name} that it was trained on; "
            "add that with --plugin or --library"
        )


def _parse_texts(plugin: Plugin, texts: Sequence[str]) -> list[str]:
    """Validate the texts for `plugin`, and lower-case them if it has `choices`."""
    if plugin.value is None and not texts:
        raise InputError(
            f"the plugin {plugin.name} needs its {plugin.aspect}; give that, or remove the plugin"
        )
    if plugin.choices and texts[0].lower() not in plugin.choices:
        raise InputError(
            f"the {plugin.aspect} must be one of {', '.join(plugin.choices)}, not {texts[0]!r}"
        )
    return [text.lower() if plugin.choices else text for text in texts]


def check_combination(plugins: Sequence[Plugin]) -> None:
    """Require at least one plugin, at most one for each aspect, and equal start tokens."""
    if not plugins:
        raise InputError("give at least one --plugin, or --keywords")
    by_aspect: dict[str, Plugin] = {}
    for plugin in plugins:
        if (other := by_aspect.setdefault(plugin.aspect, plugin)) is plugin:
            continue
        if plugin.aspect in (BASE, SOURCE):
            raise InputError(
                f"these plugins were trained on two different {plugin.aspect} plugins; "
                "train them with the same --base"
            )
        raise InputError(f"{other.name} and {plugin.name} both set the {plugin.aspect}; keep one")
    check_start_tokens(plugins)


def check_start_tokens(plugins: Sequence[Plugin]) -> None:
    for plugin in plugins:
        if list(plugin.start) != list(plugins[0].start):
            raise InputError(
                f"{plugins[0].name} and {plugin.name} cannot be combined: they were trained on "
                "different backbones, or with different decoder start tokens"
            )
