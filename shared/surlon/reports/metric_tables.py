"""Estimates as table rows, for pages and for the terminal."""

from collections.abc import Mapping, Sequence
from typing import get_args

from surlon.evaluation.results import Estimate, Evaluation, Metric
from surlon.reports.content import Cell, Table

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
}
MAIN: tuple[Metric, ...] = (
    "auc",
    "harrell_c",
    "brier",
    "reference_brier",
    "observed_over_expected",
    "calibration_slope",
)
OTHERS: tuple[Metric, ...] = tuple(metric for metric in get_args(Metric) if metric not in MAIN)
_WITH_BAR = ("auc", "harrell_c")
_RATIOS = ("observed_over_expected", "calibration_slope")


def cell(row: Estimate | None) -> Cell:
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


def metric_table(scopes: Mapping[str, Evaluation], metrics: Sequence[Metric], folded: str = "") -> Table:
    """A row for each landmark, horizon and scope, and a column for each of `metrics` that any of them has.

    A single scope goes unnamed.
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
    header = ("Landmark", "Horizon", *(["Site"] if named else []), "Patients", "Events", *map(NAMES.get, columns))
    return Table(header=header, rows=tuple(rows), folded=folded)


def remarks(rows: Sequence[Estimate]) -> tuple[str, ...]:
    """Each distinct note once, with the landmarks and horizons where it applies, and the metrics if they are few."""
    horizons, metrics = {row.horizon for row in rows} - {None}, {row.metric for row in rows}
    noted: dict[str, list[Estimate]] = {}
    for row in rows:
        for note in filter(None, row.note.split("; ")):
            noted.setdefault(note, []).append(row)

    def place(landmark: float, own: Sequence[Estimate]) -> str:
        here = {row.horizon for row in own if row.landmark == landmark}
        if here == {None}:
            return f"landmark {landmark:g} at horizon 'all'"
        some = "" if here >= horizons else ", ".join(f"{at:g}" for at in sorted(filter(None, here)))
        return f"landmark {landmark:g}" + (f" at horizon {some}" if some else "")

    def remark(note: str, own: Sequence[Estimate]) -> str:
        names = dict.fromkeys(NAMES[row.metric] for row in own)
        which = f"{', '.join(names)}: " if 2 * len(names) <= len(metrics) else ""
        places = (place(landmark, own) for landmark in dict.fromkeys(row.landmark for row in own))
        return f"{note[0].upper()}{note[1:]} ({which}{'; '.join(places)})."

    return tuple(remark(*each) for each in noted.items())
