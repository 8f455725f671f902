"""From one cohort's pooled sums to its estimates, with the reason wherever there is none."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import hypot, sqrt
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from surlon.core.arrays import Floats
from surlon.survival.metrics import brier, calibration, decisions, discrimination, slopes
from surlon.survival.metrics.intervals import Row, jackknife, with_value
from surlon.survival.metrics.life_table import (
    COMPETING,
    EVENT,
    Outcomes,
    aalen_johansen,
    at_risk,
    beyond,
    either_event,
    exits,
    has_entry,
    is_known,
    kaplan_meier,
    outcomes_at,
)
from surlon.survival.metrics.results import RISK_TIERS, CalibrationGroup, Estimate, Evaluation, Metric, TierCurve

OVERALL_METRICS: tuple[Metric, ...] = ("harrell_c", "antolini_c", "mean_auc")
_RANKING_METRICS = ("auc", "mean_auc", "auprc", "harrell_c", "uno_c", "antolini_c", "scaled_brier")
_FEW_GROUPS = 8
_FEW_AT_RISK = 10
_CURVE_POINTS = 121


@dataclass(frozen=True)
class Blanks:
    """The rows that one cohort has at one landmark, without values."""

    landmark: float
    patients: int
    events: Mapping[float | None, int]
    """By horizon, with None for all follow-up."""
    competing: bool
    thresholds: Sequence[float]

    def at(self, horizon: float | None) -> dict[Metric, Estimate]:
        wanted = [
            name for name in get_args(Metric) if name != "mean_auc" and (self.competing or "competing" not in name)
        ]
        row = partial(Estimate, landmark=self.landmark, horizon=horizon, patients=self.patients)
        return {
            name: row(metric=name, events=self.events[horizon]) for name in (wanted if horizon else OVERALL_METRICS)
        }

    def without_values(self, reason: str, horizons: Sequence[float | None] = ()) -> Evaluation:
        """The rows of these horizons, or else of all, with `reason` in place of a value."""
        rows = [row for horizon in horizons or self.events for row in self.at(horizon).values()]
        at_thresholds = [
            each
            for row in rows
            if row.metric == "auc"
            for threshold in self.thresholds
            for each in decisions.blank_decisions(row, threshold)
        ]
        return Evaluation(
            estimates=tuple(row.without_value(reason) for row in rows),
            decisions=tuple(row.without_value(reason) for row in at_thresholds),
        )


@dataclass(frozen=True)
class ScoreTable:
    counts: Tensor
    """(groups, intervals, columns), as `life_table` describes."""
    spread: discrimination.Spread


@dataclass(frozen=True)
class HorizonSums:
    horizon: float
    last: int
    """The interval that ends at the horizon."""
    table: ScoreTable
    """The score table that ranks patients by their risk at this horizon."""
    predicted: Floats
    """(2, groups) each group's summed risk, and its summed log(−log S), or with competing events their risk."""
    losses: Floats | str
    """What `BrierSums` gives for the horizon, or why its predictions cannot be judged."""
    marks: Sequence[int]
    """The groups below each threshold, or −1 if it lies within one."""
    ranked: Outcomes | None = None
    """In finer groups than the table has room for."""


@dataclass(frozen=True)
class LandmarkSums:
    blanks: Blanks
    elapsed: Floats
    """(intervals,) the tables' edges, counted from the start of the landmark."""
    table: ScoreTable | None
    """By the model's own score. None with competing events, where only predicted risks order the patients."""
    horizons: Sequence[HorizonSums]
    group_limit: int | None
    """How many score groups `min_cell` left. None if it merged no patients whose scores differ."""

    @property
    def _overall_table(self) -> ScoreTable:
        return self.table or self.horizons[-1].table

    @cached_property
    def _pooled(self) -> Tensor:
        return self._overall_table.counts.sum(0)

    def evaluation(self) -> Evaluation:
        found = Evaluation.joined([*map(self._at_horizon, self.horizons)])
        rows = (*found.estimates, *self._overall(found.estimates))
        curves = () if self.group_limit == 1 else tuple(self._curves())
        return found.replace(estimates=tuple(map(self._qualified, rows)), curves=curves)

    def _qualified(self, row: Estimate) -> Estimate:
        """The order within a group is estimated from that between groups, so one group says nothing."""
        if row.metric not in _RANKING_METRICS or row.value is None or self.group_limit is None:
            return row
        if self.group_limit == 1:
            return row.without_value("there are too few patients to form two risk groups")
        if self.group_limit < _FEW_GROUPS:
            return row.noting(
                f"approximate, because to protect privacy these patients are pooled into fewer than {_FEW_GROUPS} risk "
                "groups"
            )
        return row

    def _survivors(self, last: int) -> int:
        return round(beyond(self._pooled)[last].item())

    def _at_horizon(self, sums: HorizonSums) -> Evaluation:
        blank, last = self.blanks.at(sums.horizon), sums.last
        if not self._survivors(last):
            return self.blanks.without_values("nobody is followed beyond the horizon", [sums.horizon])
        if not is_known(self._pooled)[last]:
            return self.blanks.without_values("everyone at risk had an event before others entered", [sums.horizon])
        reason = sums.losses if isinstance(sums.losses, str) else ""
        lacking = reason if blank["auc"].events else "there are no events by the horizon"
        found = self.blanks.without_values(reason, [sums.horizon])
        rows = {name: row.without_value(lacking) for name, row in blank.items()}
        rows |= {row.metric: row for row in self._without_risks(blank, sums)}
        if not isinstance(sums.losses, str):
            counts = sums.table.counts
            risk = torch.from_numpy(sums.predicted[0]).clamp(min=0) / exits(counts).sum(1)
            groups = calibration.calibration_groups(counts, last, risk, self.blanks.landmark, sums.horizon)
            judged = (*self._brier(blank, sums, sums.losses, risk), *self._calibration(blank, sums, sums.losses, risk))
            rows |= {row.metric: row for row in (*judged, with_calibration_error(blank["calibration_error"], groups))}
            found = self._decisions(blank["auc"], sums, risk).replace(calibration=tuple(groups))
        risk_sets = at_risk(self._pooled)[: last + 1][either_event(self._pooled)[: last + 1] > 0]
        if has_entry(self._pooled) and (risk_sets < _FEW_AT_RISK).any():
            remark = f"unstable, because fewer than {_FEW_AT_RISK} patients were under observation at some events"
            rows["observed_risk"] = rows["observed_risk"].noting(remark)
        return found.replace(estimates=tuple(rows.values()))

    def _without_risks(self, blank: dict[Metric, Estimate], sums: HorizonSums) -> Iterator[Estimate]:
        """The figures that need only the order of the predictions."""
        events, patients, last = blank["auc"].events, self.blanks.patients, sums.last
        risk, error = jackknife(partial(calibration.observed_risk, last=last), self._pooled[None])
        yield (observed := with_value(blank["observed_risk"], risk, error, patients))
        yield _reference_brier(blank["reference_brier"], observed, risk, error)
        if self.blanks.competing:
            other = jackknife(partial(calibration.observed_risk, last=last, column=COMPETING), self._pooled[None])
            yield with_value(blank["observed_competing_risk"], *other, patients)
        if not events:
            return

        def at_horizon(metric: Metric, statistic: Callable[..., Tensor]) -> Estimate:
            table = sums.table
            value, error = jackknife(lambda counts: statistic(outcomes_at(counts, last), table.spread), table.counts)
            value = value if sums.ranked is None else statistic(sums.ranked).item()
            return with_value(blank[metric], value, error, min(events, self._controls(last)))

        yield at_horizon("auc", discrimination.cumulative_dynamic_auc)
        yield at_horizon("auprc", discrimination.average_precision)
        yield _concordance(blank["uno_c"], discrimination.uno_c, self.table or sums.table, last)
        yield (harrell := _concordance(blank["harrell_c"], discrimination.harrell_c, self.table or sums.table, last))
        yield self._antolini(harrell, last)

    def _competing_events(self, last: int) -> int:
        return round(self._pooled[: last + 1, COMPETING : COMPETING + 1].sum().item())

    def _controls(self, last: int) -> int:
        return self._survivors(last) + self._competing_events(last)

    def _antolini(self, harrell: Estimate, last: int) -> Estimate:
        row = harrell.replace(metric="antolini_c")
        tables = [sums.table for sums in self.horizons if sums.last <= last] or [self.horizons[0].table]
        if harrell.value is None or all(table is (self.table or tables[-1]) for table in tables):
            return row
        lasts = [*(sums.last for sums in self.horizons[: len(tables) - 1]), last]
        value = discrimination.antolini_c([each.counts for each in tables], lasts, [each.spread for each in tables])
        # Sums do not say how two rankings overlap, so the error is that under the last ranking alone.
        alone = _concordance(row, discrimination.harrell_c, tables[-1], last) if self.table else harrell
        return with_value(row, value.item(), alone.standard_error or 0, row.events)

    def _brier(
        self, blank: dict[Metric, Estimate], sums: HorizonSums, losses: Floats, risk: Tensor
    ) -> Iterator[Estimate]:
        """Sums of squares take the weights as known, which overstates the error. Fine groups need not."""
        patients, counts, events = self.blanks.patients, sums.table.counts, blank["brier"].events
        grouped: dict[Metric, Callable[[Tensor], Tensor]] = {
            "brier": partial(brier.grouped_brier, last=sums.last, risk=risk),
            "integrated_brier": partial(
                brier.grouped_integrated_brier, last=sums.last, risk=risk, elapsed=self.elapsed
            ),
        }
        for (metric, statistic), (total, squares) in zip(grouped.items(), losses, strict=False):
            value, error = brier.mean_and_error(total, squares, patients)
            if events and len(risk) >= _FEW_GROUPS:
                rough, rough_error = jackknife(statistic, counts)
                error = rough_error * value / rough if rough else error
            yield with_value(blank[metric], min(value, 1), error, patients)
        if events:
            observed = calibration.observed_risk(counts, sums.last).item()
            _, error = jackknife(partial(brier.grouped_scaled_brier, last=sums.last, risk=risk), counts)
            scaled = 1 - losses[0, 0] / patients / (observed * (1 - observed))
            yield with_value(blank["scaled_brier"], scaled, error, min(events, self._controls(sums.last)))

    def _calibration(
        self, blank: dict[Metric, Estimate], sums: HorizonSums, losses: Floats, risk: Tensor
    ) -> Iterator[Estimate]:
        counts, last, events = sums.table.counts, sums.last, blank["auc"].events
        second = sums.predicted[1] / exits(counts).sum(1).numpy()
        # Also without events: a mean over only the folds that have some would be too high.
        yield _ratio(blank["observed_over_expected"], sums, risk, EVENT, events)
        if self.blanks.competing:
            other = torch.from_numpy(second)
            if has_entry(counts) and other.any():
                # Within a group of one risk of the event, late entrants still have a low risk of the other.
                other = other * losses[2, 0] / self.blanks.patients / calibration.expected_risk(counts, last, other)
            yield _ratio(
                blank["competing_observed_over_expected"], sums, other, COMPETING, self._competing_events(last)
            )
        if events:
            fit, x = (slopes.incidence_slope, risk.numpy()) if self.blanks.competing else (slopes.hazard_slope, second)
            slope, row = fit(counts, last, x), blank["calibration_slope"]
            reason = "the risk groups do not differ, or their order separates the events completely"
            yield row.without_value(reason) if slope is None else with_value(row, *slope, events)

    def _decisions(self, about: Estimate, sums: HorizonSums, risk: Tensor) -> Evaluation:
        counts, rows = sums.table.counts, []
        groups = torch.arange(len(risk))
        for threshold, mark in zip(self.blanks.thresholds, sums.marks, strict=True):
            flagged = groups >= mark if mark >= 0 else risk >= threshold
            two = decisions.sides(counts, flagged.double())
            found = decisions.decide(decisions.blank_decisions(about, threshold), two, sums.last)
            rows += [row if mark >= 0 else _moved(row, bool(flagged.all() or not flagged.any())) for row in found]
        if self.group_limit == 1:
            return Evaluation(decisions=tuple(rows))
        by_threshold = (risk >= torch.from_numpy(decisions.CURVE_THRESHOLDS)[:, None]).double()
        curve = decisions.decision_curve(counts, sums.last, by_threshold, self.blanks.landmark, sums.horizon)
        return Evaluation(decisions=tuple(rows), decision_curves=(curve,))

    def _overall(self, by_horizon: Sequence[Estimate]) -> list[Estimate]:
        end, blank = len(self.elapsed) - 1, self.blanks.at(None)
        harrell = _concordance(blank["harrell_c"], discrimination.harrell_c, self._overall_table, end)
        aucs = {row.horizon: row.value for row in by_horizon if row.metric == "auc" and row.value is not None}
        return [harrell, self._antolini(harrell, end), self._mean_auc(blank["mean_auc"], aucs)]

    def _mean_auc(self, row: Estimate, aucs: Mapping[float | None, float]) -> Estimate:
        if not (usable := [sums for sums in self.horizons if sums.horizon in aucs]):
            return row.without_value("no horizon has an AUC")
        final, lasts = usable[-1].table, [sums.last for sums in usable]
        note = f"based on {len(usable)} of {len(self.horizons)} horizons" if len(usable) < len(self.horizons) else ""
        value = discrimination.horizon_weights(final.counts, lasts).numpy() @ list(aucs.values())
        _, error = jackknife(partial(discrimination.mean_auc, lasts=lasts, spread=final.spread), final.counts)
        row = row.replace(events=self.blanks.events[usable[-1].horizon])
        return with_value(row, min(value, 1), error, min(row.events, self._controls(lasts[0])), note)

    def _curves(self) -> Iterator[TierCurve]:
        counts = self._overall_table.counts
        tiers, join = calibration.join_groups(counts, len(RISK_TIERS))
        times = np.linspace(0, self.horizons[-1].horizon, _CURVE_POINTS).round(9)
        finished = np.searchsorted(self.elapsed, times, "right")
        current = np.minimum(np.searchsorted(self.elapsed, times), len(self.elapsed) - 1)
        for tier, table in zip(tiers, torch.tensordot(join, counts, 1), strict=True):
            # With delayed entry a risk set can be empty for a while, and then the curve stays level.
            known = np.logical_or.accumulate(is_known(table).numpy()[current][::-1])[::-1]
            incidence = np.append(0.0, aalen_johansen(table).numpy())[finished][known] if self.blanks.competing else ()
            yield TierCurve(
                landmark=self.blanks.landmark,
                tier=int(tier),
                patients=round(exits(table).sum().item()),
                elapsed=times[known].tolist(),
                survival=np.append(1.0, kaplan_meier(table).numpy())[finished][known].tolist(),
                incidence=list(incidence),
            )


def _reference_brier(row: Estimate, observed: Estimate, risk: float, error: float) -> Estimate:
    """F (1 − F), with the bounds that it takes over F's interval. At F = ½ its error is of second order: √2 Var F."""
    row = with_value(row, risk * (1 - risk), hypot((1 - 2 * risk) * error, sqrt(2) * error**2), row.patients)
    if observed.lower is None or observed.upper is None:
        return row
    risks = np.clip([0, risk, 0.5, 1], observed.lower, observed.upper)
    return row.replace(lower=float((risks * (1 - risks)).min()), upper=float((risks * (1 - risks)).max()))


def _concordance(row: Estimate, statistic: Callable[..., Tensor], table: ScoreTable, last: int) -> Estimate:
    value, error = jackknife(partial(statistic, last=last, spread=table.spread), table.counts)
    if np.isnan(value):
        return row.without_value("no event comes while another patient is under observation")
    return with_value(row, value, error, row.events)


def _ratio(row: Estimate, sums: HorizonSums, predicted: Tensor, column: int, events: int) -> Estimate:
    if not calibration.expected_risk(sums.table.counts, sums.last, predicted) > 0:
        return row.without_value("the model predicts no such events by the horizon")
    ratio = partial(calibration.observed_over_expected, last=sums.last, predicted=predicted, column=column)
    return with_value(row, *jackknife(ratio, sums.table.counts), events)


def _moved(row: Row, to_an_end: bool) -> Row:
    """A figure at a threshold that lies within a risk group."""
    if row.metric == "net_benefit_treat_all":
        return row
    if to_an_end:
        return row.without_value("the patients on one side of the threshold are too few to set apart")
    moved = "approximate, because pooling patients for privacy moves the threshold to the nearer end of its risk group"
    return row if row.value is None else row.noting(moved)


def with_calibration_error(row: Row, groups: Sequence[CalibrationGroup]) -> Row:
    """`row` holding the calibration error of `groups`."""
    if not groups:
        return row.without_value("no risk group is followed to the horizon")
    value, lower, upper = calibration.calibration_error(groups)
    left_out = row.patients - sum(group.patients for group in groups)
    note = f"without {left_out} patients whose risk group is not followed to the horizon" if left_out else ""
    return row.replace(value=value, lower=lower, upper=upper, note=note)
