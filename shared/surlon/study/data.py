"""The `[data]` table of a study."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from surlon.study.section import Section


class DataSettings(Section):
    path: Path | None = Field(None, description="The visit table. Simulation only: a site names its own data.")
    site: str | None = Field(None, description="The column that names each patient's site. Simulation only.")
    patient: str | None = Field(None, description="The patient id column. Omit it if each row is a patient.")
    visit_time: str | None = Field(None, description="The visit time column. Omit it for one visit, at time 0.")
    time: str | None = Field(None, description="The column with the time of the event or of censoring.")
    event: str | None = Field(None, description="The column that says whether the event happened.")
    time_unit: Literal["days", "months", "years"] = Field(description="The unit of every time in the study.")
    image: str | tuple[str, ...] | None = Field(None, description="A column of scan paths, a pattern, or a list.")
    numeric: tuple[str, ...] = Field((), description="Numeric input columns.")
    categorical: dict[str, tuple[str, ...]] = Field({}, description="Categorical input columns and their levels.")
    split: str | None = Field(None, description="A column of train/test, in place of a hashed split.")
