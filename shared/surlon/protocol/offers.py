"""A study as it is offered over the link: its settings, and nothing about anyone's files."""

from collections.abc import Sequence
from typing import Any, Self

from surlon.core.bundle import Bundle
from surlon.study.schema import Study


class Offer(Bundle):
    settings: dict[str, Any]

    @classmethod
    def of(cls, study: Study, sites: Sequence[str]) -> Self:
        """It names its sites, so that all approve the same roster, whoever enrols meanwhile."""
        local: dict[str, Any] = {"data": {"path", "patients", "site"}, "scans": {"found"}, "simulation": True}
        settings = study.model_dump(mode="json", exclude=local, exclude_unset=True, exclude_none=True)
        settings["federation"] = settings.get("federation", {}) | {"sites": list(sites)}
        return cls(settings={key: value for key, value in settings.items() if value != {}})
