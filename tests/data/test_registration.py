"""Scans come back to the template and to the patient's first scan, and failures are caught."""

from concurrent.futures import ThreadPoolExecutor

import nibabel
import numpy as np
import pandas as pd
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

import surlon
from data.made_up import blob, save_volume, study_of
from surlon.data.scans import alignment, template
from surlon.data.scans.local_correlation import Blocks, LocalCorrelation, _interpolate
from surlon.data.scans.sampling import Sampler, scaling
from surlon.data.scans.series import read_scan
from surlon.data.scans.target import smoothed
from surlon.data.scans.volumes import Volume
from surlon.reports.contact_sheet import sheet_order
from surlon.study.scans import ScanSettings

MOVE = nibabel.affines.from_matvec(Rotation.from_euler("xyz", (9, -5, 7), degrees=True).as_matrix(), (6, -8, 5))
SINGLE = ScanSettings(registration="single")


def moved(volume):
    """The head turned and shifted inside the same grid, by another library's interpolation."""
    to_source = np.linalg.inv(MOVE @ volume.affine) @ volume.affine
    return Volume(ndimage.affine_transform(volume.values, to_source, order=1), volume.affine)


def worst_error(found, true):
    """In millimetres, over the brain."""
    target = template.template_target(ScanSettings())
    brain = target.region.volume
    points = nibabel.affines.apply_affine(np.linalg.inv(target.box) @ brain.affine, np.argwhere(brain.values)[::20])
    return np.linalg.norm(nibabel.affines.apply_affine(found - true, points), axis=1).max()


def table(*paths, ids=None):
    ids = range(len(paths)) if ids is None else ids
    return pd.DataFrame({"id": ids, "month": range(len(paths)), "end": 50, "died": 1, "scan": paths})


@pytest.fixture(scope="module")
def brain():
    return template.template_target(ScanSettings()).sampler.volume


@pytest.fixture(scope="module")
def head(brain):
    """The template at 3 mm inside a dark skull and a bright scalp, on a thick neck that leans back."""
    grid, shape = scaling(3, (-105, -150, -210)), (70, 90, 110)
    values = Sampler(brain).on(grid, shape) / brain.values.max()
    outside = ndimage.distance_transform_edt(~ndimage.binary_fill_holes(values > 0.2), 3)
    x, y, z = nibabel.affines.apply_affine(grid, np.indices(shape).T).T
    neck = (np.hypot(x, y - z / 3) < 75) & (z < -50) & (outside > 7)
    return Volume((values + 0.7 * neck + 1.0 * (~neck & (outside > 7) & (outside < 14))).astype(np.float32), grid)


def test_sampling_a_few_points_matches_simpleitk():
    scan, shape = Sampler(Volume(blob() + 5, np.diag([2.0, 3, 4, 1]))), (30, 40, 50)
    np.testing.assert_allclose(scan.at(MOVE, np.indices(shape).reshape(3, -1)), scan.on(MOVE, shape).ravel(), atol=1e-3)


def test_a_known_move_of_the_template_comes_back_within_a_millimetre(brain):
    scan, settings = Sampler(moved(brain)), ScanSettings()
    assert alignment.place_as_it_lies("moved.nii", scan, settings) is None
    assert worst_error(alignment.place_first(scan, settings).box, MOVE @ template.MNI152_BOX) < 1


def test_interpolation_matches_scipy_within_and_beyond_the_volume():
    voxels = np.random.default_rng(0).uniform(-3, 16, (3, 500)).astype(np.float32)
    expected = ndimage.map_coordinates(blob(), voxels, order=1, mode="nearest")
    np.testing.assert_allclose(_interpolate(blob(), voxels)[0], expected, atol=1e-3)


def test_the_derivative_of_local_correlation_matches_finite_differences(brain):
    blocks = Blocks.of(template.template_target(ScanSettings()), spacing=4, width=6, edge=4)
    score = LocalCorrelation(blocks, smoothed(Sampler(brain), 6), len(blocks.block))
    steps = np.eye(16)[:12].reshape(12, 4, 4) * [1e-4, 1e-4, 1e-4, 1e-2]
    differences = [(score(MOVE + step)[0] - score(MOVE - step)[0]) / 2 for step in steps]
    np.testing.assert_allclose(np.tensordot(steps, score(MOVE)[1], 2), differences, rtol=0.02, atol=2e-7)


def test_a_small_head_on_a_thick_neck_is_found_where_a_single_start_misses_it(head):
    move = MOVE @ scaling(0.82)
    scan = Sampler(Volume(head.values, move @ head.affine))
    found, missed = (alignment.place_first(scan, settings) for settings in (ScanSettings(), SINGLE))
    assert worst_error(found.box, move @ template.MNI152_BOX) < 1
    assert worst_error(missed.box, move @ template.MNI152_BOX) > 10


@pytest.mark.parametrize("degrees", [(45, 0, 0), (-30, 25, -25)])
def test_a_turned_and_shaded_head_far_from_the_origin_is_found(head, degrees):
    move = nibabel.affines.from_matvec(Rotation.from_euler("xyz", degrees, degrees=True).as_matrix(), (200, -150, 300))
    shading = np.linspace(0.5, 1.5, head.values.shape[1], dtype=np.float32)[:, None]
    found = alignment.place_first(Sampler(Volume(head.values * shading, move @ head.affine)), ScanSettings())
    assert worst_error(found.box, move @ template.MNI152_BOX) < 1


def test_the_edge_of_a_cut_field_of_view_is_not_taken_for_the_brains(head):
    cut = Volume(head.values[..., 60:92], MOVE @ head.affine @ scaling(1, (0, 0, 60)))
    assert worst_error(alignment.place_first(Sampler(cut), ScanSettings()).box, MOVE @ template.MNI152_BOX) < 1


def test_a_later_scan_of_the_opposite_contrast_comes_back_rigidly(head):
    settings, move = ScanSettings(), scaling(1, (60, 60, -60)) @ MOVE
    first = alignment.target_of(Sampler(head), alignment.Placement(template.MNI152_BOX), settings)
    later = alignment.place_later(Sampler(Volume(2 - head.values, move @ head.affine)), first, settings)
    assert worst_error(later.box, move @ template.MNI152_BOX) < 1
    np.testing.assert_allclose(np.linalg.svd(later.box[:3, :3] / np.diag(template.MNI152_BOX)[:3])[1], 1)


def test_registration_repeats_exactly_in_threads_side_by_side(head):
    with ThreadPoolExecutor(2) as pool:
        one, other = pool.map(lambda _: alignment.place_first(Sampler(head), ScanSettings()), range(2))
    assert one.to_bytes() == other.to_bytes()


@pytest.mark.parametrize("factor", [0.001, 10])
def test_a_header_with_voxel_sizes_in_the_wrong_unit_fails(head, factor):
    scan = Sampler(Volume(head.values, scaling(factor) @ head.affine))
    assert alignment.place_first(scan, ScanSettings()).fit < ScanSettings().min_fit


def test_a_neck_without_a_head_fails(head):
    assert alignment.place_first(Sampler(Volume(head.values[..., :40], head.affine)), ScanSettings()).fit < 0.55


def test_single_places_a_scan_where_release_0_1_0_did(brain):
    released = [
        [157.91105806, -25.64460396, -10.61328638, -53.21178988],
        [19.36287231, 187.57840428, -26.4309869, -115.26693422],
        [13.9307026, 29.93013975, 157.0009858, -90.0232798],
    ]
    np.testing.assert_allclose(alignment.place_first(Sampler(moved(brain)), SINGLE).box[:3], released, 0, 1e-6)


def test_the_cache_keeps_the_two_methods_apart(brain, tmp_path, monkeypatch):
    shifts = {"multistart": scaling(1, 2), "single": scaling(1, -2)}
    for name, shift in shifts.items():
        monkeypatch.setitem(alignment._REGISTER, name, lambda *_, rigid, shift=shift: MOVE @ shift)
    visits = table(save_volume(tmp_path / "a.nii", brain.values, MOVE @ brain.affine))
    one, other = (surlon.read_records(study_of(image="scan", scans={"registration": name}), visits) for name in shifts)
    assert not np.array_equal(one.scans, other.scans)


@pytest.mark.parametrize("name", ["IXI259", "IXI327", "IXI328", "IXI443", "IXI482", "IXI577"])
def test_real_heads_that_a_single_start_misses_land_on_the_templates_brain(real_data, brain, name):
    scan, labels = (read_scan(str(*(real_data / "ixi" / kind).glob(f"{name}-*"))) for kind in ("t1", "labels"))
    placement = alignment.place_first(Sampler(scan), ScanSettings())
    grid = placement.box @ np.linalg.inv(template.MNI152_BOX) @ brain.affine
    theirs = Sampler(Volume(np.float32(labels.values > 1), labels.affine)).on(grid, brain.values.shape) > 0.5
    own = brain.values > brain.values.max() / 4
    assert placement.fit > 0.6 and 2 * (own & theirs).sum() / (own.sum() + theirs.sum()) > 0.9


def test_a_clinical_scan_with_its_skull_and_a_known_move_of_it(real_data):
    first = Sampler(read_scan(str(real_data / "ms_longitudinal_t1" / "patient12" / "study1_T1W.nii.gz")))
    placement = alignment.place_first(first, ScanSettings())
    assert placement.fit > 0.6
    target = alignment.target_of(first, placement, ScanSettings())
    later = alignment.place_later(Sampler(moved(first.volume)), target, ScanSettings())
    assert worst_error(later.box, MOVE @ placement.box) < 1


def test_both_storage_orders_of_one_brain_give_the_same_array(real_data):
    files = [real_data / "formats" / name for name in ("mniLR.nii.gz", "mniRL.nii.gz")]
    np.testing.assert_array_equal(*surlon.read_records(study_of(image="scan"), table(*files)).scans)


def test_scans_in_the_templates_space_skip_registration(brain, tmp_path, monkeypatch):
    monkeypatch.delattr(alignment, "_REGISTER")
    noisy = brain.values + np.random.default_rng(0).normal(0, 10, brain.values.shape).astype(np.float32)
    path = save_volume(tmp_path / "a.nii", noisy, brain.affine)
    study = study_of(image="scan", scans={"method": "brain"})
    assert surlon.read_records(study, table(path, path, ids=["a", "a"])).scans.shape == (2, 1, 64, 64)


def test_a_studys_own_template_travels_with_it_and_failures_come_first(tmp_path):
    lump = read_scan(str(save_volume(tmp_path / "own.nii", blob((24, 28, 24)))))
    study = study_of(image="scan", scans={"template": str(tmp_path / "own.nii")})
    (tmp_path / "own.nii").unlink()
    stored = surlon.Study.model_validate_json(study.model_dump_json())
    files = [
        save_volume(tmp_path / "same.nii", lump.values),
        save_volume(tmp_path / "moved.nii", lump.values, MOVE @ lump.affine),
        save_volume(tmp_path / "noise.nii", np.random.default_rng(0).random((24, 28, 24), np.float32)),
    ]
    found = surlon.check(stored.with_settings(prediction={"landmarks": [6]}), table(*files, ids=["a", "a", "b"]))
    assert not found.problems and "noise.nii could not be registered" in found.notes[0]
    np.testing.assert_allclose(found.scans.arrays[1], found.scans.arrays[0], atol=0.03)
    assert sheet_order(found.quality).tolist() == [2, 0, 1]


def test_another_template_takes_the_place_of_the_packed_one(tmp_path):
    first, second = (str(save_volume(tmp_path / f"{n}.nii", blob((24, n, 24)))) for n in (24, 28))
    study = study_of(image="scan", scans={"template": first})
    for other in (second, "mni152"):
        written = study_of(image="scan", scans={"template": other}).scans
        changed = surlon.load_study(study.with_settings(scans={"template": other}))
        assert changed.scans.model_dump() == written.model_dump()
    assert study.with_settings(scans={"align": False}).scans.template_image == study.scans.template_image
