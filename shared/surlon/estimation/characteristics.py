"""Table 1: the cohort's characteristics at the first landmark, in two round trips."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.core.bundle import Bundle
from surlon.data.cohort.flow import CohortFlow
from surlon.data.cohort.roles import Selection, trainings
from surlon.estimation.knots import Histogram
from surlon.estimation.small_counts import hidden_cells, is_few
from surlon.features.question import Ask
from surlon.features.scaling import Scaling, gain_of
from surlon.questions.characteristics import MOST_INPUTS, CharacteristicOverlaps, CharacteristicSums
from surlon.study.schema import Study
from surlon.survival.grid import snap
from surlon.survival.metrics.life_table import kaplan_meier

PATIENTS, FOLLOW_UP, OUTCOME, MISSING = "Patients", "Follow-up", "End of follow-up", "(missing)"
WITHHELD, NOT_USED, NOISY = "withheld", "not used", "noisy"
_QUARTILES = np.array([0.25, 0.5, 0.75])
_FINEST_STEP, _CELLS_IN_A_SPREAD = 1 / 24, 5
"""A step is at least this many standard deviations, and so wide that a bin near the mean holds about `min_cell`."""
_ROUND = np.array([1, 2, 5])


class Characteristic(Bundle):
    """A row of table1.csv."""

    characteristic: str
    level: str | None = None
    set: str
    """`all`, `train` or `test`."""
    n: int | None = None
    percent: float | None = None
    mean: float | None = None
    sd: float | None = None
    q1: float | None = None
    median: float | None = None
    q3: float | None = None
    within: float | None = None
    """The most by which a quartile can be off, since it comes from counts."""
    note: str | None = None


class Characteristics(Bundle):
    rows: tuple[Characteristic, ...]


def describe(ask: Ask, study: Study, sets: Sequence[Selection], scaling: Scaling, edges: Floats) -> Characteristics:
    """Of each of `sets`, and of both together. A model's `scaling` says where each column's values lie."""
    min_cell, numeric = study.privacy.min_cell, min(len(study.data.numeric), MOST_INPUTS)
    overlaps = CharacteristicOverlaps(selections=tuple(sets))
    counted = overlaps.split(study, ask(overlaps).round())
    wanted = np.array([_safe(own, each, min_cell) for own, each in zip(counted, sets, strict=True)])
    centre, spread = scaling.table_mean[:numeric], gain_of(scaling.table_gain[0, :numeric], 0)
    fewest = min((own["patients"][0] for own, shown in zip(counted, wanted, strict=True) if shown[0]), default=1)
    step = np.clip(_CELLS_IN_A_SPREAD * min_cell / fewest, _FINEST_STEP, 1)
    cuts = [_cuts(mean, sd, step) for mean, sd in zip(centre, spread, strict=True)]
    question = CharacteristicSums(
        selections=tuple(sets),
        wanted=wanted,
        edges=snap(edges - study.prediction.starts[0]),
        centre=centre,
        spread=spread,
        cuts=np.array([np.pad(own, (0, max(map(len, cuts)) - len(own)), "edge") for own in cuts] or np.zeros((0, 0))),
    )
    sums = question.split(study, ask(question))
    names = [each.role for each in sets]
    if len(sets) > 1:
        names, wanted = ["all", *names], np.vstack([wanted.all(axis=0), wanted])
        sums = [{name: sum(own[name] for own in sums) for name in sums[0]}, *sums]  # type: ignore[misc]
    shown = np.flatnonzero(wanted[:, 0])
    table = _Table(study, question, [names[at] for at in shown], [sums[at] for at in shown], wanted[shown, 1:])
    return Characteristics(rows=tuple(table.rows()) if len(shown) else ())


def _safe(counts: dict[str, Floats], selection: Selection, min_cell: int) -> NDArray[np.bool_]:
    """(1 + inputs,) whether the set, and each input in it, is `min_cell` patients from every other sum, or none."""
    whole = counts["patients"][0] >= min_cell and not is_few(counts["runs"], min_cell).any()
    # No other sum of the inputs is over a single test set.
    rivals = counts["inputs"][:, :1] if selection.role == "test" else counts["inputs"]
    return np.append(True, ~is_few(rivals, min_cell).any(axis=1)) & whole


def _round_below(value: float) -> float:
    """The largest of …, 1, 2, 5, 10, … that does not pass `value`."""
    steps = _ROUND * 10.0 ** np.floor(np.log10(value))
    return steps[steps <= value * (1 + 1e-9)].max()


def _cuts(mean: float, sd: float, step: float) -> Floats:
    """Round values: close together where a quartile can lie, and ever closer near 0, where a skewed column crowds."""
    if not sd:
        return np.zeros(1)
    coarse, fine = _round_below(sd), _round_below(sd * step)
    reaches = (coarse, 8), (fine, round(1.1 * sd / fine))
    even = [(np.rint(mean / width) + np.arange(-reach, reach + 1)) * width for width, reach in reaches]
    near_zero = np.outer(10.0 ** (np.floor(np.log10(fine)) - np.arange(2)), _ROUND).ravel()
    return np.unique([float(f"{cut:.12g}") for cut in np.concatenate([*even, near_zero, [0, 1]])])


@dataclass(frozen=True)
class _Table:
    """The sums of each set that is shown. With three, the first is the total of the others."""

    study: Study
    question: CharacteristicSums
    sets: list[str]
    sums: list[dict[str, Floats]]
    wanted: NDArray[np.bool_]
    """(sets, inputs)"""

    def stacked(self, part: str) -> Floats:
        return np.stack([own[part] for own in self.sums])

    @property
    def patients(self) -> Floats:
        return self.stacked("follow-up").sum(axis=(1, 2)).round()

    def rows(self) -> Iterator[Characteristic]:
        data, everywhere = self.study.data, np.ones(len(self.sets), bool)
        for name, count in zip(self.sets, self.patients, strict=True):
            yield Characteristic(characteristic=PATIENTS, set=name, n=int(count))
        for at, name in enumerate(data.inputs[:MOST_INPUTS]):
            if name in data.categorical:
                yield from self._levels(name, data.categorical[name], self.stacked(f"levels {at}"), self.wanted[:, at])
            else:
                yield from self._numeric(name, at)
        for name, table in zip(self.sets, self.stacked("follow-up").round(), strict=True):
            yield self._follow_up(name, table)
        ends = [0, 1, 2] if data.has_competing else [0, 2]
        levels = np.take(["event", "competing event", "censored"], ends).tolist()
        yield from self._levels(OUTCOME, levels, self.stacked("follow-up").sum(axis=1)[:, ends], everywhere)

    def _levels(
        self, name: str, levels: Sequence[str | None], counts: Floats, wanted: NDArray[np.bool_]
    ) -> Iterator[Characteristic]:
        """A level that is None has no row."""
        min_cell, patients = self.study.privacy.min_cell, self.patients
        counts = np.column_stack([counts.round(), patients - counts.round().sum(axis=1)]) * wanted[:, None]
        hidden = np.tile(hidden_cells(counts[:1], min_cell), (len(counts), 1))
        hidden[1:] = hidden_cells(counts[1:], min_cell, hidden[0])
        # metrics.csv counts a subgroup's test patients, and may hide other levels than these.
        hidden |= ~wanted[:, None] | (name in self.study.evaluation.subgroups and hidden.any())
        has_gaps = counts[:, -1].any() or not wanted.all()
        for cell, level in enumerate([*levels, MISSING if has_gaps else None]):
            for at, own in enumerate(self.sets if level is not None else ()):
                count = int(counts[at, cell])
                found = {"note": WITHHELD} if hidden[at, cell] else {"n": count, "percent": 100 * count / patients[at]}
                yield Characteristic(characteristic=name, level=level, set=own, **found)

    def _numeric(self, name: str, at: int) -> Iterator[Characteristic]:
        moments, wanted, min_cell = self.stacked("moments")[:, at], self.wanted[:, at], self.study.privacy.min_cell
        cuts, first = np.unique(self.question.cuts[at], return_index=True)
        ranks, measured = self.stacked("ranks")[:, at][..., first].round(), moments[:, 0].round()
        tied = ranks[:, 1] - ranks[:, 0]
        binary = tied[:, np.isin(cuts, (0, 1))]
        if self.question.spread[at] and measured.any() and (binary.sum(axis=1) == measured).all():
            yield from self._levels(name, [None, "1"], binary, wanted)
            return
        histograms = [Histogram(cuts, own[0], own[1], count) for own, count in zip(ranks, measured, strict=True)]
        # With up to three values, the count, the mean and the spread give how many patients have each.
        sizes = np.stack([each.sizes for each in histograms])
        countable = (np.count_nonzero(sizes, axis=1) <= 3) & is_few(sizes, min_cell).any(axis=1)
        safe = wanted & ~countable & ~is_few(measured - tied.max(axis=1), min_cell)
        if len(safe) > 1 and not safe.all():
            # Any two of the three would give the third.
            safe &= np.arange(len(safe)) == safe.argmax()
        for own, total, histogram, shown in zip(self.sets, moments, histograms, safe, strict=True):
            row = Characteristic(characteristic=name, set=own)
            if not self.question.spread[at]:
                yield row.replace(note=NOT_USED)
            elif not shown:
                yield row.replace(note=WITHHELD)
            else:
                yield self._summarised(row, at, total, histogram) if histogram.patients else row
        yield from self._levels(name, [None], measured[:, None], wanted)

    def _summarised(self, row: Characteristic, at: int, moments: Floats, histogram: Histogram) -> Characteristic:
        count, total, squares = moments
        centre, spread = self.question.centre[at], self.question.spread[at]
        quartiles, within = _quartiles(histogram, self.study.privacy.min_cell)
        found = {
            "mean": centre + spread * total / count,
            "sd": spread * np.sqrt(max(squares - total**2 / count, 0) / max(count - 1, 1)),
            "within": within,
        } | dict(zip(("q1", "median", "q3"), quartiles, strict=True))
        return self._rounded(row, found, spread)

    def _follow_up(self, name: str, table: Floats) -> Characteristic:
        """By the reverse Kaplan-Meier estimator, in which censoring is the event."""
        edges = np.append(0, self.question.edges)
        curve = np.append(1, kaplan_meier(torch.from_numpy(np.column_stack([table[:, :2].sum(1), table[:, 2]]))))
        found = {}
        for key, share in zip(("q1", "median", "q3"), 1 - _QUARTILES, strict=True):
            if end := int((curve <= share + 1e-12).argmax()):
                between = np.interp(share, curve[end - 1 : end + 1][::-1], edges[end - 1 : end + 1][::-1])
                found[key] = edges[end] if self.study.privacy.min_cell == 1 else between
        row = Characteristic(characteristic=FOLLOW_UP, set=name)
        return self._rounded(row, found, self.study.prediction.horizons[-1] / 2)

    def _rounded(self, row: Characteristic, values: dict[str, float], spread: float) -> Characteristic:
        """To three digits of the spread. With all of theirs, means would give back a count that is hidden."""
        places = 2 - int(np.floor(np.log10(spread))) if self.study.privacy.min_cell > 1 else 12
        known = {key: round(float(value), places) for key, value in values.items() if np.isfinite(value)}
        return row.replace(**known)


def _quartiles(histogram: Histogram, min_cell: int) -> tuple[Floats, float]:
    """NaN beyond the cuts. And how far they can be off.

    A quartile is a cut if `min_cell` patients have that value, and otherwise lies between cuts that so many lie
    between. So it is never a few patients' own value.
    """
    cuts, below, up_to, patients = histogram
    values, counts = np.repeat(cuts, 2), np.column_stack([below, up_to]).ravel()
    found, within = np.full(len(_QUARTILES), np.nan), 0.0
    for at, rank in enumerate(_QUARTILES * patients):
        high = int(np.searchsorted(counts, rank))
        if not 0 < high < len(counts):
            continue
        low = high - 1
        while counts[high] - counts[low] < min_cell and (low > 0 or high < len(counts) - 1):
            low, high = max(low - 1, 0), min(high + 1, len(counts) - 1)
        found[at] = np.interp(rank, counts[[low, high]], values[[low, high]])
        within = max(within, found[at] - values[low], values[high] - found[at])
    return found, within if np.isfinite(found).any() else np.nan


def describe_privately(study: Study, scaling: Scaling, flow: CohortFlow) -> Characteristics:
    """From the noisy sums that training has paid for: the cohort flow, and the means behind its `scaling`."""
    data, patients, means = study.data, int(flow.patients[0]), iter(scaling.table_mean.tolist())
    trained = "train" if trainings(study)[-1].role == "train" else "all"
    rows = [Characteristic(characteristic=PATIENTS, set="all", n=patients)]
    for name in data.numeric:
        rows.append(Characteristic(characteristic=name, set=trained, mean=next(means)))
    for name, levels in data.categorical.items():
        later = np.clip([next(means) for _ in levels[1:]], 0, 1)
        shares = np.append(max(1 - later.sum(), 0), later)
        for level, percent in zip(levels, 100 * shares / shares.sum(), strict=True):
            rows.append(Characteristic(characteristic=name, level=level, set=trained, percent=round(percent)))
    for level, counts in (("event", flow.events), ("competing event", flow.competing)):
        if len(counts) and patients:
            count, row = min(int(counts[0]), patients), Characteristic(characteristic=OUTCOME, level=level, set="all")
            rows.append(row.replace(n=count, percent=100 * count / patients))
    return Characteristics(rows=tuple(row.replace(note=NOISY) for row in rows))
