"""A whole private study: exactly the plan's releases, in the plan's order."""

from dataclasses import replace
from functools import partial

import numpy as np

from surlon.core.terminal import Watcher
from surlon.estimation.checkpoint import Checkpoint
from surlon.models.fitted import FittedModel
from surlon.privacy.plan import EVERYONE, require_enough_budget, tests, trainings
from surlon.privacy.statement import release_table
from surlon.questions.cohort_flow import CohortFlow
from surlon.questions.private import PrivateCohort
from surlon.reports.content import PrivacySummary, RunSummary
from surlon.study.schema import Study
from surlon.survival.metrics.folds import combine
from surlon.survival.metrics.results import Evaluation
from surlon_server.federation import Federation
from surlon_server.private.evaluation import evaluate_privately
from surlon_server.private.fit import fit_private
from surlon_server.private.job import PrivateJob

_STANDS_OUT = 3


def run_private(
    study: Study, federation: Federation, checkpoint: Checkpoint, watch: Watcher
) -> tuple[FittedModel, RunSummary]:
    require_enough_budget(study, len(federation.sites))
    federation.epsilon_left()  # A site that cannot pay refuses now, before any other is charged.
    job = PrivateJob(study, federation.ask, len(federation.sites), checkpoint, watch, EVERYONE)
    flow = checkpoint.remember(job.begin("cohort flow"), CohortFlow, lambda: _cohort_flow(job))
    fits = [fit_private(replace(job, selection=training)) for training in trainings(study)]
    evaluations = []
    for test, fit in zip(tests(study), fits, strict=False):
        testing = replace(job, selection=test)
        evaluate = partial(evaluate_privately, testing, fit.model)
        evaluations.append(checkpoint.remember(testing.begin("score tables"), Evaluation, evaluate))

    plan, final = job.plan, fits[-1]
    return final.model, RunSummary(
        study=final.model.study,
        sites=federation.sites,
        flow=flow,
        chosen=final.chosen,
        notes=final.notes + _unexpected_size(job, flow),
        evaluation=combine(evaluations) if evaluations else None,
        baseline=final.model.baseline,
        privacy=PrivacySummary(
            epsilon=plan.epsilon, delta=plan.delta, releases=release_table(plan), left=federation.epsilon_left()
        ),
    )


def _cohort_flow(job: PrivateJob) -> CohortFlow:
    """A reason for leaving patients out is shown only if its count stands out of the noise."""
    noisy = job.ask(PrivateCohort(selection=EVERYONE))
    counts = np.maximum(np.rint(noisy), 0).astype(np.int64)
    counts[:, :-2] *= noisy[:, :-2] > _STANDS_OUT * job.noise("cohort flow")
    return CohortFlow(landmarks=job.study.prediction.landmarks, counts=counts)


def _unexpected_size(job: PrivateJob, flow: CohortFlow) -> tuple[str, ...]:
    expected, found = job.study.privacy.expected_patients or 0, flow.counts.sum(axis=1).mean()
    if abs(found - expected) < 2 * _STANDS_OUT * job.noise("cohort flow") or expected / 2 < found < expected * 2:
        return ()
    return (
        f"The plan was made for {expected:,} patients, and the noisy count is {found:,.0f}, so it suits them badly.",
    )
