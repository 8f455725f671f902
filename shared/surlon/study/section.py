"""The base of every table in a settings file."""

from difflib import get_close_matches
from typing import Any, ClassVar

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
    switches: ClassVar[tuple[str, ...]] = ()
    """The keys that fill in others."""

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

    def keys_after(self, changes: dict[str, Any]) -> dict[str, Any]:
        """The keys that were given, with `changes` over them. What a changed switch had filled in is dropped."""
        given, old = self.model_dump(exclude_unset=True), {name: getattr(self, name) for name in self.switches}
        if any(old.values()) and any(changes.get(name, value) != value for name, value in old.items()):
            filled = self.model_validate(old).model_dump(exclude_unset=True, exclude=set(old))
            given = {key: value for key, value in given.items() if key not in filled or filled[key] != value}
        return given | changes
