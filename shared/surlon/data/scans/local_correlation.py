"""Improving a placement by the correlation of target and scan within small blocks.

Each block has a gain and an offset of its own, so a bias field does not matter. The correlation is squared, so neither
does which tissue is the brighter.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from scipy import optimize

from surlon.data.scans.sampling import Matrix, Sampler, grid_in, lengths, scaling
from surlon.data.scans.target import Target, plausible, smoothed

_FLAT = 0.02**2
"""A block whose variance is below this, in an image from 0 to 1, holds little but noise."""
_RIGID_MOVES = 6
_RADIUS = 45
"""In units. It makes a step in any parameter move the brain about as far."""
_STIFFNESS = 0.3
"""What a squared stretch or shear costs in one ascent. It keeps a poor start from deforming instead of moving."""


def _generators() -> NDArray[np.float64]:
    """(12, 4, 4) three shifts and three turns, which are the rigid moves, then three stretches and three shears."""
    axes = np.eye(4)
    pairs = [np.outer(axes[i], axes[j]) for i, j in combinations(range(3), 2)]
    shifts = [np.outer(axis, axes[3]) for axis in axes[:3]]
    stretches = [np.outer(axis, axis) for axis in axes[:3]]
    return np.array(shifts + [(p - p.T) / 2**0.5 for p in pairs] + stretches + [(p + p.T) / 2**0.5 for p in pairs])


@dataclass(frozen=True, eq=False)
class Blocks:
    """Points of a target's region, grouped into cubes."""

    points: NDArray[np.float32]
    """(4, n) in the target's space, with a row of ones."""
    values: NDArray[np.float32]
    block: NDArray[np.intp]
    """(n,) the block of each point."""

    @classmethod
    def of(cls, target: Target, spacing: float, width: float, edge: int) -> "Blocks":
        """Points `spacing` apart in the target smoothed by `width`, both in units, `edge` along each block."""
        shape = np.ceil(lengths(target.box) / (spacing * target.unit)).astype(int).tolist()
        grid = grid_in(target.box, shape)
        inside = np.array(np.nonzero(target.region.on(grid, shape) > 0.5))
        _, block = np.unique(np.ravel_multi_index(tuple(inside // edge), shape), return_inverse=True)
        points = grid[:, :3] @ inside + grid[:, 3:]
        return cls(points.astype(np.float32), smoothed(target.sampler, width * target.unit).at(grid, inside), block)

    def within(self, scan: Sampler, placement: Matrix) -> "Blocks":
        """Without the points beyond the scan, lest the edge of a cut field of view be taken for the brain's."""
        kept = scan.covers(np.einsum("ij,jn->in", placement, self.points))
        return Blocks(self.points[:, kept], self.values[kept], self.block[kept])


def _apply(matrix: Matrix, points: NDArray[np.float32]) -> NDArray[np.float32]:
    # Unlike a matrix product, einsum starts no threads.
    return np.einsum("ij,jn->in", matrix[:3].astype(np.float32), points)


def _interpolate(
    values: NDArray[np.float32], voxels: NDArray[np.float32]
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Trilinear values (n,) and their gradients (3, n). Beyond the volume, its faces go on."""
    last = np.array(values.shape, np.float32)[:, None] - 1
    clipped = np.clip(voxels, 0, last)
    corner = np.minimum(np.floor(clipped), last - 1)
    x, y, z = clipped - corner
    i, j, k = corner.astype(np.intp)
    _, rows, columns = values.shape
    offsets = np.tensordot([rows * columns, columns, 1], np.indices((2, 2, 2)), 1)
    cube = values.take(offsets[..., None] + ((i * rows + j) * columns + k), mode="clip")
    along_x = cube[1] - cube[0]
    square = cube[0] + x * along_x
    along_y = square[1] - square[0]
    line = square[0] + y * along_y
    along_x = along_x[0] + y * (along_x[1] - along_x[0])
    gradient = np.stack(
        [along_x[0] + z * (along_x[1] - along_x[0]), along_y[0] + z * (along_y[1] - along_y[0]), line[1] - line[0]]
    )
    return line[0] + z * gradient[2], gradient * (clipped == voxels)


class LocalCorrelation:
    """Σ_b n_b ρ_b² over blocks b of n_b points, as a share of `total` points."""

    def __init__(self, blocks: Blocks, scan: Sampler, total: int) -> None:
        self.points, self.block = blocks.points, blocks.block
        self.scan, self.to_voxels = np.ascontiguousarray(scan.volume.values), np.linalg.inv(scan.volume.affine)
        self.count = np.maximum(np.bincount(self.block), 1)
        self.own = self._centred(blocks.values)
        self.weight = self.count / max(total, 1) / (self._mean(self.own**2) + _FLAT)

    def _mean(self, values: NDArray[np.floating]) -> NDArray[np.float64]:
        return np.bincount(self.block, values) / self.count

    def _centred(self, values: NDArray[np.floating]) -> NDArray[np.float64]:
        return values - self._mean(values)[self.block]

    def __call__(self, placement: Matrix) -> tuple[float, Matrix]:
        """The score, and its derivative by each entry of `placement`."""
        values, gradient = _interpolate(self.scan, _apply(self.to_voxels @ placement, self.points))
        theirs = self._centred(values)
        covariance = self._mean(self.own * theirs)
        slope = covariance / (self._mean(theirs**2) + _FLAT)
        by_value = (2 * self.weight * slope / self.count)[self.block] * (self.own - slope[self.block] * theirs)
        by_voxels = np.einsum("in,jn->ij", gradient * by_value.astype(np.float32), self.points)
        return float(np.sum(self.weight * slope * covariance)), self.to_voxels[:3].T @ by_voxels


def ascend(
    target: Target, blocks: Blocks, scan: Sampler, start: Matrix, *, rigid: bool, steps: int
) -> tuple[float, Matrix]:
    """The score that L-BFGS reaches from `start` in about this many steps, and the placement that has it."""
    score = LocalCorrelation(blocks.within(scan, start), scan, len(blocks.block))
    frame = scaling(_RADIUS * target.unit, target.centre)
    moves = frame @ _generators()[: _RIGID_MOVES if rigid else None] @ np.linalg.inv(frame) / _RADIUS
    stiffness = _STIFFNESS / _RADIUS**2 * (np.arange(len(moves)) >= _RIGID_MOVES)

    def placed(parameters: NDArray[np.float64]) -> tuple[Matrix, NDArray[np.float64]]:
        """With its derivatives. The Cayley transform 2(I − X/2)⁻¹ − I of a turn X is exactly a rotation."""
        inverse = np.linalg.inv(np.eye(4) - np.tensordot(parameters, moves, 1) / 2)
        return start @ (2 * inverse - np.eye(4)), start @ inverse @ moves @ inverse

    def loss(parameters: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        placement, derivatives = placed(parameters)
        value, slope = score(placement)
        penalty = float(stiffness @ parameters**2)
        return penalty - value, 2 * stiffness * parameters - np.tensordot(derivatives, slope, 2)

    options = {"maxfun": steps, "ftol": 1e-6, "gtol": 1e-6}
    found = optimize.minimize(loss, np.zeros(len(moves)), jac=True, method="L-BFGS-B", options=options)
    placement = placed(found.x)[0]
    return (score(placement)[0], placement) if plausible(placement[:3, :3]) else (score(start)[0], start)
