"""One evaluation from those of several test sets."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import reduce
from math import hypot
from typing import TypeVar

import numpy as np

from surlon.survival.metrics.calibration import pool_groups
from surlon.survival.metrics.intervals import Row, with_interval
from surlon.survival.metrics.results import CalibrationGroup, DecisionCurve, Evaluation, TierCurve
from surlon.survival.metrics.scoring import with_calibration_error

Item = TypeVar("Item")


def combine(folds: Sequence[Evaluation]) -> Evaluation:
    """The mean of each figure over the folds that have it. Counts add up, and calibration groups are pooled.

    Scores of different models are never ranked against each other. The interval treats the folds as independent, so
    it describes the mean performance of these k models.
    """
    if len(folds) == 1:
        return folds[0]
    every = Evaluation.joined(folds)
    cells = _grouped(every.calibration, lambda each: (each.landmark, each.horizon))
    groups = {cell: pool_groups(members) for cell, members in cells.items()}
    rows = _grouped(every.estimates, lambda row: (row.landmark, row.horizon, row.metric))
    decisions = _grouped(every.decisions, lambda row: (row.landmark, row.horizon, row.threshold, row.metric))
    curves = _grouped(every.curves, lambda each: (each.landmark, each.tier))
    benefits = _grouped(every.decision_curves, lambda each: (each.landmark, each.horizon))
    names = dict.fromkeys(name for fold in folds for name in fold.subgroups)
    return Evaluation(
        estimates=tuple(
            _mean_estimate(alike, len(folds), groups.get((alike[0].landmark, alike[0].horizon), []))
            for alike in rows.values()
        ),
        calibration=tuple(group for pooled in groups.values() for group in pooled),
        curves=tuple(sorted(map(_mean_curve, curves.values()), key=lambda each: (each.landmark, each.tier))),
        decisions=tuple(_mean_estimate(alike, len(folds), []) for alike in decisions.values()),
        decision_curves=tuple(map(_mean_benefit, benefits.values())),
        subgroups={name: combine([fold.subgroups.get(name, Evaluation()) for fold in folds]) for name in names},
    )


def _grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> dict[Hashable, list[Item]]:
    groups: dict[Hashable, list[Item]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _mean_estimate(rows: Sequence[Row], folds: int, groups: Sequence[CalibrationGroup]) -> Row:
    found = [row for row in rows if row.value is not None]
    counted = found or rows
    total = rows[0].replace(patients=sum(row.patients for row in counted), events=sum(row.events for row in counted))
    if not found:
        return total
    partial = [f"based on {len(found)} of {folds} folds"] if len(found) < folds else []
    if total.metric == "calibration_error" and groups:
        return with_calibration_error(total, groups).noting(*partial)
    errors = [row.standard_error for row in found if row.standard_error is not None]
    mean = total.replace(
        value=float(np.mean([row.value for row in found if row.value is not None])),
        standard_error=hypot(*errors) / len(found) if len(errors) == len(found) else None,
        # Each fold spends one degree of freedom on its own mean.
        support=sum(max(row.support - 1, 0) for row in found) + 1,
        lower=None,
        upper=None,
        note="",
    )
    return with_interval(mean.noting(*partial, *(row.note for row in found if row.lower is not None)))


def _mean_curve(curves: Sequence[TierCurve]) -> TierCurve:
    """The size-weighted mean, for as long as every fold's curve lasts."""
    shortest = min(curves, key=lambda curve: len(curve.elapsed))
    sizes = [curve.patients for curve in curves]
    survival = np.average([curve.survival[: len(shortest.survival)] for curve in curves], axis=0, weights=sizes)
    incidence = np.average([curve.incidence[: len(shortest.incidence)] for curve in curves], axis=0, weights=sizes)
    return shortest.replace(patients=sum(sizes), survival=tuple(survival.tolist()), incidence=tuple(incidence.tolist()))


def _mean_benefit(curves: Sequence[DecisionCurve]) -> DecisionCurve:
    """The mean, at the thresholds that every fold has."""
    shared = reduce(np.intersect1d, (curve.thresholds for curve in curves), np.array(curves[0].thresholds))
    both = [np.array([curve.net_benefit, curve.treat_all])[:, np.isin(curve.thresholds, shared)] for curve in curves]
    net_benefit, treat_all = map(tuple, np.mean(both, axis=0).tolist())
    return curves[0].replace(thresholds=tuple(shared.tolist()), net_benefit=net_benefit, treat_all=treat_all)
