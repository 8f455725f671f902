"""A site's patients as the questions of private training need them, prepared once and kept warm."""

from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surlon.core.devices import chunk_floats, may_keep
from surlon.data.cohort.roles import Selection
from surlon.features.batches import floats_per_visit, make_batch
from surlon.features.scaling import Scaling
from surlon.features.site_inputs import row_features, rows_of
from surlon.features.workspace import Workspace
from surlon.models.predictor import Predictor
from surlon.privacy.gradients import Patients, alike
from surlon.privacy.losses import Exposure, HasPatientLoss
from surlon.privacy.plan import plan_of
from surlon.privacy.public import baseline_of
from surlon.questions.private import Floats

LARGEST = 1e3
"""Far past any real feature or coefficient. Larger ones could blow rounding up until one patient moves the others."""


class SelectedCohort(NamedTuple):
    """The selected patients who reach a landmark."""

    patients: NDArray[np.int64]
    in_cohort: NDArray[np.bool_]
    exposure: Exposure
    """(patients, landmarks, pieces), zero outside the cohort."""


def cohort_of(site: Workspace, selection: Selection) -> SelectedCohort:
    def build() -> SelectedCohort:
        patients = np.flatnonzero(site.cohort(selection).any(axis=1))
        (time, event), in_cohort = site.records.outcome, site.at_risk[patients]
        elapsed = np.where(in_cohort, time[patients, None] - site.study.prediction.starts, 0)
        return SelectedCohort(
            patients, in_cohort, Exposure.of(elapsed, event[patients, None], plan_of(site.study).pieces)
        )

    return site.keep(("private cohort", selection), None, build)


def scaled_features(site: Workspace, selection: Selection, scaling: Scaling, scale: Floats) -> Tensor:
    """(patients, landmarks, features whose scale is not 0), scaled, and zero outside the cohort."""

    def build() -> Tensor:
        cohort, used = cohort_of(site, selection), np.flatnonzero(scale)
        dense = torch.zeros(*cohort.in_cohort.shape, len(used), dtype=torch.float64)
        if dense.numel():
            rows = rows_of(site).number[cohort.patients][cohort.in_cohort]
            features = row_features(site, scaling).cpu().numpy()[np.ix_(rows, used)]
            dense[torch.from_numpy(cohort.in_cohort)] = torch.from_numpy(features * scale[used]).clamp(
                -LARGEST, LARGEST
            )
        return dense

    return site.keep("private features", (selection, scaling.contents(), scale.tobytes()), build)


class PreparedPatients:
    """A model's view of the selected patients, in chunks that are kept while an allowance of memory lasts."""

    def __init__(self, site: Workspace, selection: Selection, predictor: Predictor, log_hazard: Floats) -> None:
        self._site, self._scaling, self._log_hazard = site, predictor.scaling, log_hazard
        self.cohort = cohort = cohort_of(site, selection)
        self.linear = scaled_features(site, selection, predictor.scaling, predictor.linear).sum(2)
        self._visible = rows_of(site).visible[cohort.patients]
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

    def sample(self, network: torch.nn.Module, chosen: NDArray[np.bool_]) -> Iterator[tuple[NDArray, Patients]]:
        """The `chosen` patients' positions in the cohort, and their tensors."""
        for index, (group, visits, scans) in enumerate(self._groups):
            if not (drawn := chosen[group]).any():
                continue
            if (patients := self._kept.get(index)) is None:
                patients = self._build(network, group, visits, scans)
                if may_keep(self, patients.batch.patches.numel() + patients.batch.table.numel(), self._site.device):
                    self._kept[index] = patients
            yield group[drawn], patients if drawn.all() else patients.take(torch.from_numpy(np.flatnonzero(drawn)))

    def _build(self, network: torch.nn.Module, group: NDArray[np.int64], visits: int, scans: int) -> Patients:
        site, visible = self._site, self._visible[group]
        history = site.records.take(self.cohort.patients[group], visible.max(axis=1))
        at = np.broadcast_to(site.study.prediction.starts, visible.shape)
        batch = make_batch(site.study, self._scaling, history, at, visible, site.device)
        if isinstance(network, HasPatientLoss):
            targets = network.patient_targets(site.study, baseline_of(site.study, self._log_hazard), *history.outcome)
        else:
            targets = tuple(part[group] for part in self.cohort.exposure)
        in_cohort = torch.from_numpy(self.cohort.in_cohort[group])
        return Patients.of(batch, visits, scans, (self.linear[group], in_cohort, *targets))
