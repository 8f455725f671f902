"""Hazard ratios in the report: tables, forest plots, splines' curves, and the flag for confounding by site."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from math import isnan

import numpy as np
import pandas as pd
from scipy.special import ndtr

from surlon.core.arrays import Floats
from surlon.core.wording import in_words, p_value_text
from surlon.reports.content import Cell, Chart, Colour, CsvFile, Section, Series, Table
from surlon.study.schema import Study
from surlon.survival.hazard_ratios import Coefficient, HazardRatios, ModelTest, ScoreLoss, Stratum, interval, ratio_text
from surlon.survival.outcome import CAUSE_NAMES, Cause

COLUMNS = ["term", "cause", "baseline", "beta", "se", "hr", "lower", "upper", "p"]
_BASELINES: dict[Stratum, tuple[str, Colour]] = {
    "pooled": ("Pooled baseline", "blue"),
    "site": ("Site baselines", "orange"),
}
_TITLE = "Hazard ratios"
_MOST_NAMED, _EVENTS_FOR_A_TERM, _LEVEL = 3, 10, 0.05


def _wald_p(beta: Floats | float, se: Floats | float) -> Floats:
    return 2 * ndtr(-np.abs(beta / se))


def coefficients_frame(found: HazardRatios) -> pd.DataFrame:
    """The `COLUMNS` of coefficients.csv, and then those that only coefficient_details.csv has."""
    frame = pd.DataFrame([row.model_dump() for row in found.coefficients], columns=list(Coefficient.model_fields))
    beta, se = frame[["beta", "se"]].to_numpy(float).T
    frame[["hr", "lower", "upper"]] = interval(beta, se).T
    frame["p"] = _wald_p(beta, se)
    return frame[COLUMNS + [name for name in frame if name not in COLUMNS]]


def site_flag(study: Study, confounded: Sequence[str]) -> tuple[str, ...]:
    if not confounded:
        return ()
    more = f"; and {len(confounded) - _MOST_NAMED} more change too" * (len(confounded) > _MOST_NAMED)
    remedy = (
        "This model compares patients within sites, so quote the ratios with site baselines."
        if study.model.baseline == "site"
        else 'Part of what the model has learnt may be which site a patient is at. Set [model] baseline = "site" to '
        "compare patients only within their own."
    )
    named = "; ".join(confounded[:_MOST_NAMED])
    return (f"Hazard ratios are confounded by site: {named}{more}. {remedy}",)


def hazard_ratio_sections(study: Study, found: HazardRatios) -> Iterator[Section]:
    """A study that cannot have hazard ratios gets no section on them."""
    if found.coefficients:
        yield _ratios_section(study, found)
    if found.score_loss:
        yield _score_section(found.score_loss)


def _score_section(loss: ScoreLoss) -> Section:
    figures = (
        f"one standard deviation of it has a hazard ratio of about {loss.pooled} over all patients, and {loss.within} "
        "within sites"
    )
    flag = (
        f"The risk score mostly tells sites apart, and not the patients of one site: {figures}. The model may be "
        'recognising the site. Set [model] baseline = "site" to compare patients only within their own.'
    )
    remark = (
        f"The risk score does less well among the patients of one site: {figures}. That is usual where sites differ in "
        "risk by more than the score explains. It would point to a model that recognises the site only if more than "
        "half of the effect were lost beyond chance, and these patients do not show that."
    )
    text, flags = (flag, (flag,)) if loss.most else (remark, ())
    return Section(title="The risk score within sites", text=(text,), place="performance", flags=flags)


def _ratios_section(study: Study, found: HazardRatios) -> Section:
    frame, flags = coefficients_frame(found), site_flag(study, found.confounded)
    files = CsvFile.of("coefficients.csv", frame[COLUMNS]), CsvFile.of("coefficient_details.csv", frame)
    if frame["beta"].isna().all():
        return Section(title=_TITLE, text=found.notes + found.method, place="effects", files=files, flags=flags)
    present = {row.baseline for row in found.coefficients}
    baselines = sorted(present, key=lambda own: own != study.model.baseline)
    causes = [
        cause for cause in CAUSE_NAMES if any(row.cause == cause and not isnan(row.beta) for row in found.coefficients)
    ]
    forests = [_forest(found, cause, baselines) for cause in causes]
    tests = pd.DataFrame([test.model_dump() | {"input": test.input or "GLOBAL", "p": test.p} for test in found.tests])
    return Section(
        title=_TITLE,
        text=(_introduction(study, found), *_departures(found, baselines[0])),
        charts=(*(chart for chart in forests if chart.series), *_curves(found, baselines)),
        tables=(*(_ratios(study, found, cause, baselines) for cause in causes), _tests(study, found, baselines)),
        footnotes=(*found.method, *_footnotes(found, causes)),
        place="effects",
        files=(*files, CsvFile.of("model_tests.csv", tests)),
        flags=flags,
    )


def _introduction(study: Study, found: HazardRatios) -> str:
    strata = ", stratified by landmark" * (len(study.prediction.landmarks) > 1 and not study.data.stop)
    return (
        f"An unpenalised {'cause-specific ' * study.data.has_competing}Cox model of {found.who}{strata}. Each ratio is "
        "adjusted for the other inputs, and is for one unit of a number or against a category's reference level. "
        "Intervals are 95%, from "
        f"{'robust standard errors clustered by patient' if found.robust else 'model-based standard errors'}. Ties are "
        "handled by Efron's method. These are not the prediction model's coefficients, which a penalty shrinks."
    )


def _shown(found: HazardRatios) -> list[ModelTest]:
    return [test for test in found.tests if (test.variance == "robust") == found.robust]


def _departures(found: HazardRatios, baseline: Stratum) -> Iterator[str]:
    """Inputs are named only if the test of all of them together says that there is something to find."""
    for cause, words in CAUSE_NAMES.items():
        own = [
            each
            for each in _shown(found)
            if (each.test, each.cause, each.baseline) == ("proportional hazards", cause, baseline)
        ]
        if own and own[-1].p < _LEVEL:
            names = [f"'{each.input}'" for each in own[:-1] if each.p < _LEVEL]
            yield (
                f"The hazards of {words} do not look proportional (p {p_value_text(own[-1].p, '= ')}). Read "
                f"{f'the ratio for {in_words(names)}' if names else 'each ratio'} as an average over follow-up."
            )


def _by_term(found: HazardRatios, cause: Cause) -> dict[str, dict[Stratum, Coefficient]]:
    rows: dict[str, dict[Stratum, Coefficient]] = {}
    for row in found.coefficients:
        if row.cause == cause:
            rows.setdefault(row.term, {})[row.baseline] = row
    return rows


def _ratios(study: Study, found: HazardRatios, cause: Cause, baselines: list[Stratum]) -> Table:
    splined = {(curve.input, curve.baseline) for curve in found.curves if curve.cause == cause}
    joint = {
        (own.input, own.baseline): own.p for own in _shown(found) if (own.test, own.cause) == ("association", cause)
    }

    def cell(row: Coefficient) -> Cell:
        if (key := (row.input, row.baseline)) in splined:
            return Cell(text="see its curve", detail=f"joint p {p_value_text(joint[key], '= ')}")
        if isnan(row.beta):
            return Cell(text="none", detail=row.remark.partition(". ")[0])
        p_value = float(_wald_p(row.beta, row.se))
        return Cell(text=ratio_text(row.beta, row.se), detail=f"p {p_value_text(p_value, '= ')}")

    def label(term: str, row: Coefficient) -> Cell:
        is_spline = any(name == row.input for name, _ in splined)
        return Cell(text=term, detail=f"against {row.reference}" if row.reference else "a spline" * is_spline)

    first = f"Term, for {CAUSE_NAMES[cause]}" if study.data.has_competing else "Term"
    return Table(
        header=(first, *(_BASELINES[own][0] if len(baselines) > 1 else "Hazard ratio" for own in baselines)),
        rows=tuple(
            (label(term, rows["pooled"]), *(cell(rows[own]) for own in baselines))
            for term, rows in _by_term(found, cause).items()
            if term == rows["pooled"].input or rows["pooled"].input not in study.model.splines
        ),
    )


def _tests(study: Study, found: HazardRatios, baselines: list[Stratum]) -> Table:
    kinds, rows = ("association", "non-linearity", "proportional hazards"), []
    for baseline in baselines:
        for cause, tests in groupby((own for own in _shown(found) if own.baseline == baseline), lambda own: own.cause):
            values = {(own.input, str(own.test)): p_value_text(own.p) for own in tests}
            model = ", ".join([CAUSE_NAMES[cause]] * study.data.has_competing + [_BASELINES[baseline][0].lower()])
            for name in dict.fromkeys(name for name, _ in values):
                rows.append(
                    (Cell(text=name or "All together", detail=model), *(values.get((name, own), "") for own in kinds))
                )
    header = ("Input", *(f"p, {kind}" for kind in kinds))
    return Table(header=header, rows=tuple(rows), folded="Joint tests, and tests of proportional hazards")


def _series(baselines: list[Stratum], baseline: Stratum, **values: object) -> Series:
    label, colour = _BASELINES[baseline]
    return Series.model_validate({"label": label * (len(baselines) > 1), "colour": colour} | values)


def _forest(found: HazardRatios, cause: Cause, baselines: list[Stratum]) -> Chart:
    """A spline's terms mean nothing one by one."""
    splined = {curve.input for curve in found.curves}
    terms = {
        term: rows
        for term, rows in _by_term(found, cause).items()
        if rows["pooled"].input not in splined and not all(isnan(row.beta) for row in rows.values())
    }
    series = []
    for baseline in baselines:
        beta, se = np.reshape([(rows[baseline].beta, rows[baseline].se) for rows in terms.values()], (-1, 2)).T
        if len(places := np.flatnonzero((np.abs(beta) + 2 * se) < 700)):
            ratio, *bounds = interval(beta[places], se[places]).tolist()
            series.append(_series(baselines, baseline, x=ratio, y=places.tolist(), bounds=bounds, style="points"))
    return Chart(
        title=f"Hazard ratios for {CAUSE_NAMES[cause]}",
        name="forest" if cause == "event" else "forest_competing",
        x_label="Hazard ratio",
        y_label="",
        series=tuple(series),
        rows=tuple(terms),
        log="x",
        reference=1,
    )


def _curves(found: HazardRatios, baselines: list[Stratum]) -> list[Chart]:
    charts = []
    for name, cause, reference in dict.fromkeys((own.input, own.cause, own.reference) for own in found.curves):
        series = []
        for own in (own for own in found.curves if (own.input, own.cause) == (name, cause)):
            ratio, *bounds = interval(np.array(own.beta), np.array(own.se)).tolist()
            series.append(_series(baselines, own.baseline, x=own.values, y=ratio, bounds=bounds))
        title, y_label = f"Hazard ratio for {CAUSE_NAMES[cause]} by {name}", f"Hazard ratio against {reference:g}"
        charts.append(Chart(title=title, x_label=name, y_label=y_label, series=tuple(series), log="y", reference=1))
    return charts


def _footnotes(found: HazardRatios, causes: list[Cause]) -> Iterator[str]:
    for cause in causes:
        terms = sum(not isnan(rows["pooled"].beta) for rows in _by_term(found, cause).values())
        if found.distinct_events[cause] < _EVENTS_FOR_A_TERM * terms:
            yield (
                f"For {CAUSE_NAMES[cause]} there are fewer than {_EVENTS_FOR_A_TERM} events for each term, so the "
                "ratios may lie too far from 1."
            )
