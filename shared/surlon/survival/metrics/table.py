"""Evaluations as the rows of metrics.csv."""

from collections.abc import Mapping

import pandas as pd

from surlon.survival.metrics.results import Evaluation

GLOBAL = "global"
_COLUMNS = {
    "scope": object,
    "landmark": float,
    "horizon": float,
    "metric": object,
    "value": float,
    "lower": float,
    "upper": float,
    "patients": int,
    "events": int,
    "note": object,
}


def site_scope(site: str) -> str:
    """A site's name in a `scope` column, where it must not pass for the whole federation."""
    return f"site {site}" if site == GLOBAL else site


def by_scope(evaluation: Evaluation) -> dict[str, Evaluation]:
    """Everyone, then each subgroup."""
    return {GLOBAL: evaluation} | evaluation.subgroups


def metrics_frame(global_evaluation: Evaluation | None, sites: Mapping[str, Evaluation]) -> pd.DataFrame:
    """One row for each scope, landmark, horizon and metric. A figure with no estimate is NaN, and has a note."""
    scopes = by_scope(global_evaluation or Evaluation())
    scopes |= {f"site {name}" if name in scopes else name: own for name, own in sites.items()}
    rows = [{"scope": scope, **dict(row)} for scope, evaluation in scopes.items() for row in evaluation.estimates]
    return pd.DataFrame(rows, columns=list(_COLUMNS)).astype(_COLUMNS)
