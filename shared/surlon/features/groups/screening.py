"""Fine patterns that a patch's mean and gradients miss, kept only where the evidence is beyond chance."""

from statistics import NormalDist
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from surlon.features.cells import NullModel
from surlon.features.history import first_and_latest
from surlon.features.patches import Patching, in_blocks, read_scans
from surlon.features.question import Ask, Question
from surlon.features.scaling import Scaling
from surlon.features.workspace import Workspace
from surlon.study.schema import Study

_FALSE_ALARM = 0.05
"""The chance that scans with no such signal get any pattern at all."""


class ScoreTestSums(Question):
    """(2, patches, channels, pixels) Σ U and Σ U² over patients, for each cosine component of each patch.

    A patient's U is that component of their latest scan times their martingale residual, summed over landmarks.
    """

    reveals: ClassVar[str] = "the sum of all scans, and of their squares, weighted by the patients' outcomes"
    wide: ClassVar[bool] = True

    null: NullModel
    scaling: Scaling

    def shape(self, study: Study) -> tuple[int, ...]:
        patching = Patching.of(study)
        return 2, patching.patches, patching.channels, patching.pixels

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        records, rows, patching = site.records, site.rows, Patching.of(site.study)
        residual = self.null.martingale_residuals(site)
        scanned = first_and_latest(records, records.scan_index[:, None] >= 0)[1][rows.latest_visit, 0]
        chosen = site.selected_rows(self.null.cells.selection)
        chosen = chosen[scanned[chosen] >= 0]
        owners = rows.patient[chosen]
        mean, gain = torch.tensor(self.scaling.scan_mean), torch.tensor(self.scaling.scan_gain[0, :, None])
        sums = torch.zeros(self.shape(site.study), dtype=torch.float64)
        for patients in in_blocks(site.study, np.unique(owners)):
            own = chosen[slice(*np.searchsorted(owners, [patients[0], patients[-1] + 1]))]
            scans = (read_scans(records, scanned[own]) - mean).flatten(1) * torch.tensor(residual[own, None])
            place = torch.from_numpy(np.searchsorted(patients, rows.patient[own]))
            weighted = scans.new_zeros(len(patients), mean.numel()).index_add_(0, place, scans)
            terms = patching.to_cosines(patching.cut(weighted.view(-1, *mean.shape))) * gain
            sums += torch.stack([terms.sum(0), terms.square().sum(0)])
        return sums.numpy()


def screen_patterns(ask: Ask, study: Study, scaling: Scaling, null: NullModel) -> NDArray[np.float32]:
    """(patches, channels, pixels) each patch's pattern, of length 1 or 0.

    Each cosine component gets a robust score test, with Bonferroni's correction. As |Σ U| ≤ √(n Σ U²), a component
    that only a few patients have cannot pass.
    """
    patching = Patching.of(study)
    score, variance = ask(ScoreTestSums(null=null, scaling=scaling))
    threshold = -NormalDist().inv_cdf(_FALSE_ALARM / 2 / score.size)
    # What is smaller still is the rounding of float32 scans.
    passed = (score**2 > threshold**2 * variance) & (variance > 1e-9) & (patching.squared_frequency() > 1).numpy()
    steps = torch.from_numpy(np.divide(score, variance, out=np.zeros_like(score), where=passed))
    return patching.from_cosines(torch.nn.functional.normalize(steps, dim=-1)).float().numpy()
