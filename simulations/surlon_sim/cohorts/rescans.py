"""Scans made from one head: part of its brain shrinks, and each has its own pose, bias field, contrast and noise."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import nibabel
import numpy as np
import SimpleITK as sitk
from nibabel.affines import from_matvec
from numpy.typing import NDArray
from scipy import fft, ndimage
from scipy.spatial.transform import Rotation

from surlon.data.scans.sampling import Sampler, as_transform, lengths, scaling
from surlon.data.scans.volumes import Volume

Image = NDArray[np.float32]
_DEGREES, _SHIFT_MM, _BIAS, _CONTRAST, _NOISE = 3, 3, 0.08, 0.08, 0.02
"""Standard deviations from one scan to the next."""


@dataclass(frozen=True)
class Protocol:
    """What a hospital's scanner does to every scan."""

    contrast: float = 1
    """An exponent."""
    blur_mm: float = 0
    noise: float = _NOISE
    """As a share of the head's bright tissue."""


@dataclass(frozen=True, eq=False)
class Head:
    volume: Volume

    @cached_property
    def _relative(self) -> sitk.Image:
        """On its own voxels, with bright tissue at 1."""
        values = self.volume.values
        return Sampler(Volume(values / np.float32(np.percentile(values[values > values.mean()], 80)), np.eye(4))).image

    def displacement(self, loss: Image) -> Image:
        """(*shape, 3) in voxels: the field without curl whose divergence is `loss`, a log of volume lost."""
        sizes = lengths(self.volume.affine)
        axes = [2 * np.pi * fft.fftfreq(n, size) for n, size in zip(loss.shape, sizes, strict=True)]
        waves = np.meshgrid(*axes, indexing="ij", sparse=True)
        potential = fft.fftn(loss) / np.maximum(sum(wave**2 for wave in waves), 1e-12).astype(np.float32)
        moves = [
            fft.ifftn(potential * (-1j * wave / size).astype(np.complex64)).real
            for wave, size in zip(waves, sizes, strict=True)
        ]
        return np.stack(moves, axis=-1)

    def scan(self, displacement: Image | None, protocol: Protocol, random: np.random.Generator) -> Volume:
        """On the head's own grid. The scan shows at each place what the head has there plus `displacement`."""
        affine, shape = self.volume.affine, self.volume.values.shape
        turn = Rotation.from_rotvec(random.normal(0, _DEGREES, 3), degrees=True).as_matrix()
        centre = (affine @ [*np.divide(shape, 2), 1])[:3]
        pose = from_matvec(turn, centre - turn @ centre) @ scaling(1, random.normal(0, _SHIFT_MM, 3))
        steps: list[sitk.Transform] = [as_transform(np.linalg.inv(affine) @ pose @ affine)]
        if displacement is not None:
            field = sitk.GetImageFromArray(displacement.transpose(2, 1, 0, 3).astype(np.float64), isVector=True)
            steps.insert(0, sitk.DisplacementFieldTransform(field))
        values = sitk.GetArrayFromImage(sitk.Resample(self._relative, sitk.CompositeTransform(steps))).T
        values = ndimage.gaussian_filter(values.clip(0), protocol.blur_mm / lengths(affine))
        values **= protocol.contrast * np.exp(random.normal(0, _CONTRAST))
        along = [np.cos(np.pi * np.outer(np.arange(3), np.linspace(0, 1, n))) for n in shape]
        values *= np.exp(
            np.einsum("abc,ai,bj,ck->ijk", random.normal(0, _BIAS / 2.8, (3, 3, 3)), *along, optimize=True)
        )
        real, imaginary = protocol.noise * random.standard_normal((2, *shape), np.float32)
        return Volume(np.hypot(values + real, imaginary) * np.float32(random.uniform(400, 900)), affine)


def save_scan(scan: Volume, path: Path) -> None:
    image = nibabel.Nifti1Image(scan.values.round().astype(np.int16), scan.affine)
    image.header.set_xyzt_units("mm")
    nibabel.save(image, path)
