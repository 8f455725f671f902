"""The `[simulation]` table of a study."""

from typing import Literal

from pydantic import Field

from surlon.core.settings import Section


class SimulationSettings(Section):
    """How a simulation splits one table into sites. Real hospitals ignore it."""

    sites: int = Field(
        4,
        ge=1,
        le=1000,
        description="How many sites to split the patients into, if no `[data] site` column says where they are.",
    )
    partition: Literal["random", "size", "risk", "follow_up", "scanner"] = Field(
        "random", description="How those sites differ: not at all, or in size, risk, length of follow-up or scanner."
    )
    scanner: str | None = Field(
        None, description='With `partition = "scanner"`: the column that names each patient\'s scanner.'
    )
    masks: bool = Field(
        False,
        description="Use secure aggregation, as real sites do. The results are the same. A study with "
        "`colluding_sites` always uses it.",
    )

    @property
    def makes_sites(self) -> bool:
        """Whether the study itself, and not a default, says how to share the patients out."""
        return not self.model_fields_set.isdisjoint({"sites", "partition"})
