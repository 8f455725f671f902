"""The `[model]` table of a study."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, ValidationInfo, field_validator, model_validator

from surlon.core.settings import Section
from surlon.study.kinds import BUILT_IN, find_kind
from surlon.study.promise import PromiseSettings

_DEFAULT_KIND = "surlonformer"
_AS_PUBLISHED = {"smoothness": 0.0, "visit_times": False, "changes": False, "linear_path": False}


class ModelSettings(Section):
    switches = ("kind", "preset")

    kind: str = Field(
        _DEFAULT_KIND, description=f"The model: {', '.join(f'`{name}`' for name in BUILT_IN)}, or an installed plug-in."
    )
    preset: Literal["paper"] | None = Field(
        None,
        description="`paper` switches off `smoothness`, `linear_path` and, except in `promise`, "
        "`visit_times` and `changes`.",
    )
    width: int = Field(16, ge=2, le=1024, description="The length of every token.")
    heads: PositiveInt = Field(2, description="Attention heads. They must divide `width`.")
    vision_layers: int = Field(1, ge=1, le=24, description="Transformer layers over a scan's patches.")
    sequence_layers: int = Field(1, ge=1, le=24, description="Transformer layers over a patient's visits.")
    patches: int = Field(8, ge=1, le=64, description="Patches along each axis of a scan.")
    convolutions: int = Field(3, ge=1, le=8, description="`cnn-lstm`: convolutional blocks. Each halves the scan.")
    filters: int = Field(8, ge=1, le=512, description="`cnn-lstm`: the channels of each block.")
    components: int = Field(
        64, ge=1, le=1024, description="`fpca-cox`, `lofpca-cox`: the most components, and one for `min_cell` patients."
    )
    dropout: float = Field(0.1, ge=0, lt=1, description="Dropout on the visit tokens and in the survival head.")
    smoothness: NonNegativeFloat | None = Field(
        None,
        description="A patch's cosine components are scaled by 1 / (1 + smoothness · frequency²). By default 16. "
        "`fpca-cox` and `lofpca-cox` smooth the whole scan's covariance alike.",
    )
    patch_statistics: bool | None = Field(
        None,
        description="Give the vision encoder each patch's extremes and excesses too, and pool patches by place and by "
        "maximum as well as by attention. On by default, except with `preset` or `epsilon`.",
    )
    visit_times: bool = Field(True, description="Embed the time of each visit.")
    changes: bool = Field(True, description="Add each input's change from its first value, and its slope.")
    summaries: bool | None = Field(
        None,
        description="Add each input's rank and whether it is missing, and over a history its extremes, mean and count. "
        "On by default for `surlonformer`, `promise` and a plug-in's network, except with `preset` or `epsilon`.",
    )
    linear_path: bool = Field(True, description="Fit a penalised linear score beside the network, and weigh the two.")
    members: int | None = Field(
        None,
        ge=1,
        le=5,
        description="How many networks are averaged, each trained without one inner fold. By default 5, and 1 with "
        "`preset`. A private study has one.",
    )
    calibration: Literal["isotonic", "none"] | None = Field(
        None, description="Calibration of each horizon on validation patients. On by default for `promise`."
    )
    baseline: Literal["pooled", "site"] = Field(
        "pooled", description="`site` gives each site a baseline hazard of its own, and compares patients within sites."
    )
    splines: tuple[str, ...] = Field((), description="Numeric columns that enter as restricted cubic splines.")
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
