"""The `[data]` table of a study."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, FiniteFloat, NonNegativeFloat, PositiveInt, model_validator

from surlon.core.settings import Section
from surlon.core.spelling import column_key, listed, value_key
from surlon.study.presets import Preset, adni_missing_codes, knows_the_future, preset_settings

FIRST_VISIT = "first_visit"
DAYS_IN = {"days": 1.0, "months": 365.25 / 12, "years": 365.25}
PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
"""A column's name in a pattern of scan paths."""
EVENT_CODES = ("1", "true", "yes")
CENSORED_CODES = ("0", "false", "no")

TimeUnit = Literal["days", "months", "years"]
Value = Annotated[str, BeforeValidator(lambda value: str(value).lower() if isinstance(value, int | float) else value)]
"""What a cell may hold. Numbers and booleans can be written without quotes."""


def _repeated(keys: Iterable[str]) -> list[str]:
    return [key for key, count in Counter(keys).items() if count > 1]


class Eligibility(Section):
    """An inclusion criterion on one column. A patient whose value is missing does not meet it."""

    min: float | None = Field(None, description="The lowest eligible value.")
    max: float | None = Field(None, description="The highest eligible value.")
    values: tuple[Value, ...] | None = Field(None, description="The eligible categories.")

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.values is None) == (self.min is None and self.max is None):
            raise ValueError("give either min and/or max, or values.")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("min is above max, so nobody is eligible. Correct one of them.")
        return self


class DerivedOutcome(Section):
    """An outcome that is worked out from the diagnosis at each visit."""

    column: str = Field(
        description="The column with the diagnosis at each visit. Follow-up is censored at the last visit that has one."
    )
    from_: tuple[Value, ...] = Field(
        alias="from", min_length=1, description="A patient is eligible if their first diagnosis is one of these."
    )
    to: tuple[Value, ...] = Field(min_length=1, description="The event is a change to one of these diagnoses.")
    competing: tuple[Value, ...] = Field(
        (), description="The diagnoses, such as death, after which the event cannot happen (competing events)."
    )
    other: tuple[Value, ...] | None = Field(
        None, description="Every other diagnosis. With this list, a value in none of the lists is an error."
    )
    onset: Literal["visit", "midpoint"] = Field(
        "visit", description="When the event happened: at the visit that found it, or halfway from the one before."
    )
    confirm_visits: PositiveInt = Field(
        1, description="The event counts only if this many diagnoses in a row are in `to`."
    )

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if twice := _repeated(map(value_key, self.levels)):
            raise ValueError(
                f"{listed(twice)} stands more than once in from, to, competing and other. Keep it in one list."
            )
        return self

    @property
    def levels(self) -> tuple[str, ...]:
        return (*self.from_, *self.to, *self.competing, *(self.other or ()))


class TableFormat(Section):
    """What a file cannot always say about itself."""

    sheet: str | None = Field(
        None, description="In a workbook: the sheet with the visit table, if several have the study's columns."
    )
    patients_sheet: str | None = Field(
        None, description="The sheet with the table of `patients`, which may be in the same workbook."
    )
    encoding: str = Field("utf-8", description="The encoding of text tables, such as `cp1252` or `utf-16`.")
    decimal: Literal[".", ","] | None = Field(
        None, description="The decimal mark, for a table whose numbers (`1,234`) do not show it."
    )
    date_order: Literal["dmy", "mdy"] | None = Field(
        None,
        description="Whether the day or the month comes first, for a table whose dates (`03/04/2020`) do not show it.",
    )


class DataSettings(TableFormat):
    """Where the data are, and which columns hold the ids, the times, the outcome and the inputs (the predictors)."""

    switches = ("preset",)

    path: Path | None = Field(
        None,
        description="The table with one row for each visit or patient, or a folder of scans in the BIDS or CAPS "
        "layout. A real hospital names its own data instead.",
    )
    patients: Path | None = Field(
        None,
        description="A second table with one row for each patient. For a CAPS folder, the BIDS folder with its tables.",
    )
    preset: Preset | None = Field(
        None, description="Fills in the other keys for an export from ADNI. Any key that you give takes precedence."
    )
    site: str | None = Field(
        None, description="The column that names each patient's hospital, for a simulation. Real hospitals ignore it."
    )
    patient: str | None = Field(
        None, description="The column with the patient's id. Omit it if each row is another patient."
    )
    visit_time: str | None = Field(
        None, description="The column with the time of each visit. Omit it if every patient has one visit, at time 0."
    )
    time: str | None = Field(
        None,
        description="The column with the follow-up time: that of the event or, without one, of the last contact "
        "(censoring).",
    )
    stop: str | None = Field(
        None,
        description="For start and stop (counting process) rows, instead of `time`: the column with the time at which "
        "each row ends. `visit_time` is its start.",
    )
    entry: str | None = Field(
        None,
        description="For delayed entry (left truncation): the column with the time after which a patient is at risk.",
    )
    event: str | None = Field(None, description="The column that says whether the event happened.")
    event_values: tuple[Value, ...] | None = Field(
        None,
        min_length=1,
        description="The values of the event column that mean the event. They are not needed for 0/1, true/false or "
        "yes/no.",
    )
    censored_values: tuple[Value, ...] | None = Field(
        None,
        description="The values that mean censoring: follow-up ended without the event. A value in none of the lists, "
        "or a blank, is an error.",
    )
    competing_values: tuple[Value, ...] = Field(
        (), description="The values that mean a competing event, such as death, after which the event cannot happen."
    )
    competing_time: str | None = Field(
        None,
        description="A column with the time of a competing event, such as a date of death. It is blank for patients "
        "who had none.",
    )
    competing_event: str | None = Field(
        None,
        description="A 0/1 column that says who had a competing event: at `competing_time`, or as follow-up ended.",
    )
    competing_within: NonNegativeFloat | None = Field(
        None,
        description="How long after the end of follow-up a `competing_time` still counts. If it comes later, the "
        "patient is censored.",
    )
    censor_deaths: bool = Field(
        False,
        description="Count the deaths that the table shows as censoring. The model then gives net risk: the risk if "
        "nobody could die.",
    )
    outcome: DerivedOutcome | None = Field(
        None, description="Instead of `time` and `event`: derive the outcome from a change of diagnosis between visits."
    )
    time_unit: TimeUnit = Field(description="The unit of every time in the study.")
    origin: str | None = Field(
        None,
        description="Time 0 for each patient: a column, or `first_visit`. It is subtracted from every time, and is "
        "needed if times are dates.",
    )
    image: str | tuple[str, ...] | None = Field(
        None,
        description="Where the scans are: a column of paths, a pattern such as `png/{image_id}.png`, or a BIDS suffix "
        "such as `T1w`. A list gives each visit several scans (contrasts).",
    )
    wide: dict[str, tuple[str | FiniteFloat, ...]] = Field(
        {},
        description="For a wide table, which has separate columns for each visit. Give each measure a name, and list "
        'its column at each visit, with `""` where there is none. List the visits\' times too, as numbers or columns, '
        "and set `visit_time` to that list's name.",
    )
    same_time: Literal["error", "last"] = Field(
        "error",
        description="What to do if two rows of one visit disagree in a column: refuse them, or take the value that is "
        "further down the table.",
    )
    numeric: tuple[str, ...] = Field((), description="The numeric columns that the model predicts from (its inputs).")
    categorical: dict[str, tuple[Value, ...]] = Field(
        {},
        description="The categorical columns that the model predicts from, each with its levels. The first level is "
        "the reference.",
    )
    split: str | None = Field(
        None,
        description="A column that says `train` or `test` for each patient. Without it, the seed and the patient's id "
        "decide who is held out.",
    )
    include: dict[str, Eligibility] = Field(
        {},
        description="Inclusion criteria, which are applied at the first visit. Give each column a `min`, a `max` or "
        "`values`.",
    )
    recode: dict[str, dict[str, Value]] = Field(
        {},
        description='For each column, values to replace as the table is read. Replacing one with `""` makes it '
        "missing.",
    )
    missing: tuple[Value, ...] = Field(
        (), description="Further codes that mean a missing value in any input, such as `-99`."
    )
    detection_limits: bool = Field(False, description="Read values such as `<200` and `>1700` as 200 and 1700.")
    trusted: tuple[str, ...] = Field(
        (),
        description="Columns that the checks should accept as they are: inputs that were truly known at the visit "
        "although they match the outcome almost exactly, and times, ages or ids that are right although they look "
        "wrong.",
    )

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("preset") not in get_args(Preset):
            return given
        preset = preset_settings(given["preset"])
        merged = {key: preset[key] | given[key] for key in ("outcome", "recode") if isinstance(given.get(key), dict)}
        if "outcome" in merged and {"from", "to"} & set(given["outcome"]):
            merged["outcome"]["other"] = given["outcome"].get("other")
        return preset | given | merged

    @model_validator(mode="after")
    def _outcome_is_clear(self) -> Self:
        if self.outcome and (self.time or self.stop or self.event):
            ending = "stop" if self.stop else "time"
            raise ValueError(f"{ending} and event, and [data.outcome], both give the outcome. Keep one.")
        if self.outcome and self.competing_values:
            raise ValueError("competing_values are codes of the event column. In [data.outcome], use competing.")
        if not self.outcome and not ((self.time or self.stop) and self.event):
            raise ValueError("name the time and event columns, or derive them from a diagnosis with [data.outcome].")
        if self.outcome and not self.visit_time:
            raise ValueError("[data.outcome] follows a diagnosis over visits, so it needs patient and visit_time.")
        if self.origin == FIRST_VISIT and not self.visit_time:
            raise ValueError(f'origin = "{FIRST_VISIT}" needs visit_time.')
        if (self.event_values is None) != (self.censored_values is None):
            raise ValueError("give both event_values and censored_values, so that no code is guessed.")
        if twice := _repeated(value_key(code) for codes in self.codes for code in codes):
            raise ValueError(
                f"{listed(twice)} stands more than once in event_values, censored_values and competing_values."
                + " Unless they are given, the first two are 1, true, yes and 0, false, no." * (not self.event_values)
            )
        return self

    @model_validator(mode="after")
    def _follow_up_is_clear(self) -> Self:
        if self.stop and self.time:
            raise ValueError("time ends a patient's follow-up, and stop ends each row's. Keep one.")
        if self.stop and not (self.patient and self.visit_time):
            raise ValueError(
                "start and stop rows need patient, and visit_time for each row's start. With one row a patient, "
                "use entry and time."
            )
        if self.stop and self.entry:
            raise ValueError("with stop, a patient enters at the start of their first row. Remove entry.")
        if self.competing_within is not None and not self.competing_time:
            raise ValueError("competing_within is about competing_time. Name that column, or remove it.")
        columns = (*self.outcome_columns, *filter(None, [self.stop and self.visit_time]))
        if len(columns) > 2 and (twice := _repeated(map(column_key, columns))):
            raise ValueError(f"{listed(twice)} is named for two parts of the outcome. Each needs a column of its own.")
        return self

    @model_validator(mode="after")
    def _wide_is_clear(self) -> Self:
        times = self.wide.get(self.visit_time or "", ())
        if self.wide and not times:
            raise ValueError("[data.wide] needs a list of the visits' times, and visit_time must be that list's name.")
        for name, sources in self.wide.items():
            if len(sources) != len(times):
                raise ValueError(
                    f"[data.wide] {name} has {len(sources)} entries, and {self.visit_time} has {len(times)}. Give one "
                    'for each visit, with "" where there is no column.'
                )
            if name != self.visit_time and not all(isinstance(each, str) for each in sources):
                raise ValueError(f"[data.wide] {name} lists a number. Only the visits' times can be numbers.")
            titles = [column_key(each) for each in sources if each and isinstance(each, str)]
            if twice := _repeated(titles):
                raise ValueError(f"[data.wide] {name} lists {listed(twice)} for more than one visit.")
            if name in self.inputs and set(titles) & set(map(column_key, self.outcome_columns)):
                raise ValueError(f"[data.wide] {name} lists a column of the outcome, so it cannot be an input.")
        return self

    @model_validator(mode="after")
    def _inputs_are_sound(self) -> Self:
        if twice := _repeated(self.inputs):
            raise ValueError(
                f"{listed(twice)} is listed as an input more than once. List each column once, in numeric or in "
                "categorical."
            )
        for name, levels in self.categorical.items():
            if not levels or _repeated(map(value_key, levels)):
                raise ValueError(f"categorical '{name}' needs levels that differ by more than letter case or spaces.")
        outcomes = set(map(column_key, self.outcome_columns))
        for name in self.inputs:
            if column_key(name) in outcomes or (self.preset and knows_the_future(name)):
                raise ValueError(f"'{name}' gives the outcome away, so it cannot be an input. Take it off the inputs.")
        for name in self.recode:
            if column_key(name) not in map(column_key, self.columns(outcomes=True)):
                raise ValueError(
                    f"recode names '{name}', which the study does not use. Correct the name, or remove it."
                )
        return self

    def duration(self, length: float) -> str:
        """Such as "1 year" or "12 months"."""
        return f"{length:g} {self.time_unit[:-1] if length == 1 else self.time_unit}"

    @property
    def has_competing(self) -> bool:
        codes = self.outcome.competing if self.outcome else self.competing_values
        return bool(codes or self.competing_time or self.competing_event)

    @property
    def inputs(self) -> tuple[str, ...]:
        return (*self.numeric, *self.categorical)

    @property
    def images(self) -> tuple[str, ...]:
        """A column or a pattern for each contrast."""
        return (self.image,) if isinstance(self.image, str) else self.image or ()

    @property
    def codes(self) -> tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]]:
        """Those of censoring, of the event and of competing events."""
        censored = CENSORED_CODES if self.censored_values is None else self.censored_values
        return censored, self.event_values or EVENT_CODES, self.competing_values

    @property
    def status(self) -> str:
        """The column that says what happened."""
        return self.outcome.column if self.outcome else self.event or ""

    @property
    def follow_up_times(self) -> tuple[str, ...]:
        """The columns that say when follow-up began and ended."""
        return tuple(filter(None, (self.entry, self.time, self.stop, self.competing_time)))

    @property
    def outcome_columns(self) -> tuple[str, ...]:
        return (*self.follow_up_times, self.status, *filter(None, [self.competing_event]))

    def columns(self, *, outcomes: bool) -> list[str]:
        """The columns that a table needs for training or, without `outcomes`, for prediction."""
        scans = [name for image in self.images for name in PLACEHOLDER.findall(image) or [image]]
        origin = None if self.origin == FIRST_VISIT else self.origin
        names = [self.patient, self.visit_time, origin, *self.inputs, *scans]
        training = [*self.outcome_columns, self.site, self.split]
        rules = [name for name in self.include if name not in training]
        return list(dict.fromkeys(filter(None, names + rules + (training if outcomes else []))))

    def _missing_in(self, column: str) -> list[str]:
        """A code that is among a column's levels is not missing there."""
        levels = self.outcome.levels if self.outcome and column == self.outcome.column else self.categorical.get(column)
        if levels is None and column not in self.numeric and column not in self.include:
            return []
        return [code for code in self.missing if value_key(code) not in map(value_key, levels or ())]

    def replacements(self, column: str) -> dict[str, str]:
        """What `recode`, `missing` and the preset make of a column's values, by `value_key`."""
        pairs = dict.fromkeys(self._missing_in(column), "") if self.missing else {}
        if self.preset:
            pairs |= dict.fromkeys(adni_missing_codes(column), "")
        for name, recoded in self.recode.items():
            if column_key(name) == column_key(column):
                pairs |= recoded
        return {value_key(old): new for old, new in pairs.items()}
