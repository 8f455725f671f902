"""The sections of a study's report."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self, get_args

import pandas as pd
import tomli_w

from surlon.data.cohort.flow import CohortFlow
from surlon.estimation.estimator import NETWORK_SHARE
from surlon.reports.baselines import baseline_section
from surlon.reports.between_sites import sites_section
from surlon.reports.content import Chart, Colour, CsvFile, Place, RunSummary, Section, Series, Table, spread
from surlon.reports.decisions import decision_sections
from surlon.reports.metric_tables import MAIN, OTHERS, metric_table, remarks
from surlon.reports.privacy import ABOUT_RELEASES
from surlon.reports.subgroups import subgroup_sections
from surlon.reports.verdict import Verdict, verdict
from surlon.study.schema import Study
from surlon.survival.metrics.results import RISK_TIERS, Evaluation

TIER_COLOURS: tuple[Colour, ...] = ("blue", "orange", "red")
_HORIZON_COLOURS: tuple[Colour, ...] = ("blue", "orange", "green", "purple")
_OTHER_METRICS = (
    "A row whose horizon is 'all' is not tied to one horizon. Antolini's C ranks patients by their predicted risk at "
    "the horizon that follows each event, and Uno's C is weighted for censoring. AUPRC is the area under the "
    "precision-recall curve. The scaled Brier score is the share of the reference's error that the model removes."
)
_ABOUT_TRAINING = (
    "The linear score is a weighted sum of the inputs, as in a Cox model. Where they are listed, penalizer is the "
    "strength of the penalty that shrinks its weights, and l1_ratio is that penalty's share of lasso (0 is ridge)."
)


class Contents(NamedTuple):
    """What the report and the model card both show."""

    sections: list[Section]
    verdict: Verdict

    @classmethod
    def of(cls, summary: RunSummary) -> Self:
        sections = list(_sections(summary))
        found = verdict(summary.study, summary.evaluation, tuple(flag for each in sections for flag in each.flags))
        return cls(sorted(sections, key=lambda section: get_args(Place).index(section.place)), found)


def run_verdict(summary: RunSummary) -> Verdict:
    return Contents.of(summary).verdict


def terms(study: Study) -> str:
    """The words that a reader meets before any section explains them."""
    minimum = " To protect patients, the sites sum over groups of a minimum size, which is called min_cell."
    return (
        "In this report, a landmark is a time at which a prediction is made, a horizon is how far ahead it looks, the "
        "inputs are the predictors, and a site is a hospital or other source of data."
        + minimum
        * (study.privacy.min_cell > 1 and not study.is_private)
    )


def _sections(summary: RunSummary) -> Iterator[Section]:
    yield cohort(summary.flow, noisy=summary.study.is_private)
    yield from (section.replace(place="performance") for section in _results(summary))
    yield from summary.extra_sections
    yield baseline_section(summary)
    if summary.curves or summary.chosen:
        yield _training(summary)
    if summary.tested_on is None or len(summary.sites) > 1:
        yield _privacy(summary)
    yield _repeating(summary)


def _results(summary: RunSummary) -> Iterator[Section]:
    study, evaluation = summary.study, summary.evaluation
    if evaluation is not None:
        yield performance(study, evaluation, who_was_tested(summary))
        if evaluation.curves:
            yield _risk_groups(study, evaluation)
        if evaluation.calibration:
            yield calibration(study, evaluation)
        yield from decision_sections(study, evaluation)
        yield from subgroup_sections(evaluation)
    if len(summary.sites) > 1 and evaluation is not None and not study.is_private:
        yield sites_section(summary, evaluation)


def study_text(study: Study) -> str:
    """The study as a file, with every default written out."""
    return tomli_w.dumps(study.without_paths().model_dump(mode="json", exclude_none=True))


def who_was_tested(summary: RunSummary) -> str:
    study = summary.study
    if summary.tested_on:
        return summary.tested_on
    if study.evaluation.leave_site_out:
        return (
            "Each site in turn was tested by a model that the other sites had trained (internal-external "
            "cross-validation). The figures are means over the tested sites, and their intervals hold for those sites "
            "and not for a new one. The saved model was then trained on everyone."
        )
    who = (
        f"Each patient was tested once, by a model trained on the other {study.evaluation.folds - 1} of "
        f"{study.evaluation.folds} folds. The saved model was then trained on everyone."
        if study.evaluation.folds
        else "Some patients were held out to test the model, and took no part in training or in choosing settings."
    )
    return f"{who} The test patients come from the sites that trained the model, which may do less well elsewhere."


def performance(study: Study, evaluation: Evaluation, tested_on: str) -> Section:
    window, data = study.prediction.visit_window, study.data
    by_horizon = Evaluation(estimates=tuple(row for row in evaluation.estimates if row.horizon is not None))
    overall = Evaluation(estimates=tuple(row for row in evaluation.estimates if row.horizon is None))
    return Section(
        title="Performance",
        text=(
            tested_on,
            "A prediction is made at a landmark, from the visits up to then, for patients who are still event-free. "
            f"It looks ahead by a horizon. Times are in {data.time_unit}."
            + (f" To take in late visits, it is made {data.duration(window)} after its landmark." if window else ""),
            *_about_the_outcome(study),
        ),
        tables=(
            metric_table({"": by_horizon}, MAIN),
            metric_table({"": overall}, ("harrell_c", "antolini_c", "mean_auc")),
            metric_table({"": by_horizon}, OTHERS, folded="Other metrics"),
        ),
        footnotes=(
            "Each figure has its 95% interval. The time-dependent AUC and the concordance index C measure how well the "
            "model ranks patients: 1 is perfect, and 0.5 is chance. The Brier score is the error of the predicted "
            f"risks: lower is better, and the reference gives everyone the {observed_by(study)} risk. "
            "Observed/expected and the calibration slope are ideally 1.",
            _OTHER_METRICS,
            *remarks(evaluation.estimates),
        ),
    )


def observed_by(study: Study) -> str:
    return "Aalen-Johansen" if study.data.has_competing else "Kaplan-Meier"


def _about_the_outcome(study: Study) -> Iterator[str]:
    if study.data.has_competing:
        yield (
            "A risk is the chance of really having the event by the horizon (its cumulative incidence). A patient who "
            "has the competing event first counts as not having the event, and not as censored."
        )
    if study.data.entry:
        yield "A patient who entered late counts only from their entry on."
    if study.data.stop:
        yield "The prediction is of a patient's first event."


def _risk_groups(study: Study, evaluation: Evaluation) -> Section:
    # A private study knows survival only at the horizons. Steps would say that nobody had the event in between.
    style = "points" if study.is_private else "steps"
    charts = [
        survival_chart(
            study,
            landmark,
            [
                Series(
                    x=c.elapsed,
                    y=c.incidence or c.survival,
                    colour=TIER_COLOURS[c.tier],
                    style=style,
                    label=RISK_TIERS[c.tier],
                )
                for c in evaluation.curves
                if c.landmark == landmark
            ],
        )
        for landmark in spread(sorted({curve.landmark for curve in evaluation.curves}))
    ]
    text = (
        f"What happened to the test patients, in thirds by predicted risk ({observed_by(study)}). The further apart "
        "the curves, the better the model separates the groups."
    )
    title = f"{'Cumulative incidence' if study.data.has_competing else 'Survival'} by risk group"
    return Section(title=title, text=(text,), charts=tuple(charts))


def survival_chart(study: Study, landmark: float, series: Sequence[Series]) -> Chart:
    return Chart(
        title=f"Risk groups at landmark {landmark:g}",
        name=f"risk-groups-{landmark:g}",
        x_label=f"{study.data.time_unit.capitalize()} after the landmark",
        y_label="Cumulative incidence" if study.data.has_competing else "Event-free",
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
                label = f"Within {study.data.duration(horizon)}"
                series.append(Series(x=x, y=y, colour=colour, style="points", label=label, bounds=(lower, upper)))
                top = max(top, *x, *upper)
        ideal = Series(x=(0, top), y=(0, top), colour="grey", style="dashed", label="Perfect agreement")
        charts.append(
            Chart(
                title=f"Calibration at landmark {landmark:g}",
                name=f"calibration-{landmark:g}",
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
    every = CsvFile.of("calibration.csv", pd.DataFrame(map(dict, evaluation.calibration)))
    return Section(title="Calibration", text=(text,), charts=tuple(charts), files=(every,))


def cohort(flow: CohortFlow, *, noisy: bool = False) -> Section:
    return Section(
        title="Patients",
        place="patients",
        text=(
            "A landmark is a time at which a prediction is made. Its cohort is everyone who is event-free and still "
            "followed then, and has had a visit.",
        ),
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
                steps, losses = zip(*points, strict=True)
                style = "line" if len(points) > 1 else "points"
                series.append(Series(x=steps, y=losses, colour=colour, style=style, label=label))
        charts.append(Chart(title=f"Training: {curve.name}", x_label="Step", y_label="Loss", series=tuple(series)))
    chosen = Table(header=("Chosen on training patients", "Value"), rows=tuple(summary.chosen.items()))
    text = ["The two losses cover different patients, so compare their trends and not their levels."] if charts else []
    if NETWORK_SHARE in summary.chosen and summary.study.model.linear_path and not summary.study.is_private:
        text.insert(
            0,
            f"The network gives {summary.chosen[NETWORK_SHARE]} of the variation in the risk score, and the linear "
            "score gives the rest. The two were weighted by how well each predicted training patients that it had not "
            "been fitted to.",
        )
    return Section(
        title="Training",
        text=text,
        charts=tuple(charts),
        tables=(chosen,) if summary.chosen else (),
        footnotes=(_ABOUT_TRAINING,) if summary.study.model.linear_path else (),
    )


def _privacy(summary: RunSummary) -> Section:
    if (spent := summary.privacy) is not None:
        text = (
            f"Differential privacy was on. Each site spent ε = {spent.epsilon:.3g} at δ = {spent.delta:g}, for adding "
            "or removing one patient. A smaller ε protects more. Every figure on this page, counts included, carries "
            "noise."
        )
        left = ", ".join(f"{site} {epsilon:.3g}" for site, epsilon in spent.left.items())
        left = (
            f"The ε that each site's own limit still allows: {left}."
            if left
            else "Simulated sites keep no record of the budget that they have spent."
        )
        return Section(
            title="Privacy",
            text=tuple(filter(None, (text, spent.collusion, left))),
            tables=(spent.releases,) if spent.releases else (),
            footnotes=(ABOUT_RELEASES,) if spent.releases else (),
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
        "The privacy noise does not depend on the seed, so a simulation gives other results each time. Real sites "
        "store their noisy answers, and give the same ones if the study is run again."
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
