"""Functional principal component scores of a patient's scans: the features of FPCA-Cox and LoFPCA-Cox.

The longitudinal model is Y_ij = μ(t_ij) + Σ_k ξ_ik (φ⁰_k + t_ij φ¹_k) + Σ_l ζ_ijl φʷ_l + noise, as in section 2.5.2 of
the SurLonFormer paper, with a mean that is linear in time.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.core.errors import UserError
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import Selection
from surlon.features.group import Column, FeatureGroup
from surlon.features.groups.component_sums import (
    PAIR_TERMS,
    PATIENT_MEAN,
    SAME_SCAN,
    CovarianceProduct,
    PairSums,
    Schedule,
    TrendSums,
    curves,
    principal_components,
)
from surlon.features.history import time_scale
from surlon.features.question import Ask
from surlon.features.scaling import Statistics

_ROWS_IN_A_SOLVE = 256
_Leading = Callable[[Floats, Floats, int], tuple[Floats, NDArray[np.float32]]]
"""From the mean's trend, a covariance's weights and the patients whom it rests on, to variances and components."""


class Components(NamedTuple):
    """Of scans that were centred and scaled, with the leading component first."""

    trend: Floats
    """(2, pixels) the mean at time 0, and its slope, as far as the components see them."""
    patient: NDArray[np.float32]
    """(components, 1 or 2, pixels) how patients differ in level and, in a longitudinal model, in slope."""
    patient_variance: Floats
    visit: NDArray[np.float32]
    """(components, pixels) how one visit departs from the patient's line. Only a longitudinal model has them."""
    visit_variance: Floats

    @property
    def basis(self) -> Floats:
        return np.vstack([*self.patient.swapaxes(0, 1), self.visit], dtype=np.float64)

    @property
    def noise(self) -> float:
        """The variance in any other direction, taken to be that of the weakest component."""
        return float(np.append(self.patient_variance, self.visit_variance).min(initial=1))


class _Projections(NamedTuple):
    """Each scan on every basis vector, and the scans that each row sees."""

    basis: torch.Tensor
    values: Floats
    time: Floats
    first: NDArray[np.int64]
    end: NDArray[np.int64]

    def so_far(self, by_scan: Floats) -> Floats:
        totals = np.insert(by_scan.cumsum(axis=0), 0, 0, axis=0)
        return totals[self.end] - totals[self.first]


class MeanComponents(FeatureGroup):
    """The scores of the mean of a patient's scans so far."""

    name = "components"
    questions = (PairSums, TrendSums, CovarianceProduct)
    reads_scans = True
    centres_itself = True
    _sets: ClassVar[tuple[str, ...]] = ("",)

    def columns(self) -> list[Column]:
        """Components share a prior in bands that double, so that validation decides how many count."""
        ends = np.minimum(2 ** np.arange(1, 12), self.study.model.components)
        return [
            Column(f"{of}component {number + 1}", f"{of}components up to {end}", shares_spread=True)
            for of in self._sets
            for number, end in enumerate(ends[np.searchsorted(ends, np.arange(ends[-1]), side="right")])
        ]

    def fit(self, ask: Ask, selection: Selection) -> Statistics:
        about: dict[str, Any] = {"selection": selection, "scaling": self.scaling}

        def leading(trend: Floats, weights: Floats, patients: int) -> tuple[Floats, NDArray[np.float32]]:
            start = CovarianceProduct(**about, trend=trend, weights=weights, basis=np.zeros(0))
            variance, basis = principal_components(ask, self.study, start, patients)
            return variance, basis.astype(np.float32)

        found = self._decomposed(
            PairSums.split(ask(PairSums(**about))), lambda timed: ask(TrendSums(**about, timed=timed)), leading
        )
        # The rest of the mean scan changes no score, and two models' means would show who was added.
        span = np.linalg.qr(found.basis.T)[0]
        return found._replace(trend=found.trend @ span @ span.T)._asdict()

    def values(self, records: Records, encoded: None, visits: NDArray[np.int64]) -> Floats:
        found, most = Components(**self.statistics), self.study.model.components
        scanned = np.flatnonzero(records.scan_index >= 0)
        time = records.visit_time[scanned] / time_scale(self.study)
        basis = torch.from_numpy(found.basis)
        projected = np.empty((len(scanned), len(basis)))
        for rows, block in curves(self.study, self.scaling, records, scanned):
            projected[rows] = block @ basis.T
        projected -= np.column_stack([np.ones(len(time)), time]) @ (torch.tensor(found.trend) @ basis.T).numpy()

        first = np.searchsorted(scanned, records.offsets[records.owner[visits]])
        end = np.searchsorted(scanned, visits, side="right")
        seen = end > first
        parts = self._scores(found, _Projections(basis, projected, time, first[seen], end[seen]))
        scores = np.full((len(visits), len(parts) * most), np.nan)
        scores[seen] = np.hstack([np.pad(part, ((0, 0), (0, most - part.shape[1]))) for part in parts])
        return scores

    def _decomposed(self, schedule: Schedule, trend_sums: Callable[[bool], Floats], leading: _Leading) -> Components:
        patients = schedule.patients
        trend = np.pad(trend_sums(False) / patients, ((0, 1), (0, 0)))
        variance, basis = leading(trend, np.eye(PAIR_TERMS)[None, None, PATIENT_MEAN] / patients, patients)
        pixels = trend.shape[1]
        return Components(trend, basis, variance, np.zeros((0, pixels), np.float32), np.zeros(0))

    def _scores(self, found: Components, scans: _Projections) -> list[Floats]:
        return [scans.so_far(scans.values) / (scans.end - scans.first)[:, None]]


class LongitudinalComponents(MeanComponents):
    """The scores of the patient's level and slope, and of the latest scan's departure from them."""

    _sets = ("", "visit ")

    def _decomposed(self, schedule: Schedule, trend_sums: Callable[[bool], Floats], leading: _Leading) -> Components:
        weights, powers = _moment_weights(schedule, self.study.privacy.min_cell), schedule.powers
        trend = np.linalg.solve([powers[:2], powers[1:]], trend_sums(True)).astype(np.float64)
        variance, basis = leading(trend, weights[:SAME_SCAN].reshape(2, 2, PAIR_TERMS), schedule.patients)
        visit_variance, visit_basis = leading(trend, weights[None, None, SAME_SCAN], schedule.with_three_scans)
        return Components(trend, basis, variance, visit_basis[:, 0], visit_variance)

    def _scores(self, found: Components, scans: _Projections) -> list[Floats]:
        values, time, latest = scans.values, scans.time[:, None], scans.end - 1
        total, timed, powers = map(scans.so_far, (values, values * time, time ** np.arange(3)))
        gram = (scans.basis @ scans.basis.T).numpy()
        return _best_predictors(found, gram, total, timed, powers, values[latest], scans.time[latest])


def _moment_weights(schedule: Schedule, min_cell: int) -> Floats:
    """(5, 6) the weights that estimate K⁰⁰, K⁰¹, K¹⁰, K¹¹ and Kʷ.

    E[Y_j Y_kᵀ] = K⁰⁰ + t_k K⁰¹ + t_j K¹⁰ + t_j t_k K¹¹ + [j = k] Kʷ, which least squares over all pairs inverts.
    """
    # Among pairs of scans at the same two times, Kʷ would come from the few patients with any other.
    if schedule.with_three_scans < min_cell or np.linalg.cond(schedule.pairs) > 1e10:
        raise UserError(
            f'[model] kind = "lofpca-cox" needs [privacy] min_cell = {min_cell} training patients with three scans by '
            "the last landmark, to tell change from noise. Use later landmarks, or fpca-cox."
        )
    return np.pad(np.linalg.inv(schedule.pairs), ((0, 0), (0, 1)))


def _best_predictors(
    found: Components, gram: Floats, total: Floats, timed: Floats, powers: Floats, latest: Floats, time: Floats
) -> list[Floats]:
    """The best linear unbiased predictors of ξ, and of the latest scan's ζ.

    `total` and `timed` are Σ_j Φ·Y_j and Σ_j t_j Φ·Y_j over the three bases, and `powers` is Σ_j (1, t_j, t_j²).
    With ζ integrated out, a scan's precision is (I − Φʷ D Φʷᵀ) / σ², where D = λʷ / (λʷ + σ²).
    """
    count = len(found.patient)
    level, slope, own, visit = slice(count), slice(count, 2 * count), slice(2 * count), slice(2 * count, None)
    shrink = found.visit_variance / (found.visit_variance + found.noise)
    absorbed = gram[own, visit] * shrink
    inner = gram[own, own] - absorbed @ gram[visit, own]
    terms = np.stack([inner[level, level], inner[level, slope] + inner[slope, level], inner[slope, slope]])
    total, timed = (sums[:, own] - sums[:, visit] @ absorbed.T for sums in (total, timed))
    patient, prior = total[:, level] + timed[:, slope], np.diag(found.noise / found.patient_variance)
    for start in range(0, len(patient), _ROWS_IN_A_SOLVE):
        rows = slice(start, start + _ROWS_IN_A_SOLVE)
        patient[rows] = np.linalg.solve(np.tensordot(powers[rows], terms, 1) + prior, patient[rows, :, None])[..., 0]
    explained = np.hstack([patient, patient * time[:, None]]) @ gram[own, visit]
    return [patient, (latest[:, visit] - explained) * shrink]
