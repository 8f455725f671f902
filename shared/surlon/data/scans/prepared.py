"""One scan as a model gets it, with the measures of its quality."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from surlon.data.scans.forms import Form

NO_DESCRIPTORS = np.zeros(0, np.float32)


class Quality(NamedTuple):
    """NaN where a measure does not apply."""

    fit: float = np.nan
    """Of its registration, from 0 to 1."""
    coverage: float = np.nan
    """The share of the brain that is in the field of view."""
    voxel_mm: float = np.nan
    """The longest side of a head's voxels."""
    likeness: float = np.nan
    """The correlation of its grey matter with the template's."""
    brain_ml: float = np.nan
    grey_share: float = np.nan
    fluid_share: float = np.nan
    noise: float = np.nan
    """As a share of white matter's intensity."""
    change: float = np.nan
    """The root mean square of the log Jacobian against the first scan."""
    sameness: float = np.nan
    """How like the first scan's its brain's folds are, from 0 to 1."""
    brightness: float = np.nan
    """A flat image's mean."""
    contrast: float = np.nan
    """A flat image's standard deviation."""


class Prepared(NamedTuple):
    channels: NDArray[np.float32]
    descriptors: NDArray[np.float32] = NO_DESCRIPTORS
    quality: Quality = Quality()
    form: Form = Form()

    def to_bytes(self) -> bytes:
        header = np.array([*self.form, self.descriptors.size, *self.quality], np.float32)
        return np.concatenate([header, self.descriptors.ravel(), self.channels.ravel()], dtype=np.float32).tobytes()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Prepared":
        """With flat arrays."""
        header, rest = np.split(np.frombuffer(content, np.float32), [3 + len(Quality._fields)])
        is_volume, depth, descriptors, *quality = header.tolist()
        return cls(rest[int(descriptors) :], rest[: int(descriptors)], Quality(*quality), Form(bool(is_volume), depth))
