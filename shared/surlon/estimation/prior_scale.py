"""How much each block of features deserves to be trusted, judged from training patients alone."""

import numpy as np
from numpy.typing import NDArray

_LEAST_SCALE = 0.02
_PATCH_FLOOR = 0.1


def block_scale(
    squares: NDArray[np.float64], chance: NDArray[np.float64], blocks: NDArray[np.str_]
) -> NDArray[np.float64]:
    """(selections, features) a prior scale in (0, 1] for each feature.

    `squares` is the square of each feature's score statistic, and `chance` its variance. Their difference over a block
    estimates the block's signal. A scan has hundreds of features in bands and views that often carry none, and one
    penalty for all would drown the few that do.
    """
    signal = np.zeros_like(squares)
    for block in set(blocks):
        members = blocks == block
        noise = chance[:, members].mean(axis=1, keepdims=True)
        error = noise * np.sqrt(2 / members.sum())
        excess = squares[:, members].mean(axis=1, keepdims=True) - noise
        signal[:, members] = np.maximum(excess - error, error / 10)
    strongest = signal.max(axis=1, keepdims=True)
    return np.maximum(
        np.sqrt(np.divide(signal, strongest, out=np.ones_like(signal), where=strongest > 0)), _LEAST_SCALE
    )


def patch_scale(
    squares: NDArray[np.float64], chance: NDArray[np.float64], by_block: NDArray[np.float64], patches: NDArray[np.int64]
) -> NDArray[np.float64]:
    """A further factor in (0, 1] that a patch's features share, because disease lies in some places and not others.

    `by_block` is `block_scale`, which weighs the features of a patch. Those whose entry in `patches` is −1 keep 1.
    """
    factor, in_scan = np.ones_like(squares), patches >= 0
    for row, excess in zip(factor, (squares - chance) * by_block**2, strict=True):
        signal = np.maximum(np.bincount(patches[in_scan], excess[in_scan]), 0)
        if signal.any():
            row[in_scan] = np.sqrt((signal / signal.max() + _PATCH_FLOOR) / (1 + _PATCH_FLOOR))[patches[in_scan]]
    return factor
