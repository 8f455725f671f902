"""The type of most arrays here."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
