"""Pins, builds and install routes. No route looks steertext-shared up in an index."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import threading
import zipfile
from email import message_from_bytes
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
VLLM_PINS = {"torch": "2.14.0", "numpy": "2.4.6"}
"""What the `vllm` environment of tox.ini installs."""
PACKAGES = sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml"))
PROJECTS = ["shared", *(f"packages/{name}" for name in PACKAGES)]
OFFLINE_PIP_FLAGS = ["--no-index", "--no-build-isolation", "--no-cache-dir", "--quiet"]
TOKEN = "s3cret-t0ken"


def run_subprocess(*arguments, **variables):
    process = subprocess.run(
        list(map(str, arguments)), capture_output=True, text=True, env=os.environ | variables
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def run_module(*arguments, **variables):
    return run_subprocess(sys.executable, "-m", *arguments, **variables)


def parse_pins(text):
    return dict(re.findall(r"^([\w-]+)==(\S+)$", text, re.M))


def read_wheel(directory):
    (path,) = directory.glob("*.whl")
    with zipfile.ZipFile(path) as wheel:
        return {name: wheel.read(name) for name in wheel.namelist()}


def get_shared_sources(requirements):
    """Return the URL or version specifier of each requirement on steertext-shared."""
    pattern = r"^steertext-shared(?:\[\w+\])?([^;\n]*)"
    return set(re.findall(pattern, "\n".join(requirements).replace(" ", ""), re.M))


def get_requirements(wheel_files):
    (metadata,) = (data for name, data in wheel_files.items() if name.endswith("/METADATA"))
    return message_from_bytes(metadata).get_all("Requires-Dist")


def resolve_with_pip(*targets, **variables):
    """Return the requirements of each distribution that pip would install, by name."""
    arguments = ["pip", "install", *OFFLINE_PIP_FLAGS, "--dry-run", "--report", "-", *targets]
    report = json.loads(run_module(*arguments, **variables))
    return {row["metadata"]["name"]: row["metadata"]["requires_dist"] for row in report["install"]}


@pytest.mark.parametrize("project", PROJECTS)
def test_pins_the_lowest_version_of_each_range(project):
    pins = parse_pins((ROOT / project / "constraints.txt").read_text())
    declaration = (ROOT / project / "pyproject.toml").read_text().lower()
    lower_bounds = dict(re.findall(r'"(?!hatchling)([\w-]+)>=([\d.]+)', declaration))
    pins |= VLLM_PINS if project == "shared" else {}
    assert lower_bounds == {name: pins[name].removesuffix(".0") for name in lower_bounds} != {}


@pytest.mark.parametrize("project", PROJECTS)
def test_resolves_to_exactly_the_pinned_versions(project):
    constraints = ROOT / project / "constraints.txt"
    options = ["--all-extras", "--constraint", constraints, "--python", sys.executable]
    options += ["--python-platform", "x86_64-manylinux_2_35", "--no-build-isolation"]
    resolved_pins = parse_pins(
        run_module("uv", "pip", "compile", ROOT / project / "pyproject.toml", *options)
    )
    # torch selects its own CUDA libraries, which differ between platforms.
    portable_pins = {
        name: version
        for name, version in resolved_pins.items()
        if not name.startswith(("nvidia-", "cuda-", "triton"))
    }
    assert portable_pins == parse_pins(constraints.read_text())


@pytest.mark.parametrize(
    ("requirement", "expected"),
    [
        ("steertext-ilm", ["torch"]),
        ("steertext-ilm[train]", ["torch", "accelerate", "peft"]),
        ("steertext-ilm[serve]", ["torch", "fastapi"]),
    ],
)
def test_restricts_package_test_imports_to_one_extra(requirement, expected):
    code = f"""
        import importlib.util, runpy, sys
        runpy.run_path(sys.argv[1])["restrict_imports"]([{requirement!r}])
        print(*filter(importlib.util.find_spec, ["torch", "accelerate", "peft", "fastapi"]))
    """
    script = ROOT / "tests/run_package_tests.py"
    assert run_subprocess(sys.executable, "-c", textwrap.dedent(code), script).split() == expected


@pytest.mark.parametrize("project", PROJECTS)
def test_builds_a_complete_wheel_from_the_sdist(project, tmp_path):
    run_module("build", "--no-isolation", "--outdir", tmp_path, ROOT / project)
    wheel_files = read_wheel(tmp_path)
    source_directory = ROOT / project / "src"
    expected_names = {
        path.relative_to(source_directory).as_posix()
        for path in source_directory.rglob("*.*")
        if "__pycache__" not in path.parts
    }
    assert {name for name in wheel_files if ".dist-info/" not in name} == expected_names
    expected_sources = set() if project == "shared" else {f"@{(ROOT / 'shared').as_uri()}"}
    assert get_shared_sources(get_requirements(wheel_files)) == expected_sources


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree's packages, without their weights and tests."""
    directory = tmp_path_factory.mktemp("repository")
    ignore = shutil.ignore_patterns("*.safetensors", "tests", "__pycache__")
    for name in ("shared", "packages"):
        shutil.copytree(ROOT / name, directory / name, ignore=ignore)
    shutil.copy(ROOT / "hatch_build.py", directory)
    git = ["git", "-C", directory, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in ("init", "add .", "commit --message All", "repack -d", "update-server-info"):
        run_subprocess(*git, *arguments.split())
    return directory


@pytest.fixture
def private_host(repository):
    """The address of an HTTP server that serves `repository` only to user:TOKEN."""
    authorization = "Basic " + base64.b64encode(f"user:{TOKEN}".encode()).decode()

    class AuthenticatingHandler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] == authorization:
                super().do_GET()
            else:
                self.send_response(401)
                self.send_header("WWW-Authenticate", "Basic")
                self.end_headers()

    handler = partial(AuthenticatingHandler, directory=repository)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_resolves_shared_to_the_same_checkout_for_a_directory(repository):
    requirements = resolve_with_pip(repository / "packages/xnlg")
    assert requirements.keys() == {"steertext-xnlg", "steertext-shared"}
    expected_source = f"@{(repository / 'shared').as_uri()}"
    assert get_shared_sources(requirements["steertext-xnlg"]) == {expected_source}


def test_resolves_shared_to_the_same_commit_for_a_git_url(repository):
    commit = run_subprocess("git", "-C", repository, "rev-parse", "HEAD").strip()
    requirements = resolve_with_pip(f"git+{repository.as_uri()}#subdirectory=packages/xnlg")
    assert requirements.keys() == {"steertext-xnlg", "steertext-shared"}
    expected_source = f"@git+file://localhost{repository}@{commit}#subdirectory=shared"
    assert get_shared_sources(requirements["steertext-xnlg"]) == {expected_source}


@pytest.fixture
def git_variables(tmp_path):
    """Environment variables that isolate git and the build hook from the user's home directory."""
    return {
        "GIT_CONFIG_GLOBAL": str(tmp_path / "gitconfig"),
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_TERMINAL_PROMPT": "0",
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "no_proxy": "*",
    }


def test_resolves_two_packages_from_a_url_with_a_token(private_host, git_variables):
    url = f"git+http://user:{TOKEN}@{private_host}/.git#subdirectory=packages"
    requirements = resolve_with_pip(f"{url}/ilm", f"{url}/xnlg", **git_variables)
    assert requirements.keys() == {"steertext-ilm", "steertext-xnlg", "steertext-shared"}
    assert TOKEN not in json.dumps(requirements)


@pytest.mark.parametrize("token_source", ["url", "insteadOf"])
def test_writes_no_token_to_the_wheel_or_the_cache(
    private_host, git_variables, tmp_path, token_source
):
    url = f"http://user:{TOKEN}@{private_host}"
    if token_source == "insteadOf":
        (tmp_path / "gitconfig").write_text(f'[url "{url}"]\ninsteadOf = http://{private_host}')
        url = f"http://{private_host}"
    target = f"git+{url}/.git#subdirectory=packages/ilm"
    options = [*OFFLINE_PIP_FLAGS, "--no-deps", "--wheel-dir", tmp_path]
    run_module("pip", "wheel", *options, target, **git_variables)
    wheel_files = read_wheel(tmp_path)
    (source,) = get_shared_sources(get_requirements(wheel_files))
    assert source.startswith("@file://" if token_source == "url" else f"@git+{url}/")
    cached_files = [path.read_bytes() for path in tmp_path.glob("cache/**/*") if path.is_file()]
    assert not any(TOKEN.encode() in data for data in (*wheel_files.values(), *cached_files))


def test_requires_shared_by_version_in_a_release_wheel(repository, tmp_path):
    options = ["--no-isolation", "--outdir", tmp_path]
    run_module("build", *options, repository / "packages/ilm", STEERTEXT_RELEASE="1")
    version = next(tmp_path.glob("*.whl")).name.split("-")[1]
    assert get_shared_sources(get_requirements(read_wheel(tmp_path))) == {f"=={version}"}
