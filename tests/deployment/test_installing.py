"""The lock, and the scripts that install from it. The real pip runs, on indexes of empty packages."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
SCRIPTS = ["with-env", "deploy/install", "deploy/locked-pip", "deploy/wheelhouse"]


def locked_versions():
    lines = (ROOT / "requirements.lock").read_text(encoding="utf-8").splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    here = [pin for pin in pins if not pin.marker or pin.marker.evaluate()]
    return {pin.name: str(pin.specifier).removeprefix("==") for pin in here}


def test_the_lock_pins_all_that_the_project_needs_within_its_ranges():
    locked, seen = locked_versions(), set()
    groups = [PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()]
    waiting = [(text, "") for group in groups for text in group]
    while waiting:
        text, extra = waiting.pop()
        needed = Requirement(text)
        name = canonicalize_name(needed.name)
        if name == "surlon" or (needed.marker and not needed.marker.evaluate({"extra": extra})):
            continue
        assert name in locked, f"{name} is not pinned. Run deploy/lock."
        assert needed.specifier.contains(locked[name], prereleases=True), f"The pin is not {text}. Run deploy/lock."
        for asked in {(name, extra) for extra in ("", *needed.extras)} - seen:
            seen.add(asked)
            with suppress(PackageNotFoundError):  # An extra that the tests do not use.
                waiting += [(text, asked[1]) for text in requires(name) or []]


def write_wheel(folder, name, version, *needs):
    folder.mkdir(parents=True, exist_ok=True)
    stem = f"{name.replace('-', '_')}-{version}"
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        about = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        wheel.writestr(f"{stem}.dist-info/METADATA", about + "".join(f"Requires-Dist: {need}\n" for need in needs))
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")
    links = [f'<a href="{file.name}">{file.name}</a>' for file in folder.glob("*.whl")]
    (folder / "index.html").write_text("<!DOCTYPE html>" + "".join(links))


BACKEND = """
import shutil
def build_wheel(folder, *_, **__):
    return shutil.copy("surlon-1-py3-none-any.whl", folder).rpartition("/")[2]
build_editable = build_wheel
"""


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """An ordinary one: PyPI has only the CUDA build, PyTorch's index has the others, and both have newer releases."""
    root = tmp_path_factory.mktemp("machine") / "a b"
    for version in ("2.13.0", "2.14.0"):
        write_wheel(root / "pypi/torch", "torch", version, "cuda-toolkit")
        write_wheel(root / "pytorch/cpu/torch", "torch", f"{version}+cpu")
        write_wheel(root / "pytorch/cu126/torch", "torch", f"{version}+cu126", "cuda-toolkit==12")
    for name, version in [("numpy", 1), ("numpy", 2), *(("cuda-toolkit", version) for version in (12, 13, 14))]:
        write_wheel(root / "pypi" / name, name, version)

    project = root / "project"
    write_wheel(project, "surlon", 1, "numpy", "torch>=2.11")
    shutil.copytree(ROOT / "deploy" / "systemd", project / "deploy" / "systemd")
    for script in SCRIPTS:
        shutil.copy(ROOT / script, project / script)
    (project / "backend.py").write_text(BACKEND)
    (project / "pyproject.toml").write_text('[build-system]\nrequires=[]\nbuild-backend="backend"\nbackend-path=["."]')
    (project / "requirements.lock").write_text("cuda-toolkit==13\nnumpy==1\ntorch==2.13.0\n")
    settings = {
        "PATH": os.environ["PATH"],
        "PYTHON": sys.executable,
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_NO_CACHE_DIR": "1",
        "PIP_INDEX_URL": (root / "pypi").as_uri(),
        "SURLON_TORCH_INDEX": (root / "pytorch").as_uri(),
    }

    def run(script, *arguments, **variables):
        command = [project / script, *arguments]
        return subprocess.run(command, env=settings | variables, capture_output=True, encoding="utf-8")

    return run


def installed(environment):
    found = (folder.stem for folder in environment.glob("lib/*/site-packages/*.dist-info"))
    return {name for name in found if not name.startswith(("pip-", "setuptools-", "surlon-"))}


def test_with_env_takes_the_cpu_build_until_it_is_asked_for_cuda(machine, tmp_path):
    def after(**variables):
        done = machine("with-env", "true", SURLON_ENV=str(tmp_path), **variables)
        assert done.returncode == 0, done.stderr
        return installed(tmp_path)

    assert after() == {"numpy-1", "torch-2.13.0+cpu"}
    assert after(SURLON_TORCH="cuda") == after() == {"numpy-1", "torch-2.13.0", "cuda_toolkit-13"}
    assert after(SURLON_TORCH="cu126") == {"numpy-1", "torch-2.13.0+cu126", "cuda_toolkit-12"}
    wrong = machine("with-env", "true", SURLON_ENV=str(tmp_path), SURLON_TORCH="gpu")
    assert wrong.returncode == 2 and "no build 'gpu'" in wrong.stderr


@pytest.fixture(scope="module")
def bundle(machine, tmp_path_factory):
    """Made where pip's own sources have the CPU build, and PyTorch's index must not be asked."""
    root = tmp_path_factory.mktemp("bundle")
    write_wheel(root / "mirror", "torch", "2.13.0+cpu")
    sources = {"PIP_FIND_LINKS": str(root / "mirror"), "SURLON_TORCH_INDEX": str(root / "absent")}
    done = machine("deploy/wheelhouse", root / "a b", **sources)
    assert done.returncode == 0, done.stderr
    assert "absent" not in done.stderr
    return root / "a b", done.stdout.split()[-1]


def test_a_bundle_installs_the_locked_versions_and_overwrites_nothing(machine, bundle, tmp_path):
    folder, fingerprint = bundle
    done = machine(folder / "install", tmp_path / "new", PIP_INDEX_URL=(tmp_path / "absent").as_uri())
    assert done.returncode == 0, done.stderr
    assert fingerprint in done.stdout
    for script in (folder / "install", "deploy/wheelhouse"):
        assert machine(script, tmp_path / "new").returncode == 2
    assert installed(tmp_path / "new") == {"numpy-1", "torch-2.13.0+cpu"}


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("numpy-1-py3-none-any.whl", lambda file: file.write_bytes(file.read_bytes()[:-1])),
        ("numpy-1-py3-none-any.whl", Path.unlink),
        ("other-1-py3-none-any.whl", Path.touch),
    ],
    ids=["cut short", "missing", "added"],
)
def test_a_changed_bundle_is_refused_by_the_file_s_name(machine, bundle, name, harm, tmp_path):
    copy = shutil.copytree(bundle[0], tmp_path / "copy")
    harm(copy / "wheels" / name)
    done = machine(copy / "install", tmp_path / "new")
    assert done.returncode == 2 and name in done.stderr
    assert not (tmp_path / "new").exists()
