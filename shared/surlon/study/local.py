"""How one site's data differs from the study's description of it."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import Field, PositiveFloat

from surlon.core.spelling import column_key, listed
from surlon.study.data import DataSettings, TableFormat, TimeUnit, Value


class LocalColumns(TableFormat):
    """With these, the study's own `path`, `patients` and `site` are not used: they describe somebody else's disk."""

    columns: dict[str, str] = Field({}, description="For a column of the study, its name in this table.")
    patients: Path | None = Field(None, description="A second table with one row a patient.")
    time_unit: TimeUnit | None = Field(None, description="The unit of this table's times, if it is not the study's.")
    image: str | tuple[str, ...] | None = Field(
        None, description="Where the scans are, in place of the study's `image`: as many contrasts, in its order."
    )
    recode: dict[str, dict[str, Value]] = Field(
        {}, description="For a column of the study, this table's values and the study's for them."
    )
    scale: dict[str, PositiveFloat] = Field(
        {}, description="For a numeric input, the factor that turns this table's unit into the study's."
    )

    def title(self, name: str) -> str:
        """What this table calls a column of the study."""
        return next((title for key, title in self.columns.items() if column_key(key) == column_key(name)), name)

    def factor(self, name: str) -> float:
        return next((factor for key, factor in self.scale.items() if column_key(key) == column_key(name)), 1.0)

    def withdrawn(self, ids: Sequence[str]) -> list[int]:
        """The positions of the patients whose rows are passed over, as if the tables did not have them."""
        return []

    def unused(self, data: DataSettings) -> list[str]:
        """Notes, not errors: one data set may serve several studies."""
        used = set(map(column_key, data.columns(outcomes=True)))
        return [
            f"The site's {setting} names {listed(names)}, which this study does not use. It takes the study's names."
            for setting, keys in (("scale", self.scale), ("recode", self.recode))
            if (names := [key for key in keys if column_key(key) not in used])
        ]

    def applied_to(self, data: DataSettings) -> DataSettings:
        # Another table's decimal mark or date order says nothing about this one, so the format is never inherited.
        changes = {key: getattr(self, key) for key in (*TableFormat.model_fields, "patients")}
        recode = {name: data.recode.get(name, {}) | self.recode.get(name, {}) for name in data.recode | self.recode}
        return data.model_copy(
            update=changes | {"path": None, "site": None, "image": self.image or data.image, "recode": recode}
        )
