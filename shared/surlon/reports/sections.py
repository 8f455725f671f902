"""The sections of a study's report."""

from collections.abc import Iterator, Sequence
from typing import TypeVar, get_args

import numpy as np
import tomli_w

from surlon.data.cohort.flow import CohortFlow
from surlon.estimation.estimator import NETWORK_SHARE
from surlon.estimation.site_figures import SHARED_METRICS
from surlon.reports.content import Chart, Colour, Place, RunSummary, Section, Series, Table
from surlon.reports.metric_tables import MAIN, OTHERS, metric_table, remarks
from surlon.study.schema import Study
from surlon.survival.metrics.results import RISK_TIERS, Evaluation, Metric

Item = TypeVar("Item")
TIER_COLOURS: tuple[Colour, ...] = ("blue", "orange", "red")
_HORIZON_COLOURS: tuple[Colour, ...] = ("blue", "orange", "green", "purple")
_MOST_CHARTS = 6
_MOST_POINTS = 400
_SITE_METRICS: tuple[Metric, ...] = tuple(metric for metric in MAIN if metric in SHARED_METRICS)


def spread(items: Sequence[Item], most: int = _MOST_CHARTS) -> list[Item]:
    """At most `most` of the items, evenly spaced, with the first and the last."""
    return [items[at] for at in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]


def report_sections(summary: RunSummary) -> list[Section]:
    return sorted(_sections(summary), key=lambda section: get_args(Place).index(section.place))


def _sections(summary: RunSummary) -> Iterator[Section]:
    yield cohort(summary.flow, noisy=summary.study.is_private)
    yield from (section.replace(place="performance") for section in _results(summary))
    yield from summary.extra_sections
    yield _baseline(summary)
    if summary.curves or summary.chosen:
        yield _training(summary)
    if summary.tested_on is None or len(summary.sites) > 1:
        yield _privacy(summary)
    yield _repeating(summary)


def _results(summary: RunSummary) -> Iterator[Section]:
    study, evaluation = summary.study, summary.evaluation
    if evaluation is not None:
        yield performance(study, evaluation, summary.tested_on or _held_out(study))
        if evaluation.curves:
            yield _risk_groups(study, evaluation)
        if evaluation.calibration:
            yield calibration(study, evaluation)
    if len(summary.sites) > 1 and evaluation is not None and not study.is_private:
        yield _sites(summary, evaluation)


def study_text(study: Study) -> str:
    """The study as a file, with every default written out."""
    return tomli_w.dumps(study.without_paths().model_dump(mode="json", exclude_none=True))


def _held_out(study: Study) -> str:
    who = (
        f"Each patient was tested once, by a model trained on the other {study.evaluation.folds - 1} of "
        f"{study.evaluation.folds} folds. The saved model was then trained on everyone."
        if study.evaluation.folds
        else "The test patients took no part in training or in choosing settings."
    )
    return f"{who} They come from the sites that trained the model, which may do less well elsewhere."


def performance(study: Study, evaluation: Evaluation, tested_on: str) -> Section:
    window, unit = study.prediction.visit_window, study.data.time_unit
    by_horizon = Evaluation(estimates=tuple(row for row in evaluation.estimates if row.horizon is not None))
    overall = Evaluation(estimates=tuple(row for row in evaluation.estimates if row.horizon is None))
    return Section(
        title="Performance",
        text=(
            tested_on,
            "A prediction is made at a landmark, from the visits up to then, for patients who are still event-free. "
            f"It looks ahead by a horizon. Times are in {unit}."
            + (f" To take in late visits, it is made {window:g} {unit} after its landmark." if window else ""),
        ),
        tables=(
            metric_table({"": by_horizon}, MAIN),
            metric_table({"": overall}, ("harrell_c", "antolini_c", "mean_auc"), folded="Over all follow-up"),
            metric_table({"": by_horizon}, OTHERS, folded="Other metrics"),
        ),
        footnotes=(
            "Small figures are 95% intervals. AUC and C measure ranking: 1 is perfect, and 0.5, marked on each bar, "
            "is chance. The Brier score is the error of the predicted risks: lower is better, and the reference gives "
            "everyone the Kaplan-Meier risk. Observed/expected and the slope are ideally 1.",
            *remarks(evaluation.estimates),
        ),
    )


def _risk_groups(study: Study, evaluation: Evaluation) -> Section:
    # A private study knows survival only at the horizons. Steps would say that nobody had the event in between.
    style = "points" if study.is_private else "steps"
    charts = [
        survival_chart(
            study,
            landmark,
            [
                Series(x=c.elapsed, y=c.survival, colour=TIER_COLOURS[c.tier], style=style, label=RISK_TIERS[c.tier])
                for c in evaluation.curves
                if c.landmark == landmark
            ],
        )
        for landmark in spread(sorted({curve.landmark for curve in evaluation.curves}))
    ]
    text = (
        "What happened to the test patients, in thirds by risk score (Kaplan-Meier). "
        "The further apart the curves, the more the score tells."
    )
    return Section(title="Survival by risk group", text=(text,), charts=tuple(charts))


def survival_chart(study: Study, landmark: float, series: Sequence[Series]) -> Chart:
    return Chart(
        title=f"Landmark {landmark:g}",
        x_label=f"{study.data.time_unit.capitalize()} after the landmark",
        y_label="Event-free",
        series=tuple(series),
        percent="y",
    )


def calibration(study: Study, evaluation: Evaluation) -> Section:
    horizons = spread(sorted({group.horizon for group in evaluation.calibration}), len(_HORIZON_COLOURS))
    charts = []
    for landmark in spread(sorted({group.landmark for group in evaluation.calibration})):
        series, top = [], 0.01
        for horizon, colour in zip(horizons, _HORIZON_COLOURS, strict=False):
            if groups := [g for g in evaluation.calibration if (g.landmark, g.horizon) == (landmark, horizon)]:
                x, y, lower, upper = zip(*((g.predicted, g.observed, g.lower, g.upper) for g in groups), strict=True)
                label = f"Within {horizon:g} {study.data.time_unit}"
                series.append(Series(x=x, y=y, colour=colour, style="points", label=label, bounds=(lower, upper)))
                top = max(top, *x, *upper)
        ideal = Series(x=(0, top), y=(0, top), colour="grey", style="dashed", label="Perfect agreement")
        charts.append(
            Chart(
                title=f"Landmark {landmark:g}",
                x_label="Predicted risk",
                y_label="Observed risk",
                series=(ideal, *series),
                percent="xy",
            )
        )
    text = (
        "Each point is a group of patients with similar predictions, with a 95% interval. "
        "Above the diagonal, more of them had the event than the model predicted."
    )
    return Section(title="Calibration", text=(text,), charts=tuple(charts))


def _sites(summary: RunSummary, evaluation: Evaluation) -> Section:
    own = {site: figures.evaluation for site, figures in summary.site_figures.items() if figures.evaluation.estimates}
    rule = (
        "A site withholds a figure that rests on few events, or that its policy does not release. Where only one or "
        "two sites withhold it, it is shown for none, because the total would give theirs away."
    )
    if not own:
        return Section(title="Differences between sites", text=(f"No site's own metrics can be shown. {rule}",))
    scopes = {"(all sites)": evaluation} | own
    tables: list[Table] = []
    for landmark in sorted({row.landmark for each in own.values() for row in each.estimates}):
        shared = {row.horizon for each in own.values() for row in each.estimates if row.landmark == landmark}
        here = {
            scope: Evaluation(estimates=[r for r in each.estimates if r.landmark == landmark and r.horizon in shared])
            for scope, each in scopes.items()
        }
        folded = f"Landmark {landmark:g}" if tables or len(own) * len(shared) > 24 else ""
        tables.append(metric_table(here, _SITE_METRICS, folded))
    text = (
        "The same model on each site's own test patients. A site whose patients are alike gets a lower AUC, "
        "however good the model is."
    )
    if summary.study.evaluation.folds and summary.tested_on is None:
        rule += " A site's figures cover only the folds in which it had enough events, which raises observed/expected."
    return Section(title="Differences between sites", text=(text,), tables=tuple(tables), footnotes=(rule,))


def cohort(flow: CohortFlow, *, noisy: bool = False) -> Section:
    return Section(
        title="Patients",
        place="patients",
        text=("A landmark's cohort is everyone who is event-free and still followed then, and has had a visit.",),
        tables=(Table(header=flow.header(), rows=flow.rows()),),
        footnotes=("The counts carry privacy noise, so the totals need not agree.",) if noisy else (),
    )


def _training(summary: RunSummary) -> Section:
    charts = []
    kinds: tuple[tuple[int, str, Colour], ...] = (
        (1, "Training patients", "blue"),
        (2, "Validation patients", "orange"),
    )
    for curve in spread([curve for curve in summary.curves if curve.points]):
        series = []
        for column, label, colour in kinds:
            if points := [(point[0], point[column]) for point in curve.points if point[column] is not None]:
                steps, losses = zip(*spread(points, _MOST_POINTS), strict=True)
                style = "line" if len(points) > 1 else "points"
                series.append(Series(x=steps, y=losses, colour=colour, style=style, label=label))
        charts.append(Chart(title=curve.name, x_label="Step", y_label="Loss", series=tuple(series)))
    chosen = Table(header=("Chosen on training patients", "Value"), rows=tuple(summary.chosen.items()))
    text = ["The two losses cover different patients, so compare their trends and not their levels."] if charts else []
    if NETWORK_SHARE in summary.chosen and summary.study.model.linear_path and not summary.study.is_private:
        text.insert(
            0,
            f"The network gives {summary.chosen[NETWORK_SHARE]} of the variation in the risk score, and the linear "
            "score gives the rest. Each was weighed on training patients that it had not trained on.",
        )
    return Section(title="Training", text=text, charts=tuple(charts), tables=(chosen,) if summary.chosen else ())


def _baseline(summary: RunSummary) -> Section:
    prediction, baseline = summary.study.prediction, summary.baseline
    charts = []
    for index in spread(range(len(prediction.landmarks))):
        landmark, start = prediction.landmarks[index], prediction.starts[index]
        series = [
            Series(x=(start, *own.time), y=(0, *own.cumulative_hazard), colour="grey", label="A site alone")
            for figures in summary.site_figures.values()
            for own in figures.baseline
            if own.landmark == landmark
        ]
        supported = np.flatnonzero((baseline.edges > start) & (baseline.edges <= baseline.follow_up[index]))
        points = spread(supported.tolist(), _MOST_POINTS)
        time, hazard = (start, *baseline.edges[points]), (0, *baseline.cumulative_hazard[index, points])
        series.append(Series(x=time, y=hazard, style="steps", label="The model"))
        unit = summary.study.data.time_unit.capitalize()
        charts.append(Chart(title=f"Landmark {landmark:g}", x_label=unit, y_label="Cumulative hazard", series=series))
    text = "The hazard of a patient whose risk score is 0, about the average of the training patients."
    if any(figures.baseline for figures in summary.site_figures.values()):
        text += " A site that lies far from the model has a risk that the inputs do not explain."
    return Section(title="Baseline hazard", text=(text,), charts=tuple(charts))


def _privacy(summary: RunSummary) -> Section:
    if (spent := summary.privacy) is not None:
        text = (
            f"Differential privacy was on. Each site spent ε = {spent.epsilon:.3g} at δ = {spent.delta:g}, for adding "
            "or removing one patient. Every figure on this page, counts included, carries noise."
        )
        left = ", ".join(f"{site} {epsilon:.3g}" for site, epsilon in spent.left.items())
        left = f"The ε left under each site's own cap: {left}." if left else "Simulated sites keep no ledger."
        return Section(
            title="Privacy",
            text=tuple(filter(None, (text, spent.collusion, left))),
            tables=(spent.releases,) if spent.releases else (),
        )
    min_cell = summary.study.privacy.min_cell
    text = "Differential privacy was off. The sites sent sums, and no patient's record. " + (
        f"Predictions were summed over at least {min_cell} patients (min_cell), which is a precaution and no guarantee."
        if min_cell > 1
        else "With min_cell = 1, a sum may be one patient's score and outcome."
    )
    return Section(title="Privacy", text=(text,))


def _repeating(summary: RunSummary) -> Section:
    text = (
        "Noise does not follow the seed, so a simulation differs each time. Real sites repeat their stored answers."
        if summary.privacy
        else "The same data, versions and study give the same run."
    )
    rows = (("Sites", ", ".join(summary.sites)), ("Seed", str(summary.study.seed)), *summary.versions.items())
    return Section(
        title="Repeating this run",
        text=(text,),
        tables=(Table(header=(), rows=rows),),
        listing=("The study, with every default", study_text(summary.study)),
    )
