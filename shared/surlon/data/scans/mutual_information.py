"""Improving a placement by Mattes mutual information, which works across contrasts."""

from contextlib import suppress

import numpy as np
import SimpleITK as sitk

from surlon.data.scans.sampling import Matrix, Sampler, as_image, scaling
from surlon.data.scans.target import Target, plausible
from surlon.data.scans.volumes import Volume


def descend(
    target: Target, fixed: Sampler, moving: Sampler, start: Matrix, *, rigid: bool, step: float, points: int
) -> Matrix:
    """Improves on `start`. A rigid descent turns and shifts it, and keeps its scale."""
    scale = np.cbrt(np.linalg.det(start)) if rigid else 1.0
    moving = Sampler(Volume(moving.volume.values, scaling(1 / scale) @ moving.volume.affine))
    initial = scaling(1 / scale) @ start
    transform = sitk.Euler3DTransform() if rigid else sitk.AffineTransform(3)
    transform.SetCenter(target.centre.tolist())
    transform.SetMatrix(initial[:3, :3].ravel().tolist())
    transform.SetTranslation((initial[:3] @ [*target.centre, 1] - target.centre).tolist())
    region = target.region.on(fixed.volume.affine, fixed.volume.values.shape) > 0.5
    method = sitk.ImageRegistrationMethod()
    # One thread and a fixed seed give the same result on every run and every machine size.
    method.SetNumberOfThreads(1)
    method.SetNumberOfWorkUnits(1)
    method.SetMetricAsMattesMutualInformation(32)
    method.SetMetricFixedMask(as_image(region.astype(np.uint8), fixed.volume.affine))
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentage(min(points / max(region.sum(), 1), 1.0), seed=1)
    method.SetMetricUseFixedImageGradientFilter(False)
    method.SetInterpolator(sitk.sitkLinear)
    step *= target.unit
    method.SetOptimizerAsRegularStepGradientDescent(step, step / 100, 200, 0.8, gradientMagnitudeTolerance=1e-12)
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetInitialTransform(transform, inPlace=True)
    # A scan that is nothing like the target makes the optimiser give up. Its poor fit then says so.
    with suppress(RuntimeError):
        method.Execute(fixed.image, moving.image)
        linear = np.reshape(transform.GetMatrix(), (3, 3))
        if plausible(linear):
            return scaling(scale) @ target.about_centre(linear, target.centre + transform.GetTranslation())
    return start
