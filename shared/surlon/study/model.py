"""The `[model]` table of a study."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, ValidationInfo, field_validator, model_validator

from surlon.core.settings import Section
from surlon.study.kinds import BUILT_IN, find_kind
from surlon.study.promise import PromiseSettings

_DEFAULT_KIND = "surlonformer"
_AS_PUBLISHED = {"smoothness": 0.0, "visit_times": False, "changes": False, "linear_path": False}


class ModelSettings(Section):
    """The model gives each patient a risk score, from a linear score, from neural networks or from both."""

    switches = ("kind", "preset")

    kind: str = Field(
        _DEFAULT_KIND,
        description=f"The kind of model: {', '.join(f'`{name}`' for name in BUILT_IN)}, or an installed plug-in. `cox` "
        "is a penalised Cox model, and `surlonformer` adds Transformer networks to one.",
    )
    preset: Literal["paper"] | None = Field(
        None,
        description="`paper` gives the model as it was published. It switches off `smoothness`, `linear_path` and, "
        "except in `promise`, `visit_times` and `changes`.",
    )
    width: int = Field(
        16,
        ge=2,
        le=1024,
        description="The network's width: the length of the vector (token) that stands for a visit or for a patch of a "
        "scan.",
    )
    heads: PositiveInt = Field(2, description="The number of attention heads. It must divide `width`.")
    vision_layers: int = Field(1, ge=1, le=24, description="The number of Transformer layers over a scan's patches.")
    sequence_layers: int = Field(
        1, ge=1, le=24, description="The number of Transformer layers over a patient's visits."
    )
    patches: int = Field(8, ge=1, le=64, description="A scan is cut into this many patches along each axis.")
    convolutions: int = Field(
        3, ge=1, le=8, description="For `cnn-lstm`: the number of convolutional blocks. Each halves the scan's size."
    )
    filters: int = Field(8, ge=1, le=512, description="For `cnn-lstm`: the number of channels in each block.")
    components: int = Field(
        64,
        ge=1,
        le=1024,
        description="For `fpca-cox` and `lofpca-cox`: the largest number of principal components. There is never more "
        "than one for every `min_cell` patients.",
    )
    dropout: float = Field(
        0.1,
        ge=0,
        lt=1,
        description="The dropout rate, on the visits' tokens and in the network's last layers (the survival head).",
    )
    smoothness: NonNegativeFloat | None = Field(
        None,
        description="How strongly the network prefers smooth patterns in a scan to fine ones. A patch's cosine "
        "components are scaled by 1 / (1 + smoothness · frequency²). By default 16. `fpca-cox` and `lofpca-cox` smooth "
        "the whole scan's covariance alike.",
    )
    patch_statistics: bool | None = Field(
        None,
        description="Also give the network each patch's extreme values and how far it exceeds some thresholds, and "
        "pool the patches by position and by maximum as well as by attention. On by default, except with `preset` or "
        "`epsilon`.",
    )
    visit_times: bool = Field(True, description="Tell the network when each visit took place.")
    changes: bool = Field(
        True, description="Also use each input's change since the patient's first value, and its slope over time."
    )
    summaries: bool | None = Field(
        None,
        description="Also use each input's rank among the patients and whether it is missing and, over a patient's "
        "visits, its minimum, maximum, mean and number of measurements. On by default for `surlonformer`, `promise` "
        "and a plug-in's network, except with `preset` or `epsilon`.",
    )
    linear_path: bool = Field(
        True,
        description="Fit a linear score (a penalised Cox model's linear predictor) beside the network. The risk score "
        "is a weighted sum of the two.",
    )
    members: int | None = Field(
        None,
        ge=1,
        le=5,
        description="How many networks are averaged. Each leaves out another fifth of the training patients, for "
        "validation. By default 5, and 1 with `preset`. A private study has one.",
    )
    calibration: Literal["isotonic", "none"] | None = Field(
        None,
        description="`isotonic` calibrates the risks at each horizon, by isotonic regression on the validation "
        "patients. It is on by default for `promise`.",
    )
    baseline: Literal["pooled", "site"] = Field(
        "pooled",
        description="`pooled` gives all sites one baseline hazard. `site` gives each its own, as in a Cox model "
        "stratified by site, so patients are compared only within their site.",
    )
    splines: tuple[str, ...] = Field(
        (), description="Numeric inputs whose effect may be curved. They enter the model as restricted cubic splines."
    )
    promise: PromiseSettings = Field(default_factory=PromiseSettings)
    options: dict[str, Any] = Field({}, validate_default=True, description="A plug-in's own settings.")

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kind = find_kind(name := str(given.get("kind", _DEFAULT_KIND)))
        fixed = {**kind.fixed, **({"linear_path": True} if kind.network is None else {})}
        for key, value in fixed.items():
            if given.get(key, value) != value:
                raise ValueError(f"a {name} model always has {key} = {str(value).lower()}. Remove the key.")
        return ({**_AS_PUBLISHED, **kind.published} if given.get("preset") == "paper" else {}) | given | fixed

    @field_validator("options")
    @classmethod
    def _known_to_the_kind(cls, given: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        """With their defaults filled in, so that a stored model does not follow a later release of its plug-in."""
        schema = find_kind(info.data.get("kind", _DEFAULT_KIND)).options
        if given and not schema.model_fields:
            raise ValueError("this kind of model has no options. Remove them.")
        return schema.model_validate(given).model_dump(mode="json")

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide width ({self.width}).")
        return self

    @property
    def most_members(self) -> int:
        return self.members or (1 if self.preset else 5)

    @property
    def calibrated(self) -> bool:
        return self.calibration == "isotonic" or (self.calibration is None and find_kind(self.kind).calibrated)
