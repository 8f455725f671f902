"""Random cohorts of any size and shape, for timing."""

from collections.abc import Callable
from dataclasses import replace
from statistics import median
from time import perf_counter

import numpy as np
import torch

from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import EVERYONE, scramble
from surlon.estimation.baseline import breslow_baseline
from surlon.estimation.scaling import fit_scaling
from surlon.features.question import Ask
from surlon.models.objectives.full_likelihood import FittedLikelihood
from surlon.models.predictor import Predictor
from surlon.questions.follow_up import shared_grid
from surlon.questions.scorers import ModelScorer
from surlon.questions.separable_loss import Members, SeparableLoss
from surlon.study.schema import Study

_DISTINCT_SCANS = 512


def random_records(study: Study, patients: int, visits: int = 5) -> Records:
    """Regular visits up to the last landmark, a tenth of them missed, and follow-up as in the paper's simulation."""
    random, last = np.random.default_rng(0), study.prediction.starts[-1]
    time, schedule = random.exponential(100, patients), np.linspace(0, last, visits).round(6)
    attended = (schedule < time[:, None]) & ((random.random((patients, visits)) < 0.9) | (schedule == 0))
    total = int(attended.sum())
    records = Records(
        patients=np.arange(patients).astype(str),
        keys=scramble(np.arange(1, patients + 1, dtype=np.uint64)),
        offsets=np.append(0, attended.sum(1).cumsum()),
        visit_time=schedule[np.nonzero(attended)[1]],
        numeric=np.zeros((total, 0)),
        categorical=np.zeros((total, 0), np.int32),
        scan_index=np.arange(total) % _DISTINCT_SCANS,
        time=np.minimum(time, 120),
        event=time < 120,
    )
    return replace(records, scans=random.standard_normal((_DISTINCT_SCANS, 1, *study.scans.size), np.float32))


def exact_gradient(ask: Ask, study: Study) -> Callable[[], object]:
    """One network's `exact` step over every patient, with new weights each time."""
    predictor = Predictor.untrained(study, fit_scaling(ask, study, EVERYONE).scaling)
    baseline, weights = (
        breslow_baseline(
            ask, study, ModelScorer(predictor=predictor.linear_alone()), EVERYONE, shared_grid(ask, study)
        ),
        predictor.network,
    )
    assert weights is not None

    def step() -> None:
        alone = Members(weights=weights[None], shifts=np.zeros((1, FittedLikelihood.shifts)), selections=(EVERYONE,))
        question = SeparableLoss(predictor=predictor, baseline=baseline, training=alone, dropout_seed=1)
        weights[:] -= 0.01 * question.split(ask(question))[2][0, : len(weights)]

    return step


def median_seconds(*jobs: Callable[[], object], repeats: int = 5) -> list[float]:
    """After a warm-up. The jobs take turns, so that a change in the machine's load falls on all alike."""
    seconds: list[list[float]] = [[] for _ in jobs]
    for _ in range(1 + repeats):
        for job, times in zip(jobs, seconds, strict=True):
            began = perf_counter()
            job()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times.append(perf_counter() - began)
    return [median(times[1:]) for times in seconds]
