"""The `[training]` table of a study."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from surlon.core.settings import Section


class TrainingSettings(Section):
    """How the model is fitted. Validation patients are training patients who are set aside to choose settings."""

    strategy: Literal["exact", "fedavg", "fedprox", "fedadam"] = Field(
        "exact",
        description="How the sites train together. `exact` follows the likelihood of all their patients, as if the "
        "data were pooled. With the others, each site trains by itself and the weights are averaged in rounds.",
    )
    penalizer: NonNegativeFloat | None = Field(
        None,
        description="The strength of the elastic-net penalty on the linear score, or on the network if the model has "
        "no linear score. Omit it to have it chosen on the training patients.",
    )
    l1_ratio: float | None = Field(
        None,
        ge=0,
        le=1,
        description="The share of lasso (L1) in that penalty, where the rest is ridge. By default it is 0 for the "
        "linear score on a table or on morphometry, chosen on training patients with other scans (0.5 if `penalizer` "
        "is given), and 0.5 for a network. With `epsilon` it is 0 by default, and acts on the linear score only with "
        "`penalizer`.",
    )
    network_penalizer: NonNegativeFloat = Field(
        0.2,
        description="The strength of the penalty (a normal prior) on a network's weights. With `epsilon`, it is their "
        "weight decay.",
    )
    max_steps: int = Field(
        300, ge=1, le=100_000, description="The largest number of steps, or rounds, that a network trains for."
    )
    patience: PositiveInt = Field(
        30,
        description="A network stops training after this many steps without a better loss on the validation patients.",
    )
    learning_rate: PositiveFloat = Field(0.01, description="The step size of the network's optimiser, Adam.")
    batch_size: PositiveInt = Field(1024, description="How many patients, over all sites, a network sees in one step.")
    local_epochs: int = Field(
        2,
        ge=1,
        le=100,
        description="With `fedavg`, `fedprox` or `fedadam`: how many passes a site makes over its patients in each "
        "round.",
    )
    proximal_mu: NonNegativeFloat = Field(
        0.1, description="With `fedprox`: how strongly a site's weights are pulled towards the shared ones."
    )
