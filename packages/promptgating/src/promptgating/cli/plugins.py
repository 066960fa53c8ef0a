"""The commands `list`, `inspect`, `merge` and `trim`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from promptgating.cli.options import DataOptions, LibraryPaths
from promptgating.config import KEYWORDS, SOURCE, VIA
from promptgating.plugins.library import Library, load_starters
from promptgating.plugins.plugin import Plugin
from promptgating.plugins.serialization import save_plugins
from steertext_shared.cli.console import format_table, print_warning
from steertext_shared.cli.options import Switch
from steertext_shared.errors import InputError
from steertext_shared.io.formatting import format_json_line
from steertext_shared.training.runs import lock_directory

JsonSwitch = Annotated[Switch, Parameter(help="Write one JSON object for each plugin.")]


def list_plugins(*paths: Path, json: JsonSwitch = False) -> None:
    """List the starter plugins, or those in files and directories."""
    plugins = Library(paths).plugins if paths else load_starters()
    if json:
        _print_metadata(plugins, json=True)
    else:
        rows = [[p.name, p.aspect, p.value or "(free-form)", p.backbone] for p in plugins]
        print(format_table(rows, ["name", "aspect", "value", "backbone"]))


def inspect_plugin(plugin: str, /, *, library: LibraryPaths = (), json: JsonSwitch = False) -> None:
    """Show a plugin's metadata and sizes.

    Parameters
    ----------
    plugin
        A name or a file.
    """
    _print_metadata(Library(library).find_plugins(plugin), json=json)


def _print_metadata(plugins: list[Plugin], *, json: bool) -> None:
    for index, plugin in enumerate(plugins):
        metadata = {**plugin.get_metadata(), **plugin.get_sizes(), "identity": plugin.identity}
        del metadata["fingerprint"]
        lines = (f"{key}: {format_json_line(value)}" for key, value in metadata.items())
        print(format_json_line(metadata) if json else "\n" * bool(index) + "\n".join(lines))


def merge_plugins(
    *plugins: str, output: Path, library: LibraryPaths = (), overwrite: Switch = False
) -> None:
    """Write plugins, given by name or file, to one bundle."""
    loaded_library = Library(library)
    if not (selected := loaded_library.add_bases(loaded_library.find_plugins(plugins))):
        raise InputError("give the plugins to merge")
    for plugin in selected:
        if not plugin.matches_backbone(selected[0].fingerprint):
            raise InputError(
                f"{selected[0].name} and {plugin.name} have different backbones; "
                "merge them into separate bundles"
            )
    save_plugins(selected, output, overwrite=overwrite)
    print_warning(f"saved {output}: {', '.join(plugin.name for plugin in selected)}")


def trim_backbone(
    model: str, /, *, output: Path, library: LibraryPaths = (), data: DataOptions = DataOptions()
) -> None:
    """Save an mBART or T5 with only the tokens that the examples and plugins need."""
    aspects = {SOURCE, VIA, *data.get_locations()} - {KEYWORDS}
    texts = []
    for example in data.stream_examples():
        texts += [example.text, *example.get_keywords(), *map(example.get_label, aspects)]
    texts += [plugin.text for plugin in Library(library).plugins]
    from promptgating.modeling.trimming import trim_vocabulary

    with lock_directory(output):
        size, original_size = trim_vocabulary(model, texts, output)
    print_warning(f"saved {output}: {size} of {original_size} tokens")
