"""From one landmark's pooled sums to its estimates, with the reason wherever there is none."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import hypot, sqrt
from typing import Any, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surlon.survival.metrics import calibration, discrimination
from surlon.survival.metrics.brier import mean_and_error
from surlon.survival.metrics.intervals import jackknife, with_interval
from surlon.survival.metrics.life_table import (
    EVENT,
    at_risk,
    beyond,
    censoring_survival,
    greenwood_variance,
    is_known,
    kaplan_meier,
)
from surlon.survival.metrics.results import RISK_TIERS, CalibrationGroup, Estimate, Evaluation, Metric, TierCurve

HORIZON_METRICS: tuple[Metric, ...] = tuple(metric for metric in get_args(Metric) if metric != "mean_auc")
OVERALL_METRICS: tuple[Metric, ...] = ("harrell_c", "antolini_c", "mean_auc")
_RANKING_METRICS = ("auc", "mean_auc", "auprc", "harrell_c", "uno_c", "antolini_c")
_FEW_GROUPS = 8
_CURVE_POINTS = 121
_NOTABLE_TIES = 1.05


def no_estimates(landmark: float, patients: int, events: Mapping[float | None, int], reason: str) -> Evaluation:
    """Every row of a landmark, with `reason` in place of a value. `events` is by horizon, with None for them all."""
    rows = [
        Estimate(landmark=landmark, horizon=horizon, metric=metric, patients=patients, events=so_far)
        for horizon, so_far in events.items()
        for metric in (OVERALL_METRICS if horizon is None else HORIZON_METRICS)
    ]
    return Evaluation(estimates=tuple(_missing(row, reason) for row in rows))


def _missing(row: Estimate, reason: str) -> Estimate:
    nothing = dict.fromkeys(("value", "lower", "upper", "standard_error"))
    return row.replace(**nothing, support=0, note=f"no estimate: {reason}")


def _found(row: Estimate, value: float, error: float, support: int, note: str = "") -> Estimate:
    return with_interval(row.replace(value=float(value), standard_error=float(error), support=support, note=note))


@dataclass(frozen=True)
class ScoreTable:
    counts: Tensor
    """(groups, intervals, 2), as `life_table` describes."""
    spread: discrimination.Spread


@dataclass(frozen=True)
class HorizonSums:
    horizon: float
    last: int
    """The interval that ends at the horizon."""
    table: ScoreTable
    """The score table that ranks patients by their risk at this horizon."""
    predicted: NDArray[np.float64]
    """(2, groups) each group's summed risk, and its summed log(−log S)."""
    losses: NDArray[np.float64] | None
    """(2, 2) the Brier loss and its integral, each as a sum and a sum of squares. None beyond the model's reach."""


@dataclass(frozen=True)
class LandmarkSums:
    landmark: float
    elapsed: NDArray[np.float64]
    """(intervals,) the tables' edges, counted from the start of the landmark."""
    table: ScoreTable
    """The score table by the model's own score."""
    horizons: Sequence[HorizonSums]
    group_limit: int | None
    """How many score groups `min_cell` left. None if it merged no patients whose scores differ."""

    @cached_property
    def _pooled(self) -> Tensor:
        return self.table.counts.sum(0)

    def evaluation(self) -> Evaluation:
        rows: list[Estimate] = []
        groups: list[CalibrationGroup] = []
        for sums in self.horizons:
            found, calibrated = self._at_horizon(sums)
            rows += found
            groups += calibrated
        estimates = tuple(map(self._qualified, (*rows, *self._overall())))
        curves = () if self.group_limit == 1 else tuple(self._curves())
        return Evaluation(estimates=estimates, calibration=tuple(groups), curves=curves)

    def _qualified(self, row: Estimate) -> Estimate:
        """The order within a group is estimated from that between groups, so one group says nothing."""
        if row.metric not in _RANKING_METRICS or row.value is None or self.group_limit is None:
            return row
        if self.group_limit == 1:
            return _missing(row, "there are too few patients to form two risk groups")
        if self.group_limit < _FEW_GROUPS:
            effect = "probably too low" if row.metric == "auprc" else "approximate"
            return row.noting(f"{effect}, because privacy pools these patients into fewer than {_FEW_GROUPS} groups")
        return row

    def _events(self, last: int) -> int:
        return round(self._pooled[: last + 1, EVENT].sum().item())

    def _survivors(self, last: int) -> int:
        return round(beyond(self._pooled)[last].item())

    def _blank(self, metrics: Sequence[Metric], horizon: float | None, last: int) -> dict[Metric, Estimate]:
        shared: dict[str, Any] = {"patients": round(self._pooled.sum().item()), "events": self._events(last)}
        return {name: Estimate(landmark=self.landmark, horizon=horizon, metric=name, **shared) for name in metrics}

    def _at_horizon(self, sums: HorizonSums) -> tuple[list[Estimate], list[CalibrationGroup]]:
        blank = self._blank(HORIZON_METRICS, sums.horizon, sums.last)
        if not self._survivors(sums.last):
            return [_missing(row, "nobody is followed beyond the horizon") for row in blank.values()], []
        found = list(self._without_risks(blank, sums))
        groups: list[CalibrationGroup] = []
        reason = "the horizon is beyond the follow-up that the model was trained on"
        if sums.losses is not None:
            counts = sums.table.counts
            risk, log_hazard = sums.predicted / counts.sum((1, 2)).numpy()
            predicted = torch.from_numpy(risk)
            groups = calibration.calibration_groups(counts, sums.last, predicted, self.landmark, sums.horizon)
            found += self._brier(blank, sums.losses, sums.last)
            found.append(with_calibration_error(blank["calibration_error"], groups))
            # Also without events: a mean over only the folds that have some would be too high.
            found.append(_observed_over_expected(blank["observed_over_expected"], sums, predicted))
            if self._events(sums.last):
                found.append(_slope(blank["calibration_slope"], sums, log_hazard))
        if not self._events(sums.last):
            reason = "there are no events by the horizon"
        rows = {name: _missing(row, reason) for name, row in blank.items()} | {row.metric: row for row in found}
        return list(rows.values()), groups

    def _without_risks(self, blank: dict[Metric, Estimate], sums: HorizonSums) -> Iterator[Estimate]:
        """The figures that need only the order of the predictions."""
        events, patients = blank["auc"].events, blank["auc"].patients

        def measure(metric: Metric, statistic: Callable[..., Tensor], table: Tensor, support: int) -> Estimate:
            return _found(blank[metric], *jackknife(partial(statistic, last=sums.last), table), support)

        def rank(metric: Metric, statistic: Callable[..., Tensor], table: ScoreTable, support: int) -> Estimate:
            return measure(metric, partial(statistic, spread=table.spread), table.counts, support)

        yield measure("observed_risk", calibration.observed_risk, self._pooled[None], patients)
        # The reference is about S (1 − S), which is flat at S = ½. There its error is of second order: √2 Var S.
        value, error = jackknife(partial(calibration.reference_brier, last=sums.last), self._pooled[None])
        curvature = sqrt(2) * greenwood_variance(self._pooled)[sums.last].item()
        yield _found(blank["reference_brier"], value, hypot(error, curvature), patients)
        if events:
            rarer = min(events, self._survivors(sums.last))
            yield rank("auc", discrimination.cumulative_dynamic_auc, sums.table, rarer)
            yield measure("auprc", discrimination.average_precision, sums.table.counts, rarer)
            yield rank("uno_c", discrimination.uno_c, self.table, events)
            yield (harrell := rank("harrell_c", discrimination.harrell_c, self.table, events))
            yield self._antolini(harrell, sums.last)

    def _antolini(self, harrell: Estimate, last: int) -> Estimate:
        row = harrell.replace(metric="antolini_c")
        pieces = [sums for sums in self.horizons if sums.last <= last]
        if all(sums.table is self.table for sums in pieces):
            return row
        tables, lasts = [sums.table for sums in pieces], [*(sums.last for sums in pieces[:-1]), last]
        return _across_tables(row, discrimination.antolini_c, tables, lasts, harrell.events)

    def _brier(self, blank: dict[Metric, Estimate], losses: NDArray[np.float64], last: int) -> Iterator[Estimate]:
        events, followed = self._pooled[: last + 1, EVENT], censoring_survival(self._pooled)[: last + 1]
        expected = (1 - kaplan_meier(self._pooled)[last]) * self._pooled.sum()
        tied = (events / followed).sum() > _NOTABLE_TIES * expected
        note = (
            "many events are tied with censoring, which raises the Brier score and its reference alike" if tied else ""
        )
        for row, (total, squares) in zip((blank["brier"], blank["integrated_brier"]), losses, strict=True):
            yield _found(row, *mean_and_error(total, squares, row.patients), row.patients, note)

    def _overall(self) -> list[Estimate]:
        end = len(self.elapsed) - 1
        blank = self._blank(OVERALL_METRICS, None, end)
        events = self._pooled[:, EVENT]
        if not (events * (at_risk(self._pooled) - events)).any():
            return [_missing(row, "no event comes before another patient's end of follow-up") for row in blank.values()]
        concordance = jackknife(
            partial(discrimination.harrell_c, last=end, spread=self.table.spread), self.table.counts
        )
        harrell = _found(blank["harrell_c"], *concordance, self._events(end))
        return [harrell, self._antolini(harrell, end), self._mean_auc(blank["mean_auc"])]

    def _mean_auc(self, row: Estimate) -> Estimate:
        usable = [sums for sums in self.horizons if self._events(sums.last) and self._survivors(sums.last)]
        if not usable:
            return _missing(row, "no horizon has an AUC")
        tables, lasts = [sums.table for sums in usable], [sums.last for sums in usable]
        note = f"based on {len(usable)} of {len(self.horizons)} horizons" if len(usable) < len(self.horizons) else ""
        row = row.replace(events=self._events(lasts[-1]))
        support = min(row.events, self._survivors(lasts[0]))
        return _across_tables(row, discrimination.mean_auc, tables, lasts, support, note)

    def _curves(self) -> Iterator[TierCurve]:
        tiers, join = calibration.join_groups(self.table.counts, len(RISK_TIERS))
        times = np.linspace(0, self.horizons[-1].horizon, _CURVE_POINTS).round(9)
        finished = np.searchsorted(self.elapsed, times, "right")
        current = np.minimum(np.searchsorted(self.elapsed, times), len(self.elapsed) - 1)
        for tier, table in zip(tiers, torch.tensordot(join, self.table.counts, 1), strict=True):
            known = is_known(table).numpy()[current]
            yield TierCurve(
                landmark=self.landmark,
                tier=int(tier),
                patients=round(table.sum().item()),
                elapsed=times[known].tolist(),
                survival=np.append(1.0, kaplan_meier(table).numpy())[finished][known].tolist(),
            )


def _across_tables(
    row: Estimate,
    statistic: Callable[..., Tensor],
    tables: Sequence[ScoreTable],
    lasts: Sequence[int],
    support: int,
    note: str = "",
) -> Estimate:
    # Sums do not say how two rankings overlap, so the error is that of the same figure under the last ranking alone.
    final, times = tables[-1], len(tables)
    _, error = jackknife(lambda counts: statistic([counts] * times, lasts, [final.spread] * times), final.counts)
    value = statistic([table.counts for table in tables], lasts, [table.spread for table in tables])
    return _found(row, value.item(), error, support, note)


def _observed_over_expected(row: Estimate, sums: HorizonSums, predicted: Tensor) -> Estimate:
    if not predicted.any():
        return _missing(row, "the model predicts no events by the horizon")
    ratio = partial(calibration.observed_over_expected, last=sums.last, predicted=predicted)
    return _found(row, *jackknife(ratio, sums.table.counts), row.events)


def _slope(row: Estimate, sums: HorizonSums, log_hazard: NDArray[np.float64]) -> Estimate:
    slope = calibration.calibration_slope(sums.table.counts, sums.last, log_hazard)
    reason = "the risk groups do not differ, or their order separates the events completely"
    return _missing(row, reason) if slope is None else _found(row, slope[0], slope[1], row.events)


def with_calibration_error(row: Estimate, groups: Sequence[CalibrationGroup]) -> Estimate:
    """`row` holding the calibration error of `groups`."""
    value, lower, upper = calibration.calibration_error(groups)
    left_out = row.patients - sum(group.patients for group in groups)
    note = f"without {left_out} patients whose risk group is not followed to the horizon" if left_out else ""
    return row.replace(value=value, lower=lower, upper=upper, note=note)
