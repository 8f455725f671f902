"""The `[evaluation]` table of a study."""

from typing import Annotated

from pydantic import Field

from surlon.core.settings import Ascending, Section


class EvaluationSettings(Section):
    """Who is held out to test the model, and what is reported about them."""

    test_fraction: float = Field(
        0.25,
        ge=0,
        lt=1,
        description="The share of patients who are held out to test the model. With 0, everyone is used for training. "
        "Beside `[data] split`, only a private study takes this key, as a public estimate of the share.",
    )
    folds: int | None = Field(
        None,
        ge=2,
        le=20,
        description="Test by cross-validation with this many folds instead. The saved model is then trained on "
        "everyone.",
    )
    leave_site_out: bool = Field(
        False,
        description="Test on each site in turn instead, with a model that the other sites trained. The saved model is "
        "then trained on everyone.",
    )
    thresholds: Annotated[tuple[Annotated[float, Field(gt=0, lt=1)], ...], Ascending] = Field(
        (),
        max_length=20,
        description="The predicted risks, such as 0.1, at or above which a clinician would act. The report gives net "
        "benefit, sensitivity, specificity and predictive values at each.",
    )
    subgroups: tuple[str, ...] = Field(
        (), description="Categorical inputs, such as sex. Every metric is also given for each of their levels."
    )
