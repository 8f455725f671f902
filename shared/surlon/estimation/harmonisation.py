"""ComBat's hyperparameters from pooled sums: whether scanners differ, by how much, and what of that is case mix."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtrc, fdtrc, ndtr, ndtri

from surlon.core.arrays import Floats
from surlon.core.bundle import Bundle
from surlon.features.cells import NullModel
from surlon.features.design import Design
from surlon.features.harmonisation import Harmonisation
from surlon.features.question import Ask
from surlon.features.scaling import Scaling
from surlon.questions.scanner_sums import MIXES, BlockSums, ColumnSums, ScannerSums, blocks_of
from surlon.study.schema import Study

_FALSE_SCANNERS = 0.001
"""For each of two tests, the chance that scanners which are alike get any effect."""
_FALSE_SIGNAL = 0.005
"""For each of three tests, the chance that scans which say nothing of the outcome have any case mix kept."""
_MANY_SCANNERS = 8
_EVIDENCE_OF_CASE_MIX = 0.5
"""A sum of two z-scores, between and within scanners. It is low because removing case mix can cost all the signal."""
_WITHIN, _BETWEEN, _RESIDUAL = -3, -2, -1
"""The last columns, and the last blocks: the mixes along the two slopes, and the martingale residual."""
_TINY = 1e-300


class Harmonised(Bundle):
    scaling: Scaling
    finding: str
    """For the report."""


def _over(numerator: Floats, denominator: Floats) -> Floats:
    """0 where there is nothing to divide by."""
    return np.where(denominator > 1e-9, numerator / np.maximum(denominator, 1e-9), 0)


@dataclass(frozen=True, eq=False)
class _Analysis:
    """Of variance, block by block. Squares and products are about the pooled mean, whatever centre was sent."""

    columns: ColumnSums
    blocks: BlockSums
    members: list[NDArray[np.int64]]

    def total(self, by_column: Floats) -> Floats:
        return np.array([by_column[block].sum() for block in self.members])

    def least(self, p_values: Floats, tested: NDArray[np.bool_]) -> float:
        """With Bonferroni's correction, over the blocks of the `tested` columns."""
        own = p_values[:_WITHIN][[tested[block].all() for block in self.members[:_WITHIN]]]
        return float(own.min() * len(own)) if len(own) else 1

    def spread(self, by_block: Floats) -> Floats:
        return np.repeat(by_block, list(map(len, self.members)))[np.argsort(np.concatenate(self.members))]

    @cached_property
    def mean(self) -> Floats:
        return _over(self.columns.total, self.columns.patients)

    @cached_property
    def variance(self) -> Floats:
        return np.maximum(_over(self.columns.squares, self.columns.patients) - self.mean**2, 0)

    @cached_property
    def patients(self) -> Floats:
        return self.total(self.columns.patients) / list(map(len, self.members))

    @cached_property
    def freedom(self) -> Floats:
        return self.patients - self.blocks.scanners

    @cached_property
    def within_variance(self) -> Floats:
        return np.maximum(_over(self.total(self.columns.squares) - self.blocks.between_squares, self.freedom), 0)

    @cached_property
    def between_squares(self) -> Floats:
        return np.maximum(self.blocks.between_squares - self.total(self.columns.total * self.mean), 0)

    @cached_property
    def dimensions(self) -> Floats:
        """How many independent columns a block is worth (Box 1954)."""
        found = _over(self.within_variance**2, _over(self.blocks.covariance_squares, self.blocks.pairs))
        return np.clip(found, 1, list(map(len, self.members)))

    @cached_property
    def within_slope(self) -> Floats:
        return _over(self.columns.within, self.spread(self.freedom) * self.within_variance[_RESIDUAL])

    @cached_property
    def between_slope(self) -> Floats:
        products = self.columns.between - self.columns.total * self.mean[_RESIDUAL]
        return _over(products, self.between_squares[_RESIDUAL])

    @property
    def scanners(self) -> float:
        """As many of equal size as would tell as much."""
        return float(_over(self.patients**2, self.blocks.squared_sizes)[_RESIDUAL])

    @property
    def agreement(self) -> float:
        """The z-score, within scanners, of the direction in which those with worse outcomes differ."""
        noise = self.freedom[_BETWEEN] * self.within_variance[_BETWEEN] * self.within_variance[_RESIDUAL]
        return float(_over(self.columns.within[_BETWEEN], np.sqrt(noise)))

    def unexplained(self, kept: Floats) -> Floats:
        """The squares between scanners, once `kept` times each one's mean residual is taken off its mean."""
        explained = self.total(kept * (2 * self.between_slope - kept)) * self.between_squares[_RESIDUAL]
        return np.maximum(self.between_squares - explained, 0)

    def ratio(self, between_squares: Floats) -> Floats:
        """Fisher's F."""
        return _over(_over(between_squares, self.blocks.scanners - 1), np.maximum(self.within_variance, 1e-6))

    def p_values(self, between_squares: Floats) -> Floats:
        between, within = (np.maximum(each, _TINY) for each in (self.blocks.scanners - 1, self.freedom))
        found = fdtrc(self.dimensions * between, self.dimensions * within, self.ratio(between_squares))
        return np.where(self.freedom >= 1, found, 1)


def harmonised(ask: Ask, study: Study, scaling: Scaling, null: NullModel) -> Harmonised:
    """`scaling`, with the hyperparameters if there is anything to remove. `null` is that of the training patients."""
    design = Design(study, scaling)
    count, members = int(design.scan_columns.sum()), blocks_of(design)

    def analyse(centre: Floats, limit: Floats, mixes: Floats) -> _Analysis:
        question = ScannerSums(null=null, scaling=scaling, centre=centre, limit=limit, mixes=mixes)
        return _Analysis(*question.split(ask(question)), members)

    first = analyse(np.zeros(count + 1), np.zeros(count), np.zeros((MIXES, count)))
    if (scanners := round(first.blocks.scanners[_RESIDUAL])) < 2:
        return Harmonised(scaling=scaling, finding="none: there is one site or scanner")
    centre, variance = np.delete(first.mean, [_WITHIN, _BETWEEN]), first.variance[:count]

    def with_effects(between: Floats, kept: Floats, finding: str) -> Harmonised:
        found = Harmonisation(null=null, centre=centre, variance=variance, between=between, kept=kept)
        return Harmonised(scaling=scaling.replace(harmonisation=found), finding=finding)

    if not count:
        # No feature can show whether the scanners differ, but a network can learn them only if their outcomes do.
        if first.p_values(first.between_squares)[_RESIDUAL] > _FALSE_SIGNAL:
            return Harmonised(scaling=scaling, finding="not measured, and the sites' outcomes are alike")
        return with_effects(
            variance, variance, f"not measured; the network trained within {scanners} sites or scanners"
        )

    # A feature that was screened for going with the outcome would pass every test of that.
    unscreened = set(Design(study, scaling.replace(groups={})).of_columns("name"))
    tested = np.array([name in unscreened for name in design.of_columns("name")[design.scan_columns]])
    signal, has_signal = _signal(first, tested)
    slopes = np.stack([signal[:count], first.between_slope[:count] * tested])
    mixes = _over(slopes, np.linalg.norm(slopes, axis=1, keepdims=True))
    found = analyse(centre, -ndtri(_FALSE_SCANNERS / (2 * count * scanners)) * np.sqrt(variance), mixes)

    def differ(between_squares: Floats) -> bool:
        return found.least(found.p_values(between_squares), np.ones(count, bool)) < _FALSE_SCANNERS

    if not (differ(found.between_squares) or found.blocks.outliers.any()):
        return Harmonised(scaling=scaling, finding="none beyond chance")
    if not study.scans.harmonise and _is_case_mix(found, tested):
        finding = f"not removed: the scans go with the outcome both between and within {scanners} sites or scanners"
        return Harmonised(scaling=scaling, finding=finding)
    # Case mix itself points to where a signal lies, and that one direction needs less evidence than a search does.
    has_signal |= found.agreement > -ndtri(_FALSE_SIGNAL)
    kept = _case_mix_factor(found, signal) * signal * has_signal
    unexplained = found.unexplained(kept)
    if kept.any() and not (differ(unexplained) or found.blocks.outliers.any()):
        return Harmonised(scaling=scaling, finding="none beyond chance and case mix")

    size = _over(found.patients - _over(found.blocks.squared_sizes, found.patients), found.blocks.scanners - 1)
    between = _over(np.maximum(found.ratio(unexplained) - 1, 0), size)
    overall = np.average(between[:_WITHIN], weights=found.within_variance[:_WITHIN] + _TINY)
    share = overall / (1 + overall)
    finding = f"removed for {scanners} sites or scanners: {share:.0%} of the variance of the scans' features"
    return with_effects(found.spread(between)[:count], kept[:count], finding + "; case mix was kept" * bool(kept.any()))


def _signal(found: _Analysis, tested: NDArray[np.bool_]) -> tuple[Floats, bool]:
    """The shrunk slope of each column on the residual within scanners, and whether any `tested` is beyond chance.

    An unshrunk slope would write the scanners' outcomes into their features (Nygaard, Rødland and Hovig 2016).
    """
    slope, products = found.within_slope.copy(), found.columns.within**2
    slope[_WITHIN:] = 0
    noise = found.freedom * found.within_variance[_RESIDUAL]
    excess, dimensions = _over(found.total(products), noise * found.within_variance), found.dimensions
    by_block = found.least(chdtrc(dimensions, dimensions * excess), tested)
    squared_z = _over(products, found.spread(noise) * found.variance)
    strong = (squared_z > ndtri(_FALSE_SIGNAL / (2 * len(slope))) ** 2) & (slope != 0)
    error = np.sqrt(2 / dimensions)
    share = _over(np.maximum(excess - 1 - error, error / 10), np.maximum(excess, 1))
    beyond_chance = strong[:_WITHIN][tested].any() or by_block < _FALSE_SIGNAL
    return slope * np.where(strong, 1, found.spread(share)), bool(beyond_chance)


def _case_mix_factor(found: _Analysis, signal: Floats) -> float:
    """How many times steeper the slope is between scanners than within them.

    A patient's outcome is a noisy measure of their risk, and a site's a better one, so case mix alone gives over 1.
    """
    if not signal.any():
        return 0
    length, residual = float(np.linalg.norm(signal)), found.within_variance[_RESIDUAL]
    factor = found.between_slope[_WITHIN] / length
    explained = found.between_slope[_WITHIN] ** 2 * found.between_squares[_RESIDUAL]
    chance = _over(found.between_squares[_WITHIN] - explained, found.blocks.scanners[_WITHIN] - 2)
    if factor > 1 and found.blocks.scanners[_WITHIN] > 2:
        factor = 1 + (factor - 1) * max(1 - chance / explained, 0)
    # At this, what is kept of the scans would account for all the difference in the sites' outcomes.
    most = found.within_variance[_WITHIN] / (length**2 * residual)
    return float(np.clip(factor, 0, most))


def _is_case_mix(found: _Analysis, tested: NDArray[np.bool_]) -> bool:
    """Whether many scanners' means go with their outcomes, in a direction that also tells their own patients apart.

    Unrelated effects would have averaged out over so many. Where each site sees one grade of a disease, most of
    the signal lies between sites, and nothing within them could rebuild it.
    """
    if found.scanners < _MANY_SCANNERS:
        return False
    explained = found.total(found.between_slope**2) * found.between_squares[_RESIDUAL]
    freedom, dimensions = found.scanners - 2, np.minimum(found.dimensions, found.scanners)
    ratio = _over(explained * freedom, found.between_squares - explained)
    # Bonferroni's correction overstates how little there is between scanners, so that counts against it only so far.
    between = -ndtri(min(found.least(fdtrc(dimensions, dimensions * freedom, ratio), tested), ndtr(1)))
    return bool(found.agreement > max(_EVIDENCE_OF_CASE_MIX - between, 0))
