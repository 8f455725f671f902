"""What the headers of NIfTI, Analyze and MGZ say of left and right, and of units."""

import nibabel
import numpy as np
import pytest
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from data.made_up import blob
from surlon.data.scans.errors import ScanError
from surlon.data.scans.series import read_scan

AFFINE = from_matvec(np.diag([2.0, 1.5, 3]), [-11, -9.5, -20])
REGISTERED = from_matvec(1.1 * Rotation.from_euler("xz", (40, 100), degrees=True).as_matrix(), [5, 0, 9]) @ AFFINE


def nifti(path, sform=AFFINE, qform=AFFINE, codes=(2, 1), unit="mm", values=None, kind=nibabel.Nifti1Image):
    image = kind(blob() if values is None else values, None)
    image.set_sform(sform, codes[0])
    image.set_qform(qform, codes[1])
    image.header.set_xyzt_units(unit, "sec")
    nibabel.save(image, path)
    return read_scan(str(path))


def mirrored(affine, axis):
    return affine @ np.diag(1 - 2 * np.eye(4)[axis])


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize(
    ("name", "kind"), [("a.nii.gz", nibabel.Nifti1Image), ("a.nii", nibabel.Nifti2Image), ("a.img", nibabel.Nifti1Pair)]
)
def test_a_sform_that_mirrors_the_qform_is_refused(axis, name, kind, tmp_path):
    with pytest.raises(ScanError, match=f"{name} disagrees with itself on left and right"):
        nifti(tmp_path / name, mirrored(REGISTERED, axis), kind=kind)


def test_a_registered_sform_and_a_form_with_code_0_are_no_disagreement(tmp_path):
    path = tmp_path / "a.nii"
    np.testing.assert_array_equal(nifti(path, REGISTERED).affine, nifti(path, REGISTERED, codes=(2, 0)).affine)
    np.testing.assert_array_equal(nifti(path, mirrored(AFFINE, 0), codes=(0, 1)).values, blob())
    np.testing.assert_array_equal(nifti(path, mirrored(AFFINE, 0), codes=(2, 0)).values, blob()[::-1])
    assert not nifti(path, codes=(0, 0)).oriented


def test_one_slice_can_be_mirrored_only_in_its_plane(tmp_path):
    path, cut = tmp_path / "a.nii", blob()[..., 5:6]
    np.testing.assert_array_equal(nifti(path, mirrored(AFFINE, 2), values=cut), nifti(path, values=cut))
    with pytest.raises(ScanError, match="left and right"):
        nifti(path, mirrored(AFFINE, 0), values=cut)


@pytest.mark.parametrize(("unit", "size"), [("meter", 1e-3), ("micron", 1e3), ("meter", 1), ("micron", 1)])
def test_other_units_become_millimetres_unless_they_are_a_slip(unit, size, tmp_path):
    affine = np.diag([size, size, size, 1]) @ AFFINE
    np.testing.assert_allclose(nifti(tmp_path / "a.nii", affine, affine, unit=unit).affine, AFFINE, rtol=2e-7)


def test_analyze_in_centimetres(tmp_path):
    image = nibabel.AnalyzeImage(blob(), np.diag([-0.2, 0.15, 0.3, 1]))
    image.header["vox_units"] = b"cm"
    nibabel.save(image, tmp_path / "a.img")
    np.testing.assert_allclose(np.diag(read_scan(str(tmp_path / "a.img")).affine), (2, 1.5, 3, 1), rtol=2e-7)


# nibabel leaves an MGH file open.
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_mgh_without_its_flag_does_not_say_which_side_is_left(tmp_path):
    nibabel.save(nibabel.MGHImage(blob().astype(np.float32), AFFINE), path := tmp_path / "a.mgh")
    assert read_scan(str(path)).oriented
    path.write_bytes(path.read_bytes()[:28] + bytes(2) + path.read_bytes()[30:])
    assert not read_scan(str(path)).oriented
