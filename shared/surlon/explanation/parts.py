"""The parts of an explanation. Each gives sections of the page, and files that go beside it.

To add one, write a function like these and list it in `PARTS`. It returns `Part()` where it does not apply.
"""

import base64
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import starmap
from typing import TypeAlias

import nibabel
import numpy as np
import pandas as pd

from surlon.explanation.mixture import mixture_findings
from surlon.explanation.occlusion import Masking
from surlon.explanation.pictures import EFFECT, MOST_BARS, SENSITIVITY, VOLUME_CHANGE, bars, overlay
from surlon.explanation.results import Explanation
from surlon.explanation.statuses import in_sentences
from surlon.features.groups.morphometry import Morphometry
from surlon.models.objectives.base import objective_of
from surlon.reports.charts import COLOURS
from surlon.reports.content import Chart, Picture, Section, Series, Table, spread
from surlon.study.scans import CHANGE

File: TypeAlias = pd.DataFrame | bytes | nibabel.Nifti1Image
# Below this an effect is rounding, which a colour scale must not blow up.
_LEAST_LIMIT, _LEAST_PERCENT = 1e-3, 10


@dataclass(frozen=True)
class Part:
    sections: tuple[Section, ...] = ()
    files: Mapping[str, File] = field(default_factory=dict)
    """By name. No name is made from a user's text."""


def picture(description: str, png: bytes, *, wide: bool = False) -> Picture:
    return Picture(
        description=description, address=f"data:image/png;base64,{base64.b64encode(png).decode()}", wide=wide
    )


def risk_text(risk: float) -> str:
    """Never rounded to a certainty."""
    if np.isnan(risk):
        return "–"
    return "under 1%" if risk < 0.01 else "over 99%" if risk > 0.99 else f"{risk:.0%}"


def survival_part(found: Explanation) -> Part:
    case, data = found.case, found.case.study.data
    curves = [curve for _, curve in found.curves.groupby("landmark")]
    drawn = spread(curves, len(COLOURS))

    def chart(column: str, title: str) -> Chart:
        series = tuple(
            Series(
                x=curve["time"].tolist(),
                y=curve[column].tolist(),
                colour=colour,
                label=f"From {case.when(curve['time'].min())}",
            )
            for curve, colour in zip(drawn, COLOURS, strict=False)
        )
        return Chart(title=title, x_label=data.time_unit.capitalize(), y_label="Chance", series=series, percent="y")

    risks = {"risk": "Risk"} | ({"competing_risk": "Competing risk"} if case.model.competing else {})
    horizons = [
        f"{name} within {data.duration(ahead)}" for name in risks.values() for ahead in found.explained["horizon"]
    ]
    rows = tuple(
        (
            case.when(time).capitalize(),
            str(own["visits_used"].iloc[0]),
            "–" if np.isnan(score := own["risk_score"].iloc[0]) else f"{score:+.2f}",
            *(risk_text(risk) for column in risks for risk in own[column]),
            " ".join(in_sentences(own["status"], case.study)) or "None",
        )
        for time, own in found.predictions.groupby("landmark")
    )
    window = case.study.prediction.visit_window
    late = f"To take in late visits, curves and risks start {data.duration(window)} after a fixed landmark."
    section = Section(
        title="Outlook at successive landmarks",
        text=(
            "A landmark is a time at which a prediction is made. Each curve uses the visits up to its landmark, and "
            "supposes that the patient is event-free then.",
        ),
        charts=tuple(starmap(chart, _INCIDENCES if case.model.competing else _SURVIVAL)),
        tables=(Table(header=("Landmark", "Visits", "Risk score", *horizons, "Cautions"), rows=rows),),
        footnotes=(late,) * bool(window) + (_CAUSE_SPECIFIC,) * bool(case.model.competing),
    )
    return Part((section,), {"predictions.csv": found.predictions, "survival.csv": found.curves})


def contributions_part(found: Explanation) -> Part:
    raises = "the hazard of the event" if found.case.model.competing else "the risk"
    return _contributions(found, found.contributions, "contributions", "What each input adds", raises)


def competing_part(found: Explanation) -> Part:
    if (table := found.competing_contributions) is None:
        return Part()
    raises = "the hazard of a competing event, which leaves less time for the event itself"
    return _contributions(found, table, "competing_contributions", "What drives the competing risk", raises)


def _contributions(found: Explanation, table: pd.DataFrame, name: str, title: str, raises: str) -> Part:
    png = bars(table)
    rows = tuple(
        (row.input, row.value, row.reference, f"{row.contribution:+z.2f}", f"{row.from_change:+z.2f}")
        for row in table.itertuples()
    )
    footnotes = [
        "The column 'From change' is the part of the effect that comes from how the input has changed since it was "
        "first recorded. " + _about_usual_change(found),
        "Inputs may interact, so the effects need not add up to the score.",
    ]
    if objective_of(found.case.study).proportional:
        footnotes.append("An effect of +0.69 doubles the hazard, and one of −0.69 halves it.")
    if len(table) > MOST_BARS:
        footnotes.append(f"The picture shows the {MOST_BARS} largest of {len(table)}.")
    section = Section(
        title=title,
        text=(
            "An input's effect is the patient's risk score, less the score with that input at the training patients' "
            f"average at every visit. An effect above 0 raises {raises}.",
        ),
        pictures=(picture("Each input's effect on the risk score", png, wide=True),) if len(table) > 1 else (),
        tables=(Table(header=("Input", "Latest value", "Compared with", "Effect", "From change"), rows=rows),),
        footnotes=tuple(footnotes),
    )
    return Part((section,), {f"{name}.csv": table, f"{name}.png": png})


def _about_usual_change(found: Explanation) -> str:
    if not any("drift" in group.statistics or isinstance(group, Morphometry) for group in found.case.design.groups):
        return "It includes any change that most patients have, such as a usual decline."
    others = " For the other inputs it includes a usual decline too." if found.case.study.data.inputs else ""
    return f"For the scans it counts only the change beyond the average patient's.{others}"


def mixture_part(found: Explanation) -> Part:
    return Part(*mixture_findings(found)) if found.case.study.kind.insight else Part()


def occlusion_part(found: Explanation) -> Part:
    if (occlusion := found.occlusion) is None:
        return Part()
    settings, files = found.case.study.scans, dict[str, File]({"occlusion.csv": occlusion.table})
    kinds = {"sensitivity": occlusion.sensitivity, "effect": occlusion.effect}

    def draw(kind: str, maskings: Sequence[Masking]) -> Iterator[Picture]:
        """On one colour scale."""
        limit = max([_LEAST_LIMIT, *(np.abs(kinds[kind][each.name]).max() for each in maskings)])
        look = EFFECT if kind == "effect" else SENSITIVITY
        for each in maskings:
            values, space = kinds[kind][each.name], found.spaces[each.scan]
            scan = (found.pictures or found.case.scans)[each.scan]
            title = f"{kind.capitalize()}: {each.title}" + (
                " (no effect)" if np.abs(values).max() < _LEAST_LIMIT else ""
            )
            png = files[f"{kind}_{each.name}.png"] = overlay(title, scan, values, look, limit, settings, space)
            if settings.is_volume and space:
                files[f"{kind}_{each.name}.nii.gz"] = space.nifti(values, smooth=look.smooth)
            yield picture(title, png, wide=settings.is_volume or (len(scan) > 1 and not found.pictures))

    together, alone = occlusion.maskings[:2], occlusion.maskings[2:]
    pictures = (*draw("sensitivity", together[:1]), *draw("effect", together))
    sections = [Section(title="Where in the scans", text=_TOGETHER[: len(pictures)], pictures=pictures)]
    if alone:
        sections.append(Section(title="Visit by visit", text=_ALONE, pictures=tuple(draw("sensitivity", alone))))
    return Part(tuple(sections), files)


def volume_change_part(found: Explanation) -> Part:
    case = found.case
    if case.study.scans.prepared_as != "morphometry" or len(case.scanned) < 2:
        return Part()
    percent, space = 100 * np.expm1(case.scans[-1, CHANGE], dtype=np.float64), found.spaces[-1]
    first, last = map(case.when, case.history.visit_time[case.scanned[[0, -1]]])
    title, limit = f"Measured change from {first} to {last}", max(np.abs(percent).max(), _LEAST_PERCENT)
    png = overlay(title, case.scans[-1], percent, VOLUME_CHANGE, limit, case.study.scans, space)
    assert space is not None
    text = (
        "This map is measured from the scans. It is an input to the model, and not a result of it. Blue tissue has "
        "shrunk, and orange has grown. Scattered patches of 1 or 2% are noise."
    )
    return Part(
        (Section(title="How the brain has changed", text=(text,), pictures=(picture(title, png, wide=True),)),),
        {"volume_change.png": png, "volume_change.nii.gz": space.nifti(percent, smooth=True)},
    )


_SURVIVAL = (("survival", "Staying event-free"),)
_INCIDENCES = (("risk", "Having had the event"), ("competing_risk", "Having had a competing event first"))
_CAUSE_SPECIFIC = (
    "The risks are cumulative incidences: a competing event rules the event out. The risk score, and any map on this "
    "page, is about the event's own hazard. A patient with a high score can still have a low risk, if a competing "
    "event is likely to come first."
)
_TOGETHER = (
    "Each region is replaced in turn by a typical training patient's, in all visits together. Sensitivity shows "
    "where that moves this patient's risk score most. A region without colour may still matter in other patients.",
    "Effect shows in which direction each region moves the score. Orange raises the patient's risk, and blue lowers "
    "it.",
    "For the effect of change, the region starts from the patient's first scan instead, and changes only as the model "
    "expects of the average patient. That shows what the patient's own change there adds. These maps lie over the "
    "latest scan.",
)
_ALONE = (
    "Here a region is replaced by a typical patient's in one visit alone, which shows how much the model relies on "
    "that scan. These maps share a scale of their own.",
    "Masking one scan also makes the region seem to change between visits, and a model that reads change may react "
    "strongly. Judge the patient by the maps above.",
)

PARTS: tuple[Callable[[Explanation], Part], ...] = (
    survival_part,
    contributions_part,
    competing_part,
    mixture_part,
    occlusion_part,
    volume_change_part,
)
