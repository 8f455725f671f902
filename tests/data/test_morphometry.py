import nibabel
import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from scipy import ndimage

import surlon
from data.made_up import refusal, study_of
from surlon.data.scans.morphometry.atlas import GRID, atlas
from surlon.data.scans.morphometry.change import log_jacobian
from surlon.data.scans.morphometry.tissue import classify
from surlon.data.scans.sampling import Sampler, grid_in
from surlon.data.scans.template import MNI152_BOX
from surlon.data.scans.volumes import Volume
from surlon.study.hashing import study_hash
from surlon_sim.cohorts.heads import GRID as HEAD_GRID
from surlon_sim.cohorts.heads import made_up_head
from surlon_sim.cohorts.rescans import Head, Protocol, save_scan

SEEN = np.ones(GRID, bool)
X, Y, Z = np.indices(GRID, np.float32) / np.reshape(GRID, (3, 1, 1, 1)).astype(np.float32) - 0.5


@pytest.fixture(scope="module")
def labels():
    """0 for fluid, 1 for grey matter and 2 for white matter."""
    return atlas().priors.argmax(0)


def phantom(labels, means=(0.3, 0.85, 1.15), seed=0, noise=0.02):
    sharp = np.array(means, np.float32)[labels] * atlas().inside
    return ndimage.gaussian_filter(sharp, 0.5) + noise * np.random.default_rng(seed).standard_normal(GRID, np.float32)


def table(*paths, ids="a"):
    months = [0, 6, 0, 6][: len(paths)]
    return pd.DataFrame({"id": list(ids * len(paths))[: len(paths)], "month": months, "end": 50, "died": 1}).assign(
        scan=list(map(str, paths))
    )


@pytest.mark.parametrize("means", [(0.3, 0.85, 1.15), (2.0, 1.05, 0.75), (0.2, 1.15, 0.85)], ids=["T1", "T2", "FLAIR"])
def test_tissues_are_found_in_any_contrast_under_a_strong_bias_field(labels, means):
    shading = np.exp(0.5 * X - 0.8 * Y**2 + 0.3 * Z)
    found, deep = classify(phantom(labels, means) * shading, SEEN), ndimage.binary_erosion(atlas().inside, iterations=2)
    assert (found.densities.argmax(0) == labels)[deep].mean() > 0.8
    gain = found.corrected[deep] / phantom(labels, means)[deep]
    assert gain.std() / gain.mean() < shading[deep].std() / 3
    assert not found.densities[:, atlas().brain == 0].any()


def test_the_noise_that_is_reported_is_the_noise_that_was_added(labels):
    assert classify(phantom(labels, noise=0.046), SEEN).noise == pytest.approx(0.046 / 1.15, rel=0.15)


@pytest.fixture(scope="module")
def shrunk(labels):
    """A pair whose true log Jacobian SimpleITK gives, and what is measured."""
    loss = 0.08 * np.exp(-((X - 0.15) ** 2 + Y**2 + Z**2) / 2 / 0.14**2)
    moves = Head(Volume(loss, grid_in(MNI152_BOX, GRID))).displacement(loss)
    later = ndimage.map_coordinates(phantom(labels, noise=0), np.indices(GRID) + np.moveaxis(moves, -1, 0), order=1)
    field = sitk.GetImageFromArray(moves[..., ::-1].astype(np.float64), isVector=True)
    true = -np.log(sitk.GetArrayFromImage(sitk.DisplacementFieldJacobianDeterminant(field)))
    pair = phantom(labels), later + phantom(labels, (0, 0, 0), seed=1)
    return pair, true, log_jacobian(*pair, SEEN)


def test_a_known_shrinking_comes_back_in_place_and_in_size(shrunk):
    _, true, found = shrunk
    inside = atlas().inside
    assert np.corrcoef(ndimage.gaussian_filter(found, 3)[inside], true[inside])[0, 1] > 0.9
    assert found[inside & (true < -0.04)].mean() == pytest.approx(true[inside & (true < -0.04)].mean(), rel=0.25)


def test_swapping_the_scans_changes_only_the_sign(shrunk):
    pair, _, found = shrunk
    np.testing.assert_allclose(log_jacobian(*pair[::-1], SEEN), -found, atol=1e-4)


@pytest.mark.parametrize("protocol", [Protocol(contrast=1.25), Protocol(blur_mm=1), Protocol(noise=0.04)])
def test_shading_contrast_blur_noise_and_a_cut_field_of_view_are_no_change(protocol):
    random, seen = np.random.default_rng(0), Z < 0.35
    head = Sampler(Volume(made_up_head(random)[0].volume.values, HEAD_GRID)).on(grid_in(MNI152_BOX, GRID), GRID)
    later = ndimage.gaussian_filter(head, protocol.blur_mm / 2) ** protocol.contrast * np.exp(0.3 * X + 0.2 * Z)
    first, later = (
        np.hypot(
            scan + noise * random.standard_normal(GRID, np.float32), noise * random.standard_normal(GRID, np.float32)
        )
        for scan, noise in ((head, 0.02), (later, protocol.noise))
    )
    found = log_jacobian(first, later * seen, seen)
    assert abs(found[atlas().inside].mean()) < 0.003
    assert np.abs(ndimage.gaussian_filter(found, 4)).max() < 0.03


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    """A head; the same with its hippocampi 10% smaller; the first with another face; and a ball."""
    folder, random = tmp_path_factory.mktemp("heads"), np.random.default_rng(0)
    head, region = made_up_head(random)
    first = head.scan(None, Protocol(), random)
    face = first.values.copy()
    face[30:70, 95:, :22] = first.values.max() / 2
    ball = np.linalg.norm((np.indices(face.shape).T - (50, 58, 50)).T, axis=0) < 37
    volumes = {
        "first": first,
        "later": head.scan(head.displacement(0.1 * region), Protocol(contrast=0.9), random),
        "face": Volume(face, first.affine),
        "ball": Volume(500 * ball + random.uniform(0, 40, ball.shape), first.affine),
    }
    for name, volume in volumes.items():
        save_scan(volume, folder / f"{name}.nii")
    return {name: folder / f"{name}.nii" for name in volumes}


def test_a_head_gets_morphometry_by_default_and_its_hippocampi_shrink(scans):
    study = study_of(image="scan")
    records = surlon.read_records(study, table(scans["first"], scans["later"]))
    assert records.scan_method == "morphometry" and records.scans.shape == (2, 3, 32, 40, 32)
    assert study_hash(study.with_scans_found("morphometry")) == study_hash(study)
    first, later = ndimage.gaussian_filter(records.scans[:, 2], (0, 1, 1, 1))
    worst = nibabel.affines.apply_affine(grid_in(MNI152_BOX, later.shape), np.argwhere(later == later.min())[0])
    assert not first.any() and -0.13 < later.min() < -0.06
    assert np.linalg.norm([abs(worst[0]) - 27, (worst[1] + 22) / 2, worst[2] + 15]) < 12


@pytest.mark.parametrize("settings", [{}, {"plane": "sagittal"}, {"method": "brain", "volume": True}])
def test_no_face_reaches_a_model(scans, settings):
    def prepared(**more):
        visits = table(scans["first"], scans["face"]).assign(id=["a", "b"])
        return surlon.read_records(study_of(image="scan", scans=settings | more), visits).scans

    def front_and_low(arrays):
        return arrays[..., -4:, :4] if arrays.ndim == 5 else arrays[..., -8:, -8:]

    assert not front_and_low(prepared()).any()
    if settings:
        assert front_and_low(prepared(method="intensity"))[1].mean() > 0.1


def test_a_ball_is_no_head(scans):
    study = study_of(image="scan", scans={"min_fit": 0, "method": "morphometry"})
    assert "ball.nii shows no grey and white matter" in refusal(study, table(scans["ball"]))


def test_heads_without_tissue_contrast_keep_their_intensities_with_a_note(scans):
    records = surlon.read_records(study_of(image="scan", scans={"min_fit": 0}), table(scans["ball"]))
    assert records.scan_method == "brain" and "no grey and white matter" in records.notes[0]


def test_a_further_contrast_is_one_more_channel(scans):
    visits = table(scans["first"]).assign(other=str(scans["later"]))
    (channels,) = surlon.read_records(study_of(image=["scan", "other"]), visits).scans
    assert len(channels) == 4 and np.median(channels[3][channels[0] > 0.2]) == pytest.approx(0.5, abs=0.08)


def test_real_repeat_scans_pass_and_another_persons_does_not(real_data):
    own, other = (sorted((real_data / "ms_longitudinal_t1" / name).iterdir()) for name in ("patient01", "patient12"))
    visits = table(*own).iloc[[0, 1, 1]].assign(month=[0, 3, 6], scan=list(map(str, [*own, other[0]])))
    records = surlon.read_records(study_of(image="scan"), visits)
    assert records.scan_failed.tolist() == [False, False, True] and "another person's" in records.notes[0]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"method": "morphometry", "slices": [0.3]}, 'set method = "brain"'),
        ({"method": "brain", "template": "none"}, "Remove template"),
        ({"method": "pictures", "volume": True}, "pictures are flat"),
    ],
)
def test_keys_that_contradict_the_method_are_refused(settings, words):
    with pytest.raises(surlon.UserError, match=words):
        study_of(image="scan", scans=settings)


def test_one_wild_voxel_or_a_cut_field_of_view_changes_no_channel(scans, tmp_path):
    image = nibabel.load(scans["first"])
    wild = image.get_fdata(dtype=np.float32)
    wild[0, 0, 0] = -wild.max()
    nibabel.save(nibabel.Nifti1Image(wild, image.affine), tmp_path / "wild.nii")
    nibabel.save(image.slicer[:, :, :78], tmp_path / "cut.nii")
    visits = table(scans["first"]).iloc[[0, 0, 0]].assign(month=[0, 3, 6])
    visits["scan"] = [str(scans["first"]), str(tmp_path / "wild.nii"), str(tmp_path / "cut.nii")]
    found = surlon.check(study_of(image="scan"), visits)
    first, *later = found.records.scans
    assert 0.9 < found.scan_quality["coverage"][2] < 0.99
    for scan in later:
        assert np.abs(ndimage.uniform_filter(scan - first, (1, 4, 5, 4))).max() < 0.04
