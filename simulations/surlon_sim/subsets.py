"""Training on some sites, and testing on others."""

from collections.abc import Mapping

from surlon.cohort.records import Records
from surlon.cohort.roles import Selection
from surlon.errors import UserError
from surlon.evaluation.federated import evaluate_held_out
from surlon.evaluation.results import Evaluation
from surlon.models.fitted import FittedModel
from surlon.privacy.plan import trainings
from surlon.study.schema import Study
from surlon.survival.follow_up import shared_grid
from surlon.terminal import Watcher, unwatched
from surlon_server.checkpoint import Checkpoint
from surlon_server.federation import Federation
from surlon_server.private.fit import fit_private
from surlon_server.private.job import PrivateJob
from surlon_server.training.fit import Fit, fit_model
from surlon_server.training.job import Job
from surlon_sim.in_process import federate


def train_on(
    study: Study,
    sites: Mapping[str, Records],
    training: Selection,
    *,
    name: str = "Model",
    device: str = "cpu",
    watch: Watcher = unwatched,
) -> Fit:
    def job(federation: Federation, checkpoint: Checkpoint) -> Fit:
        if study.is_private:
            return fit_private(
                PrivateJob(study, federation.ask, len(sites), checkpoint, watch, _planned(study, training))
            )
        edges = shared_grid(federation.ask, study)
        return fit_model(Job(study, federation.ask, checkpoint, watch, edges, training, name))

    return federate(study, sites, job, device=device)


def _planned(study: Study, training: Selection) -> Selection:
    if training not in trainings(study):
        raise UserError(
            "A private study trains only on its plan's patients. Set [evaluation] test_fraction = 0 for all."
        )
    return training


def evaluate_on(
    study: Study, sites: Mapping[str, Records], model: FittedModel, selection: Selection, *, device: str = "cpu"
) -> Evaluation:
    def job(federation: Federation, _: Checkpoint) -> Evaluation:
        return evaluate_held_out(federation.ask, study, model, selection, shared_grid(federation.ask, study))

    return federate(study, sites, job, device=device)
