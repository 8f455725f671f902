"""How much each group of features deserves to be trusted, judged from training patients alone."""

import numpy as np
from numpy.typing import NDArray

_LEAST_RELEVANCE = 0.02


def relevance(fold_gradients: NDArray[np.float64], groups: NDArray[np.str_]) -> NDArray[np.float64]:
    """(folds + 1, features) a prior scale in (0, 1] for each feature: for each inner fold, then for all patients.

    `fold_gradients` (folds, features) is the gradient at zero with one inner fold left out: each feature's own
    association with the outcome. Its mean square over a group, less the part that the jackknife puts down to chance,
    estimates the group's signal. A scan has hundreds of features in bands and views that often carry none, and one
    penalty for all would drown the few that do.
    """
    folds, overall = len(fold_gradients), fold_gradients.mean(axis=0)
    chance = (folds - 1) * fold_gradients.var(axis=0) * np.append(np.full(folds, folds / (folds - 1)), 1)[:, None]
    squares = np.vstack([fold_gradients, overall]) ** 2
    signal = np.zeros_like(squares)
    for group in set(groups):
        members = groups == group
        noise = chance[:, members].mean(axis=1, keepdims=True)
        error = noise * np.sqrt(2 / members.sum())
        excess = squares[:, members].mean(axis=1, keepdims=True) - noise
        signal[:, members] = np.maximum(excess - error, error / 10)
    strongest = signal.max(axis=1, keepdims=True)
    return np.maximum(
        np.sqrt(np.divide(signal, strongest, out=np.ones_like(signal), where=strongest > 0)), _LEAST_RELEVANCE
    )
