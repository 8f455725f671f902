"""The prior scale: from the coefficients that a penalty acts on to the weights of the linear score."""

import numpy as np

from surlon.core.arrays import Floats
from surlon.core.bundle import Array, Bundle


class Prior(Bundle):
    """There is a coefficient for each feature, and then one for each mix of features."""

    mixes: Array
    """(mixes, features)"""
    scale: Array
    """(selections, 1, coefficients) the larger, the less a coefficient is held back."""

    def only(self, selections: slice) -> "Prior":
        return self.replace(scale=self.scale[selections])

    def weights(self, coefficients: Floats) -> Floats:
        """(selections, members, coefficients) → (selections, members, features)"""
        own, mixed = np.split(coefficients * self.scale, [self.mixes.shape[1]], axis=-1)
        return own + mixed @ self.mixes

    def by_coefficient(self, by_feature: Floats) -> Floats:
        """The transpose of `weights`, which carries a gradient back."""
        return np.concatenate([by_feature, by_feature @ self.mixes.T], axis=-1) * self.scale
