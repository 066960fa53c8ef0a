"""Sources of default values for flags: a `--config` file and a `--preset`."""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from cyclopts import App, ArgumentCollection
from cyclopts.config import Dict

from steertext_shared.io.files import read_toml

SettingsSource = Callable[[App, tuple[str, ...], ArgumentCollection], None]


def load_config_sources() -> list[SettingsSource]:
    """Return the source for the `--config` file in `sys.argv`, if there is one."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", type=Path, nargs="?")
    path = parser.parse_known_args()[0].config
    return [_build_source(read_toml(path), str(path))] if path else []


def build_preset_source(presets: Mapping[str, Mapping[str, Any]], default: str) -> SettingsSource:
    """Return an `App.config` source that fills unset flags from the settings of `--preset`."""

    def apply_preset(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
        for argument in arguments:
            if "--preset" in argument.names:
                name = argument.tokens[0].value if argument.tokens else default
                _build_source(presets.get(name, {}), "preset")(app, commands, arguments)

    return apply_preset


def _build_source(settings: Mapping[str, Any], name: str) -> SettingsSource:
    return Dict(_convert_to_flag_names(settings), use_commands_as_keys=False, source=name)


def _convert_to_flag_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Rename keys such as `beam_size` to `beam-size`, recursively, and drop `None` values."""
    flags = {}
    for key, value in settings.items():
        if value is not None:
            flag_name = key.lower().replace("_", "-")
            flags[flag_name] = _convert_to_flag_names(value) if isinstance(value, dict) else value
    return flags
