"""What `[scans] method = "auto"` stands for, judged from a few of a cohort's files."""

from collections.abc import Sequence
from contextlib import suppress
from statistics import mode

import numpy as np

from surlon.data.scans.cache import ScanCache
from surlon.data.scans.errors import ScanError
from surlon.data.scans.failures import MIN_LIKENESS
from surlon.data.scans.pictures import PICTURE_SUFFIXES
from surlon.data.scans.series import Recipe, Series, read_scan
from surlon.study.scans import MNI152, Method, ScanSettings

_TRIED, _ENOUGH = 15, 3


def with_method(settings: ScanSettings, paths: Sequence[str], *, by_format: bool) -> ScanSettings:
    """`paths` has each patient's first scan. Several have a vote, so that one odd scan decides nothing.

    With `by_format`, no voxel has a say. A private study needs that, since its sites report the result without noise.
    """
    if not settings.is_undecided:
        return settings
    votes: list[Method] = []
    for path in paths[:: max(len(paths) // _TRIED, 1)]:
        with suppress(ScanError, OSError, ValueError):
            votes.append(_suited_to(path, settings, by_format))
        if votes and votes.count(mode(votes)) == _ENOUGH:
            break
    return settings.model_copy(update={"found": mode(votes or ["intensity"])})


def about_the_method(found: ScanSettings, scans: int) -> str | None:
    """What the user should know about the vote."""
    if not scans:
        return "There is no scan to show how scans should be prepared. If other sites have some, set [scans] method."
    if found.found == "brain" and not found.asks_for_values:
        return (
            "The scans show no grey and white matter, so the model gets the brain's intensities, and not morphometry. "
            "That suits PET and CT. If they should be MRI of heads, look at them with `surlon check`."
        )
    return None


def _suited_to(path: str, settings: ScanSettings, by_format: bool) -> Method:
    scan = read_scan(path)
    if isinstance(scan, np.ndarray):
        is_picture = path.lower().endswith(PICTURE_SUFFIXES) and scan.ndim == 2
        return "pictures" if is_picture and not settings.volume and len(settings.slices) == 1 else "intensity"
    if settings.template != MNI152:
        return "intensity"
    return (
        "brain"
        if settings.asks_for_values or (not by_format and _lacks_tissue_contrast(path, settings))
        else "morphometry"
    )


def _lacks_tissue_contrast(path: str, settings: ScanSettings) -> bool:
    """As PET and CT do. The work is cached, and so not lost."""
    recipe = Recipe(settings.model_copy(update={"found": "morphometry"}), ScanCache())
    quality = Series(recipe).prepare(path).quality
    return quality.likeness < MIN_LIKENESS and not quality.fit < settings.min_fit
