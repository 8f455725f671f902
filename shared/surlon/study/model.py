"""The `[model]` table of a study."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from surlon.study.section import Section

_AS_PUBLISHED = {"smoothness": 0.0, "visit_times": False, "changes": False, "linear_path": False}

_FIXED_BY_KIND: dict[str, dict[str, bool]] = {"cox": {"changes": False, "linear_path": True}}


class ModelSettings(Section):
    kind: Literal["surlonformer", "cox"] = Field("surlonformer", description="The model.")
    preset: Literal["paper"] | None = Field(
        None, description="`paper` switches off `smoothness`, `visit_times`, `changes` and `linear_path`."
    )
    width: int = Field(16, ge=2, le=1024, description="The length of every token.")
    heads: PositiveInt = Field(2, description="Attention heads. They must divide `width`.")
    vision_layers: int = Field(1, ge=1, le=24, description="Transformer layers over a scan's patches.")
    sequence_layers: int = Field(1, ge=1, le=24, description="Transformer layers over a patient's visits.")
    patches: int = Field(8, ge=1, le=64, description="Patches along each axis of a scan.")
    dropout: float = Field(0.1, ge=0, lt=1, description="Dropout on the visit tokens and in the survival head.")
    smoothness: NonNegativeFloat | None = Field(
        None,
        description="A patch's cosine components are scaled by 1 / (1 + smoothness · frequency²). "
        "Omit it to have it chosen on validation patients.",
    )
    visit_times: bool = Field(True, description="Embed the time of each visit.")
    changes: bool = Field(True, description="Add each input's change from its first value, and its slope.")
    linear_path: bool = Field(True, description="Fit a penalised linear score first, and the network on top of it.")

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        fixed = _FIXED_BY_KIND.get(str(given.get("kind")), {})
        for key, value in fixed.items():
            if given.get(key, value) != value:
                raise ValueError(f"a {given['kind']} model always has {key} = {str(value).lower()}. Remove the key.")
        return (_AS_PUBLISHED if given.get("preset") == "paper" else {}) | given | fixed

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide width ({self.width}).")
        return self
