"""Functional principal component scores of a patient's scans: the features of FPCA-Cox and LoFPCA-Cox.

The longitudinal model is Y_ij = μ(t_ij) + Σ_k ξ_ik (φ⁰_k + t_ij φ¹_k) + Σ_l ζ_ijl φʷ_l + noise, as in section 2.5.2 of
the SurLonFormer paper, with a mean that is linear in time.
"""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surlon.core.devices import to_device
from surlon.data.cohort.records import Records
from surlon.features.history import time_scale
from surlon.features.patches import in_blocks, read_scans
from surlon.features.scaling import Components, Scaling
from surlon.models.kinds import kind_of
from surlon.study.schema import Study

Floats = NDArray[np.float64]
_ROWS_IN_A_SOLVE = 256


def component_groups(study: Study) -> list[str]:
    """Components share a prior in bands that double, so that validation decides how many count."""
    ends = np.minimum(2 ** np.arange(1, 12), study.model.components)
    bands = [f"components up to {end}" for end in ends[np.searchsorted(ends, np.arange(ends[-1]), side="right")]]
    return bands + [f"visit {band}" for band in bands if kind_of(study).components == "longitudinal"]


def curves(
    study: Study, scaling: Scaling, records: Records, visits: NDArray[np.int64], device: str = "cpu"
) -> Iterator[tuple[slice, Tensor]]:
    """The scans of `visits` in blocks: their positions, and each scan as a vector whose length is about 1."""
    mean = torch.tensor(scaling.scan_mean, dtype=torch.float64, device=device).flatten(1)
    gain = torch.tensor(scaling.scan_gain[0, :, None] / mean.numel() ** 0.5, device=device)
    start = 0
    for block in in_blocks(study, visits):
        scans = to_device(read_scans(records, block), device).flatten(2)
        yield slice(start, start + len(block)), (scans - mean).mul_(gain).flatten(1)
        start += len(block)


def component_scores(study: Study, scaling: Scaling, records: Records, visits: NDArray[np.int64]) -> Floats:
    """(len(visits), features) from the scans up to each of `visits`. NaN before the first scan."""
    found = scaling.components
    assert found is not None
    scanned = np.flatnonzero(records.scan_index >= 0)
    time = records.visit_time[scanned] / time_scale(study)
    basis = torch.from_numpy(np.vstack([*found.patient.swapaxes(0, 1), found.visit], dtype=np.float64))
    projected = np.empty((len(scanned), len(basis)))
    for rows, block in curves(study, scaling, records, scanned):
        projected[rows] = block @ basis.T
    projected -= np.column_stack([np.ones(len(time)), time]) @ (torch.tensor(found.trend) @ basis.T).numpy()

    first = np.searchsorted(scanned, records.offsets[records.owner[visits]])
    end = np.searchsorted(scanned, visits, side="right")
    seen = end > first
    first, end = first[seen], end[seen]

    def so_far(values: Floats) -> Floats:
        totals = np.insert(values.cumsum(axis=0), 0, 0, axis=0)
        return totals[end] - totals[first]

    if kind_of(study).components == "mean":
        parts = [so_far(projected) / (end - first)[:, None]]
    else:
        sums = so_far(projected), so_far(projected * time[:, None]), so_far(time[:, None] ** np.arange(3))
        parts = _best_predictors(found, (basis @ basis.T).numpy(), *sums, projected[end - 1], time[end - 1])
    scores = np.full((len(visits), len(parts) * study.model.components), np.nan)
    scores[seen] = np.hstack([np.pad(part, ((0, 0), (0, study.model.components - part.shape[1]))) for part in parts])
    return scores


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
