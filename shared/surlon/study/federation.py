"""The `[federation]` table of a study."""

from typing import Annotated

from pydantic import AfterValidator, Field, field_validator

from surlon.core.settings import Section


def _site_name(name: str) -> str:
    if not (0 < len(name) <= 64 and name.isprintable() and name == name.strip()):
        raise ValueError("a site's name has 1 to 64 printable characters, and no space at either end.")
    if name.casefold() == "global":
        raise ValueError("'global' stands for all sites together in the results. Choose another name.")
    return name


SiteName = Annotated[str, AfterValidator(_site_name)]


class FederationSettings(Section):
    """Which hospitals take part, and how their answers are added up."""

    sites: tuple[SiteName, ...] = Field(
        (), description="The sites that take part. By default, all that were enrolled when the study was approved."
    )
    secure_aggregation: bool = Field(
        True,
        description="Each site hides its answers under random masks that cancel in the total, so that the coordinator "
        "sees only the sum over all sites.",
    )

    @field_validator("sites")
    @classmethod
    def _each_once(cls, sites: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(sites)) < len(sites):
            raise ValueError("a site is named twice. List each once.")
        return sites
