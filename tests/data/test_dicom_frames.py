"""Enhanced multi-frame DICOM, and what else lies in a series' folder."""

import gzip
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.data import get_testdata_file
from scipy.spatial.transform import Rotation

from surlon.data.scans.errors import ScanError
from surlon.data.scans.series import read_scan
from surlon.data.scans.volumes import upright

STORED = np.random.default_rng(0).integers(0, 4000, (7, 6, 5)).astype("<u2")
ACROSS, DOWN, ONWARD = Rotation.from_euler("xyz", (70, 10, -15), degrees=True).as_matrix().T
ORIGIN, SERIES = np.array([-30.0, 12, 5]), uid.generate_uid(entropy_srcs=["a series"])
GRID = np.column_stack([0.8 * ACROSS, 1.1 * DOWN, 3 * ONWARD, ORIGIN])
SLOPES, INTERCEPTS = np.array([2, 0.37, 1, 1.5, 11, 0.01, 3]), np.array([-100, 0, 7.5, 0, -1024, 3, 0])


def dataset(**tags):
    item = pydicom.Dataset()
    item.update(tags)
    return item


def groups(at, slope=1, intercept=0, down=DOWN, aside=0):
    position = ORIGIN + 3 * at * ONWARD + aside * ACROSS
    return {
        "PlanePositionSequence": {"ImagePositionPatient": position.round(6).tolist()},
        "PlaneOrientationSequence": {"ImageOrientationPatient": np.round([*ACROSS, *down], 8).tolist()},
        "PixelMeasuresSequence": {"PixelSpacing": [1.1, 0.8], "SliceThickness": 2.5},
        "PixelValueTransformationSequence": {"RescaleSlope": float(slope), "RescaleIntercept": float(intercept)},
    }


def save(path, kind, pixels=None, compression=None, **tags):
    file = dataset(SOPClassUID=kind, SOPInstanceUID=uid.generate_uid(), SeriesInstanceUID=SERIES, **tags)
    file.file_meta = pydicom.FileMetaDataset(dataset(TransferSyntaxUID=uid.ExplicitVRLittleEndian))
    if pixels is not None:
        file.set_pixel_data(pixels, "MONOCHROME2", 16)
    if compression:
        file.compress(compression)
    file.save_as(path, enforce_file_format=True)
    return str(path)


def enhanced(path, order, frames=None, kind=uid.EnhancedMRImageStorage, shared=(), **options):
    frames = [{name: [dataset(**tags)] for name, tags in each.items()} for each in frames or map(groups, order)]
    return save(
        path,
        kind,
        STORED[list(order)],
        SharedFunctionalGroupsSequence=[dataset(**{name: frames[0][name] for name in shared})],
        PerFrameFunctionalGroupsSequence=[dataset(**{n: each[n] for n in each if n not in shared}) for each in frames],
        **options,
    )


def slices(folder, frames=None, kind=uid.MRImageStorage, **options):
    for at, each in enumerate(frames or map(groups, range(7))):
        save(folder / f"IM_{at:04}", kind, STORED[at], **options, **{k: v for g in each.values() for k, v in g.items()})
    return str(folder)


def assert_reads_as(path, values):
    expected = upright("", values.T, np.diag([-1, -1, 1, 1]) @ np.vstack([GRID, (0, 0, 0, 1)]))
    found = read_scan(str(path))
    np.testing.assert_allclose(found.values, expected.values, rtol=1e-6)
    np.testing.assert_allclose(found.affine, expected.affine, atol=1e-4)
    assert found.oriented


RESCALED = STORED * SLOPES[:, None, None] + INTERCEPTS[:, None, None]


@pytest.mark.parametrize("order", [range(7), range(6, -1, -1), (1, 3, 5, 0, 2, 4, 6), (0, 1, 2, 4, 3, 5, 6)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shared": ("PlaneOrientationSequence", "PixelMeasuresSequence"), "compression": uid.RLELossless},
        {"kind": uid.EnhancedCTImageStorage},
        {"kind": uid.EnhancedPETImageStorage},
        {"kind": uid.LegacyConvertedEnhancedMRImageStorage},
    ],
)
def test_each_frame_has_its_own_place_slope_and_intercept(order, options, tmp_path):
    frames = [groups(at, SLOPES[at], INTERCEPTS[at]) for at in order]
    assert_reads_as(enhanced(tmp_path / "a.dcm", order, frames, **options), RESCALED)


def test_a_slope_that_frames_share_is_applied_once(tmp_path):
    frames = [groups(at, 0.37, -5) for at in range(7)]
    path = enhanced(tmp_path / "a.dcm", range(7), frames, shared=("PixelValueTransformationSequence",))
    assert_reads_as(path, STORED * 0.37 - 5)


def test_frames_may_be_spread_over_files(tmp_path):
    for name, order in {"a": (5, 1, 3), "b": (0, 6, 2), "c": (4,)}.items():
        enhanced(tmp_path / name, order, [groups(at, SLOPES[at], INTERCEPTS[at]) for at in order])
    assert_reads_as(tmp_path, RESCALED)


@pytest.mark.parametrize("kind", [uid.MRImageStorage, uid.PositronEmissionTomographyImageStorage])
def test_each_slice_has_its_own_slope_and_intercept(kind, tmp_path):
    assert_reads_as(slices(tmp_path, map(groups, range(7), SLOPES, INTERCEPTS), kind), RESCALED)


@pytest.mark.parametrize(
    ("fourth", "words"),
    [
        (groups(2), "two images at one position .*(frame 3 of a.dcm and frame 4|IM_0002 and IM_0003)"),
        (groups(7), "missing slice.* 6 mm apart, and others 3 mm"),
        (groups(3, down=ONWARD), "different sizes or directions .*(frame 4|IM_0003)"),
        (groups(3, aside=9), "not in one stack: (frame 4 of a.dcm|IM_0003) lies 9 mm"),
    ],
)
@pytest.mark.parametrize("in_one_file", [True, False])
def test_frames_that_make_no_volume_are_refused(fourth, words, in_one_file, tmp_path):
    frames = [fourth if at == 3 else groups(at) for at in range(7)]
    with pytest.raises(ScanError, match=words):
        read_scan(enhanced(tmp_path / "a.dcm", range(7), frames) if in_one_file else slices(tmp_path, frames))


def test_two_echoes_and_a_frame_without_its_header_are_refused(tmp_path):
    with pytest.raises(ScanError, match="two images at one position"):
        read_scan(enhanced(tmp_path / "a.dcm", np.repeat(range(7), 2)))
    with pytest.raises(ScanError, match="lacks one ImagePositionPatient for each of its 7 frames"):
        read_scan(enhanced(tmp_path / "a.dcm", range(7), list(map(groups, range(6)))))


def test_slices_without_an_orientation_do_not_say_which_side_is_left(tmp_path):
    assert not read_scan(slices(tmp_path, [groups(at) | {"PlaneOrientationSequence": {}} for at in range(7)])).oriented


@pytest.mark.filterwarnings("ignore:The DICOM readers", "ignore:Unable to find Philips")
def test_a_philips_header_is_placed_as_by_nibabel(tmp_path):
    from nibabel.nicom.dicomwrappers import wrapper_from_data

    with gzip.open(Path(nibabel.__file__).parent / "nicom/tests/data/philips_mprage.dcm.gz") as packed:
        file = pydicom.dcmread(packed)
    file.Rows, file.Columns = 6, 5
    file.PixelData = np.random.default_rng(0).integers(0, 4000, (176, 6, 5)).astype("<u2").tobytes()
    file.save_as(tmp_path / "a.dcm")
    theirs, ours = wrapper_from_data(file), read_scan(str(tmp_path / "a.dcm"))
    slope = float(file.PerFrameFunctionalGroupsSequence[0].PixelValueTransformationSequence[0].RescaleSlope)
    expected = upright("", theirs.get_unscaled_data() * slope, np.diag([-1, -1, 1, 1]) @ theirs.affine)
    np.testing.assert_allclose(ours.values, expected.values, rtol=1e-6)
    np.testing.assert_allclose(ours.affine, expected.affine, atol=0.01)


def test_objects_without_pixels_are_passed_over(tmp_path):
    slices(tmp_path)
    save(tmp_path / "XX_0001", "1.3.46.670589.11.0.0.12.2")
    save(tmp_path / "PS_0002", uid.GrayscaleSoftcopyPresentationStateStorage)
    save(tmp_path / "IM_0099", uid.MRSpectroscopyStorage, Rows=1, Columns=1)
    for name in ("DICOMDIR", "test-SR.dcm"):
        shutil.copy(get_testdata_file(name, download=False), tmp_path)
    shutil.copy(tmp_path / "DICOMDIR", tmp_path / "DIRFILE")
    (tmp_path / "LOCKFILE").touch()
    assert_reads_as(tmp_path, STORED)
    with pytest.raises(ScanError, match="XX_0001 is DICOM without pixels"):
        read_scan(str(tmp_path / "XX_0001"))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("options", [{}, {"compression": uid.RLELossless}])
def test_a_last_slice_that_is_cut_anywhere_is_never_passed_over(options, tmp_path):
    slices(tmp_path, map(groups, range(3)), **options)
    whole = (last := tmp_path / "IM_0002").read_bytes()
    for length in range(0, len(whole) - 8, 7):
        last.write_bytes(whole[:length])
        with pytest.raises(ScanError, match="IM_0002 is cut short"):
            read_scan(str(tmp_path))


@pytest.mark.parametrize("fault", ["no intercept", "a shared slope too", "another class", "one orientation at the top"])
def test_a_file_that_bends_the_standard_loses_no_frames_values(fault, tmp_path):
    order, intercepts = [3, 0, 6, 1, 5, 2, 4], INTERCEPTS * (fault != "no intercept")
    kind = uid.MRImageStorage if fault == "another class" else uid.EnhancedMRImageStorage
    path = enhanced(tmp_path / "frames.dcm", order, [groups(at, SLOPES[at], intercepts[at]) for at in order], kind)
    file = pydicom.dcmread(path)
    for own in file.PerFrameFunctionalGroupsSequence:
        if fault == "no intercept":
            del own.PixelValueTransformationSequence[0].RescaleIntercept
        if fault == "one orientation at the top":
            file.ImageOrientationPatient = own.PlaneOrientationSequence[0].ImageOrientationPatient
            del own.PlaneOrientationSequence
    if fault == "a shared slope too":
        file.SharedFunctionalGroupsSequence[0].PixelValueTransformationSequence = [
            dataset(RescaleSlope=1, RescaleIntercept=0)
        ]
    file.save_as(path)
    assert_reads_as(path, STORED * SLOPES[:, None, None] + intercepts[:, None, None])


def test_fewer_pixels_than_frames_are_refused_and_never_filled_from_memory(tmp_path):
    file = pydicom.dcmread(path := enhanced(tmp_path / "frames.dcm", range(7)))
    file.PixelData = STORED[:5].tobytes()
    file.save_as(path)
    with pytest.raises(ScanError, match="fewer pixels than its header states"):
        read_scan(path)


def test_one_file_of_a_series_of_enhanced_slices_is_no_picture(tmp_path):
    paths = [enhanced(tmp_path / f"{at}.dcm", [at]) for at in range(3)]
    with pytest.raises(ScanError, match="one slice"):
        read_scan(paths[1])
