"""How the hazard changes along each column that has a spline."""

import numpy as np

from surlon.core.wording import in_words, number_text
from surlon.features.splines import spline_terms
from surlon.models.equation import by_cause, has_equation, terms_of
from surlon.models.fitted import FittedModel
from surlon.reports.content import Chart, Colour, Section, Series

_POINTS = 100
_LOOKS: dict[str, tuple[Colour, str]] = {"event": ("blue", "Event"), "competing": ("orange", "Competing event")}


def spline_sections(model: FittedModel) -> tuple[Section, ...]:
    """Nothing for a model without splines, or one in which the linear score has no weight."""
    scaling, numeric = model.predictor.scaling, model.study.data.numeric
    if not (scaling.splines and model.predictor.linear.any()):
        return ()
    charts, knots = list[Chart](), []
    for name, spline in scaling.splines.items():
        reference = float(number_text(scaling.table_mean[numeric.index(name)], 3).replace(",", ""))
        series = [
            each for cause, own in by_cause(model).items() for each in _curve(own, name, reference, *_LOOKS[cause])
        ]
        charts.append(
            Chart(
                title=f"Hazard ratio by {name}",
                name=f"spline-{len(charts) + 1}",
                x_label=name,
                y_label=f"Hazard ratio against {number_text(reference, 3)}",
                series=tuple(series),
                log="y",
                reference=1,
            )
        )
        knots.append(f"{name} has knots at {in_words(number_text(knot, 6) for knot in spline.knots)}.")
    part = "" if has_equation(model.study) else " They show the spline alone: the model may use a column in other ways."
    text = (
        "Each curve is the prediction model's hazard ratio along one column, with the other inputs held fixed. It "
        f"is drawn between the outer knots, and goes on straight beyond them.{part}"
    )
    caution = "The penalty shrinks these curves, so they have no confidence band."
    return (
        Section(
            title="The prediction model's splines", text=(text,), charts=tuple(charts), footnotes=(*knots, caution)
        ),
    )


def _curve(model: FittedModel, name: str, reference: float, colour: Colour, label: str) -> list[Series]:
    if (spline := model.predictor.scaling.splines.get(name)) is None:
        return []
    knots, coefficients = spline.knots, [term.coefficient for term in terms_of(model)[0] if term.column == name]
    values = np.linspace(knots[0], knots[-1], _POINTS)
    every = np.append(reference, values)
    scores = np.column_stack([every, spline_terms(every, knots)]) @ coefficients
    ratios = np.exp(scores[1:] - scores[0])
    return [Series(x=values.tolist(), y=ratios.tolist(), colour=colour, label=label)]
