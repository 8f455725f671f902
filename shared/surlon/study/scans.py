"""The `[scans]` table of a study."""

from pydantic import Field, PositiveInt

from surlon.study.section import Section


class ScanSettings(Section):
    size: tuple[PositiveInt, ...] = Field((64, 64), description="Every scan is resampled to this size.")
