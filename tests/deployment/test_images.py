"""The images, built from deploy/Dockerfile, run a study by the commands in docs/installing.md. It takes root."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pandas as pd
import pytest
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

import surlon
import surlon_sim
from deployment.cohort import write_cohort, write_study
from deployment.containers import OFFLINE, ROOT, Container, Network, Store, run
from deployment.test_installing import locked_versions
from surlon_sim.loopback import wait_until

pytestmark = pytest.mark.images


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def memory(scratch):
    """buildah's vfs copies a whole image for each layer. On a disk, that takes most of the time."""
    (folder := scratch / "memory").mkdir()
    run("mount", "--types", "tmpfs", "--options", "size=12g,mode=700", "tmpfs", folder)
    yield folder
    run("umount", "--lazy", folder)


@pytest.fixture(scope="module")
def bundle(scratch):
    """For Debian's Python, which the base has."""
    run(ROOT / "deploy/wheelhouse", scratch / "bundle", env=os.environ | {"PYTHON": "/usr/bin/python3"})
    return scratch / "bundle"


@pytest.fixture(scope="module")
def images(scratch, memory, bundle):
    store, mirror = Store(memory / "builder"), scratch / "mirror"
    release = run("sh", "-c", ". /etc/os-release && echo $VERSION_CODENAME")
    run("mmdebstrap", "--variant=apt", "--include=python3-venv", release, scratch / "base.tar")
    store.add_base("base", scratch / "base.tar")

    # The Dockerfile makes and installs a bundle of its own, with the network cut off and this mirror.
    shutil.copytree(bundle / "wheels", mirror, copy_function=os.link, ignore=shutil.ignore_patterns("surlon-*"))
    run(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--wheel-dir",
        mirror,
        "--constraint",
        ROOT / "requirements.lock",
        "hatchling",
    )
    (scratch / "pip.conf").write_text("[global]\nno-index = true\nfind-links = /mirror\n")
    base = ["--build-arg", "BASE=localhost/base"]
    sources = ["--secret", f"id=pip,src={scratch / 'pip.conf'}", "--volume", f"{mirror}:/mirror:ro"]
    store.build("installed", "localhost/installed", *base, *sources, under=OFFLINE)

    # The stage that both share is built once.
    base += ["--build-context", "installed=container-image://localhost/installed"]
    # The site's image reaches another machine's store as the file that `docker save` writes.
    saved = f"docker-archive:{scratch / 'site.tar'}"
    store.build("site", f"{saved}:surlon-site:test", *base, under=OFFLINE)
    store.build("coordinator", "localhost/coordinator", *base)  # With the network, for nginx.
    return {
        "coordinator": store.unpack_and_close("localhost/coordinator", memory / "coordinator"),
        "site": Store(memory / "hospital").unpack_and_close(saved, memory / "site"),
    }


@pytest.fixture(scope="module")
def cohort(scratch):
    for name in ("data", "inbox"):
        (scratch / name).mkdir()
    tables = write_cohort(scratch / "data")
    for table in tables.values():
        table.write_text(table.read_text().replace(f"{scratch}/data/", "/data/"))
    study = write_study(scratch / "data" / "study.toml")
    shutil.copy(study, scratch / "inbox")
    return study, {name: f"/{table.relative_to(scratch)}" for name, table in tables.items()}


@pytest.fixture(scope="module")
def federation(images, cohort, scratch):
    inbox, tables = scratch / "inbox", cohort[1]
    with ExitStack() as stack:
        network = stack.enter_context(closing(Network()))

        def container(name, image, mounts):
            return stack.enter_context(closing(Container(images[image], network, scratch / name, mounts)))

        server = container("coordinator", "coordinator", {"/inbox": inbox})
        sites = {name: container(name, "site", {"/inbox": inbox, "/data": scratch / "data"}) for name in tables}
        server.run("server", "init", "coordinator", "--host", "127.0.0.1")
        for name, site in sites.items():
            site.run("site", "init", "site", "--name", name, "--data", tables[name])
            (inbox / f"{name}.json").write_text(site.execute("cat", "site/request.json"))
        server.run("server", "enrol", "coordinator", *(f"/inbox/{name}.json" for name in sites))
        (inbox / "federation.json").write_text(server.execute("cat", "coordinator/federation.json"))

        def join(site):
            site.run("site", "join", "site", "/inbox/federation.json", "--yes")
            site.run("site", "approve", "site", "/inbox/study.toml", "--yes", "--trust-coordinator")

        with ThreadPoolExecutor() as pool:
            list(pool.map(join, sites.values()))
        for each in (server, *sites.values()):
            assert not each.is_healthy()
            each.start()
        for each in (server, *sites.values()):
            wait_until(each.is_healthy, "a container's health check")
        yield server, sites


def test_three_sites_in_containers_give_the_simulation_s_model(federation, cohort, scratch):
    def predictions(model):
        frame = surlon.predict(model, scratch / "data" / "everyone.csv", landmark=6, horizons=[12, 24])
        assert frame["risk_score"].std() > 0.1
        return frame[["risk_score", "survival"]].to_numpy(float)

    (server, sites), simulated = federation, scratch / "simulated"
    server.run("server", "run", "coordinator", "/inbox/study.toml", "--out", "run")
    surlon_sim.simulate(cohort[0], simulated)
    deployed = predictions(server.volume / "run" / "model")
    np.testing.assert_allclose(deployed, predictions(simulated / "model"), atol=1e-3)
    metrics = (pd.read_csv(folder / "metrics.csv") for folder in (server.volume / "run", simulated))
    pd.testing.assert_frame_equal(*metrics, atol=1e-3)
    for site in sites.values():
        (results,) = (site.volume / "site" / "results").iterdir()
        np.testing.assert_array_equal(predictions(results / "model"), deployed)
        assert (results / "report.html").exists()
        assert list(site.volume.glob(".cache/matplotlib/fontlist*"))
    for each in (server, *sites.values()):
        assert each.is_healthy() and "Traceback" not in each.log()


def test_running_containers_are_backed_up_and_restored(federation):
    server, sites = federation
    for each, role, folder in [(server, "server", "coordinator"), (sites["north"], "site", "site")]:
        each.run(role, "backup", folder, "/backups/first.backup")
        each.close()
        each.run(role, "restore", "/backups/first.backup", folder)
        each.start()
        wait_until(each.is_healthy, "a restored container's health check")


def test_the_containers_have_no_root_no_compiler_and_write_only_to_volumes_and_tmp(federation):
    server, sites = federation
    for each in (server, sites["north"]):
        assert each.execute("id", "-u") == "10001"
        assert each.execute("sh", "-c", "for name in cc gcc clang; do command -v $name; done; true") == ""
        writable = each.execute("sh", "-c", "find / -path /proc -prune -o -type d -writable -prune -print; true")
        assert sorted(writable.split()) == ["/backups", "/tmp", "/var/lib/surlon"]


def test_every_module_and_the_encoders_load_in_the_image(federation):
    """A wheel may need a system library that only a fuller machine has."""
    program = """
import importlib, pkgutil, surlon, surlon_client
for package in (surlon, surlon_client):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        module.name.endswith("__main__") or importlib.import_module(module.name)
import pyarrow.parquet, pyreadstat, python_calamine, SimpleITK
from transformers import ViTModel
"""
    federation[1]["north"].execute("python", "-c", program)


def test_the_bundle_and_the_images_hold_the_locked_versions_and_no_more(bundle, images):
    wheels = dict(parse_wheel_filename(file.name)[:2] for file in (bundle / "wheels").iterdir())
    assert wheels["torch"].local == "cpu"
    assert {
        name: version.public for name, version in wheels.items() if name != "surlon"
    }.items() <= locked_versions().items()
    assert not {"scikit-survival", "torchvision", "triton", "ray", "pytest"} & wheels.keys()
    for image in images.values():
        records = (folder.stem.split("-") for folder in image.files.glob("opt/surlon/lib/*/*/*.dist-info"))
        assert {canonicalize_name(name): Version(version) for name, version in records if name != "pip"} == wheels
