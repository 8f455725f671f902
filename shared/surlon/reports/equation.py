"""The prediction model's equation, and a worked example."""

from collections.abc import Iterator

import numpy as np

from surlon.core.wording import in_words, number_text
from surlon.data.cohort.records import Records
from surlon.features.scaling import gain_of
from surlon.features.splines import spline_terms, term_names
from surlon.features.table import table_values
from surlon.models.equation import (
    baselines_by_site,
    by_cause,
    equation_of,
    has_equation,
    supported_horizons,
    terms_of,
)
from surlon.models.fitted import FittedModel
from surlon.models.network import UNDAMPED_SCORE
from surlon.reports.content import CsvFile, Section, Table
from surlon.survival.outcome import CAUSE_NAMES

_DIGITS = 5
_LONG_TABLE = 30

_SCORE = (
    "score = constant + Σ coefficient × (value − centre). A value is the latest that was measured by the landmark. A "
    "term such as column=level is 1 at that level, and otherwise 0. A missing value is at the centre, and adds nothing."
)
_RISK = "risk = 1 − exp(−H × exp(score)), where H is the baseline hazard at the landmark and the horizon."
_INCIDENCE = (
    "Each cause has its own score and baseline hazard H. At each time that equation.csv lists, a patient's hazards are "
    "A = H × exp(score) for the event and B likewise for the competing event, and survival is S = exp(−A − B). The "
    "risk is the sum, up to the horizon, of each fall in S times ΔA / (ΔA + ΔB), where Δ is the rise since the time "
    "before."
)
_SPLINES = (
    "With knots t₁ … tₖ, a column x has the further terms x', x'' and so on. The j-th is [(x − tⱼ)₊³ − (x − tₖ₋₁)₊³ × "
    "(tₖ − tⱼ) / (tₖ − tₖ₋₁) + (x − tₖ)₊³ × (tₖ₋₁ − tⱼ) / (tₖ − tₖ₋₁)] / (tₖ − t₁)², where (u)₊ is u if that is "
    "positive, and otherwise 0."
)
_CALIBRATION = (
    "The model is calibrated. At each horizon, 1 − exp(−H × exp(score)) is mapped by straight lines through the "
    "points in equation.csv, and raised to that of any earlier horizon. Between horizons, a patient's hazard is "
    "stretched to pass through those values."
)
_SITES = (
    "Each site has its own baseline hazard. A patient of a site that is not listed gets the one without a name. A real "
    "site finds its own in its copy of the model, by Model.equation."
)
_CAUTIONS = (
    "These are the coefficients that predict best, which a penalty has shrunk. Do not report them as hazard ratios.",
    f"equation.csv has every digit. A score beyond ±{UNDAMPED_SCORE:g}, which no ordinary patient has, is damped.",
)


def equation_sections(model: FittedModel, title: str = "Equation") -> tuple[Section, ...]:
    """Nothing unless the model `has_equation`."""
    if not has_equation(model.study):
        return ()
    causes, patient = by_cause(model), _example(model)
    text = [_SCORE, _INCIDENCE if model.competing else _RISK]
    text += [_SPLINES] * any(own.predictor.scaling.splines for own in causes.values())
    text += [_CALIBRATION] * any(own.calibration for own in causes.values())
    text += [_SITES] * (model.study.model.baseline == "site")
    details, *others = (list(_details(own)) for own in causes.values())
    details += [f"For the competing event: {note}" for own in others for note in own if note not in details]
    return (
        Section(
            title=title,
            text=(*text, *_worked(model, patient)),
            tables=(*(_terms(own, CAUSE_NAMES[cause], patient) for cause, own in causes.items()), _baselines(model)),
            footnotes=(*details, *_CAUTIONS),
            files=(CsvFile.of("equation.csv", equation_of(model)),),
        ),
    )


def _text(value: float) -> str:
    return number_text(value, _DIGITS)


def _example(model: FittedModel) -> Records:
    """A made-up patient: about half a spread above each centre, and at each category's last level."""
    data, scaling = model.study.data, model.predictor.scaling
    spread = gain_of(scaling.table_gain[0], 0)
    values = [
        round(mean + sd / 2, -int(np.floor(np.log10(sd * 3)))) if sd else np.nan
        for mean, sd, _ in zip(scaling.table_mean, spread, data.numeric, strict=False)
    ]
    return Records(
        patients=np.array(["example"], object),
        keys=np.zeros(1, np.uint64),
        offsets=np.arange(2),
        visit_time=np.array(model.study.prediction.starts[:1]),
        numeric=np.array([values], np.float64),
        categorical=np.array([[len(levels) - 1 for levels in data.categorical.values()]], np.int32),
        scan_index=np.full(1, -1),
    )


def _terms(model: FittedModel, of: str, patient: Records) -> Table:
    data, scaling, (terms, constant) = model.study.data, model.predictor.scaling, terms_of(model)
    used = scaling.as_used(table_values(model.study, patient))[0]
    values = dict(zip(data.numeric, used, strict=False)) | {f"{k}={v[-1]}": 1 for k, v in data.categorical.items()}
    for name, spline in scaling.splines.items():
        curved = spline_terms(np.array([values[name]]), spline.knots)[0]
        values |= zip(term_names(name, spline.knots), curved, strict=True)
    rows, score = [("Constant", "", "", "", _text(constant))], constant
    for name, _, coefficient, centre, _ in terms:
        value = values.get(name, 0)
        score += (adds := coefficient * (value - centre))
        rows.append((name, _text(coefficient), number_text(centre, _DIGITS + 2), _text(value), _text(adds)))
    return Table(
        header=(f"Term for {of}", "Coefficient", "Centre", "Example's value", "Adds"),
        rows=(*rows, ("Score", "", "", "", _text(score))),
        folded=f"The terms for {of}" * (len(rows) > _LONG_TABLE),
    )


def _baselines(model: FittedModel) -> Table:
    prediction, causes = model.study.prediction, by_cause(model)
    rows = []
    for site in baselines_by_site(model):
        curves = [
            own.baseline.replace(cumulative_hazard=baselines_by_site(own).get(site, baselines_by_site(own)[""]))
            for own in causes.values()
        ]
        for at, (landmark, start) in enumerate(zip(prediction.landmarks, prediction.starts, strict=True)):
            horizons = supported_horizons(model, at)
            hazards = [curve.between(prediction, np.array([start]), horizons)[0] for curve in curves]
            rows += [(site, f"{landmark:g}", *map(_text, row)) for row in zip(horizons, *hazards, strict=True)]
    first = not model.site_baselines
    return Table(
        header=("Site", "Landmark", "Horizon", *(f"Baseline hazard of {CAUSE_NAMES[cause]}" for cause in causes))[
            first:
        ],
        rows=tuple(row[first:] for row in rows),
        folded="The baseline hazards" * (len(rows) > _LONG_TABLE),
    )


def _worked(model: FittedModel, patient: Records) -> Iterator[str]:
    prediction, data = model.study.prediction, model.study.data
    if len(horizon := supported_horizons(model, 0)[:1]):
        forecast = model.forecast(patient, prediction.starts[0])
        yield (
            f"The table works through a made-up patient at landmark {prediction.landmarks[0]:g}. Their score for the "
            f"event is {_text(forecast.score[0])}, and their risk of it within {data.duration(horizon[0])} is "
            f"{forecast.risk(horizon)[0, 0]:.2%}."
        )


def _details(model: FittedModel) -> Iterator[str]:
    for name, spline in model.predictor.scaling.splines.items():
        yield f"{name} has knots at {in_words(number_text(knot, 12) for knot in spline.knots)}."
    limited = {term.name: term.limits for term in terms_of(model)[0] if term.limits is not None}
    if ranges := [f"{name} {_text(low)} to {_text(high)}" for name, (low, high) in limited.items()]:
        yield f"A value outside these ranges is first moved to the nearer end: {'; '.join(ranges)}."
