"""The `[federation]` table of a study."""

from pydantic import Field

from surlon.study.section import Section


class FederationSettings(Section):
    sites: tuple[str, ...] = Field((), description="The sites that take part. By default, every enrolled site.")
