"""Bias correction and tissue classification in one model (Van Leemput et al. 1999), with the atlas as its prior.

A voxel's intensity is a smooth gain times the mean of its tissue, plus noise. Nothing assumes which tissue is the
brightest, so any contrast that tells the three apart will do.
"""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray

from surlon.data.scans.morphometry.atlas import EVERY_OTHER, GRID, Image, atlas

_COSINES = 4
"""Along each axis of the bias field. The shortest half-wave is over 5 cm, so it cannot follow the cortex."""
_ROUNDS = 6
_STIFFNESS = 20
"""What a squared coefficient of the log gain costs, in voxels. It holds the field flat where there is no brain."""
_SHARPNESS = 4
"""The first means come from where the atlas is surest: its probabilities to this power."""
_BELOW_OUTLIERS = 98
"""A percentile. Fat, vessels and contrast agent would otherwise pass for the brightest tissue."""
_SURELY = 0.85
_USUAL_STEP = 0.954
"""The median distance between two standard normal values."""


@dataclass(frozen=True, eq=False)
class Tissues:
    corrected: Image
    """The scan without its bias field."""
    means: NDArray[np.float64]
    """Of fluid, grey matter and white matter."""

    @property
    def noise(self) -> float:
        """From the differences between neighbours deep in the white matter, as a share of its intensity."""
        steps = np.diff(self.corrected, axis=1)[atlas().priors[2, :, 1:] > _SURELY]
        return float(np.median(np.abs(steps)) / _USUAL_STEP / max(self.means[2], 1e-3))

    @cached_property
    def densities(self) -> Image:
        """(3, *GRID) each tissue's share of each voxel: one between two means is a mixture of those two."""
        order = np.argsort(self.means)
        shares = [np.interp(self.corrected, self.means[order], order == tissue) for tissue in range(3)]
        return np.array(shares, np.float32) * atlas().brain


def classify(scan: Image, seen: NDArray[np.bool_]) -> Tissues:
    """`scan` is on the atlas's grid, about 1 in the brain. Only the voxels that are `seen` count."""
    used = seen[EVERY_OTHER][atlas().inside[EVERY_OTHER]]
    values, basis, prior = scan[EVERY_OTHER][atlas().inside[EVERY_OTHER]][used], _basis()[used], _prior()[:, used]
    values = np.minimum(values, np.percentile(values, _BELOW_OUTLIERS))
    coefficients, belief = np.zeros(basis.shape[1]), prior**_SHARPNESS / (prior**_SHARPNESS).sum(0)
    for _ in range(_ROUNDS):
        corrected = values / np.exp(basis @ coefficients)
        for _ in range(2):
            means = belief @ corrected / belief.sum(1)
            squares = (corrected - means[:, None]) ** 2
            variance = max((belief * squares).sum() / len(values), 1e-8)
            belief = prior * np.exp(-squares / 2 / variance) + 1e-30
            belief /= belief.sum(0)
        # Fluid may be too dark to show a gain. Fat and vessels are no evidence of one.
        misfit = (belief[1:] * (corrected / np.maximum(means[1:, None], 1e-3) - 1).clip(-0.5, 0.5)).sum(0)
        curvature = (basis.T * belief[1:].sum(0)) @ basis + _STIFFNESS * np.eye(len(coefficients))
        coefficients += np.linalg.solve(curvature, misfit @ basis - _STIFFNESS * coefficients)
    field = np.einsum("abc,ai,bj,ck->ijk", coefficients.reshape([_COSINES] * 3), *_cosines(), optimize=True)
    return Tissues(scan * np.exp(-field, dtype=np.float32), means)


def _cosines() -> list[NDArray[np.float64]]:
    return [np.cos(np.pi * np.outer(np.arange(_COSINES), (np.arange(length) + 0.5) / length)) for length in GRID]


@cache
def _basis() -> NDArray[np.float64]:
    """(voxels, cosines³) at every other voxel of the brain."""
    indices = np.nonzero(atlas().inside[EVERY_OTHER])
    along = [cosines[:, 2 * index] for cosines, index in zip(_cosines(), indices, strict=True)]
    return np.einsum("an,bn,cn->nabc", *along).reshape(len(indices[0]), -1)


@cache
def _prior() -> NDArray[np.float64]:
    return np.array([each[EVERY_OTHER][atlas().inside[EVERY_OTHER]] for each in atlas().priors], np.float64)
