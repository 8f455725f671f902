from collections import Counter

import numpy as np
import pytest
import torch

from surlon.errors import RunError, UserError
from surlon.models import devices
from surlon.questions.scorers import ModelScorer
from surlon.questions.workspace import Workspace
from surlon_sim import simulate
from training import small
from training.test_likelihood import pooled, random_predictor

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.fixture(autouse=True)
def _fresh_memory_limits(monkeypatch):
    monkeypatch.setattr(devices, "_halvings", Counter())


def test_an_absent_device_is_named():
    with pytest.raises(UserError, match="no device 'cuda:99'"):
        devices.resolve_device("cuda:99")


def test_chunks_halve_until_they_fit():
    def job(limit):
        if devices.chunk_floats("cpu") > limit:
            raise torch.OutOfMemoryError
        return devices.chunk_floats("cpu")

    assert devices.within_memory(lambda: job(100_000), "cpu") == 65_536
    with pytest.raises(RunError, match="too little free memory"):
        devices.within_memory(lambda: job(0), "cpu")


def gradient_on(device, study, records):
    scorer = ModelScorer(predictor=random_predictor(study, records), dropout_seed=1)
    return pooled(Workspace(study, records, device).ask, study).loss_and_gradient(scorer)[1].ravel()


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize(("layers", "tolerance"), [(1, 1e-4), (3, 0.03)], ids=["float32", "mixed precision"])
def test_the_gradient_agrees_with_the_cpus(layers, tolerance):
    study = small.scan_study(model={"vision_layers": layers})
    records = small.with_scans(study, small.table())
    cpu, cuda = (gradient_on(device, study, records) for device in ("cpu", "cuda"))
    assert np.linalg.norm(cuda - cpu) < tolerance * np.linalg.norm(cpu)


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("strategy", ["exact", "fedavg"])
@pytest.mark.parametrize("model", [{}, {"linear_path": False}, {"kind": "cox"}])
def test_a_study_agrees_with_the_cpus(model, strategy):
    study = small.scan_study(model=model, training={"max_steps": 10, "strategy": strategy})
    records = small.with_scans(study, small.table())
    cohort = records.take(np.flatnonzero(records.at_risk(8)))
    cpu, cuda = (
        simulate(study, data=records, device=device).model.forecast(cohort, 8, device).survival([12])
        for device in ("cpu", "cuda")
    )
    np.testing.assert_allclose(cuda, cpu, atol=1e-3)


@pytest.mark.gpu
@needs_cuda
def test_a_gpu_that_runs_out_of_memory_recovers():
    study = small.scan_study(scans={"size": [512, 512]}, model={"patches": 16})
    records = small.with_scans(study, small.table(300))
    expected = gradient_on("cpu", study, records)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 400e6) / torch.cuda.mem_get_info()[1])
    try:
        found = gradient_on("cuda", study, records)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert devices._halvings["cuda"] > 0
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)
