"""The `[model.promise]` table of a study."""

from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat

from surlon.core.settings import Section

View = Literal["global", "attention", "latest"]
_InOrder = AfterValidator(lambda views: tuple(view for view in get_args(View) if view in views))


class PromiseSettings(Section):
    """Settings for `kind = "promise"`, the PROMISE-AD model. Its loss is a weighted sum of five terms."""

    views: Annotated[tuple[View, ...], _InOrder] = Field(
        get_args(View),
        min_length=1,
        description="The summaries of a patient's visits that the model combines: their mean (`global`), an "
        "attention-weighted mean and the latest visit.",
    )
    components: int = Field(3, ge=1, le=16, description="The number of hazard curves in the mixture.")
    periods: int = Field(
        6,
        ge=1,
        le=64,
        description="The time up to the last horizon is cut into this many equal periods. Each component has one "
        "hazard ratio in each period, and one beyond.",
    )
    survival_weight: NonNegativeFloat = Field(1, description="The weight of the survival likelihood.")
    focal_weight: NonNegativeFloat = Field(0.2, description="The weight of the focal loss at the horizons.")
    ranking_weight: NonNegativeFloat = Field(
        0.2, description="The weight of the ranking loss, which orders patients by the paper's progression score."
    )
    smoothness_weight: NonNegativeFloat = Field(
        0.1, description="The weight of the penalty on hazards that jump over time."
    )
    balance_weight: NonNegativeFloat = Field(
        0.1, description="The weight of the penalty on using the components unevenly."
    )
    focal_gamma: NonNegativeFloat = Field(2, description="The focal loss's exponent. 0 makes it a cross-entropy.")
    focal_event_weight: PositiveFloat = Field(
        1, description="What a patient with the event counts for in the focal loss, against one without."
    )
