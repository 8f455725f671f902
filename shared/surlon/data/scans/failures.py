"""When a scan that could be read has failed all the same."""

from surlon.data.scans.errors import ScanError
from surlon.data.scans.prepared import Quality
from surlon.study.scans import ScanSettings


def failure(path: str, quality: Quality, settings: ScanSettings) -> ScanError | None:
    """It depends on this scan and the patient's first alone, so one new patient is judged as a cohort's are."""
    if not quality.fit < settings.min_fit:
        return None
    return ScanError(
        path,
        "could not be registered",
        f": its fit is {quality.fit:.2f}, below [scans] min_fit = {settings.min_fit:g}. `surlon check` shows it. "
        'Replace it or take it off the table. For scans that are not of the head, set [scans] template = "none", '
        "and to take them as they lie, align = false.",
    )
