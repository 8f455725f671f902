import logging
import os
import subprocess
import sys
import weakref
from collections import Counter
from contextlib import nullcontext
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from privacy import made_up
from surlon.core import devices
from surlon.core.errors import RunError, UserError
from surlon.features.workspace import Workspace
from surlon.models.networks import transformer, vision
from surlon.models.networks.transformer import EncoderLayer
from surlon.questions.scorers import ModelScorer
from training import small
from training.test_likelihood import pooled, random_predictor

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.fixture(autouse=True)
def _fresh_memory_limits(monkeypatch):
    monkeypatch.setattr(devices, "_halvings", Counter())


def test_an_absent_device_is_named():
    with pytest.raises(UserError, match="no device 'cuda:99'"):
        devices.resolve_device("cuda:99")


def with_gpus(monkeypatch, *working):
    """GPUs that torch counts. One that does not work fails as a card too old for the build does."""
    ones = torch.ones

    def launch(*shape, device):
        if not working[torch.device(device).index or 0]:
            raise torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device\nAdvice")
        return ones(*shape)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(working))
    monkeypatch.setattr(torch, "ones", launch)


@pytest.mark.parametrize(
    ("working", "taken"), [([True, True], "cuda"), ([False], "cpu"), ([False, True], "cuda:1")], ids=str
)
def test_auto_passes_over_a_gpu_that_cannot_compute_and_says_why(working, taken, monkeypatch):
    with_gpus(monkeypatch, *working)
    with mock.patch.object(logging.getLogger("surlon"), "warning") as warn:
        assert devices.resolve_device("auto") == taken
    assert ["no kernel image" in str(call) for call in warn.call_args_list] == [True] * working.count(False)


def test_a_named_gpu_that_cannot_compute_is_refused_with_the_cause(monkeypatch):
    with_gpus(monkeypatch, False, True)
    assert devices.resolve_device("cuda:1") == "cuda:1"
    with pytest.raises(UserError, match=r"cannot use cuda: CUDA error: no kernel image .* device\. "):
        devices.resolve_device("cuda")


TRITON_KERNELS = """
import torch
from packaging.version import Version
from torch._native import registry, triton_utils
from torch._native.ops.bmm_outer_product import triton_impl
triton_utils._check_runtime_available = lambda: (True, Version("3.7"))  # as in the CUDA build
triton_utils._version_is_sufficient.cache_clear()
triton_impl.register_to_dispatch()
print(registry.get_dsl_operations("triton"))
"""


@pytest.mark.skipif(find_spec("torch._native") is None, reason="this PyTorch has no kernels that it compiles")
@pytest.mark.parametrize(("first", "compiled"), [("pass", "['bmm']"), ("import surlon_client", "[]")])
def test_pytorch_takes_no_kernel_that_needs_a_compiler(first, compiled):
    environment = {key: value for key, value in os.environ.items() if key != "TORCH_DISABLE_NATIVE_JIT"}
    command = [sys.executable, "-c", first + TRITON_KERNELS]
    assert subprocess.check_output(command, env=environment, text=True).strip() == compiled


@pytest.mark.parametrize(
    ("own", "spins"), [({}, "3000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "passive"}, "0")]
)
def test_pytorch_s_waiting_threads_soon_give_way_unless_the_user_has_chosen(own, spins):
    others = {key: value for key, value in os.environ.items() if key not in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY")}
    environment = others | own | {"OMP_DISPLAY_ENV": "verbose"}
    command = [sys.executable, "-c", "import surlon, torch"]
    assert (
        f"GOMP_SPINCOUNT = '{spins}'" in subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    )


def test_chunks_halve_until_they_fit(monkeypatch):
    monkeypatch.setattr(devices, "_MOST_HALVINGS", 4)

    def job(limit):
        if devices.chunk_floats("cpu") > limit:
            raise torch.OutOfMemoryError
        return devices.chunk_floats("cpu")

    assert devices.within_memory(lambda: job(3_000_000), "cpu") == 2**21
    with pytest.raises(RunError, match="too little free memory"):
        devices.within_memory(lambda: job(0), "cpu")
    assert devices.chunk_floats("cpu") == 2**21


def failing_with(*errors):
    errors = list(errors)

    def job():
        if errors:
            raise errors.pop(0)

    return job


def test_a_librarys_own_lack_of_memory_is_retried_and_no_other_error():
    job = failing_with(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), RuntimeError("another fault"))
    with pytest.raises(RuntimeError, match="another fault"):
        devices.within_memory(job, "cpu")
    assert devices._halvings["cpu"] == 1


def test_a_job_inside_another_frees_that_ones_cache():
    cache = ["chunks"]
    inner = failing_with(torch.OutOfMemoryError())
    devices.within_memory(lambda: devices.within_memory(inner, "cpu"), "cpu", cache.clear)
    assert not cache


def test_a_failure_while_prefetching_frees_its_tensors_before_the_retry():
    held = []

    def prepare(_):
        held.append(weakref.ref(values := torch.ones(1)))
        if len(held) == 1:
            raise torch.OutOfMemoryError
        return values, held[0]()

    # Any name but "cpu" gets the thread.
    ((_, first),) = devices.within_memory(lambda: list(devices.prefetched(map(prepare, [0]), "cpu:0")), "cpu")
    assert first is None


def test_convolutions_lose_tf32_only_during_a_job():
    settings = torch.backends.cudnn.conv
    assert devices.within_memory(lambda: settings.fp32_precision, "cuda") == "ieee"
    assert settings.fp32_precision == "tf32"


@pytest.mark.parametrize("masks", [0, 1, 7])
def test_attention_in_several_launches_equals_one(masks, monkeypatch):
    layer, tokens = EncoderLayer(4, 2), torch.randn(7, 5, 4)
    allowed = (torch.rand(masks, 5, 5) < 0.5) | torch.eye(5, dtype=torch.bool) if masks else None
    whole, launches = layer(tokens, tokens, allowed), []
    monkeypatch.setattr(transformer, "_MOST_IN_A_LAUNCH", 3)
    layer.query.register_forward_hook(lambda module, given, result: launches.append(len(result)))
    torch.testing.assert_close(layer(tokens, tokens, allowed), whole)
    assert launches == [3, 3, 1]


@pytest.mark.parametrize("private", [False, True])
def test_only_a_private_study_goes_without_bfloat16(private, monkeypatch):
    study, cast = (made_up if private else small).scan_study(model={"vision_layers": 2}), []
    monkeypatch.setattr(vision, "_gains_from_bfloat16", lambda tokens: True)
    monkeypatch.setattr(torch, "autocast", lambda *how: nullcontext(cast.append(how)))
    encoder = vision.VisionEncoder(study, 1)
    encoder.encode(torch.ones_like(encoder.position)[None], SimpleNamespace(scan_of_visit=0))
    assert bool(cast) != private


def gradient_on(device, study, records):
    scorer = ModelScorer(predictor=random_predictor(study, records), dropout_seed=1)
    return pooled(Workspace(study, records, device).ask, study).loss_and_gradient(scorer)[1].ravel()


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize(
    ("model", "tolerance"),
    [({}, 1e-4), ({"kind": "promise"}, 1e-4), ({"kind": "cnn-lstm"}, 1e-4), ({"vision_layers": 3}, 0.03)],
    ids=["surlonformer", "promise", "cnn-lstm", "mixed precision"],
)
def test_the_gradient_agrees_with_the_cpus(model, tolerance):
    study = small.scan_study(model=model)
    records = small.with_scans(study, small.table())
    cpu, cuda = (gradient_on(device, study, records) for device in ("cpu", "cuda"))
    assert np.linalg.norm(cuda - cpu) < tolerance * np.linalg.norm(cpu)


@pytest.mark.gpu
@needs_cuda
def test_attention_takes_more_scans_than_one_launch_holds():
    layer, tokens = EncoderLayer(16, 2).cuda(), torch.randn(70_000, 3, 16, device="cuda", requires_grad=True)
    with torch.autocast("cuda", torch.bfloat16):
        found = layer(tokens, tokens)
    assert torch.autograd.grad(found[..., 0].sum(), tokens)[0].isfinite().all()
    torch.testing.assert_close(found[-9:], layer(tokens[-9:], tokens[-9:]), atol=0.1, rtol=0)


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
