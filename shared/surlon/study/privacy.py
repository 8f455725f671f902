"""The `[privacy]` table of a study."""

from typing import Annotated, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt, model_validator

from surlon.core.errors import UserError
from surlon.core.settings import Section


def _rising(bounds: tuple[float, float]) -> tuple[float, float]:
    if not 1e-30 < bounds[1] - bounds[0] < 1e30:
        raise ValueError("write it as [lowest, highest], with the lowest below the highest.")
    return bounds


Range = Annotated[tuple[float, float], AfterValidator(_rising)]


class PrivacySettings(Section):
    """What protects the patients: differential privacy if `epsilon` is set, and otherwise a minimum group size."""

    min_cell: PositiveInt = Field(
        10,
        description="The minimum group size: the fewest patients, or events, behind any sum or difference of sums that "
        "the coordinator sees. A study with `epsilon` does not use it.",
    )
    epsilon: float | None = Field(
        None,
        gt=0,
        le=100,
        description="Switches differential privacy on, and sets the budget ε that the whole study spends at each site, "
        "for adding or removing one patient. A smaller ε means more noise and more privacy.",
    )
    delta: float = Field(
        1e-5,
        ge=1e-10,
        lt=1,
        description="The δ of (ε, δ) differential privacy. It must be at most 1 / `expected_patients`.",
    )
    expected_patients: PositiveInt | None = Field(
        None,
        description="A rough total of the patients at all sites, from public knowledge and not from counting the data. "
        "The noise is planned for it, so `epsilon` needs it.",
    )
    colluding_sites: NonNegativeInt | None = Field(
        None,
        description="Lets the sites share the noise, which gives a more accurate model. `epsilon` then holds if at "
        "most this many sites collude with the coordinator. It needs secure aggregation. By default, all other sites "
        "are assumed to collude.",
    )
    bounds: dict[str, Range] = Field(
        {},
        description="Public ranges of numeric inputs, such as `{ age = [50, 100] }`. A range that is left out is "
        "estimated from the data, which uses part of the budget.",
    )
    image_bounds: Range | None = Field(
        None,
        description="The public range of pixel values. By default it is estimated from the data, which uses part of "
        "the budget.",
    )
    train_network: bool | None = Field(
        None,
        description="Whether a private study trains a network on top of the linear score. By default it does so only "
        "if the budget is large enough for a network to learn through the noise.",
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

    def honest_sites(self, sites: int) -> int:
        """How many of so many sites' shares make up the whole noise. Raises `UserError` if that leaves none."""
        if self.epsilon is None or self.colluding_sites is None:
            return 1
        if self.colluding_sites >= sites:
            raise UserError(
                f"[privacy] colluding_sites = {self.colluding_sites} leaves no site to add the noise, because the "
                f"study has {sites}. Use 0 to {sites - 1}, or remove it."
            )
        return sites - self.colluding_sites
