"""Fine patterns that a patch's mean and gradients miss, kept only where the evidence is beyond chance."""

from statistics import NormalDist
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from surlon.features.cells import NullModel
from surlon.features.history import first_and_latest_scans
from surlon.features.patches import Patching, in_blocks, read_scans
from surlon.features.question import Ask, Question
from surlon.features.scaling import Scaling
from surlon.features.workspace import Workspace
from surlon.study.schema import Study

_LEVELS = 4
_FALSE_ALARM = 0.05
"""The chance that scans with no such signal get any pattern at all."""


class ScoreTestSums(Question):
    """(3, patches · channels · pixels + 1) Σ U, Σ U² and Σ R·U over patients, for each cosine component of each patch.

    A patient's U is that component of their latest scan times their martingale residual, summed over landmarks. R, the
    last column, is the same for a constant.
    """

    reveals: ClassVar[str] = "the sum of all scans, and of their squares, weighted by the patients' outcomes"
    wide: ClassVar[bool] = True

    null: NullModel
    scaling: Scaling

    def shape(self, study: Study) -> tuple[int, ...]:
        patching = Patching.of(study)
        return 3, patching.patches * patching.channels * patching.pixels + 1

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        records, rows, patching = site.records, site.rows, Patching.of(site.study)
        expected, observed = self.null.events(site)
        residual = observed - expected
        scanned = first_and_latest_scans(records)[1][rows.latest_visit]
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
            constant = torch.from_numpy(np.bincount(place, residual[own]))[:, None]
            terms = torch.hstack([terms.flatten(1), constant])
            sums += torch.stack([terms.sum(0), terms.square().sum(0), (constant * terms).sum(0)])
        return sums.numpy()


def screen_patterns(ask: Ask, study: Study, scaling: Scaling, null: NullModel) -> NDArray[np.float32]:
    """(patches, channels, pixels) each patch's pattern, of length 1 or 0.

    Each cosine component gets a robust score test, with Bonferroni's correction. As |Σ U| ≤ √(n Σ U²), a component
    that only a few patients have cannot pass.
    """
    patching = Patching.of(study)
    total, squares, products = ask(ScoreTestSums(null=null, scaling=scaling))
    # Each component is taken about the centre at which its variance is least, so no mean scan is needed.
    centre = products / max(products[-1], 1e-300)
    centred = np.stack([total - centre * total[-1], squares - centre * products])
    score, variance = centred[:, :-1].reshape(2, patching.patches, patching.channels, patching.pixels)
    threshold = -NormalDist().inv_cdf(_FALSE_ALARM / 2 / score.size)
    # What is smaller still is the rounding of float32 scans.
    passed = (
        (score**2 > threshold**2 * variance)
        & (variance > 1e-9 + 1e-12 * squares[:-1].reshape(score.shape))
        & (patching.squared_frequency() > 1).numpy()
    )
    steps = torch.from_numpy(np.divide(score, variance, out=np.zeros_like(score), where=passed))
    # So coarse that one patient more or less seldom shows.
    steps = (_LEVELS * torch.nn.functional.normalize(steps, p=np.inf, dim=-1)).round()
    return patching.from_cosines(torch.nn.functional.normalize(steps, dim=-1)).float().numpy()
