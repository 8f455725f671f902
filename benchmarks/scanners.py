"""Small made-up scans from hospitals that differ in scanner, in case mix and in care, each by a chosen amount."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from surlon.data.cohort.records import Records
from surlon.study.schema import Study

SIDE = 24
_MODES = 20
_MEDIAN_MONTHS, _FOLLOW_UP = 36, 60


def scanner_study(**tables: Any) -> Study:
    return Study.model_validate(
        {
            "data": {"time": "month", "event": "died", "time_unit": "months", "image": "scan", "site": "hospital"},
            "scans": {"method": "brain", "size": [SIDE, SIDE]},
            "model": {"kind": "cox", "patches": 6},
            "prediction": {"landmarks": [0], "horizons": [24]},
        }
    ).with_settings(**tables)


@dataclass(frozen=True)
class Hospitals:
    """Anatomy, disease and scanners all move a scan along smooth fields, so its features are correlated."""

    sizes: tuple[int, ...]
    signal: float = 0
    """The spread, within a hospital, of the log hazard that the scan shows."""
    case_mix: float = 0
    """The spread of that log hazard's mean between hospitals."""
    care: float = 0
    """The spread of the hospitals' log hazard ratios that no scan shows."""
    scanner: float = 0
    """The spread of scanners' effects, where that of anatomy is 1."""
    confounded: bool = False
    """Whether there are just two makes of scanner, and the hospitals with worse care have the second."""
    seed: int = 0

    def patients(self, draw: int = 0, times: int = 1) -> Records:
        """Each `draw` gives other patients of the same hospitals, `times` as many as `sizes`."""
        fixed, random = np.random.default_rng([self.seed, 0]), np.random.default_rng([self.seed, 1, draw])
        sites = len(self.sizes)
        fields = gaussian_filter(fixed.normal(size=(_MODES + 1, SIDE, SIDE)), (0, 2.5, 2.5), mode="wrap")
        fields /= fields.std((1, 2), keepdims=True)
        fields[1:] /= np.sqrt(np.arange(1, _MODES + 1))[:, None, None]
        levels = np.linspace(-1, 1, sites)
        case_mix, care = (fixed.permutation(levels) / (levels.std() or 1) for _ in range(2))
        effects = fixed.normal(size=(sites, _MODES + 1))
        if self.confounded:
            effects = np.outer(np.sign(care), effects[0])

        site = np.repeat(np.arange(sites), np.multiply(self.sizes, times))
        count = len(site)
        risk = self.signal * random.normal(size=count) + self.case_mix * case_mix[site]
        weights = random.normal(size=(count, _MODES + 1)) + self.scanner * effects[site]
        weights[:, 0] = 0.5 * (weights[:, 0] + 1.5 * risk)
        scans = np.tensordot(weights, fields, 1) + random.normal(0, 2, (count, SIDE, SIDE))
        time = random.exponential(_MEDIAN_MONTHS / np.log(2) / np.exp(risk + self.care * care[site]))
        end = random.uniform(_FOLLOW_UP / 2, _FOLLOW_UP, count)
        return Records(
            patients=_named("p%06d", np.arange(count)),
            keys=random.integers(2**63, size=count, dtype=np.uint64),
            offsets=np.arange(count + 1),
            visit_time=np.zeros(count),
            numeric=np.zeros((count, 0)),
            categorical=np.zeros((count, 0), np.int32),
            scan_index=np.arange(count),
            scans=scans[:, None].astype(np.float32),
            scan_method="brain",
            time=np.ceil(np.minimum(time, end) * 4) / 4,
            event=time < end,
            site=_named("hospital %02d", site + 1),
        )


def _named(pattern: str, numbers: NDArray[np.int64]) -> NDArray[Any]:
    return np.char.mod(pattern, numbers).astype(object)
