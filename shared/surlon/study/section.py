"""The base of every table in a settings file."""

from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator


class Section(BaseModel):
    """Frozen settings. An unknown key is an error that suggests the nearest."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,
        serialize_by_alias=True,
        validate_by_name=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if isinstance(given, dict):
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in given:
                if key not in known and key not in cls.model_fields:
                    nearest = get_close_matches(str(key).lower(), known, n=1)
                    hint = f"Did you mean '{nearest[0]}'?" if nearest else f"The keys are: {', '.join(known)}."
                    raise ValueError(f"unknown key '{key}'. {hint}")
        return given
