"""The parts of an explanation. Each gives sections of the page, and files that go beside it.

To add one, write a function like these and list it in `PARTS`. It returns `Part()` where it does not apply.
"""

import base64
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import cycle

import nibabel
import numpy as np
import pandas as pd

from surlon.explanation.occlusion import ALL_VISITS, CHANGE
from surlon.explanation.pictures import MOST_BARS, bars, overlay
from surlon.explanation.results import Explanation
from surlon.reports.charts import COLOURS
from surlon.reports.content import Chart, Picture, Section, Series, Table

# Below this an effect is rounding, which a colour scale must not blow up.
_LEAST_LIMIT = 1e-3


@dataclass(frozen=True)
class Part:
    sections: tuple[Section, ...] = ()
    files: Mapping[str, pd.DataFrame | bytes | nibabel.Nifti1Image] = field(default_factory=dict)
    """By name. No name is made from a user's text."""


def picture(description: str, png: bytes, *, wide: bool = False) -> Picture:
    return Picture(
        description=description, address=f"data:image/png;base64,{base64.b64encode(png).decode()}", wide=wide
    )


def risk_text(survival: float) -> str:
    """The chance of the event, never rounded to a certainty."""
    if np.isnan(survival):
        return "–"
    return "under 1%" if survival > 0.99 else "over 99%" if survival < 0.01 else f"{1 - survival:.0%}"


def survival_part(found: Explanation) -> Part:
    case, unit = found.case, found.case.study.data.time_unit
    series = tuple(
        Series(x=curve["time"].tolist(), y=curve["survival"].tolist(), colour=colour, label=f"From {case.when(time)}")
        for (time, curve), colour in zip(found.curves.groupby("landmark"), cycle(COLOURS))
    )
    chart = Chart(title="Staying event-free", x_label=unit.capitalize(), y_label="Chance", series=series, percent="y")
    horizons = [f"Risk within {horizon:g} {unit}" for horizon in found.explained["horizon"]]
    rows = tuple(
        (
            case.when(time).capitalize(),
            str(own["visits_used"].iloc[0]),
            "–" if np.isnan(score := own["risk_score"].iloc[0]) else f"{score:+.2f}",
            *map(risk_text, own["survival"]),
            "; ".join(own["status"].unique()),
        )
        for time, own in found.predictions.groupby("landmark")
    )
    section = Section(
        title="Outlook at successive landmarks",
        text=("Each curve uses the visits up to its landmark, and supposes that the patient is event-free then.",),
        charts=(chart,),
        tables=(Table(header=("Landmark", "Visits", "Risk score", *horizons, "Inputs"), rows=rows),),
    )
    return Part((section,), {"predictions.csv": found.predictions, "survival.csv": found.curves})


def contributions_part(found: Explanation) -> Part:
    table, png = found.contributions, bars(found.contributions)
    rows = tuple(
        (row.input, row.value, row.reference, f"{row.contribution:+z.2f}", f"{row.from_change:+z.2f}")
        for row in table.itertuples()
    )
    footnotes = [
        "From change: the same, with the input held at the patient's own first value.",
        "Where inputs interact in the model, their effects need not add up to the score.",
    ]
    if found.case.model.proportional:
        footnotes.append("An effect of +0.69 doubles the hazard, and one of −0.69 halves it.")
    if len(table) > MOST_BARS:
        footnotes.append(f"The picture shows the {MOST_BARS} largest of {len(table)}.")
    section = Section(
        title="What each input adds",
        text=(
            "An input's effect is the patient's risk score, less the score with that input at the training patients' "
            "average at every visit. Red raises the risk, and blue lowers it.",
        ),
        pictures=(picture("Each input's effect on the risk score", png, wide=True),) if len(table) > 1 else (),
        tables=(Table(header=("Input", "Latest value", "Compared with", "Effect", "From change"), rows=rows),),
        footnotes=tuple(footnotes),
    )
    return Part((section,), {"contributions.csv": table, "contributions.png": png})


def occlusion_part(found: Explanation) -> Part:
    if (occlusion := found.occlusion) is None:
        return Part()
    settings, maps = found.case.study.scans, occlusion.maps
    files: dict[str, pd.DataFrame | bytes | nibabel.Nifti1Image] = {"occlusion.csv": occlusion.table}
    sections = []
    for together, (title, *text) in ((True, _TOGETHER), (False, _ALONE)):
        asked = [each for each in occlusion.questions if (each.name in (ALL_VISITS, CHANGE)) == together]
        limit, pictures = max([_LEAST_LIMIT, *(np.abs(maps[each.name]).max() for each in asked)]), []
        for each in asked:
            scan, space = found.case.scans[each.scan], found.spaces[each.scan]
            png = files[f"occlusion_{each.name}.png"] = overlay(
                each.title, scan, maps[each.name], limit, settings, space
            )
            pictures.append(picture(f"Occlusion map: {each.title}", png, wide=settings.volume or len(scan) > 1))
            if settings.volume and space:
                files[f"occlusion_{each.name}.nii.gz"] = space.nifti(maps[each.name])
        if asked:
            sections.append(Section(title=title, text=tuple(text[: len(asked)]), pictures=tuple(pictures)))
    return Part(tuple(sections), files)


_TOGETHER = (
    "Where in the scans",
    "Each region is replaced in turn by the training patients' mean scan, in all visits together. It is red if the "
    "risk score then falls: what it shows raises this patient's risk. Blue lowers the risk. A region without colour "
    "may still matter in other patients.",
    "For the map of change, the region keeps its look from the first scan instead. That shows what the patient's own "
    "change there adds. Both maps lie over the latest scan, on one scale.",
)
_ALONE = (
    "Visit by visit",
    "Here a region is replaced by the mean scan in one visit alone, which shows how much the model leans on that "
    "scan. These maps share a scale of their own.",
    "Masking one scan also makes the region seem to change between visits. A model that reads change may react "
    "strongly, and in opposite ways for the first scan and the latest. Judge the patient by the maps above.",
)

PARTS: tuple[Callable[[Explanation], Part], ...] = (survival_part, contributions_part, occlusion_part)
