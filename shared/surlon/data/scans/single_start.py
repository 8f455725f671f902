"""`registration = "single"`: a descent from the best of a few starts about a guess at the brain's centre.

Stored models were trained on its results, so nothing that it computes may change.
"""

from itertools import product

import numpy as np
from scipy import ndimage

from surlon.data.scans.mutual_information import descend
from surlon.data.scans.sampling import Matrix, Sampler, lengths
from surlon.data.scans.target import Target, centre_of_mass, foreground, rotation, smoothed
from surlon.data.scans.volumes import Volume


def _core(scan: Sampler, unit: float) -> tuple[Sampler, Sampler]:
    """The largest thick, even mass of tissue, and the scan with all else blanked. In a head it is roughly the brain.

    Without this the brain of a template that has no skull settles on the scan's scalp.
    """
    values, affine = scan.volume.values - np.float32(scan.background), scan.volume.affine
    typical = np.median(values[values > values.mean()])
    tissue = (values > 0.6 * typical) & (values < 1.6 * typical)
    spacing = lengths(affine)
    parts, count = ndimage.label(ndimage.distance_transform_edt(tissue, spacing) > 5 * unit)
    if not count:
        return foreground(scan), scan
    largest = parts == np.bincount(parts.ravel())[1:].argmax() + 1
    core = ndimage.distance_transform_edt(~largest, spacing) <= 9 * unit
    return Sampler(Volume(core.astype(np.float32), affine)), Sampler(Volume(values * core, affine))


def register(target: Target, scan: Sampler, *, rigid: bool) -> Matrix:
    """The map from the target's space to the scan's: rigid within a patient, and affine to a template."""
    unit = target.unit
    core, bare = _core(scan, unit)
    middle = centre_of_mass(core)
    coarse, medium, fine = (smoothed(target.sampler, width * unit) for width in (6, 4, 2))
    whole = smoothed(scan, 2 * unit)
    found = []
    for view in (scan,) if rigid else (bare, scan):
        rough = smoothed(view, 6 * unit)
        # Heads are tilted most often by nodding. Templates made by averaging are larger than most brains.
        starts = [np.eye(4)] + [
            target.about_centre(rotation(0, nod) * (1 if rigid else 0.92), middle + np.array([0, 0, up]) * unit)
            for nod, up in product(range(-40, 41, 10), range(-12, 37, 6))
        ]
        start = max(starts, key=lambda start: target.fit(rough, start))
        start = descend(target, coarse, rough, start, rigid=True, step=3, points=3000)
        found.append(descend(target, medium, smoothed(view, 4 * unit), start, rigid=rigid, step=2, points=8000))
    best = max(found, key=lambda placement: target.fit(scan, placement))
    return descend(target, fine, whole, best, rigid=rigid, step=1, points=40_000)
