"""The safetensors file that stores one plugin, or a bundle of several."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from promptgating.plugins.plugin import Plugin
from steertext_shared.errors import InputError
from steertext_shared.io.outputs import atomic_write_path, check_output_unused, lock_file

FORMAT_VERSION = 1
SUFFIX = ".safetensors"
_HEADER_KEY = "promptgating"


def save_plugins(plugins: Sequence[Plugin], path: Path | str, *, overwrite: bool = False) -> None:
    """Write `plugins` to one file, atomically."""
    path = Path(path)
    check_output_path(path, overwrite=overwrite)
    names = [plugin.name.casefold() for plugin in plugins]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise InputError(f"two plugins are named {duplicates[0]}; names in a bundle must be unique")
    header = {
        "format_version": FORMAT_VERSION,
        "package": f"promptgating {version('steertext-promptgating')}",
        "plugins": [plugin.get_metadata() for plugin in plugins],
    }
    tensors = {f"{p.name}/{key}": weight for p in plugins for key, weight in p.weights.items()}
    with lock_file(path), atomic_write_path(path) as temporary_path:
        # Another process may have written the file before the lock was acquired.
        check_output_unused(path, overwrite=overwrite)
        temporary_path.write_bytes(save(tensors, {_HEADER_KEY: json.dumps(header)}))


def check_output_path(path: Path, *, overwrite: bool = False) -> None:
    if path.suffix.lower() != SUFFIX or path.is_dir():
        raise InputError(f"{path} cannot store a plugin; give a file name that ends in {SUFFIX}")
    check_output_unused(path, overwrite=overwrite)


def load_plugins(path: Path | str) -> list[Plugin]:
    """Return all plugins in the file `path`."""
    try:
        with safe_open(path, "numpy") as file:
            header = json.loads(file.metadata()[_HEADER_KEY])
            if header["format_version"] > FORMAT_VERSION:
                raise InputError(f"{path} was written by a newer steertext; upgrade to open it")
            weights: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
            for key in file.keys():  # noqa: SIM118
                plugin_name, _, weight_name = key.partition("/")
                weights[plugin_name][weight_name] = file.get_tensor(key)
        plugins = [Plugin(**entry, weights=weights[entry["name"]]) for entry in header["plugins"]]
        for plugin in plugins:
            _check_weights(plugin.weights)
        return plugins
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except SafetensorError, ValueError, KeyError, TypeError, AttributeError:
        raise InputError(
            f"{path} is damaged, or is no plugin; give a file that promptgating wrote"
        ) from None


def _check_weights(weights: Mapping[str, np.ndarray]) -> None:
    """Raise `KeyError` for a missing tensor, and `ValueError` for a wrong shape or value."""
    length, width = weights["prompt"].shape
    is_valid = length and weights["segment"].shape == (width,)
    if "gates" in weights or "offsets" in weights:
        shape = weights["gates"].shape
        is_valid = is_valid and shape == weights["offsets"].shape and shape[::2] == (length, width)
    if not (is_valid and all(np.isfinite(weight).all() for weight in weights.values())):
        raise ValueError
