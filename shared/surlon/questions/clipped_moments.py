"""The sums behind private normalisation."""

from typing import ClassVar

import numpy as np
import torch
from pydantic import Field

from surlon.core.arrays import Floats
from surlon.core.bundle import Array
from surlon.data.cohort.roles import Selection
from surlon.features.design import Design
from surlon.features.scaling import Scaling
from surlon.features.workspace import Workspace
from surlon.privacy.release import Release
from surlon.questions.allocation import Stage
from surlon.questions.bounded import BoundedQuestion, require_form
from surlon.questions.patient_inputs import histories
from surlon.study.schema import Study


def with_linear_path(study: Study) -> Study:
    """The linear score's features are what is normalised, whether or not the model has that score."""
    return study.model_copy(update={"model": study.model.model_copy(update={"linear_path": True})})


class ClippedMoments(BoundedQuestion):
    """(features + groups,) the sum of the standardised features, and of each group's size about 1.

    Asked a few times, each time about the centre and in the units that the last answer suggests, so that the clipping
    closes in from the public bounds on the data's own spread.
    """

    reveals: ClassVar[str] = (
        "the rough mean and spread of each input, which for an image are taken over each of the patches that it is cut "
        "into"
    )
    MEAN_PART: ClassVar[float] = 0.8
    SPREAD_PART: ClassVar[float] = 0.6
    """The two parts' shares of a norm of 1."""
    USUAL_SIZE: ClassVar[float] = 0.9
    """What the clipped root mean square of a patient's standardised features is steered to."""

    centre: Array
    gain: Array
    group: Array
    """(features,) which features share a spread, counted from 0; −1 for one that is left out."""

    scaling: Scaling | None = None
    """The inputs' scale, if ranges have been found. By default the public one."""
    missing_size: float = Field(USUAL_SIZE, ge=0, le=1)
    """What a missing value counts as. If it passes for a small one, a column that is mostly missing is blown up."""

    stage: ClassVar[Stage] = "normalisation"

    def check(self, study: Study) -> None:
        super().check(study)
        public = Design.blank(with_linear_path(study)).scaling
        blank = public.feature_mean
        require_form("scaling", self.scaling or public, public)
        require_form("scale", (self.centre, self.gain, self.group), (blank, blank, blank.astype(np.int64)))
        if self.group.min(initial=-1) < -1 or not 0 <= self.group.max(initial=-1) < len(blank):
            raise ValueError("it names no group, or one that cannot exist")

    def shape(self, study: Study) -> tuple[int, ...]:
        return (len(self.group) + int(self.group.max()) + 1,)

    @property
    def radius(self) -> float:
        """Where a patient's standardised features are clipped: a little past their usual length."""
        return float(np.count_nonzero(self.group >= 0) ** 0.5 + 1)

    def total(self, site: Workspace, release: Release) -> Floats:
        key = self.scaling and self.scaling.contents()
        inputs = site.keep(("inputs", self.selection), key, lambda: _latest_inputs(site, self.selection, self.scaling))
        used = np.flatnonzero(self.group >= 0)
        standardised = np.nan_to_num((inputs[:, used] - self.centre[used]) * self.gain[used]).clip(-1e6, 1e6)
        members = self.group[used, None] == np.arange(self.group.max() + 1)
        unknown = np.isnan(inputs[:, used]) * self.missing_size**2
        size = np.sqrt((standardised**2 + unknown) @ (members / np.maximum(members.sum(0), 1)))
        means = np.zeros(len(self.group))
        means[used] = release.total([torch.from_numpy(standardised / self.radius)])
        spreads = (np.minimum(size, 2) - 1).sum(0) / members.shape[1] ** 0.5
        return np.concatenate([self.MEAN_PART * means, self.SPREAD_PART * spreads])


def _latest_inputs(site: Workspace, selection: Selection, scaling: Scaling | None) -> Floats:
    """(patients, features) at each selected patient's last landmark. NaN where unknown."""
    study, seen = with_linear_path(site.study), histories(site, selection)
    design = Design(study, scaling) if scaling else Design.blank(study)
    if not len(seen):
        return np.zeros((0, len(design.columns)))
    return np.hstack([group.measured(seen, group.encode(seen), seen.offsets[1:] - 1) for group in design.groups])
