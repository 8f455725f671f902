"""A run that tests a model trained elsewhere on all the sites' patients, instead of training one."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from surlon.api.evaluation import Validation, validate_model
from surlon.api.model import Model
from surlon.core.errors import UserError
from surlon.core.files import writing_to
from surlon.core.terminal import Watcher
from surlon.data.cohort.roles import EVERYONE
from surlon.estimation.checkpoint import Checkpoint
from surlon.estimation.overlaps import changes_since_earlier_runs, require_enough_change
from surlon.estimation.scaling import compare_sites
from surlon.estimation.site_figures import FiguresRequest, shown
from surlon.estimation.validation import require_same_inputs
from surlon.features.workspace import Workspace
from surlon.models.files import FORMAT_VERSION, read_model
from surlon.models.fitted import FittedModel
from surlon.questions.follow_up import shared_grid
from surlon.study.schema import Study
from surlon_server.federation import Federation
from surlon_server.run import Run


@dataclass(frozen=True)
class ValidationTask:
    model: FittedModel
    recalibrate: bool

    @classmethod
    def of(cls, study: Study, model: FittedModel | Path | str | None, recalibrate: bool) -> Self | None:
        """The task that the options ask for, checked before any site is. None if they ask for training."""
        if model is None:
            if recalibrate:
                raise UserError("--recalibrate needs a trained model. Give its folder with --evaluate.")
            return None
        if study.is_private:
            raise UserError(
                "--evaluate asks for exact counts, which a study with [privacy] epsilon never releases. "
                "Have each site run `surlon evaluate` itself, or remove epsilon."
            )
        task = cls(read_model(model), recalibrate)
        require_same_inputs(study, task.model)
        return task

    @property
    def identity(self) -> str:
        """What a resumed run must have in common with its beginning."""
        return f"format {FORMAT_VERSION} {self.model.digest()}" + " recalibrated" * self.recalibrate

    def continues(self, identity: str | None) -> bool:
        """A digest of format 1 cannot be made again. Such a run's one step is repeated on the model that is given."""
        if identity is None or identity.startswith("format"):
            return identity == self.identity
        return identity.endswith("recalibrated") == self.recalibrate

    def run(
        self,
        study: Study,
        federation: Federation,
        checkpoint: Checkpoint,
        out: Path | None,
        watch: Watcher,
        simulated: Sequence[Workspace] = (),
    ) -> Run:
        """Like `run_study`. The run's model is the recalibrated one, if there is one."""
        study = federation.with_scans_found(study)
        require_same_inputs(study, self.model)

        def compute() -> Validation:
            ask, sites = federation.ask, federation.sites
            require_enough_change(study, changes_since_earlier_runs(ask, trains=False))
            if len(sites) > 1:
                compare_sites(ask, study)
            found = validate_model(ask, study, self.model, sites, recalibrate=self.recalibrate, at_hand=simulated)
            if len(sites) == 1:
                return found
            request = FiguresRequest(model=self.model, test=EVERYONE, training=EVERYONE, edges=shared_grid(ask, study))
            return found.replace(summary=found.summary.replace(site_figures=shown(federation.own_figures(request))))

        watch("Evaluating", 0, 1)
        found = checkpoint.remember("validation", Validation, compute)
        if out is not None:
            with writing_to(out):
                found.save(out)
        return Run(found.recalibrated or Model.of(self.model), found.summary)
