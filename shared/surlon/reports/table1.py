"""Table 1: who is in the cohort."""

from collections.abc import Iterator
from math import ceil, log10

import pandas as pd

from surlon.core.wording import number_text
from surlon.estimation.characteristics import FOLLOW_UP, NOISY, WITHHELD, Characteristic, Characteristics
from surlon.questions.characteristics import MOST_INPUTS
from surlon.reports.content import Cell, CsvFile, RunSummary, Section, Table
from surlon.study.schema import Study

TITLE, FILE = "Table 1: the patients", "table1.csv"
_SETS = {"all": "All", "train": "Training", "test": "Test"}
_MEASURES = ("percent", "mean", "sd", "q1", "median", "q3", "within")
_LONG_TABLE = 60


def table1_of(summary: RunSummary) -> pd.DataFrame:
    (file,) = (file for section in summary.extra_sections for file in section.files if file.name == FILE)
    return file.frame.astype({"n": "Int64"} | dict.fromkeys(_MEASURES, float))


def table1_section(study: Study, found: Characteristics) -> Section:
    sets = [name for name in _SETS if any(row.set == name for row in found.rows)]
    lines: dict[tuple[str, str | None], dict[str, str | Cell]] = {}
    for row in found.rows:
        lines.setdefault((row.characteristic, row.level), {})[row.set] = _cell(row)
    labels: dict[tuple[str, str | None], str] = {(FOLLOW_UP, None): f"{FOLLOW_UP}, {study.data.time_unit}"}
    table = Table(
        header=("Characteristic", *(_SETS[name] for name in sets)),
        rows=tuple(
            (labels.get(key) or ": ".join(filter(None, key)), *(cells.get(name, "") for name in sets))
            for key, cells in lines.items()
        ),
        folded="The characteristics" * (len(lines) > _LONG_TABLE),
    )
    frame = pd.DataFrame(list(map(dict, found.rows)), columns=list(Characteristic.model_fields))
    return Section(
        title=TITLE,
        place="patients",
        text=(_about(study, found),),
        tables=(table,) * bool(lines),
        footnotes=tuple(_footnotes(study, found)),
        files=(CsvFile.of(FILE, frame.astype({"n": "Int64"})),),
    )


def _about(study: Study, found: Characteristics) -> str:
    if study.is_private:
        return (
            "Every figure here is noisy, and is only a rough guide. The counts are those of the first landmark's "
            "cohort. Means and shares are of each training patient's latest values, as training found them: extreme "
            "values count for less, and where noise is large a mean stays near the middle of its range."
        )
    if not found.rows:
        return (
            f"Nothing is shown: the figures would rest on, or give away, fewer than {study.privacy.min_cell} patients."
        )
    return (
        f"The cohort at landmark {study.prediction.landmarks[0]:g}, with each input's latest value by then. Numeric "
        "inputs are given as mean (SD) and then median (quartiles), and categories as the number of patients (percent "
        "of the column)."
    )


def _cell(row: Characteristic) -> str | Cell:
    spread = ""

    def text(value: float | None) -> str:
        """With the same decimals in a whole cell."""
        if value is None or not row.sd:
            return "–" if value is None else number_text(value, 3)
        return f"{value:z,.{max(ceil(1.5 - log10(row.sd)), 0)}f}"

    if row.median is not None or row.q1 is not None:
        spread = f"{text(row.median)} ({text(row.q1)} to {text(row.q3)})"
    if row.mean is not None:
        return Cell(text=text(row.mean) + ("" if row.sd is None else f" ({text(row.sd)})"), detail=spread)
    if row.n is not None:
        return f"{row.n:,}" + ("" if row.percent is None else f" ({row.percent:.1f}%)")
    if row.percent is not None:
        return f"{row.percent:.0f}%"
    return spread or (row.note if row.note and row.note != NOISY else "–")


def _footnotes(study: Study, found: Characteristics) -> Iterator[str]:
    if study.is_private or not found.rows:
        return
    since = " or a later entry" * bool(study.data.entry)
    yield (
        f"Follow-up counts from the landmark{since}. Its median (quartiles) are by the reverse Kaplan-Meier estimator, "
        "and a dash is one that is not reached."
    )
    if study.data.numeric:
        yield (
            f"The inputs' medians and quartiles are read from a histogram, so they are approximate. {FILE} says how "
            "far each can be off."
        )
    if any(row.note == WITHHELD for row in found.rows):
        yield (
            f"A figure is withheld if it rests on fewer than {study.privacy.min_cell} patients, or would give so few "
            "away by subtraction: from this table, from the sums over all landmarks, or from an earlier run's."
        )
    if len(study.data.inputs) > MOST_INPUTS:
        yield f"Only the first {MOST_INPUTS} inputs are described."
