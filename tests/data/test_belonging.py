"""Scans that do not belong: another form, part of a head, and another person."""

import shutil

import nibabel
import numpy as np
import pandas as pd
import pytest

import surlon
from data.made_up import blob, refusal, save_volume, study_of
from surlon import read_records


def table_of(*paths):
    return pd.DataFrame({"id": "p", "month": range(len(paths)), "end": 9, "died": 1, "scan": list(map(str, paths))})


def checked(paths, **scans):
    return surlon.check(study_of(image="scan", scans=scans), table_of(*paths))


@pytest.mark.parametrize(
    ("names", "stray", "words"),
    [
        ("whole flat", "flat", "it is one flat image"),
        ("flat whole", "flat", "it is one flat image"),
        ("flat flat whole", "whole", "it is a volume with a header"),
        ("slab whole whole", "slab", "7% as deep as it is long"),
        ("whole array whole", "array", "it is an array of three axes"),
    ],
)
def test_unlike_forms_stop_a_study(names, stray, words, tmp_path):
    lump = blob((24, 28, 24))
    cuts = {"whole": lump, "flat": lump[..., 12:13], "slab": lump[..., 11:13]}
    files = {name: save_volume(tmp_path / f"{name}.nii", values, np.eye(4)) for name, values in cuts.items()}
    np.save(files.setdefault("array", tmp_path / "array.npy"), lump)
    study = study_of(image="scan", scans={"template": "none", "align": stray == "array"})
    table = table_of(*map(files.get, names.split()))
    message = refusal(study, table)
    assert f"{files[stray]} is unlike the table's other scans" in message and words in message
    assert (surlon.check(study, table).scan_quality.verdict == "failed").sum() == 1


@pytest.fixture(scope="module")
def scans(real_data):
    """One person twice, and another twice."""
    return [real_data / f"ms_longitudinal_t1/patient{who}/study{n}_T1W.nii.gz" for who in ("01", "12") for n in (1, 2)]


@pytest.mark.parametrize(
    "settings",
    [{}, {"method": "brain"}, {"method": "intensity", "registration": "single"}, {"template": "none"}],
    ids=str,
)
def test_another_person_is_named_and_a_repeat_scan_passes(settings, scans):
    found = checked([scans[0], scans[2], scans[1]], **settings)
    quality = found.scan_quality
    assert quality.verdict.tolist() == ["ok", "failed", "ok"]
    assert quality.sameness[1] < 0.35 and quality.sameness[2] > 0.9
    assert f"{scans[2]} seems to be another person's head than the patient's first scan ({scans[0]})" in found.notes[0]
    assert not any("most likely" in note for note in found.notes)


def test_a_wrong_first_scan_is_pointed_out_and_later_scans_never_change_it(scans, tmp_path):
    found = checked([scans[0], scans[2], shutil.copy(scans[2], tmp_path)], method="brain", max_failed=1)
    assert any("month 0): none of the patient's 2 later scans matches" in note for note in found.notes)
    alone = read_records(found.study, table_of(scans[0]))
    assert found.records.scan_index.tolist() == [0, -1, -1]
    np.testing.assert_array_equal(found.records.scans[0], alone.scans[0])


def test_half_a_head_that_was_padded_with_zeros_is_cut_off(scans, tmp_path):
    image = nibabel.load(scans[0])
    values = image.get_fdata(dtype=np.float32)
    values[: round(0.4 * len(values))] = 0
    path = save_volume(tmp_path / "padded.nii", values, image.affine)
    assert "coverage" in checked([path], method="intensity", min_fit=0).problems[0]


def test_a_head_that_was_cut_at_a_slant_and_padded_is_cut_off(scans, tmp_path):
    image = nibabel.as_closest_canonical(nibabel.load(scans[0]))
    _, forward, up = np.indices(image.shape) / np.reshape(image.shape, (3, 1, 1, 1))
    path = save_volume(tmp_path / "slanted.nii", image.get_fdata() * (up + forward / 2 < 0.85), image.affine)
    quality = checked([scans[0], path], method="intensity", volume=True).scan_quality
    assert quality.coverage[1] < 0.85 < 0.95 < quality.coverage[0]


def test_without_a_template_a_later_scan_needs_what_the_first_one_holds(scans, tmp_path):
    image = nibabel.as_closest_canonical(nibabel.load(scans[0]))
    nibabel.save(image.slicer[:, :, image.shape[2] // 2 :], path := tmp_path / "top.nii")
    assert "is cut off" in checked([scans[0], path], template="none").problems[1]


def test_arrays_may_differ_in_their_number_of_slices(tmp_path):
    for slices in (5, 40):
        np.save(tmp_path / f"{slices}.npy", blob((24, 28, slices)))
    assert not checked(sorted(tmp_path.iterdir()), volume=True).problems
