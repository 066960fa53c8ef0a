"""Runs a package's tests as a plain install, and then with each of its extras alone.

`extras/test_EXTRA*.py` runs with EXTRA, and all other test files with the plain install. Each
group runs in a new process, which can import only what that install would provide. Unknown
arguments go to pytest.
"""

import argparse
import multiprocessing
import subprocess
import sys
import tomllib
from collections import defaultdict
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PLAIN = "plain"


def group_test_files(package_directory, extras):
    test_directory = package_directory / "tests"
    groups = defaultdict(list)
    for path in sorted(test_directory.rglob("test_*.py")):
        is_extra = path.is_relative_to(test_directory / "extras")
        extra = path.stem.split("_")[1] if is_extra else PLAIN
        if is_extra and extra not in extras:
            raise ValueError(f"{path} must be named test_EXTRA*.py, with EXTRA in {sorted(extras)}")
        groups[extra].append(str(path))
    return groups


def resolve_dependencies(requirements):
    """Return the names of the direct and transitive dependencies of `requirements`."""
    pending = list(map(Requirement, requirements))
    visited = set()
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        for extra in ("", *requirement.extras):
            if (name, extra) not in visited:
                visited.add((name, extra))
                pending += (
                    dependency
                    for dependency in map(Requirement, metadata.requires(name) or ())
                    if not dependency.marker or dependency.marker.evaluate({"extra": extra})
                )
    return {name for name, _ in visited}


def restrict_imports(requirements):
    """Hide the modules and metadata of each distribution that `requirements` do not need."""
    allowed_distributions = resolve_dependencies(requirements)
    hidden_modules = {
        module
        for module, providers in metadata.packages_distributions().items()
        if allowed_distributions.isdisjoint(map(canonicalize_name, providers))
    }

    class RestrictedPathFinder(PathFinder):
        @classmethod
        def find_spec(cls, fullname, path=None, target=None):
            return None if fullname in hidden_modules else super().find_spec(fullname, path, target)

        @staticmethod
        def find_distributions(*arguments, **options):
            return (
                distribution
                for distribution in PathFinder.find_distributions(*arguments, **options)
                if canonicalize_name(distribution.name) in allowed_distributions
            )

    sys.meta_path[sys.meta_path.index(PathFinder)] = RestrictedPathFinder


def run_restricted_pytest(requirements, pytest_arguments):
    restrict_imports(requirements)
    sys.exit(pytest.main(pytest_arguments))


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("package_directory", type=Path)
    parser.add_argument(
        "--install", action="store_true", help="install and uninstall, instead of hiding modules"
    )
    options, pytest_arguments = parser.parse_known_args()
    directory = options.package_directory.resolve()
    project = tomllib.loads((directory / "pyproject.toml").read_text("utf-8"))
    name = project["project"]["name"]
    extras = project["tool"]["hatch"]["metadata"]["hooks"]["custom"]["extras"]
    test_requirements = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))[
        "dependency-groups"
    ]["test"]

    statuses = {}
    for extra, paths in group_test_files(directory, extras).items():
        requirement = name if extra == PLAIN else f"{name}[{extra}]"
        print(f"\n{requirement}", flush=True)
        arguments = [*paths, *pytest_arguments]
        if options.install:
            command = ["uv", "pip", "install", "--quiet", "--exact", "--python", sys.executable]
            command += ["--reinstall-package", name, "--reinstall-package", "steertext-shared"]
            command += ["--constraint", directory / "constraints.txt"]
            subprocess.run(
                [*command, f"{requirement} @ {directory.as_uri()}", *test_requirements], check=True
            )
            status = subprocess.run([sys.executable, "-m", "pytest", *arguments]).returncode
        else:
            process = multiprocessing.get_context("spawn").Process(
                target=run_restricted_pytest, args=([requirement, *test_requirements], arguments)
            )
            process.start()
            process.join()
            status = process.exitcode
        statuses[requirement] = status

    # With -k, some groups may select nothing.
    results = set(statuses.values()) - {pytest.ExitCode.NO_TESTS_COLLECTED}
    if results != {pytest.ExitCode.OK}:
        sys.exit(f"pytest exit statuses: {statuses}")


if __name__ == "__main__":
    main()
