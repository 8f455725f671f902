import pytest
import torch

from deployment.cohort import write_cohort, write_study
from surlon_sim import simulate


@pytest.fixture(scope="package", autouse=True)
def _one_thread():
    """As in the workers. The last bits of a sum depend on the number of threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="package")
def study_file(tmp_path_factory):
    """Three masked sites with scans, and a network whose every step shows in the result."""
    folder = tmp_path_factory.mktemp("study")
    write_cohort(folder)
    return write_study(folder / "study.toml", training={"max_steps": 4}, simulation={"masks": True})


@pytest.fixture(scope="package")
def assert_in_process_results(study_file, _one_thread):
    expected = study_file.parent / "in-process"
    simulate(study_file, expected, device="cpu")

    def check(run):
        weights = [path.relative_to(expected) for path in expected.glob("model/*")]
        assert weights
        for name in ("metrics.csv", "baseline.csv", *weights):
            assert (run / name).read_bytes() == (expected / name).read_bytes(), name

    return check
