"""The documented commands, with none of Ray's switches set by the user."""

import re
import zipfile

from scale_out.namespace import LOOPBACK, ROOT, run_isolated

SIMULATE = """
surlon simulate "$STUDY" --out run --engine ray --workers 2
echo "left on disk: [$(ls /mnt)]"
timeout 120 bash -c 'while grep -qsaE "^(ray::|[^ ]*/(raylet|gcs_server))" /proc/[0-9]*/cmdline; do sleep 0.1; done'
"""
FLWR_RUN = """
. "$APP/offline.sh"
flwr run "$APP" local --stream --run-config "study='$STUDY' out='$PWD/run'" \
    --federation-config "num-supernodes=3 client-resources-num-cpus=1 init-args-num-cpus=1"
flwr build --app "$APP"
"""


def test_simulate_gives_the_in_process_results_on_loopback_and_leaves_nothing_behind(
    study_file, assert_in_process_results, tmp_path
):
    # A cluster that the environment names gets no patients unless --cluster asks for it.
    done = run_isolated(SIMULATE, tmp_path, STUDY=str(study_file), RAY_ADDRESS="127.0.0.1:9")

    assert_in_process_results(tmp_path / "run")
    assert done.bound | done.tried <= LOOPBACK
    assert "left on disk: []" in done.output
    assert not re.search(r"Warning|\.cc:\d+", done.output), done.output


def test_flwr_run_gives_the_in_process_results_on_loopback(study_file, assert_in_process_results, tmp_path):
    done = run_isolated(FLWR_RUN, tmp_path, STUDY=str(study_file), APP=str(ROOT / "deploy" / "flower-app"))

    assert (tmp_path / "run" / "report.html").exists(), done.output
    assert_in_process_results(tmp_path / "run")
    assert done.bound | done.tried <= LOOPBACK
    with zipfile.ZipFile(next(tmp_path.glob("*.fab"))) as bundle:
        assert set(bundle.namelist()) == {"pyproject.toml", ".info/CONTENT"}
