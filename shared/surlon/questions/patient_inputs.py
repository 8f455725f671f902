"""A site's patients one by one, as the bounded questions need them, prepared once and kept warm."""

from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surlon.core.arrays import Floats
from surlon.core.devices import chunk_floats, may_keep
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import Selection
from surlon.features.batches import floats_per_visit, make_batch
from surlon.features.design import row_features
from surlon.features.example import PATIENTS, VISITS, example_records
from surlon.features.scaling import Scaling, public_scaling
from surlon.features.workspace import Workspace
from surlon.models.objectives.base import SeparableObjective
from surlon.models.patient_gradients import Patients, alike
from surlon.models.predictor import Predictor
from surlon.questions.plan import plan_of
from surlon.survival.outcome import Outcome

LARGEST = 1e3
"""Far past any real feature or coefficient. Larger ones could blow rounding up until one patient moves the others."""


class SelectedCohort(NamedTuple):
    """The selected patients who reach a landmark."""

    patients: NDArray[np.int64]
    in_cohort: NDArray[np.bool_]
    share: Tensor
    event: Tensor
    """(patients, landmarks, pieces) both as from `Outcome.exposure`, and zero outside the cohort."""


def cohort_of(site: Workspace, selection: Selection) -> SelectedCohort:
    def build() -> SelectedCohort:
        patients = np.flatnonzero(site.cohort(selection).any(axis=1))
        in_cohort, elapsed = (
            site.at_risk[patients],
            site.records.outcome.of(selection.cause).take(patients[:, None]).since(site.study.prediction.starts),
        )
        exposure = elapsed.exposure(plan_of(site.study).pieces)
        return SelectedCohort(patients, in_cohort, *(torch.tensor(part * in_cohort[..., None]) for part in exposure))

    return site.keep(("cohort", selection), None, build)


def histories(site: Workspace, selection: Selection) -> Records:
    """The selected patients who reach a landmark, as far as their last one sees them."""
    patients = np.flatnonzero(site.cohort(selection).any(axis=1))
    return site.records.take(patients, site.rows.visible[patients].max(axis=1))


def scaled_features(site: Workspace, selection: Selection, scaling: Scaling, scale: Floats) -> Tensor:
    """(patients, landmarks, features whose scale is not 0), scaled, and zero outside the cohort."""

    def build() -> Tensor:
        cohort, used = cohort_of(site, selection), np.flatnonzero(scale)
        dense = torch.zeros(*cohort.in_cohort.shape, len(used), dtype=torch.float64)
        if dense.numel():
            rows = site.rows.number[cohort.patients][cohort.in_cohort]
            features = row_features(site, [scaling])[0].take(rows).cpu().numpy()[:, used]
            dense[torch.from_numpy(cohort.in_cohort)] = torch.from_numpy(features * scale[used]).clamp(
                -LARGEST, LARGEST
            )
        return dense

    return site.keep("scaled features", (selection, scaling.contents(), scale.tobytes()), build)


def patient_targets(objective: SeparableObjective, outcome: Outcome) -> list[Tensor]:
    """Each of the objective's targets, shaped (patients, landmarks, …)."""
    shape = len(outcome.time), len(objective.study.prediction.landmarks)
    patient, landmark = np.indices(shape).reshape(2, -1)
    return [part.unflatten(0, shape) for part in objective.targets(landmark, outcome.take(patient))]


def example_patients(objective: SeparableObjective, device: str) -> Patients:
    """Made up, so that what is learnt from them depends on no data."""
    study, landmarks = objective.study, len(objective.study.prediction.landmarks)
    records, visible = example_records(study), np.full((PATIENTS, landmarks), VISITS)
    batch = make_batch(study, public_scaling(study), records, np.zeros(visible.shape), visible, device)
    outcome = Outcome(np.full(PATIENTS, study.prediction.starts[-1] + 1.0), np.ones(PATIENTS, bool))
    rows = torch.zeros(visible.shape), torch.ones(visible.shape, dtype=torch.bool), *patient_targets(objective, outcome)
    return Patients.of(batch, VISITS, VISITS * bool(study.scan_channels), rows)


class PreparedPatients:
    """A model's view of the selected patients, in chunks that are kept while an allowance of memory lasts."""

    def __init__(
        self, site: Workspace, selection: Selection, predictor: Predictor, objective: SeparableObjective
    ) -> None:
        self._site, self._scaling, self._objective = site, predictor.scaling, objective
        self._cause = selection.cause
        self.cohort = cohort = cohort_of(site, selection)
        self.linear = scaled_features(site, selection, predictor.scaling, predictor.linear).sum(2)
        self._visible = site.rows.visible[cohort.patients]
        visits, first = self._visible.max(axis=1), site.records.offsets[cohort.patients]
        scans_before = np.append(0, np.cumsum(site.records.scan_index >= 0))
        floats = 2 * chunk_floats(site.device)  # A pass under vmap has a high fixed cost.
        weights = 0 if predictor.network is None else len(predictor.network)
        self._groups: list[tuple[NDArray[np.int64], int, int]] = []
        for same, visits_each, scans_each in alike(visits, scans_before[first + visits] - scans_before[first]):
            each = visits_each * floats_per_visit(site.study) + 2 * weights
            parts = np.array_split(same, min(ceil(len(same) * each / floats), len(same)))
            self._groups += [(part, visits_each, scans_each) for part in parts]
        self._kept: dict[int, Patients] = {}

    def sample(self, chosen: NDArray[np.bool_]) -> Iterator[tuple[NDArray, Patients]]:
        """The `chosen` patients' positions in the cohort, and their tensors."""
        for index, (group, visits, scans) in enumerate(self._groups):
            if not (drawn := chosen[group]).any():
                continue
            if (patients := self._kept.get(index)) is None:
                patients = self._build(group, visits, scans)
                if may_keep(self, patients.batch.floats, self._site.device):
                    self._kept[index] = patients
            yield group[drawn], patients if drawn.all() else patients.take(torch.from_numpy(np.flatnonzero(drawn)))

    def _build(self, group: NDArray[np.int64], visits: int, scans: int) -> Patients:
        site, visible = self._site, self._visible[group]
        history = site.records.take(self.cohort.patients[group], visible.max(axis=1))
        at = np.broadcast_to(site.study.prediction.starts, visible.shape)
        batch = make_batch(site.study, self._scaling, history, at, visible, site.device)
        targets = patient_targets(self._objective, history.outcome.of(self._cause))
        in_cohort = torch.from_numpy(self.cohort.in_cohort[group])
        return Patients.of(batch, visits, scans, (self.linear[group], in_cohort, *targets))


def unpadded_cohorts(site: Workspace, selection: Selection) -> Iterator[tuple[int, NDArray[np.int64], Records]]:
    """Each landmark's selected patients, in sets with the same number of visits by then: positions and records.

    A network then pads nobody, so one patient's long history cannot make another's score overflow.
    """
    visible = site.rows.visible * site.cohort(selection)
    for landmark, visits in enumerate(visible.T):
        for count in np.unique(visits[visits > 0]):
            patients = np.flatnonzero(visits == count)
            yield landmark, patients, site.records.take(patients, visits[patients])
