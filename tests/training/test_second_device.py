"""Each use of a device gives what the CPU gives: on the stand-in always, and on CUDA where there is one."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import get_args
from unittest.mock import patch

import numpy as np
import pytest
import torch

import surlon
from explanation.small import small_cohort, small_model, small_records, small_study
from privacy import made_up
from surlon.core.devices import within_memory
from surlon.data.cohort.roles import Selection
from surlon.features.batches import make_batch
from surlon.features.workspace import Workspace
from surlon.models.insight import insight
from surlon.privacy import noise
from surlon.questions.bounded import blank_predictor
from surlon.questions.gradients import NetworkGradient
from surlon.questions.plan import plan_of
from surlon.questions.scorers import ModelScorer
from surlon.study.kinds import BUILT_IN
from surlon.study.training import TrainingSettings
from surlon_sim import simulate
from training import small, stand_in
from training.test_likelihood import separable

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
PRIVATE_KINDS = [name for name, kind in BUILT_IN.items() if kind.private]
STRATEGIES = get_args(TrainingSettings.model_fields["strategy"].annotation)
BRIEF = {"training": {"max_steps": 2, "local_epochs": 1, "penalizer": 0.05, "l1_ratio": 0}, "simulation": {"sites": 1}}


@pytest.fixture(scope="module")
def on_stand_in(pytestconfig):
    process = ProcessPoolExecutor(1, get_context("spawn"), stand_in.install)
    with pytest.MonkeyPatch.context() as patched, process:
        patched.syspath_prepend(pytestconfig.rootpath)  # The process imports this module by pytest's name for it.
        yield lambda *call: process.submit(stand_in.run, *call).result()


def agrees_with_the_cpu(device, use, *arguments):
    found, expected = use(device, *arguments), use("cpu", *arguments)
    np.testing.assert_allclose(found, expected, atol=2e-3 if device == "cuda" else 1e-4, equal_nan=False)


@pytest.fixture(params=[stand_in.DEVICE, pytest.param("cuda", marks=[pytest.mark.gpu, needs_cuda])])
def agrees(request):
    if request.param == "cuda":
        return partial(agrees_with_the_cpu, "cuda")
    return partial(request.getfixturevalue("on_stand_in"), agrees_with_the_cpu)


def survival_after_training(device, study, records):
    generator = np.random.default_rng(0)
    with patch.object(noise, "_secure_generator", lambda: generator):
        model = simulate(study, data=records, device=device).model
    return surlon.predict(model, records, device=device).survival.dropna().to_numpy()


def brief_run(model, strategy):
    study = small.scan_study(model={"smoothness": 1, "convolutions": 1, "components": 2} | model, **BRIEF)
    return study.with_settings(training={"strategy": strategy}), small.with_scans(study, small.table())


@pytest.mark.parametrize(
    ("kind", "strategy"),
    [("cnn-lstm", "fedadam"), ("lofpca-cox", "exact")],
)
def test_training_evaluation_and_prediction(agrees, kind, strategy):
    agrees(survival_after_training, *brief_run({"kind": kind}, strategy))


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("model", [{"preset": "paper"}, *({"kind": kind} for kind in BUILT_IN)], ids=str)
def test_every_kind_under_every_strategy(model, strategy):
    agrees_with_the_cpu("cuda", survival_after_training, *brief_run(model, strategy))


def mixture_gradient(device, model, records):
    site, scorer = Workspace(model.study, records, device), ModelScorer(predictor=model.predictor, dropout_seed=1)
    return separable(site.ask, model.study, scorer, model.baseline)[1]


@pytest.fixture(scope="module")
def promise():
    records = small_records(study := small_study(kind="promise"))
    return small_model(study, records), records


def test_the_mixtures_losses(agrees, promise):
    agrees(mixture_gradient, *promise)


def private_study(kind):
    privacy = {"train_network": kind in ("surlonformer", "promise") or None}
    return made_up.scan_study(model={"kind": kind, "vision_layers": 2, "convolutions": 1}, privacy=privacy, **BRIEF)


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("kind", PRIVATE_KINDS)
def test_private_training(kind, strategy):
    study = private_study(kind).with_settings(training={"strategy": strategy})
    agrees_with_the_cpu("cuda", survival_after_training, study, made_up.records_of(made_up.ordinary_patients(40)))


def clipped_gradient(device, study, question, release):
    records = made_up.records_of([made_up.patient(seed, visits=2) for seed in range(8)])
    with patch.object(noise, "_secure_generator", lambda: np.random.default_rng(0)):
        site = Workspace(study, records, device)
        return within_memory(lambda: question.total(site, release), device)


@pytest.mark.parametrize("kind", ["surlonformer", "promise", "cnn-lstm"])
def test_a_samples_private_gradient(agrees, kind):
    blank = blank_predictor(study := private_study(kind))
    weights = blank.network + np.random.default_rng(0).normal(0, 0.2, len(blank.network)).astype(np.float32)
    question = NetworkGradient(
        selection=Selection(role="train"),
        predictor=blank.replace(network=weights),
        log_hazard=plan_of(study).blank_hazard().log_hazard - 2,
        dropout_seed=1,
    )
    agrees(clipped_gradient, study, question, question.release(study).replace(sample_rate=0.7))


def explained(device, model, table):
    found = surlon.explain(model, table, "001", device=device)
    attributions = insight(model, found.case.history, found.case.at, np.array([12.0]), device).attributions
    return np.concatenate([found.occlusion.by_region.ravel(), found.contributions.contribution, attributions.ravel()])


def test_occlusion_and_attributions(agrees, promise, tmp_path):
    small_cohort(patients=3).write(tmp_path)
    agrees(explained, promise[0], tmp_path / "visits.csv")


def waits_for_a_batch(device):
    study, records = made_up.scan_study(), made_up.records_of(made_up.ordinary_patients(4))
    batch = make_batch(study, blank_predictor(study).scaling, records, np.ones((4, 1)), np.ones((4, 1), int), device)
    waits = dict(stand_in.waits)
    batch.table.cpu()
    return waits


def test_preparing_a_batch_never_waits_for_the_device(on_stand_in):
    assert on_stand_in(waits_for_a_batch) == {}


def break_each_rule(device):
    here, there = torch.ones(2), torch.ones(2, device=device)
    assert (there[torch.arange(2)] + here.sum()).cpu().tolist() == [3, 3]
    for mistake in (
        lambda: here + there,
        lambda: here[there.long()],
        lambda: here.sum().add_(there.sum()),
        lambda: np.asarray(there),
        lambda: torch.randn(2, device=device, generator=torch.Generator()),
    ):
        with pytest.raises(RuntimeError, match=r"same device|numpy|generator"):
            mistake()


def test_the_stand_in_refuses_what_cuda_refuses(on_stand_in):
    on_stand_in(break_each_rule)
