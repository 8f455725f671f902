"""Training on some sites, and testing on others."""

from collections.abc import Mapping
from dataclasses import replace

from surlon.core.errors import UserError
from surlon.core.terminal import Watcher, unwatched
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import Selection, trainings
from surlon.estimation.checkpoint import Checkpoint
from surlon.estimation.evaluation import evaluate_held_out
from surlon.estimation.fit import Fit, fit_model
from surlon.estimation.job import Job
from surlon.features.scanners import names_sites
from surlon.features.workspace import Workspace
from surlon.models.fitted import FittedModel
from surlon.questions.follow_up import shared_grid
from surlon.study.schema import Study
from surlon.survival.metrics.results import Evaluation
from surlon_server.federation import Federation
from surlon_sim.in_process import federate


def train_on(
    study: Study,
    sites: Mapping[str, Records],
    training: Selection,
    *,
    device: str = "cpu",
    watch: Watcher = unwatched,
) -> Fit:
    if study.is_private and training not in trainings(study):
        raise UserError(
            "A private study trains only on its plan's patients. Set [evaluation] test_fraction = 0 for all."
        )

    def job(federation: Federation, checkpoint: Checkpoint) -> Fit:
        return fit_model(
            Job(federation.with_scans_found(study), federation.ask, len(sites), checkpoint, watch, training)
        )

    fit = federate(study, sites, job, device=device)
    # Without a site column, nothing could tell several sites' effects apart afterwards.
    named = [Workspace(study, records) for records in sites.values() if len(sites) == 1 or names_sites(study, records)]
    return replace(fit, model=fit.model.at_sites(named))


def evaluate_on(
    study: Study, sites: Mapping[str, Records], model: FittedModel, selection: Selection, *, device: str = "cpu"
) -> Evaluation:
    def job(federation: Federation, _: Checkpoint) -> Evaluation:
        return evaluate_held_out(federation.ask, study, model, selection, shared_grid(federation.ask, study))

    return federate(study, sites, job, device=device)
