"""One patient's scans in order, each from the cache if it is there."""

import hashlib
import os
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from surlon.data.scans.cache import ScanCache, fingerprint
from surlon.data.scans.descriptors import describe_slices, prepare_picture
from surlon.data.scans.encoder_files import encoder_files
from surlon.data.scans.errors import ScanError
from surlon.data.scans.failures import MIN_LIKENESS, MIN_SAMENESS, failure
from surlon.data.scans.forms import Form
from surlon.data.scans.pictures import read_array
from surlon.data.scans.prepared import Prepared
from surlon.data.scans.reading import read_scan
from surlon.data.scans.shaping import plain_slices, shape_plain
from surlon.study.scans import MNI152, ScanSettings

if TYPE_CHECKING:
    from surlon.data.scans.alignment import Placement
    from surlon.data.scans.morphometry.measuring import Brain
    from surlon.data.scans.sampling import Matrix, Sampler
    from surlon.data.scans.target import Target
    from surlon.data.scans.volumes import Volume

_SMALL_ARRAY_BYTES = 2**19
"""Up to this size, an array's own file is as quick to read as a copy in the cache."""
_NARROWEST_HEAD_MM = 100
_WITHOUT_EFFECT = {"method", "found", "min_fit", "max_failed", "encoder", "harmonise", "scanner"}


class Recipe:
    """The settings, and the two hashes of them that entries in the cache depend on."""

    def __init__(self, settings: ScanSettings, cache: ScanCache) -> None:
        self.settings, self.cache = settings, cache
        if settings.encoder:
            # Even if every feature is in the cache, so that changed weights never pass unnoticed.
            encoder_files(settings)
        self.is_plain = settings.prepared_as == "intensity" and not settings.encoder
        whole = settings.prepared_as + settings.model_dump_json(exclude=_WITHOUT_EFFECT)
        self.whole = hashlib.sha256(whole.encode()).hexdigest()
        # Registration is the slow part, and another size or slice need not repeat it.
        placing = settings.model_dump_json(include={"template", "template_image", "align", "registration"})
        self.measures_change = settings.prepared_as == "morphometry"
        self.placing = hashlib.sha256(f"{placing} {self.measures_change}".encode()).hexdigest()


class Series:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.settings, self.cache = recipe, recipe.settings, recipe.cache
        self.first: tuple[str, str] | None = None
        """The path and fingerprint of the first volume, which later ones are aligned to."""

    def prepare(self, path: str, contrast: int = 0) -> Prepared:
        try:
            if self.recipe.is_plain and path.endswith(".npy") and os.stat(path).st_size <= _SMALL_ARRAY_BYTES:  # noqa: PTH116
                return self._plain(path, read_array(path))
            mark = fingerprint(path)
        except (FileNotFoundError, NotADirectoryError, ValueError) as error:
            raise ScanError(path, "does not exist", ". Correct the path, or leave the cell blank.") from error
        except OSError as error:
            raise ScanError(path, "cannot be opened", f": {error.strerror}.") from error
        key = f"{self.recipe.whole} {bool(contrast)} {mark} {self.first and self.first[1]}"
        if (content := self.cache.get(path, key)) is None:
            content = self._work_out(path, mark, contrast).to_bytes()
            self.cache.put(path, key, content)
        scan = Prepared.from_bytes(content)
        # A scan that failed would take all later ones with it.
        if (
            scan.form.is_volume
            and self.first is None
            and not contrast
            and not failure(path, scan.quality, self.settings)
        ):
            self.first = path, mark
        return scan

    def locate(self, path: str) -> "tuple[Volume, Placement] | NDArray[np.float32]":
        """In place of `prepare`: the scan as it was read and, for a volume, where the prepared scan lies in it."""
        first = self.first
        self.prepare(path)
        scan = _opened(path)
        if isinstance(scan, np.ndarray):
            return scan
        return scan.volume, self._placement(path, fingerprint(path), scan, first)

    def _work_out(self, path: str, mark: str, contrast: int) -> Prepared:
        if self.settings.prepared_as == "pictures":
            return prepare_picture(path, self.settings)
        scan = _opened(path)
        if isinstance(scan, np.ndarray):
            return self._plain(path, scan)
        from surlon.data.scans.channels import brain_share, prepare_volume, scanned

        placement = self._placement(path, mark, scan, self.first)
        first = None if contrast else lambda: self._first_brain if self.first else None
        prepared = prepare_volume(path, scan, placement, self.settings, first)
        if contrast or self.first is None or not self.settings.align:
            return prepared
        quality = prepared.quality._replace(sameness=self._sameness(scan, placement))
        if np.isnan(quality.coverage) and (head := self._first_head) is not None:
            # Without a template, a later scan needs what the first one holds of the brain.
            own = placement.box @ np.linalg.inv(self._first_placement.box) @ head
            quality = quality._replace(coverage=brain_share(scan, own, scanned(self._first_scan, head)))
        return prepared._replace(quality=quality)

    def _sameness(self, scan: "Sampler", placement: "Placement") -> float:
        """NaN where a low value would say nothing: if the first scan is no head, or shows no grey and white matter."""
        from surlon.data.scans.alignment import place_later
        from surlon.data.scans.sameness import sameness

        if (head := self._first_head) is None:
            return np.nan
        within = np.linalg.inv(self._first_placement.box) @ head
        found = sameness(self._first_scan, head, scan, placement.box @ within)
        if found < MIN_SAMENESS and not self._first_shows_tissue:
            return np.nan
        if found < MIN_SAMENESS and not placement.moved:
            # Another program may have placed the two scans some millimetres apart.
            return self._sameness(scan, place_later(scan, self._first_target, self.settings))
        return found

    def _plain(self, path: str, values: NDArray[np.float32]) -> Prepared:
        if self.settings.prepared_as != "intensity":
            raise ScanError(
                path,
                "is not a head",
                f" but {'one slice or picture' if values.squeeze().ndim < 3 else 'an array without a header'}, and the "
                "study takes whole volumes: NIfTI, MGZ, Analyze or DICOM. Export the whole series, or leave the cell "
                'blank. If all scans are like it, set [scans] method = "intensity".',
            )
        channels = shape_plain(path, values, self.settings)
        descriptors = describe_slices(lambda: plain_slices(values, self.settings), self.settings)
        return Prepared(channels, descriptors, form=Form(depth=float(values.squeeze().ndim == 3)))

    def _placement(self, path: str, mark: str, scan: "Sampler | None", first: tuple[str, str] | None) -> "Placement":
        from surlon.data.scans.alignment import Placement, place_as_it_lies, place_first, place_later

        key = f"{self.recipe.placing} {mark} {first and first[1]}"
        if content := self.cache.get(path, key):
            return Placement.from_bytes(content)
        scan = scan or _opened_volume(path)
        # A change is measured in fractions of a voxel, which no other program's placement is good for.
        follows_first = first is not None and (self.recipe.measures_change or self._first_placement.moved)
        placement = None if follows_first else place_as_it_lies(path, scan, self.settings)
        if placement is None:
            settings = self.settings
            placement = place_later(scan, self._first_target, settings) if first else place_first(scan, settings)
        self.cache.put(path, key, placement.to_bytes())
        return placement

    @cached_property
    def _first_placement(self) -> "Placement":
        assert self.first is not None
        return self._placement(*self.first, None, None)

    @cached_property
    def _first_target(self) -> "Target":
        from surlon.data.scans.alignment import target_of

        return target_of(self._first_scan, self._first_placement, self.settings)

    @cached_property
    def _first_scan(self) -> "Sampler":
        assert self.first is not None
        return _opened_volume(self.first[0])

    @cached_property
    def _first_head(self) -> "Matrix | None":
        """Where MNI152's field of view lies in the first scan. A study in another space may be of heads too."""
        from surlon.data.scans.sampling import lengths

        assert self.first is not None
        if self.settings.template == MNI152:
            return self._first_placement.box
        if lengths(self._first_scan.box).min() < _NARROWEST_HEAD_MM:
            return None
        heads = Recipe(ScanSettings(), self.cache)
        with suppress(ScanError):
            placement = Series(heads)._placement(*self.first, self._first_scan, None)
            return None if placement.fit < heads.settings.min_fit else placement.box
        return None

    @cached_property
    def _first_shows_tissue(self) -> bool:
        with suppress(ScanError):
            return self._first_brain.likeness >= MIN_LIKENESS
        return False

    @cached_property
    def _first_brain(self) -> "Brain":
        from surlon.data.scans.morphometry.measuring import Brain

        assert self.first is not None and self._first_head is not None
        return Brain.of(self.first[0], self._first_scan, self._first_head)


def _opened(path: str) -> "Sampler | NDArray[np.float32]":
    try:
        scan = read_scan(path)
    except OSError as error:
        raise ScanError(path, "cannot be opened", f": {error.strerror or error} ({error.filename}).") from error
    if isinstance(scan, np.ndarray):
        return scan
    from surlon.data.scans.sampling import Sampler

    return Sampler(scan)


def _opened_volume(path: str) -> "Sampler":
    scan = _opened(path)
    if isinstance(scan, np.ndarray):
        raise ScanError(path, "changed while it was being read", ". Run the command again.")
    return scan
