"""Scans come back to the template and to the patient's first scan, and failures are caught."""

import nibabel
import numpy as np
import pandas as pd
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

import surlon
from data.made_up import blob, refusal, save_volume, study_of
from surlon.data.scans import alignment, template
from surlon.data.scans.sampling import Sampler
from surlon.data.scans.series import read_scan
from surlon.data.scans.volumes import Volume
from surlon.reports.contact_sheet import sheet_order
from surlon.study.scans import ScanSettings

MOVE = nibabel.affines.from_matvec(Rotation.from_euler("xyz", (9, -5, 7), degrees=True).as_matrix(), (6, -8, 5))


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


def test_sampling_a_few_points_matches_simpleitk():
    scan, shape = Sampler(Volume(blob() + 5, np.diag([2.0, 3, 4, 1]))), (30, 40, 50)
    np.testing.assert_allclose(scan.at(MOVE, np.indices(shape).reshape(3, -1)), scan.on(MOVE, shape).ravel(), atol=1e-3)


def test_a_known_move_of_the_template_comes_back_within_a_millimetre(brain):
    scan, settings = Sampler(moved(brain)), ScanSettings()
    assert alignment.place_as_it_lies("moved.nii", scan, settings) is None
    assert worst_error(alignment.place_first(scan, settings).box, MOVE @ template.MNI152_BOX) < 1


def test_a_clinical_scan_with_its_skull_and_a_known_move_of_it(real_data):
    first = Sampler(read_scan(str(real_data / "ms_longitudinal_t1" / "patient12" / "study1_T1W.nii.gz")))
    placement = alignment.place_first(first, ScanSettings())
    assert placement.fit > 0.6
    later = alignment.place_later(Sampler(moved(first.volume)), alignment.target_of(first, placement, ScanSettings()))
    assert worst_error(later.box, MOVE @ placement.box) < 1


def test_both_storage_orders_of_one_brain_give_the_same_array(real_data):
    files = [real_data / "formats" / name for name in ("mniLR.nii.gz", "mniRL.nii.gz")]
    np.testing.assert_array_equal(*surlon.read_records(study_of(image="scan"), table(*files)).scans)


def test_scans_in_the_templates_space_skip_registration(brain, tmp_path, monkeypatch):
    monkeypatch.delattr(alignment, "register")
    noisy = brain.values + np.random.default_rng(0).normal(0, 10, brain.values.shape).astype(np.float32)
    path = save_volume(tmp_path / "a.nii", noisy, brain.affine)
    assert surlon.read_records(study_of(image="scan"), table(path, path, ids=["a", "a"])).scans.shape == (2, 1, 64, 64)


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
    assert len(found.problems) == 1 and "noise.nii could not be registered" in found.problems[0]
    np.testing.assert_allclose(found.scans.arrays[1], found.scans.arrays[0], atol=0.03)
    assert sheet_order(found.scans, stored.scans.min_fit).tolist() == [2, 0, 1]


def test_another_template_takes_the_place_of_the_packed_one(tmp_path):
    first, second = (str(save_volume(tmp_path / f"{n}.nii", blob((24, n, 24)))) for n in (24, 28))
    study = study_of(image="scan", scans={"template": first})
    for other in (second, "mni152"):
        written = study_of(image="scan", scans={"template": other}).scans
        assert study.with_settings(scans={"template": other}).scans.model_dump() == written.model_dump()
    assert study.with_settings(scans={"align": False}).scans.template_image == study.scans.template_image


def test_a_missing_template_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr(template, "find_spec", lambda _: None)
    monkeypatch.setattr(template, "_target", template._target.__wrapped__)
    assert "pip install nilearn" in refusal(study_of(image="scan"), table(save_volume(tmp_path / "a.nii", blob())))
    named = save_volume(tmp_path / "sub-1_space-MNI152NLin2009cSym_T1w.nii", blob())
    assert len(surlon.read_records(study_of(image="scan"), table(named)).scans) == 1
