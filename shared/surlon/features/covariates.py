"""The rows and the columns of the unpenalised Cox analysis that gives hazard ratios."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import block_diag

from surlon.core.arrays import Floats, Integers
from surlon.core.blocks import first_rows, patient_blocks, row_blocks
from surlon.core.bundle import Array, Bundle
from surlon.data.cohort.roles import Selection
from surlon.features.scaling import Scaling
from surlon.features.splines import Spline, term_names
from surlon.features.table import input_of_columns, table_levels
from surlon.features.workspace import Workspace
from surlon.study.schema import Study
from surlon.survival.grid import snap
from surlon.survival.outcome import Cause, Outcome


def causes_of(study: Study) -> tuple[Cause, ...]:
    return ("event", "competing") if study.data.has_competing else ("event",)


class Term(NamedTuple):
    name: str
    input: str
    levels: tuple[str, ...] = ()
    """Those that an indicator stands for."""


class Covariates(Bundle):
    """The table's columns that the model uses, a first indicator for each category, and then the splines' terms."""

    mean: Array
    gain: Array
    """(table's columns,) 0 for one that is left out."""
    splines: dict[str, Spline]

    @classmethod
    def of(cls, scaling: Scaling) -> Self:
        return cls(mean=scaling.table_mean, gain=scaling.table_gain[0], splines=scaling.splines)

    def terms(self, study: Study) -> list[Term]:
        """A category's first indicator is that of its first level, and of any other that is left out."""
        own, firsts, gains = (
            [Term(name, name) for name in study.data.numeric],
            [],
            iter(self.gain[len(study.data.numeric) :]),
        )
        for name, levels in study.data.categorical.items():
            own += [Term(f"{name}={level}", name, (level,)) for level in levels[1:]]
            rest = tuple(level for level in levels[1:] if not next(gains))
            firsts.append(Term(f"{name}={levels[0]}", name, (levels[0], *rest)))
        bends = [Term(term, name) for name, spline in self.splines.items() for term in term_names(name, spline.knots)]
        return [term for term, gain in zip(own, self.gain, strict=True) if gain] + firsts + bends

    def values(self, study: Study, table: Floats) -> Floats:
        """(n, terms) from the table's columns. A missing value becomes the mean."""
        table = np.where(gaps, self.mean, table) if (gaps := np.isnan(table)).any() else table
        numeric, inputs, kept = study.data.numeric, input_of_columns(study), self.gain != 0
        firsts = [
            1 - table[:, kept & (inputs == at)].sum(1) for at in len(numeric) + np.arange(len(study.data.categorical))
        ]
        bends = [spline.features(table[:, numeric.index(name)]) for name, spline in self.splines.items()]
        own = table if kept.all() else table.compress(kept, axis=1)
        return np.column_stack([own, *firsts, *bends]) if firsts or bends else own

    def centres(self, study: Study) -> Floats:
        """(terms,) about each one's mean."""
        return np.pad(self.values(study, self.mean[None])[0, : self._plain(study)], (0, self._bends))

    def usual(self, study: Study) -> Floats:
        """(3, terms) the whole numbers around each term's mean, and 0."""
        below = np.ceil(self.centres(study)) - 1
        below[below == -1] = 0
        return np.stack([below, below + 1, 0 * below])

    def gains(self, study: Study) -> Floats:
        """(terms,) about one over each one's spread."""
        return np.concatenate([self.gain[self.gain != 0], [2.0] * len(study.data.categorical), np.ones(self._bends)])

    def in_own_units(self, study: Study) -> Floats:
        """(terms, terms) from coefficients on the standardised `values` to those on the `terms`."""
        names, at = [term.name for term in self.terms(study)], self._plain(study)
        matrix = block_diag(np.diag(self.gains(study)[:at]), *(spline.mix[2:] for spline in self.splines.values()))
        for name, spline in self.splines.items():
            matrix[names.index(name), at : (at := at + spline.mix.shape[1])] = spline.mix[1]
        return matrix

    def _plain(self, study: Study) -> int:
        return int(np.count_nonzero(self.gain)) + len(study.data.categorical)

    @property
    def _bends(self) -> int:
        return sum(spline.mix.shape[1] for spline in self.splines.values())


@dataclass(frozen=True, eq=False)
class AnalysisRows:
    """In the order of their patients."""

    patient: Integers
    visit: Integers
    landmark: Integers
    outcome: Outcome
    """Its `entry` is no earlier than the row's landmark."""

    @classmethod
    def at_landmarks(cls, site: Workspace, used: NDArray[np.bool_]) -> Self:
        """The prediction model's: one for each patient and landmark."""
        rows = site.rows
        start = snap(site.study.prediction.starts)[rows.landmark]
        entry = start if rows.outcome.entry is None else np.maximum(rows.outcome.entry, start)
        every = cls(rows.patient, rows.latest_visit, rows.landmark, replace(rows.outcome, entry=entry))
        return every.take(used[rows.landmark] != 0)

    @classmethod
    def of(cls, site: Workspace, used: NDArray[np.bool_]) -> Self:
        """With start and stop rows, all of those from the first landmark on."""
        if (episodes := site.records.episodes) is None or episodes.entry is None:
            return cls.at_landmarks(site, used)
        start, patient = snap(site.study.prediction.starts[0]), site.records.owner
        outcome = replace(episodes, entry=np.maximum(episodes.entry, start))
        return cls(patient, np.arange(len(patient)), 0 * patient, outcome).take(episodes.at_risk(start))

    def take(self, rows: NDArray[np.bool_]) -> Self:
        if rows.all():
            return self
        return type(self)(self.patient[rows], self.visit[rows], self.landmark[rows], self.outcome.take(rows))

    def marks(self, site: Workspace, chosen: NDArray[np.bool_] | bool = True) -> Floats:
        """(patients,) the same in two sets of rows where a patient's `chosen` ones are the same."""
        mark = 1 + 1 / (2 + self.visit - site.records.offsets[self.patient])
        return np.bincount(self.patient, mark * chosen, len(site.records)).astype(np.float64)

    def on_grid(self, edges: Floats) -> tuple[Integers, Integers]:
        """The first interval in whose risk set each row is, and one past the last."""
        time, entry, first = self.outcome.time, self.outcome.entry, self.outcome.first_interval(edges)
        assert entry is not None
        last = self.outcome.on_grid(edges)[0]
        # Where one row goes on from another within an interval, the patient is at risk there once.
        goes_on = np.flatnonzero((np.diff(self.patient) == 0) & (entry[1:] == time[:-1]))
        first[goes_on + 1] = np.minimum(last[goes_on] + 1, (last + ~self.outcome.either_event)[goes_on + 1])
        return first, np.maximum(first, last + 1)


class AnalysisSet(Bundle):
    """Whose rows are analysed, and on which columns."""

    selection: Selection
    complete: bool
    """Whether rows with a missing value are left out. Otherwise they have the mean."""
    landmarks_used: Array
    covariates: Covariates

    def rows(self, site: Workspace) -> AnalysisRows:
        rows = AnalysisRows.of(site, self.landmarks_used)
        kept, used = site.chosen(self.selection)[rows.patient], self.covariates.gain != 0

        def complete() -> NDArray[np.bool_]:
            found = np.ones(len(rows.visit), bool)
            for block in row_blocks(len(found), len(used)):
                if (gaps := np.isnan(table_levels(site.study, site.records, rows.visit[block]))).any():
                    found[block] = ~(gaps & used).any(axis=1)
            return found

        if self.complete:
            kept &= site.keep("complete rows", (self.landmarks_used.tobytes(), used.tobytes()), complete)
        return rows.take(kept)

    def blocks(self, site: Workspace, rows: AnalysisRows) -> Iterator[tuple[slice, Integers, Floats]]:
        """The `patient_blocks` of `rows`, each with its `Covariates.values`."""
        for block, firsts in patient_blocks(first_rows(rows.patient), len(rows.visit), len(self.covariates.gain)):
            table = table_levels(site.study, site.records, rows.visit[block])
            yield block, firsts, self.covariates.values(site.study, table)

    def design(self, site: Workspace) -> tuple[AnalysisRows, Floats]:
        """With their standardised values, which are kept for the next question."""

        def build() -> tuple[AnalysisRows, Floats]:
            rows, centres, gains = (
                self.rows(site),
                self.covariates.centres(site.study),
                self.covariates.gains(site.study),
            )
            standardised = np.empty((len(rows.visit), len(gains)))
            for block, _, values in self.blocks(site, rows):
                np.multiply(values - centres, gains, out=standardised[block])
            return rows, standardised

        # The prediction model has no more use for its own, which is as large.
        return site.keep("features", ("hazard ratios", self.contents()), build)
