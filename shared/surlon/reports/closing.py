"""The table that closes a run in the terminal."""

from surlon.core.terminal import console, print_table
from surlon.reports.content import Cell, RunSummary
from surlon.reports.metric_tables import metric_table, remarks
from surlon.reports.sections import run_verdict
from surlon.survival.metrics.results import Metric

_METRICS: tuple[Metric, ...] = ("auc", "harrell_c", "brier", "reference_brier")
_SHORT = {"Harrell's C": "C", "Brier score": "Brier", "Reference Brier": "Ref.", "Patients": "n"}
_LEGEND = (
    "A prediction is made at the landmark, and looks ahead by the horizon. AUC and Harrell's C measure ranking: 1 is "
    "perfect, and 0.5 is chance. The Brier score is the error of the predicted risks, and Ref. is the error of giving "
    "everyone the average risk."
)


def print_summary(summary: RunSummary) -> None:
    """The main figures, in 80 columns, and the same plain statement that opens the report."""
    lines = list(summary.notes)
    if summary.evaluation is not None:
        table = metric_table({"": summary.evaluation}, _METRICS)
        print_table(
            f"Results on the test patients, with times in {summary.study.data.time_unit}",
            [_SHORT.get(name, name) for name in table.header],
            [[_text(name, entry) for name, entry in zip(table.header, row, strict=True)] for row in table.rows],
        )
        console().print(_LEGEND)
        lines += remarks([row for row in summary.evaluation.estimates if row.metric in _METRICS])
    if summary.privacy:
        spent = summary.privacy
        lines.append(
            f"Privacy spent at each site: ε = {spent.epsilon:.3g}, δ = {spent.delta:g}, for adding or removing one "
            f"patient. {spent.collusion}".rstrip()
        )
    found = run_verdict(summary)
    screen = console()
    screen.print(found.headline, style="bold")
    for line in (*found.findings, *found.cautions, *lines):
        screen.print(line)
    for flag in found.flags:
        screen.print(f"Warning: {flag}", style="bold red")


def _text(column: str, entry: str | Cell) -> str:
    if isinstance(entry, str):
        return entry.replace(",", "")
    if column == "AUC" and entry.bar:
        return f"{entry.text} ({entry.bar[0]:.2f}–{entry.bar[2]:.2f})"
    return entry.text
