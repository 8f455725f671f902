"""The sums behind harmonisation: an analysis of variance by scanner, in which no scanner has a term to itself."""

from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.core.bundle import Array
from surlon.data.cohort.roles import INNER_FOLDS
from surlon.features.cells import NullModel
from surlon.features.design import Design
from surlon.features.question import Question
from surlon.features.scaling import Scaling
from surlon.features.scanners import count_and_mean, patient_values
from surlon.features.workspace import Workspace
from surlon.study.schema import Study

MIXES = 2
_FEWEST_FOR_A_T_TEST = 10


class ColumnSums(NamedTuple):
    """Over patients. x is a value less the given centre, r the martingale residual, and a bar a scanner's mean."""

    patients: Floats
    total: Floats
    squares: Floats
    within: Floats
    """Σ (x − x̄)(r − r̄)"""
    between: Floats
    """Σ x̄·r̄"""


class BlockSums(NamedTuple):
    """Over a block's columns, and over scanners with n patients each.

    For one column, these and `ColumnSums.between` together could be solved for the means of three sites.
    """

    scanners: Floats
    """How many have a value, in the block's mean column."""
    squared_sizes: Floats
    """Σ n², in the block's mean column."""
    between_squares: Floats
    """Σ n·x̄²"""
    covariance_squares: Floats
    """Over `pairs`, an unbiased estimate of the sum of the squared covariances within a scanner."""
    pairs: Floats
    outliers: Floats
    """How many means lie further from the centre than `limit` standard errors."""


def blocks_of(design: Design) -> list[NDArray[np.int64]]:
    """Positions among the scans' columns. Each mix, and last the martingale residual, is a block of its own."""
    names = design.of_columns("block")[design.scan_columns]
    return [np.flatnonzero(names == name) for name in dict.fromkeys(names)] + list(
        len(names) + np.arange(MIXES + 1)[:, None]
    )


class ScannerSums(Question):
    """`ColumnSums` for the scans' columns, their mixes and the residual; then `BlockSums`."""

    reveals: ClassVar[str] = (
        "how much the scans' features differ between sites or scanners, and how they go with the outcome within and "
        "between them"
    )
    wide: ClassVar[bool] = True

    null: NullModel
    scaling: Scaling
    centre: Array
    """(columns + 1,)"""
    limit: Array
    """(columns,) a column's spread times the number of standard errors that make an outlier."""
    mixes: Array
    """(MIXES, columns)"""

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return study.harmonises

    @classmethod
    def quota(cls, study: Study) -> int:
        """Twice for all training patients, and for each inner fold's screened features; and that for two runs."""
        return 2 * 2 * (1 + INNER_FOLDS)

    def check(self, study: Study) -> None:
        if self.null.cells.selection.inner is not None or len(self.mixes) != MIXES:
            raise ValueError("it is only for all of a model's training patients, and two mixes of features")

    def shape(self, study: Study) -> tuple[int, ...]:
        blocks = blocks_of(Design(study, self.scaling))
        return (len(ColumnSums._fields) * sum(map(len, blocks)) + len(BlockSums._fields) * len(blocks),)

    def split(self, answer: Floats) -> tuple[ColumnSums, BlockSums]:
        """Views of `answer`."""
        by_column, by_block = np.split(answer, [len(ColumnSums._fields) * (len(self.centre) + MIXES)])
        return (
            ColumnSums(*by_column.reshape(len(ColumnSums._fields), -1)),
            BlockSums(*by_block.reshape(len(BlockSums._fields), -1)),
        )

    def compute(self, site: Workspace) -> Floats:
        design = Design(site.study, self.scaling)
        blocks, features = blocks_of(design), design.of_rows(site, missing=np.nan)[:, design.scan_columns]
        answer = np.zeros(self.shape(site.study))
        for _, values in patient_values(site, self.null, features):
            own, residual = np.split(values - self.centre, [-1], axis=1)
            answer += self._of_scanner(np.hstack([own, np.nan_to_num(own) @ self.mixes.T, residual]), blocks)
        centred = design.centred_columns[design.scan_columns]
        self.split(answer)[0].total[:-1][np.append(centred, [centred.any()] * MIXES)] = 0
        return answer

    def _of_scanner(self, values: Floats, blocks: list[NDArray[np.int64]]) -> Floats:
        count, mean = count_and_mean(values)
        inside, freedom = np.nan_to_num(values - mean), len(values) - 1
        between, within = count * mean**2, (inside**2).sum(0)
        by_column = count, count * mean, between + within, inside[:, -1] @ inside, count * mean * mean[-1]

        # The scanner's own spread counts too, or one patient with a rare value would make an outlier of it.
        limit = np.pad(self.limit, (0, MIXES + 1))
        outlier = (between > limit**2) & (limit > 0) & (between > _FEWEST_FOR_A_T_TEST * within / max(freedom, 1))
        outlier &= count >= _FEWEST_FOR_A_T_TEST

        def of_block(block: NDArray[np.int64]) -> tuple[float, ...]:
            own = inside[:, block]
            gram = own @ own.T if len(own) < len(block) else own.T @ own
            return (
                (count[block] > 0).mean(),
                (count[block] ** 2).mean(),
                between[block].sum(),
                (gram**2).sum() - gram.trace() ** 2 / max(freedom, 1),
                max(freedom - 1, 0) * (freedom + 2),
                outlier[block].sum(),
            )

        return np.concatenate([*by_column, np.array(list(map(of_block, blocks))).T.ravel()])
