"""Options and the sharing out of a cluster, with no Ray running."""

import sys
from importlib.util import find_spec

import pytest
from hypothesis import given
from hypothesis import strategies as st

from surlon.cli import main
from surlon.core.errors import UserError
from surlon_sim.scale_out.allocation import Allocation, allocate, balance

NODES = st.lists(st.fixed_dictionaries({"CPU": st.integers(1, 16), "GPU": st.integers(0, 3)}), min_size=1, max_size=4)


def refusal(command, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["surlon", *command.split(), "absent.toml", "--out", "unused"])
    with pytest.raises(SystemExit) as stop:
        main()
    assert stop.value.code == 2
    return capsys.readouterr().err


@pytest.mark.parametrize("command", ["simulate", "compare"])
def test_a_missing_extra_says_what_to_install(command, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "pip install 'surlon[ray]'" in refusal(f"{command} --engine ray", monkeypatch, capsys)


@pytest.mark.skipif(find_spec("ray") is None, reason="ray is not installed")
@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        ("simulate --engine dask", "Use in-process or ray"),
        ("simulate --workers 2", "--workers is for Ray"),
        ("compare --cluster auto", "--cluster is for Ray"),
        ("simulate --engine ray --cluster localhost", "Give the HOST:PORT"),
        ("simulate --engine ray --cluster ray://localhost:10001", "Give the HOST:PORT"),
        ("compare --engine ray --cluster localhost:70000", "Give the HOST:PORT"),
    ],
)
def test_wrong_options_are_refused_before_anything_is_read(command, remedy, monkeypatch, capsys):
    assert remedy in refusal(command, monkeypatch, capsys)


@pytest.mark.parametrize(
    ("nodes", "jobs", "workers", "device", "expected"),
    [
        ([{"CPU": 16}], 4, None, "auto", Allocation(4, 4, 0, "cpu")),
        ([{"CPU": 16}], 100, None, "auto", Allocation(16, 1, 0, "cpu")),
        ([{"memory": 1}, {"CPU": 2}, {"CPU": 4}], 9, 2, "auto", Allocation(2, 2, 0, "cpu")),
        ([{"CPU": 8, "GPU": 2}, {"CPU": 32}], 9, None, "auto", Allocation(2, 4, 1, "auto")),
        ([{"CPU": 8, "GPU": 2}], 9, 4, "cuda", Allocation(4, 2, 0.5, "cuda")),
        ([{"CPU": 8, "GPU": 2}], 9, None, "cpu", Allocation(8, 1, 0, "cpu")),
    ],
)
def test_what_each_worker_gets(nodes, jobs, workers, device, expected):
    assert allocate(nodes, jobs, workers, device) == expected


@given(NODES, st.integers(1, 60), st.none() | st.integers(1, 60), st.sampled_from(["auto", "cpu"]))
def test_all_workers_fit_at_once(nodes, jobs, workers, device):
    allocation = allocate(nodes, jobs, workers, device)
    assert 1 <= allocation.workers <= min(jobs, workers or jobs)
    free = [[node["CPU"], node["GPU"] * 10_000] for node in nodes]
    need = allocation.cpus, round(allocation.gpus * 10_000)
    for _ in range(allocation.workers):
        node = next(node for node in free if node[0] >= need[0] and node[1] >= need[1])
        node[:] = node[0] - need[0], node[1] - need[1]


@pytest.mark.parametrize(
    ("nodes", "device", "remedy"),
    [([{"CPU": 2}], "cuda", "has a GPU"), ([{"CPU": 2, "GPU": 2}], "cuda:1", "hands out"), ([{}], "cpu", "--num-cpus")],
)
def test_a_cluster_that_cannot_serve_is_refused(nodes, device, remedy):
    with pytest.raises(UserError, match=remedy):
        allocate(nodes, 4, None, device)


def test_a_large_site_has_a_worker_to_itself():
    assert balance([10, 100, 30, 40], 2) == [1, 0, 1, 1]
