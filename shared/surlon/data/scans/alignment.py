"""One patient's volumes in the study's space: the first by way of the template, later ones by way of the first."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from surlon.data.scans import multistart, single_start
from surlon.data.scans.errors import ScanError
from surlon.data.scans.sampling import Matrix, Sampler, lengths
from surlon.data.scans.target import Target, foreground
from surlon.data.scans.template import template_box, template_target
from surlon.data.scans.volumes import Volume
from surlon.study.scans import MNI152, NO_TEMPLATE, ScanSettings

# Other programs' affine registrations differ from ours by a few millimetres, so a header's word counts for that much.
_TOLERANCE_MM, _TOLERANCE_IF_DECLARED_MM = 0.75, 3.0
_REGISTER = {"multistart": multistart.register, "single": single_start.register}


@dataclass(frozen=True, eq=False)
class Placement:
    box: Matrix
    """Where the study's field of view lies in the scan."""
    fit: float = np.nan
    moved: bool = False
    """Whether it was registered, and not taken as it lay."""

    def to_bytes(self) -> bytes:
        return np.array([*self.box.ravel(), self.fit, self.moved]).tobytes()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Placement":
        numbers = np.frombuffer(content)
        return cls(numbers[:16].reshape(4, 4), float(numbers[16]), bool(numbers[17]))


def place_as_it_lies(path: str, scan: Sampler, settings: ScanSettings) -> Placement | None:
    """The placement of a scan that needs no registration, being in the template's space already."""
    if settings.template == NO_TEMPLATE:
        return None if settings.align else Placement(scan.box)
    if not scan.volume.oriented:
        raise ScanError(
            path,
            "does not say which side is left",
            ": its header has no orientation (in NIfTI, the sform and qform are unset). Convert or export it again.",
        )
    is_mni152 = settings.template == MNI152
    if not settings.align or (is_mni152 and "_space-MNI152" in Path(path).name):
        box = template_box(settings)
        middle = (np.linalg.inv(scan.box) @ box @ [0.5, 0.5, 0.5, 1])[:3]
        if np.any((middle < 0) | (middle > 1)) or lengths(scan.box).max() < lengths(box).min() / 2:
            raise ScanError(
                path,
                "is not in the template's space",
                ', by its header. Have it registered, or set [scans] template = "none" and align = false.',
            )
        return Placement(box)
    template = template_target(settings)
    tolerance = _TOLERANCE_IF_DECLARED_MM if is_mni152 and scan.volume.says_mni152 else _TOLERANCE_MM
    if template.holds(scan.overview, tolerance):
        return Placement(template.box, template.fit(scan.overview, np.eye(4)))
    return None


def place_first(scan: Sampler, settings: ScanSettings) -> Placement:
    if settings.template == NO_TEMPLATE:
        return Placement(scan.box)
    template = template_target(settings)
    found = _REGISTER[settings.registration](template, scan.overview, rigid=False)
    return Placement(found @ template.box, template.fit(scan.overview, found), moved=True)


def target_of(first: Sampler, placement: Placement, settings: ScanSettings) -> Target:
    """A first scan as the target of later ones. Only the brain is compared: the jaw and the neck move."""
    if settings.template == NO_TEMPLATE:
        return Target(first.overview, foreground(first.overview, lengths(first.box).mean() / 85), placement.box)
    template = template_target(settings)
    brain = template.region.volume
    region = Sampler(Volume(brain.values, placement.box @ np.linalg.inv(template.box) @ brain.affine))
    return Target(first.overview, region, placement.box)


def place_later(scan: Sampler, first: Target, settings: ScanSettings) -> Placement:
    found = _REGISTER[settings.registration](first, scan.overview, rigid=True)
    return Placement(found @ first.box, first.fit(scan.overview, found), moved=True)
