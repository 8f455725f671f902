"""The `[prediction]` table of a study."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat

from surlon.core.settings import Ascending, Section


class PredictionSettings(Section):
    """When predictions are made, and how far ahead they look."""

    landmarks: Annotated[tuple[NonNegativeFloat, ...], Ascending] = Field(
        min_length=1,
        max_length=50,
        description="The times at which predictions are made, such as 0 for the start of follow-up. A prediction at a "
        "landmark uses the visits up to then, and is for patients who are still free of the event.",
    )
    horizons: Annotated[tuple[PositiveFloat, ...], Ascending] = Field(
        min_length=1,
        max_length=50,
        description="How far ahead to predict. With landmark 12 and horizon 24, the risk is that of the event between "
        "times 12 and 36.",
    )
    time_step: PositiveFloat | None = Field(
        None,
        description="Follow-up is cut into intervals of this length. By default they are 1/24 of the shortest horizon, "
        "and widen to 2% of the time since the latest landmark.",
    )
    visit_window: NonNegativeFloat = Field(
        0,
        description="How long after a landmark a visit may come and still be used. The prediction is then made at "
        "landmark + window: its patients, its inputs and its horizons all move to that time.",
    )

    @property
    def starts(self) -> tuple[float, ...]:
        """The time at which each landmark's cohort is formed and its horizons begin."""
        return tuple(landmark + self.visit_window for landmark in self.landmarks)
