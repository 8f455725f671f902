"""The `[model]` table of a study."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from surlon.core.settings import Section
from surlon.study.promise import PromiseSettings

_AS_PUBLISHED = {"smoothness": 0.0, "visit_times": False, "changes": False, "linear_path": False}
_PUBLISHED_WITH = {"promise": {"visit_times": True, "changes": True}}

_FIXED_BY_KIND: dict[str, dict[str, bool]] = {
    **{kind: {"changes": False, "linear_path": True} for kind in ("cox", "fpca-cox", "lofpca-cox")},
    "cnn-lstm": {"changes": False, "linear_path": False},
}


class ModelSettings(Section):
    switches = ("kind", "preset")

    kind: Literal["surlonformer", "cox", "promise", "cnn-lstm", "fpca-cox", "lofpca-cox"] = Field(
        "surlonformer", description="The model."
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
        description="A patch's cosine components are scaled by 1 / (1 + smoothness · frequency²). "
        "Omit it to have it chosen on validation patients.",
    )
    visit_times: bool = Field(True, description="Embed the time of each visit.")
    changes: bool = Field(True, description="Add each input's change from its first value, and its slope.")
    linear_path: bool = Field(True, description="Fit a penalised linear score first, and the network on top of it.")
    calibration: Literal["isotonic", "none"] | None = Field(
        None, description="Calibration of each horizon on validation patients. On by default for `promise`."
    )
    promise: PromiseSettings = Field(default_factory=PromiseSettings)

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        fixed = _FIXED_BY_KIND.get(str(given.get("kind")), {})
        for key, value in fixed.items():
            if given.get(key, value) != value:
                raise ValueError(f"a {given['kind']} model always has {key} = {str(value).lower()}. Remove the key.")
        published = _AS_PUBLISHED | _PUBLISHED_WITH.get(str(given.get("kind")), {})
        return (published if given.get("preset") == "paper" else {}) | given | fixed

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide width ({self.width}).")
        return self

    @property
    def calibrated(self) -> bool:
        return self.calibration == "isotonic" or (self.calibration is None and self.kind == "promise")
