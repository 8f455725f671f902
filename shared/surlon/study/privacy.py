"""The `[privacy]` table of a study."""

from typing import Annotated, Self

from pydantic import AfterValidator, Field, PositiveInt, model_validator

from surlon.core.settings import Section


def _rising(bounds: tuple[float, float]) -> tuple[float, float]:
    if not 1e-30 < bounds[1] - bounds[0] < 1e30:
        raise ValueError("write it as [lowest, highest], with the lowest below the highest.")
    return bounds


Range = Annotated[tuple[float, float], AfterValidator(_rising)]


class PrivacySettings(Section):
    min_cell: PositiveInt = Field(
        10, description="The fewest patients, or events, behind any sum or difference of sums. With `epsilon`, unused."
    )
    epsilon: float | None = Field(
        None, gt=0, le=100, description="Switches differential privacy on: the total for the study, at each site."
    )
    delta: float = Field(1e-5, ge=1e-10, lt=1, description="The guarantee's δ. At most 1 / `expected_patients`.")
    expected_patients: PositiveInt | None = Field(
        None, description="A public, rough total over all sites, which the plan is made for. Needed with `epsilon`."
    )
    bounds: dict[str, Range] = Field(
        {}, description="A public range for each numeric input, such as `{ age = [50, 100] }`. Needed with `epsilon`."
    )
    image_bounds: Range | None = Field(
        None, description='The public range of pixel values. Needed with `epsilon`, unless `[scans] normalise = "all"`.'
    )
    train_network: bool | None = Field(
        None,
        description="Whether a private study trains the network that stands on the linear score. "
        "By default it does if the budget can pay for the network's weights.",
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.epsilon is None:
            return self
        if self.expected_patients is None:
            raise ValueError(
                "epsilon needs expected_patients: a rough total over all sites, from public knowledge and not from "
                "counting the data."
            )
        if self.delta > 1 / self.expected_patients:
            raise ValueError(
                f"delta = {self.delta:g} is above 1 / expected_patients = {1 / self.expected_patients:.2g}, which "
                f"would allow some patient's record to be published. Use {0.1 / self.expected_patients:.0e} or less."
            )
        return self
