"""A cluster from `ray start --head`, whose node cannot see the study's files."""

import json
from importlib.metadata import version

import pandas as pd
import pytest

from deployment.cohort import write_study
from scale_out.namespace import LOOPBACK, ROOT, run_isolated
from surlon.data.study_file import load_study
from surlon_sim import compare, simulate
from surlon_sim.comparison.variants import crossed

SCRIPT = """
ln -s "$DATA" data
mkdir home
echo 'provider: {type: local}' > home/ray_bootstrap_config.yaml
export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
HOME=$PWD/home RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL= RAY_worker_niceness=0 unshare --mount bash -ec '
    mount -t tmpfs tmpfs "$DATA"
    CUDA_VISIBLE_DEVICES=99 ray start --head --port 6379 --num-cpus 1 --num-gpus 1 --include-dashboard false'
python -P "$DRIVER" 127.0.0.1:6379
"""


@pytest.fixture(scope="module")
def private_study(study_file):
    privacy = {"epsilon": 50, "expected_patients": 240, "bounds": {"age": [40, 100]}, "image_bounds": [-8, 8]}
    model = {"kind": "cox", "linear_path": True}
    return write_study(study_file.with_name("private.toml"), model=model, privacy=privacy, simulation={"masks": True})


@pytest.fixture(scope="module")
def folder(study_file, private_study, tmp_path_factory):
    folder, driver = tmp_path_factory.mktemp("cluster"), ROOT / "tests" / "scale_out" / "driver.py"
    done = run_isolated(SCRIPT, folder, DATA=str(study_file.parent), DRIVER=str(driver))
    assert done.tried <= LOOPBACK
    return folder


def test_a_run_that_loses_its_worker_still_gives_the_in_process_results(folder, assert_in_process_results):
    assert (folder / "killed").exists()
    assert_in_process_results(folder / "run")


def test_compare_gives_the_in_process_results(folder, study_file, tmp_path):
    variants = crossed(load_study(study_file), ["cox"], [], ["all", "table"])
    compare(study_file, variants, tmp_path, folds=2, device="cpu")
    expected = pd.read_csv(tmp_path / "metrics.csv")
    assert expected["variant"].nunique() == 2
    pd.testing.assert_frame_equal(pd.read_csv(folder / "compared" / "metrics.csv"), expected, check_exact=True)


def test_a_private_study_spends_the_same_budget_with_noise_of_its_own(folder, private_study, tmp_path):
    simulate(private_study, tmp_path, device="cpu")
    ours, theirs = (json.loads((run / "privacy.json").read_text()) for run in (tmp_path, folder / "private"))
    assert theirs == ours
    assert theirs["releases"]
    assert (folder / "private" / "baseline.csv").read_text() != (tmp_path / "baseline.csv").read_text()


def test_a_user_s_mistake_inside_a_worker_arrives_as_it_was_raised(folder):
    assert (folder / "no-gpu").read_text() == "There is no device 'cuda' here. Use auto, or one of: cpu."
    assert (folder / "task").read_text() == "Mend it."


def test_a_node_with_another_release_is_named(folder):
    assert f"node 127.0.0.1 has surlon {version('surlon')}, and this is 0.0.1" in (folder / "other-release").read_text()


def test_a_ray_that_the_caller_started_is_left_running(folder):
    assert (folder / "still-connected").read_text() == "True"


def test_a_cluster_that_does_not_answer_is_reported(folder):
    assert "--cluster 127.0.0.1:9: no Ray answers" in (folder / "no-cluster").read_text()
