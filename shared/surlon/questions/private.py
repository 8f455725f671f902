"""The questions of a private study, and those of them that count patients or normalise inputs."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import NonNegativeInt

from surlon.core.bundle import Array
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import Selection
from surlon.features.design import feature_groups, linear_features
from surlon.features.patches import scan_summaries
from surlon.features.site_inputs import rows_of
from surlon.features.table import table_views
from surlon.features.workspace import Workspace
from surlon.privacy.accounting import Release
from surlon.privacy.noise import LARGEST_ANSWER, clipped_sum, with_noise
from surlon.privacy.plan import Stage, plan_of, planned
from surlon.privacy.public import blank_log_hazard, form, public_scaling
from surlon.questions.base import Question
from surlon.questions.cohort_flow import CountCohort
from surlon.study.schema import Study
from surlon.survival.grid import on_grid, snap

Floats = NDArray[np.float64]


class PrivateQuestion(Question):
    """One step of one release in the plan. The clipping, the sampling and the noise are the plan's, never the asker's.

    `check` refuses whatever could fail, before any patient is looked at: a later error would depend on the data.
    """

    selection: Selection
    step: NonNegativeInt = 0

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return study.is_private

    @property
    @abstractmethod
    def stage(self) -> Stage: ...

    @abstractmethod
    def before_noise(self, site: Workspace, release: Release) -> Floats:
        """A sum that one patient, added or removed, moves by at most `release.sensitivity`."""

    def release(self, study: Study) -> Release:
        if (release := planned(study, self.stage, self.selection)) is None:
            raise ValueError(f"the plan has no {self.stage} for these patients")
        return release

    def check(self, study: Study) -> None:
        if not study.is_private:
            raise ValueError("the study is not private")
        if self.step >= (answers := self.release(study).answers):
            raise ValueError(f"the plan has only {answers} of them")

    def compute(self, site: Workspace) -> Floats:
        """Within the range of fixed point, so that not even an overflow depends on the data."""
        with np.errstate(all="ignore"):
            values = self.noisy(site, self.release(site.study))
        return np.nan_to_num(values).clip(-LARGEST_ANSWER, LARGEST_ANSWER)

    def noisy(self, site: Workspace, release: Release) -> Floats:
        return with_noise(self.before_noise(site, release), release.noise)


def require_form(name: str, given: object, expected: object) -> None:
    if form(given) != form(expected):
        raise ValueError(f"its {name} does not have the study's shape")


def unpadded_cohorts(site: Workspace, selection: Selection) -> Iterator[tuple[int, NDArray[np.int64], Records]]:
    """Each landmark's selected patients, in sets with the same number of visits by then: positions and records.

    A network then pads nobody, so one patient's long history cannot make another's score overflow.
    """
    visible = rows_of(site).visible * site.cohort(selection)
    for landmark, visits in enumerate(visible.T):
        for count in np.unique(visits[visits > 0]):
            patients = np.flatnonzero(visits == count)
            yield landmark, patients, site.records.take(patients, visits[patients])


class PrivateCohort(PrivateQuestion):
    reveals: ClassVar[str] = CountCohort.reveals

    @property
    def stage(self) -> Stage:
        return "cohort flow"

    def shape(self, study: Study) -> tuple[int, ...]:
        return CountCohort().shape(study)

    def before_noise(self, site: Workspace, release: Release) -> Floats:
        return CountCohort().compute(site)


class PrivateLifeTable(PrivateQuestion):
    """(landmarks, pieces + 1, 2) patients who leave in each piece or after the last, without and with the event."""

    reveals: ClassVar[str] = "how many training patients had the event, or left follow-up, in a few long intervals"

    @property
    def stage(self) -> Stage:
        return "life table"

    def shape(self, study: Study) -> tuple[int, ...]:
        landmarks, pieces = blank_log_hazard(study).shape
        return landmarks, pieces + 1, 2

    def before_noise(self, site: Workspace, release: Release) -> Floats:
        (patient, landmark), (time, event) = np.nonzero(site.cohort(self.selection)), site.records.outcome
        elapsed = snap(time[patient] - np.array(site.study.prediction.starts)[landmark])
        piece, event = on_grid(np.array([*plan_of(site.study).pieces[1:], np.inf]), elapsed, event[patient])
        counts = np.zeros(self.shape(site.study))
        np.add.at(counts, (landmark, piece, event.astype(int)), 1)
        return counts


def with_linear_path(study: Study) -> Study:
    """The linear score's features are what is normalised, whether or not the model has that score."""
    return study.model_copy(update={"model": study.model.model_copy(update={"linear_path": True})})


class PrivateMoments(PrivateQuestion):
    """(features + groups,) the sum of the standardised features, and of each group's size about 1.

    Asked a few times, each time about the centre and in the units that the last answer suggests, so that the clipping
    closes in from the public bounds on the data's own spread.
    """

    reveals: ClassVar[str] = "the rough mean and spread of each input, which for an image is patch by patch"
    MEAN_PART: ClassVar[float] = 0.8
    SPREAD_PART: ClassVar[float] = 0.6
    """The two parts' shares of a norm of 1."""

    centre: Array
    gain: Array
    group: Array
    """(features,) which features share a spread, counted from 0; −1 for one that is left out."""

    @property
    def stage(self) -> Stage:
        return "normalisation"

    def check(self, study: Study) -> None:
        super().check(study)
        blank = np.zeros(len(feature_groups(with_linear_path(study))))
        require_form("scale", (self.centre, self.gain, self.group), (blank, blank, blank.astype(np.int64)))
        if self.group.min(initial=-1) < -1 or not 0 <= self.group.max(initial=-1) < len(blank):
            raise ValueError("it names no group, or one that cannot exist")

    def shape(self, study: Study) -> tuple[int, ...]:
        return (len(self.group) + int(self.group.max()) + 1,)

    @property
    def radius(self) -> float:
        """Where a patient's standardised features are clipped: a little past their usual length."""
        return float(np.count_nonzero(self.group >= 0) ** 0.5 + 1)

    def before_noise(self, site: Workspace, release: Release) -> Floats:
        inputs = site.keep(("inputs", self.selection), None, lambda: _latest_inputs(site, self.selection))
        used = np.flatnonzero(self.group >= 0)
        standardised = np.nan_to_num((inputs[:, used] - self.centre[used]) * self.gain[used]).clip(-1e6, 1e6)
        members = self.group[used, None] == np.arange(self.group.max() + 1)
        size = np.sqrt(standardised**2 @ (members / np.maximum(members.sum(0), 1)))
        means = np.zeros(len(self.group))
        means[used] = clipped_sum([torch.from_numpy(standardised / self.radius)], 1)
        spreads = (np.minimum(size, 2) - 1).sum(0) / members.shape[1] ** 0.5
        return release.sensitivity * np.concatenate([self.MEAN_PART * means, self.SPREAD_PART * spreads])


def _latest_inputs(site: Workspace, selection: Selection) -> Floats:
    """(patients, features) at each selected patient's last landmark, on the public scale. NaN where unknown."""
    study = with_linear_path(site.study)
    scaling, patients = public_scaling(study), np.flatnonzero(site.cohort(selection).any(axis=1))
    if not len(patients):
        return np.zeros((0, len(scaling.feature_mean)))
    seen = site.records.take(patients, rows_of(site).visible[patients].max(axis=1))
    latest = seen.offsets[1:] - 1
    inputs = linear_features(study, scaling, seen, scan_summaries(study, seen, scaling.detail), latest)
    views = table_views(study, seen, latest)
    table = np.where(np.isnan(views), np.nan, scaling.standardise_table(views)).reshape(len(patients), -1)
    inputs[:, : table.shape[1]] = table
    inputs[np.bincount(seen.owner, seen.scan_index >= 0) == 0, table.shape[1] :] = np.nan
    return inputs
