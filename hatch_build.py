"""Build hooks that each package's `pyproject.toml` names.

They make steertext-shared a direct URL requirement, so that no installer looks it up in an index.
"""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

_SHARED_EXTRAS = ("train", "eval")


class SharedPackageHook(MetadataHookInterface):
    """Adds steertext-shared to the dependencies. A build from an sdist reads PKG-INFO instead."""

    def update(self, metadata: dict[str, Any]) -> None:
        source = _locate_shared(Path(self.root).resolve().parents[1], metadata["version"])
        metadata["dependencies"] = [f"steertext-shared{source}", *self.config["dependencies"]]
        metadata["optional-dependencies"] = {
            extra: [f"steertext-shared[{extra}]{source}"] * (extra in _SHARED_EXTRAS) + requirements
            for extra, requirements in self.config["extras"].items()
        }


class SdistHook(BuildHookInterface):
    """Puts this file into the sdist, with a `pyproject.toml` that refers to that copy."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._directory = tempfile.TemporaryDirectory()
        original = Path(self.root, "pyproject.toml")
        rewritten = Path(self._directory.name, original.name)
        rewritten.write_bytes(original.read_bytes().replace(b"../../hatch_build", b"hatch_build"))
        files = build_data["force_include"]
        files[str(rewritten)] = files.pop(str(original))
        files[__file__] = "hatch_build.py"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._directory.cleanup()


def _locate_shared(repository: Path, version: str) -> str:
    """Return the version specifier or the ` @ URL` suffix of the steertext-shared requirement."""
    if os.environ.get("STEERTEXT_RELEASE"):
        return f"=={version}"
    shared_directory = repository / "shared"
    # pip deletes its clone of a git URL, so a cached wheel must not refer to a path in the clone.
    is_temporary = any(path.name.startswith("pip-") for path in (repository, repository.parent))
    if is_temporary and (repository / ".git").exists():
        # `git remote get-url` would apply `url.<base>.insteadOf`, which may add a token.
        origin = _run_git(repository, "config", "--get", "remote.origin.url")
        commit = _run_git(repository, "rev-parse", "HEAD")
        if not _has_credentials(origin):
            origin = origin.replace("file:///", "file://localhost/")  # pip 23 requires a host
            return f" @ git+{origin}@{commit}#subdirectory=shared"
        # Metadata must not hold the credentials, and pip cannot clone again without them.
        # The copy's path depends only on the commit, so all five packages agree on it.
        cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        shared_directory = shutil.copytree(
            shared_directory, cache_directory / "steertext" / commit / "shared", dirs_exist_ok=True
        )
    return f" @ {shared_directory.as_uri()}"


def _has_credentials(url: str) -> bool:
    """An HTTP user name or a query may be a token. An SSH user name is not secret."""
    parts = urlsplit(url)
    return bool(parts.password or parts.query or (parts.username and parts.scheme != "ssh"))


def _run_git(repository: Path, *arguments: str) -> str:
    command = ["git", "-C", str(repository), *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()
