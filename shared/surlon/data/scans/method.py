"""What `[scans] method = "auto"` stands for, judged from a few of a cohort's files."""

from collections.abc import Sequence
from contextlib import suppress
from statistics import mode

import numpy as np

from surlon.data.scans.errors import ScanError
from surlon.data.scans.pictures import PICTURE_SUFFIXES
from surlon.data.scans.series import read_scan
from surlon.study.scans import MNI152, Method, ScanSettings

_TRIED, _ENOUGH = 15, 3


def with_method(settings: ScanSettings, paths: Sequence[str]) -> ScanSettings:
    """Files from all over the cohort have a vote, so that one odd scan decides nothing."""
    if not settings.is_undecided:
        return settings
    votes: list[Method] = []
    for path in paths[:: max(len(paths) // _TRIED, 1)]:
        with suppress(ScanError, OSError, ValueError):
            votes.append(_suited_to(path, settings))
        if votes and votes.count(mode(votes)) == _ENOUGH:
            break
    return settings.model_copy(update={"found": mode(votes or ["intensity"])})


def _suited_to(path: str, settings: ScanSettings) -> Method:
    scan = read_scan(path)
    if isinstance(scan, np.ndarray):
        is_picture = path.lower().endswith(PICTURE_SUFFIXES) and scan.ndim == 2
        return "pictures" if is_picture and not settings.volume and len(settings.slices) == 1 else "intensity"
    if settings.template != MNI152:
        return "intensity"
    wants_values = settings.asks_for_slices or settings.normalise == "none" or not settings.align
    return "brain" if wants_values else "morphometry"
