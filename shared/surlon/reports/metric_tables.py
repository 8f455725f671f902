"""Estimates as table rows, for pages and for the terminal."""

from collections.abc import Collection, Mapping, Sequence
from typing import get_args

from surlon.core.wording import in_words
from surlon.reports.content import Cell, Table
from surlon.survival.metrics.results import DecisionMetric, Estimate, Evaluation, Figure, Metric

NAMES: dict[Metric, str] = {
    "auc": "AUC",
    "mean_auc": "Mean AUC",
    "auprc": "AUPRC",
    "harrell_c": "Harrell's C",
    "uno_c": "Uno's C",
    "antolini_c": "Antolini's C",
    "brier": "Brier score",
    "reference_brier": "Reference Brier",
    "integrated_brier": "Integrated Brier",
    "observed_risk": "Observed risk",
    "observed_over_expected": "Observed/expected",
    "calibration_slope": "Calibration slope",
    "calibration_error": "Calibration error",
    "scaled_brier": "Scaled Brier",
    "observed_competing_risk": "Observed competing risk",
    "competing_observed_over_expected": "Competing observed/expected",
}
DECISION_NAMES: dict[DecisionMetric, str] = {
    "flagged": "Share flagged",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "PPV",
    "npv": "NPV",
    "net_benefit": "Net benefit",
    "net_benefit_treat_all": "Net benefit of treating all",
}
_EVERY_NAME: dict[str, str] = dict([*NAMES.items(), *DECISION_NAMES.items()])
MAIN: tuple[Metric, ...] = (
    "auc",
    "harrell_c",
    "brier",
    "reference_brier",
    "observed_over_expected",
    "calibration_slope",
)
OTHERS: tuple[Metric, ...] = tuple(metric for metric in get_args(Metric) if metric not in MAIN)
_MOST_NAMED = 3
_WITH_BAR = ("auc", "harrell_c")
_RATIOS = ("observed_over_expected", "competing_observed_over_expected", "calibration_slope")


def cell(row: Figure | None) -> Cell:
    if row is None:
        return Cell(text="")
    if row.value is None:
        return Cell(text="–", detail="no estimate")
    digits = 2 if row.metric in _RATIOS else 3
    if row.lower is None or row.upper is None:
        return Cell(text=f"{row.value:.{digits}f}")
    return Cell(
        text=f"{row.value:.{digits}f}",
        detail=f"{row.lower:.{digits}f} to {row.upper:.{digits}f}",
        bar=(row.lower, row.value, row.upper) if row.metric in _WITH_BAR else None,
    )


def metric_table(
    scopes: Mapping[str, Evaluation], metrics: Sequence[Metric], folded: str = "", noun: str = "Site"
) -> Table:
    """A row for each landmark, horizon and scope, and a column for each of `metrics` that any of them has.

    `noun` says what the scopes are. A single one goes unnamed.
    """
    lines: dict[tuple[float, float | None, str], dict[Metric, Estimate]] = {}
    for scope, evaluation in scopes.items():
        for row in evaluation.estimates:
            if row.metric in metrics:
                lines.setdefault((row.landmark, row.horizon, scope), {})[row.metric] = row
    columns = [metric for metric in metrics if any(metric in line for line in lines.values())]
    named = len(scopes) > 1
    rows = []
    for landmark, horizon, scope in sorted(lines, key=lambda key: (key[0], key[1] is None, key[1] or 0)):
        line = lines[landmark, horizon, scope]
        widest = max(line.values(), key=lambda row: (row.patients, row.events))
        labels = (f"{landmark:g}", "all" if horizon is None else f"{horizon:g}", *([scope] if named else []))
        rows.append((*labels, f"{widest.patients:,}", f"{widest.events:,}", *(cell(line.get(m)) for m in columns)))
    header = ("Landmark", "Horizon", *([noun] if named else []), "Patients", "Events", *map(NAMES.get, columns))
    return Table(header=header, rows=tuple(rows), folded=folded)


def with_cause(note: str) -> str:
    return note.replace("no estimate: ", "no estimate, because ")


def remarks(rows: Sequence[Figure]) -> tuple[str, ...]:
    """Each distinct note once, after the figures that it is about."""
    noted: dict[str, list[Figure]] = {}
    for row in rows:
        for note in filter(None, row.note.split("; ")):
            noted.setdefault(with_cause(note), []).append(row)
    return tuple(f"{_which(own, rows)}{_where(own, rows)}: {note}." for note, own in noted.items())


def _which(own: Sequence[Figure], rows: Sequence[Figure]) -> str:
    names, every = dict.fromkeys(_EVERY_NAME[row.metric] for row in own), {row.metric for row in rows}
    if len(names) <= max(_MOST_NAMED, len(every) / 2):
        return in_words(names)
    return "All figures" if len(names) == len(every) else "Most figures"


def _where(own: Sequence[Figure], rows: Sequence[Figure]) -> str:
    every_horizon = {row.horizon for row in rows} - {None}
    landmarks: dict[str, list[float]] = {}
    for landmark in sorted({row.landmark for row in own}):
        here = {row.horizon for row in own if row.landmark == landmark and row.horizon}
        span = "" if here >= every_horizon else f" ({_named('horizon', here)})" if here else " (horizon 'all')"
        landmarks.setdefault(span, []).append(landmark)
    return ", and".join(f" at {_named('landmark', some)}{span}" for span, some in landmarks.items())


def _named(noun: str, times: Collection[float]) -> str:
    return f"{noun}{'s' * (len(times) > 1)} {in_words(f'{time:g}' for time in sorted(times))}"
