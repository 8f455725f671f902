"""The sections on PROMISE-AD's attributions, attention and components, for a run's report and for one patient."""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, pairwise
from math import ceil

import numpy as np

from surlon.core.arrays import Floats
from surlon.data.cohort.roles import MOST_BATCHES, Selection
from surlon.features.history import VIEWS
from surlon.features.question import Ask
from surlon.models.fitted import FittedModel
from surlon.models.insight import is_trained
from surlon.questions.mixture_insight import CHANGE_CUTS, RECENCY, MixtureInsight, VisitCounts
from surlon.reports.charts import COLOURS
from surlon.reports.content import Chart, Section, Series, Table
from surlon.study.schema import Study

SIZE_OF_CHANGE = "The size of a change is the root mean square over the inputs, each in units of its typical change."
_ENOUGH_PATIENTS = 1000
_MOST_SHOWN = 10
_UNTRAINED = Section(
    title="Attention and components",
    text=(
        "The network adds nothing to the linear score, so the model holds an untrained one. It attends to all visits "
        "alike, and its components are all the same.",
    ),
)
_METHOD = (
    "Integrated gradients share out the risk score among the inputs, on the path from a patient whose values are "
    "average and never change."
)


def attribution_section(study: Study, attributions: Floats, shown: Callable[[float], str], what: str) -> Section:
    """`attributions` is (views, inputs), and `what` says what its figures are."""
    order = np.argsort(-np.abs(attributions).sum(0), kind="stable")
    rows = tuple((study.data.inputs[at], *map(shown, attributions[:, at])) for at in order)
    header = ("Input", *(view.capitalize() for view in VIEWS[: len(attributions)]))
    tables = [Table(header=header, rows=rows[:_MOST_SHOWN])]
    if rest := rows[_MOST_SHOWN:]:
        tables.append(Table(header=header, rows=rest, folded="The other inputs"))
    notes = "Inputs that measure the same thing share its credit.", "Scans are not included."
    return Section(
        title="Attributions",
        text=(f"{_METHOD} {what}",),
        tables=tuple(tables),
        footnotes=notes[: 1 + bool(study.scan_channels)],
    )


def components_section(study: Study, weights: Floats, risks: Floats, horizons: Sequence[float], what: str) -> Section:
    """`weights` is (components,), and `risks` (components, horizons)."""
    unit, names = study.data.time_unit, [f"Component {number + 1}" for number in range(len(weights))]
    series = tuple(
        Series(x=(0, *horizons), y=(0, *own.round(6)), colour=colour, label=name)
        for name, own, colour in zip(names, risks, cycle(COLOURS))
    )
    rows = tuple(
        (name, *(f"{share:.0%}" for share in (weight, *own)))
        for name, weight, own in zip(names, weights, risks, strict=True)
    )
    header = ("", "Weight", *(f"Risk within {study.data.duration(ahead)}" for ahead in horizons))
    return Section(
        title="The mixture's components",
        text=(f"A prediction is a weighted mean of these risk curves, which is then calibrated. {what}",),
        charts=(Chart(title="Risk", x_label=f"{unit.capitalize()} ahead", y_label="Risk", series=series, percent="y"),),
        tables=(Table(header=header, rows=rows),),
        footnotes=("Components are a device of the model. They need not be subtypes of the disease.",),
    )


def network_sections(model: FittedModel, attention: Callable[[], Section], components: Section) -> Iterator[Section]:
    """Those that say something about this model."""
    settings = model.study.model.promise
    if not is_trained(model):
        yield _UNTRAINED
        return
    if "attention" in settings.views:
        yield attention()
    if settings.components > 1:
        yield components


def mixture_sections(ask: Ask, model: FittedModel, training: Selection, patients: int) -> list[Section]:
    """From sums over the training patients at the last landmark: about a thousand, if the study has more `patients`."""
    study, selection = model.study, training.replace(batches=min(ceil(patients / _ENOUGH_PATIENTS), MOST_BATCHES))
    counts = ask(VisitCounts(model=model, selection=selection)).round()
    count, in_bins, enough = counts[0], counts[1:], counts[1:] >= study.privacy.min_cell
    if count < study.privacy.min_cell:
        return []
    sums = MixtureInsight.split(ask(MixtureInsight(model=model, selection=selection, bins=enough)), study)
    who = f"{count:,.0f} training patients at landmark {study.prediction.landmarks[-1]:g}"

    def attention() -> Section:
        cuts = [f"{low:g} to {high:g}" for low, high in pairwise((0, *CHANGE_CUTS))] + [f"{CHANGE_CUTS[-1]:g} or more"]
        rows = [
            (name, f"{n:,.0f}", f"{total / n:.2f}") if shown else (name, f"under {study.privacy.min_cell}", "–")
            for name, n, total, shown in zip((*RECENCY, *cuts), in_bins, sums.attention, enough, strict=True)
        ]
        tables = (
            Table(header=("Visit", "Patients", "Attention"), rows=tuple(rows[: len(RECENCY)])),
            Table(header=("Change since the first visit", "Patients", "Attention"), rows=tuple(rows[len(RECENCY) :])),
        )
        return Section(
            title="Attention by recency and size of change",
            text=(f"The attention that a visit gets, where 1 is an even share of its patient's visits, over {who}.",),
            tables=tables[: 1 + bool(study.model.changes and study.data.inputs)],
            footnotes=(SIZE_OF_CHANGE,),
        )

    risks = sums.risks / np.maximum(sums.weights, np.finfo(float).tiny)[:, None]
    horizons = study.prediction.horizons
    components = components_section(study, sums.weights / count, risks, horizons, f"These are means over {who}.")
    sizes = f"These are their mean sizes over {who}."
    attributions = attribution_section(study, sums.attributions / count, "{:.3f}".format, sizes)
    return [attributions] * bool(study.data.inputs) + list(network_sections(model, attention, components))
