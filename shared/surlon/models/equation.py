"""A Cox model on a table, written out in the columns' own units. It holds nothing that the model does not."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from surlon.core.arrays import Floats
from surlon.features.design import Design, feature_groups
from surlon.features.groups.splines import Splines
from surlon.features.groups.table import Table
from surlon.features.splines import spline_terms, term_names
from surlon.features.table import column_terms
from surlon.models.fitted import FittedModel
from surlon.models.objectives.base import objective_of
from surlon.models.objectives.cox import Cox
from surlon.models.site_baselines import OWN_SITE
from surlon.study.schema import Study
from surlon.survival.grid import snap
from surlon.survival.outcome import Cause

COLUMNS = ["cause", "quantity", "term", "column", "site", "landmark", "horizon", "value"]


class Term(NamedTuple):
    """It adds coefficient × (value − centre) to the score. A missing value is at the centre."""

    name: str
    column: str
    coefficient: float
    centre: float
    limits: Floats | None = None
    """The lowest and the highest value that is taken as it is."""


def has_equation(study: Study) -> bool:
    plain = set(feature_groups(study)) <= {Table, Splines} and not study.model.changes
    return plain and study.kind.network is None and objective_of(study) is Cox


def by_cause(model: FittedModel) -> dict[Cause, FittedModel]:
    causes: tuple[Cause, ...] = ("event", "competing") if model.competing else ("event",)
    return {cause: model.of_cause(cause) for cause in causes}


def terms_of(model: FittedModel) -> tuple[list[Term], float]:
    """The terms of the inputs that the linear score uses, and the score when all are at their centres.

    In a model that does not `has_equation`, only those of a column with a spline are right.
    """
    study, scaling = model.study, model.predictor.scaling
    design, weights = Design(study, scaling), model.predictor.linear * scaling.feature_gain
    constant, terms = -float(weights @ scaling.feature_mean), []
    for at, (name, column) in enumerate(column_terms(study)):
        centre, slope, bends = scaling.table_mean[at : at + 1], weights[at] * scaling.table_gain[0, at], []
        if spline := scaling.splines.get(name) if name == column else None:
            span = design.spans[Splines.name]
            own = weights[span][design.of_columns("input")[span] == at]
            _, straight, *curved = spline.mix @ own
            slope, constant = slope + straight, constant + float(spline.features(centre)[0] @ own)
            parts = term_names(name, spline.knots), curved, spline_terms(centre, spline.knots)[0]
            bends = [Term(term, column, *values) for term, *values in zip(*parts, strict=True)]
        low, high = limits = scaling.limits[:, at]
        binds = np.isfinite(low) and (name == column or low > 0 or high < 1)
        if scaling.table_gain[0, at]:
            terms += [Term(name, column, slope, centre[0], limits if binds else None), *bends]
    return terms, constant


def baselines_by_site(model: FittedModel) -> dict[str, Floats]:
    """Cumulative hazards. The one without a name is for every other patient: the pooled one, or a site's own."""
    return {OWN_SITE: model.baseline.cumulative_hazard} | model.site_baselines


def supported_horizons(model: FittedModel, landmark: int) -> Floats:
    prediction = model.study.prediction
    horizons = np.array(prediction.horizons)
    return horizons[horizons <= snap(model.baseline.follow_up[landmark] - prediction.starts[landmark])]


def equation_of(model: FittedModel) -> pd.DataFrame:
    """The rows of equation.csv, which docs/equation.md explains."""
    rows = [
        {"cause": cause} | row
        for cause, own in by_cause(model).items()
        for part in (_score(own), _baselines(own, whole_curves=bool(model.competing)), _calibration(own))
        for row in part
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


def _score(model: FittedModel) -> Iterator[dict[str, Any]]:
    terms, constant = terms_of(model)
    yield {"quantity": "constant", "value": constant}
    for term in terms:
        values = [("coefficient", term.coefficient), ("centre", term.centre)]
        if term.limits is not None:
            values += zip(("lowest", "highest"), term.limits, strict=True)
        if term.name == term.column and (spline := model.predictor.scaling.splines.get(term.column)):
            values += [("knot", knot) for knot in spline.knots]
        yield from ({"quantity": name, "term": term.name, "column": term.column, "value": v} for name, v in values)


def _baselines(model: FittedModel, *, whole_curves: bool) -> Iterator[dict[str, Any]]:
    """At the horizons. A cumulative incidence also needs every earlier time at which a hazard rises."""
    prediction, baseline = model.study.prediction, model.baseline
    for site, hazard in baselines_by_site(model).items():
        for at, (landmark, start) in enumerate(zip(prediction.landmarks, prediction.starts, strict=True)):
            times = supported_horizons(model, at)
            if whole_curves:
                rises = snap(baseline.edges[np.diff(hazard[at], prepend=0) > 0] - start)
                times = np.union1d(times, rises[(rises > 0) & (rises < times.max(initial=0))])
            values = baseline.replace(cumulative_hazard=hazard).between(prediction, np.array([start]), times)[0]
            where = {"quantity": "baseline_hazard", "site": site or None, "landmark": landmark}
            yield from (where | {"horizon": time, "value": value} for time, value in zip(times, values, strict=True))


def _calibration(model: FittedModel) -> Iterator[dict[str, Any]]:
    if model.calibration is None:
        return
    prediction = model.study.prediction
    for landmark, horizon in np.ndindex(model.calibration.knots.shape[:2]):
        where = {"landmark": prediction.landmarks[landmark], "horizon": prediction.horizons[horizon]}
        points = np.unique(model.calibration.knots[landmark, horizon], axis=1)
        for quantity, values in zip(("uncalibrated_risk", "calibrated_risk"), points, strict=True):
            yield from (where | {"quantity": quantity, "value": value} for value in values)
