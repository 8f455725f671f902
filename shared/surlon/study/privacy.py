"""The `[privacy]` table of a study."""

from pydantic import Field, PositiveInt

from surlon.study.section import Section


class PrivacySettings(Section):
    min_cell: PositiveInt = Field(10, description="The fewest patients behind any sum of scores, or any score group.")
