"""DICOM series against dcm2niix, and the ways in which a folder can be wrong."""

import random
import shutil

import numpy as np
import pytest
import SimpleITK as sitk

from data.made_up import blob, write
from surlon.data.scans.errors import ScanError
from surlon.data.scans.series import read_scan


def test_a_real_series_equals_dcm2niix_however_its_files_are_named(real_data, tmp_path):
    folder = real_data / "dicom_t1" / "HFS_3_t1_fl2d_sag"
    files = sorted(folder.iterdir())
    random.Random(0).shuffle(files)
    for number, file in enumerate(files):
        shutil.copyfile(file, tmp_path / f"IM{number}")
    expected = read_scan(str(real_data / "dicom_t1" / "HFS_t1_dcm2niix.nii.gz"))
    for volume in (read_scan(str(folder)), read_scan(str(tmp_path))):
        np.testing.assert_array_equal(volume.values, expected.values)
        np.testing.assert_allclose(volume.affine, expected.affine, atol=1e-3)
    (tmp_path / "IM3").write_bytes((tmp_path / "IM3").read_bytes()[:-1000])
    with pytest.raises(ScanError, match="IM3 is cut short"):
        read_scan(str(tmp_path))


def write_slice(path, pixels, height, series="1.2.3"):
    image = sitk.GetImageFromArray(pixels.astype(np.int16))
    tags = {"0008|0060": "MR", "0020|000e": series, "0020|0032": f"0\\0\\{height}", "0020|0037": "1\\0\\0\\0\\1\\0"}
    for key, value in tags.items():
        image.SetMetaData(key, value)
    writer = sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    writer.SetFileName(str(path))
    writer.Execute(image)


@pytest.fixture
def folder(tmp_path):
    for number, pixels in enumerate(blob()):
        write_slice(tmp_path / f"{number}.dcm", pixels, 3 * number)
    write(tmp_path / "notes.txt", "not an image")
    return tmp_path


def test_slices_are_stacked_by_position(folder):
    volume = read_scan(str(folder))
    np.testing.assert_array_equal(volume.values, blob().astype(np.int16).T[::-1, ::-1])
    assert volume.affine[2, 2] == 3


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda d: (d / "5.dcm").unlink(), "missing slice: 4.dcm and 6.dcm"),
        (lambda d: write_slice(d / "other.dcm", blob()[0], 99, "1.2.4"), "more than one series"),
        (lambda d: write_slice(d / "echo.dcm", blob()[0], 6), "two images at one position"),
        (lambda d: write_slice(d / "scout.dcm", blob()[0, :5], 36), "different sizes"),
        (lambda d: write(d / "11.dcm", ""), "11.dcm is cut short"),
        (lambda d: (d / "2.dcm").write_bytes((d / "2.dcm").read_bytes()[:-9]), "2.dcm is cut short"),
    ],
)
def test_a_wrong_folder_is_refused(spoil, words, folder):
    spoil(folder)
    with pytest.raises(ScanError, match=words):
        read_scan(str(folder))


def test_one_slice_does_not_pass_for_its_series(folder):
    with pytest.raises(ScanError, match="Name its folder"):
        read_scan(str(folder / "0.dcm"))
