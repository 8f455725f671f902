"""A private step beside a plain one on the same patients, and beside Opacus taking one patient at a time.

python -m benchmarks.privacy_speed
"""

from collections.abc import Callable
from dataclasses import replace
from statistics import median
from time import process_time
from typing import Any

import numpy as np
import torch
import typer
from opacus.optimizers import DPOptimizer

from benchmarks.workloads import exact_gradient, random_records
from surlon.core.terminal import print_table
from surlon.data.cohort.roles import EVERYONE
from surlon.features.batches import make_batch
from surlon.features.scaling import public_scaling
from surlon.features.workspace import Workspace
from surlon.models.objectives.full_likelihood import FullLikelihood
from surlon.models.patient_gradients import PatientLoss
from surlon.models.predictor import build_network
from surlon.questions.bounded import blank_predictor
from surlon.questions.gradients import NetworkGradient
from surlon.questions.patient_inputs import patient_targets
from surlon.questions.plan import plan_of, private_plan
from surlon_sim.cohorts.paper import paper_study

_CASES: dict[str, tuple[int, dict[str, Any]]] = {
    "default, 64×64": (256, {}),
    "2 layers of width 32, 64×64": (128, {"model": {"width": 32, "vision_layers": 2, "sequence_layers": 2}}),
    "default, 48×56×48": (32, {"scans": {"size": [48, 56, 48]}}),
}


def _private_step(site: Workspace) -> Callable[[], object]:
    """Sampling, gradients, clipping and noise."""
    log_hazard = plan_of(site.study).blank_hazard().log_hazard - 2
    question = NetworkGradient(
        selection=EVERYONE,
        predictor=blank_predictor(site.study).replace(smoothness=16),
        log_hazard=log_hazard,
        dropout_seed=1,
    )
    assert private_plan(site.study).release("network", EVERYONE).sample_rate == 1
    return lambda: site.ask(question)


def _opacus_step(site: Workspace) -> Callable[[], object]:
    """The same network and loss on prepared tensors, with Opacus's optimiser to clip, add up and add noise.

    Opacus's hooks would take each scan for a patient, so each patient has a backward pass of their own.
    """
    study, rows = site.study, site.rows
    blank = plan_of(study).blank_hazard()
    objective = FullLikelihood.on(study, replace(blank, log_hazard=blank.log_hazard - 2))
    loss = PatientLoss(build_network(study, 16), objective, len(blank.pieces) - 1, dropout_seed=1)
    starts, patients = np.array([study.prediction.starts]), []
    for patient in np.flatnonzero(site.at_risk.any(axis=1))[:, None]:
        history, in_cohort = site.records.take(patient, rows.visible[patient].max(axis=1)), site.at_risk[patient]
        targets = tuple(part.float() for part in patient_targets(objective, history.outcome))
        batch = make_batch(study, public_scaling(study), history, starts, rows.visible[patient])
        patients.append((batch, torch.zeros(in_cohort.shape), torch.tensor(in_cohort), targets))
    optimiser = DPOptimizer(
        torch.optim.SGD(loss.parameters(), lr=0), noise_multiplier=1, max_grad_norm=1, expected_batch_size=len(patients)
    )

    def step() -> None:
        for patient in patients:
            optimiser.zero_grad(set_to_none=True)
            for parameter, gradient in zip(
                optimiser.params, torch.autograd.grad(loss(*patient), optimiser.params), strict=True
            ):
                parameter.grad_sample = gradient[None]
            optimiser.signal_skip_step(patient is not patients[-1])
            optimiser.step()

    return step


def main(repeats: int = 7) -> None:
    rows = []
    for name, (patients, settings) in _CASES.items():
        plain = paper_study(evaluation={"test_fraction": 0}, **settings)
        privacy = {"epsilon": 8, "expected_patients": patients, "image_bounds": (-3, 3), "train_network": True}
        records = random_records(plain, patients, visits=4)
        site = Workspace(plain.with_settings(privacy=privacy), records)
        jobs = exact_gradient(Workspace(plain, records).ask, plain), _private_step(site), _opacus_step(site)
        seconds: list[list[float]] = [[], [], []]
        for _ in range(1 + repeats):
            for job, times in zip(jobs, seconds, strict=True):
                began = process_time()
                job()
                times.append(process_time() - began)
        usual, private, opacus = (1000 * median(times[1:]) for times in seconds)
        milliseconds = (f"{each:.0f}" for each in (usual, private, opacus))
        rows.append((name, patients, *milliseconds, f"{private / usual:.2f}×", f"{opacus / private:.1f}×"))
    header = "Model and scans", "Patients", "Plain", "Private", "Opacus", "Private / plain", "Opacus / private"
    print_table("One step, in milliseconds of CPU time", header, rows)


if __name__ == "__main__":
    typer.run(main)
