"""The baseline hazards, as baseline.csv and as a section of the report."""

import numpy as np
import pandas as pd

from surlon.reports.content import Chart, RunSummary, Section, Series, spread
from surlon.survival.metrics.table import GLOBAL, site_scope


def baselines_of(summary: RunSummary) -> pd.DataFrame:
    """`time` counts from the origin, and `cumulative_hazard` from the landmark, for a patient whose score is 0.

    Only a model with a competing event has the column `cause`.
    """
    prediction, curves = summary.study.prediction, []
    for cause, baseline in (("event", summary.baseline), ("competing", summary.competing_baseline)):
        for index, (landmark, start) in enumerate(zip(prediction.landmarks, prediction.starts, strict=True)):
            if baseline is not None:
                known = (baseline.edges > start) & (baseline.edges <= baseline.follow_up[index])
                curves.append(
                    (GLOBAL, landmark, baseline.edges[known], baseline.cumulative_hazard[index, known], cause)
                )
    for site, own in summary.site_figures.items():
        curves += [
            (site_scope(site), c.landmark, np.array(c.time), np.array(c.cumulative_hazard), "event")
            for c in own.baseline
        ]
    columns = "scope", "landmark", "time", "cumulative_hazard", "cause"
    frame = pd.concat([pd.DataFrame(dict(zip(columns, curve, strict=True))) for curve in curves], ignore_index=True)
    return frame if summary.competing_baseline else frame.drop(columns="cause")


def baseline_section(summary: RunSummary) -> Section:
    study, frame = summary.study, baselines_of(summary)
    charts = [
        Chart(
            title=f"Baseline hazard from landmark {landmark:g}",
            name=f"baseline-{landmark:g}",
            x_label=study.data.time_unit.capitalize(),
            y_label="Cumulative hazard",
            series=_series(frame[frame["landmark"] == landmark], start),
        )
        for landmark, start in spread(list(zip(study.prediction.landmarks, study.prediction.starts, strict=True)))
    ]
    text = [
        "This is the cumulative hazard of a patient whose risk score is 0, which is about the training patients' "
        "average."
    ]
    if summary.competing_baseline:
        text.append("Each cause has a score and a hazard of its own. A patient's risk depends on both hazards.")
    if study.model.baseline == "site":
        text.append(
            "Each site predicts with a baseline of its own, which stays there. The model's is the pooled one, which a "
            "new site gets."
        )
    elif (frame["scope"] != GLOBAL).any():
        text.append("A site that lies far from the model has a risk that the inputs do not explain.")
    return Section(title="Baseline hazard", text=(" ".join(text),), charts=tuple(charts))


def _series(frame: pd.DataFrame, start: float) -> list[Series]:
    """The sites come first, to lie under the model."""
    series = []
    for key, own in frame.groupby(list(frame.columns.intersection(["scope", "cause"])), sort=False):
        line = Series(x=(start, *own["time"]), y=(0, *own["cumulative_hazard"]), style="steps", label="The model")
        if key[0] != GLOBAL:
            line = line.replace(style="line", colour="grey", label="A site alone", name=key[0])
        elif key[1:] == ("competing",):
            line = line.replace(colour="orange", label="The competing event")
        elif key[1:]:
            line = line.replace(label="The event")
        series.append(line)
    return sorted(series, key=lambda line: not line.name)
