"""When a scan that could be read has failed all the same, and how many failures a study bears."""

from math import floor

from surlon.data.scans.errors import ScanError
from surlon.data.scans.prepared import Quality
from surlon.study.scans import ScanSettings

MIN_COVERAGE, MIN_LIKENESS, MIN_SAMENESS, MAX_CHANGE = 0.9, 0.3, 0.5, 0.15
ANOTHER_PERSON = "seems to be another person's head"


def failure(path: str, quality: Quality, settings: ScanSettings, first: str = "") -> ScanError | None:
    """It depends on this scan and the patient's first alone, so one new patient is judged as a cohort's are."""
    of_the_brain = settings.prepared_as in ("morphometry", "brain")
    other_organs = 'method = "intensity" and template = "none"' if of_the_brain else 'template = "none"'
    is_cut_off = quality.coverage < MIN_COVERAGE
    if quality.fit < settings.min_fit:
        seems = f" (its coverage of the brain seems {floor(100 * quality.coverage)}%)" if is_cut_off else ""
        return ScanError(
            path,
            "could not be registered",
            f": its fit is {quality.fit:.2f}, below [scans] min_fit = {settings.min_fit:g}. It may be no head, "
            f"only part of one{seems}, or have a wrong orientation or voxel size in its header. "
            "Replace it, or leave the cell blank. "
            f"For a study of another organ, set [scans] {other_organs}.",
        )
    if is_cut_off:
        return ScanError(
            path,
            "is cut off",
            f": it holds {floor(100 * quality.coverage)}% of the brain, and needs a coverage of {MIN_COVERAGE:.0%}. "
            "Export the whole series, or leave the cell blank.",
        )
    if quality.sameness < MIN_SAMENESS:
        return ScanError(
            path,
            ANOTHER_PERSON,
            f" than the patient's first scan ({first}): the similarity of their brains' folds is "
            f"{quality.sameness:.2f}, and needs {MIN_SAMENESS:g}. Either may be the wrong one, or one may be spoilt or "
            "no MRI. Look at both, and replace or blank the wrong one.",
        )
    if quality.likeness < MIN_LIKENESS:
        return ScanError(
            path,
            "shows no grey and white matter where a brain has them",
            f": its similarity to the template is {quality.likeness:.2f}, and needs {MIN_LIKENESS:g}. If it is no "
            'head, replace it or leave the cell blank. For heads in CT, PET or the like, set [scans] method = "brain".',
        )
    if quality.change > MAX_CHANGE:
        return ScanError(
            path,
            "is too unlike the patient's first scan",
            f" ({first}): their volumes differ by {quality.change:.0%} from place to place, and at most "
            f"{MAX_CHANGE:.0%} passes. "
            "Either may be distorted, or of another contrast. Look at both, and replace or blank the wrong one.",
        )
    return None


def most_failures(scans: int, max_failed: float) -> int:
    """How many of so many scans may fail. Of three or more one may, unless `max_failed` is 0, and never may all."""
    share = floor(round(max_failed * scans, 9))
    return min(max(share, int(max_failed > 0 and scans > 2)), max(scans - 1, 0))
