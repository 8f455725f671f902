"""Reading, preparing and caching scans."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import nibabel
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from data.made_up import blob, refusal, save_volume, study_of, write
from surlon import read_records
from surlon.data.scans import series
from surlon.data.scans.shaping import resize

AS_IT_LIES = {"align": False}

INTENSITY = {"method": "intensity"}


def visits(*paths):
    return pd.DataFrame({"id": "p1", "month": 6 * np.arange(len(paths)), "end": 50, "died": 1, "scan": paths})


def prepared(*paths, **scans):
    return np.array(read_records(study_of(image="scan", scans=INTENSITY | scans), visits(*paths)).scans)


def saved(path, values):
    np.save(path, values)
    return path


def picture(path, values):
    Image.fromarray(values).save(path)
    return path


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SURLON_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "scans"


@pytest.fixture
def opened(monkeypatch):
    paths, read = [], series.read_scan
    monkeypatch.setattr(series, "read_scan", lambda path: paths.append(path) or read(path))
    return paths


def test_plain_arrays_keep_their_values(tmp_path):
    values = np.random.default_rng(0).normal(-3, 5, (64, 64)).astype(np.float32)
    records = read_records(study_of(image="scan"), visits(None, saved(tmp_path / "a.npy", np.asfortranarray(values))))
    assert records.scan_index.tolist() == [-1, 0]
    np.testing.assert_array_equal(records.scans[0, 0], values)


@pytest.mark.parametrize("shape", [(200, 131), (20, 31)])
def test_resizing_matches_pillow(shape):
    values = np.random.default_rng(0).random(shape, np.float32)
    expected = Image.fromarray(values).resize((48, 64), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(resize(values, (64, 48)), expected, atol=1e-5)


def test_pictures_of_any_depth_agree(tmp_path):
    grey = np.add.outer(np.arange(64), 3 * np.arange(64)).astype(np.uint8)
    Image.fromarray(grey).save(tmp_path / "8.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "16.tif")
    Image.fromarray(grey).convert("RGB").save(tmp_path / "rgb.JPG", quality=100)
    for scan in prepared(*(tmp_path / name for name in ("8.png", "16.tif", "rgb.JPG"))):
        np.testing.assert_allclose(scan[0], grey / 255, atol=0.005)


def test_patterns_contrasts_and_slices(tmp_path):
    for contrast, seed in (("t1", 0), ("t2", 1)):
        save_volume(tmp_path / "007" / f"x_{contrast}.nii", blob(seed=seed))
    table = write(tmp_path / "t.csv", "id,month,end,died\n007,0,9,1\n")
    study = study_of(
        image=["{id}/*_t1.nii", "{id}/x_t2.nii"], scans=INTENSITY | AS_IT_LIES | {"slices": [0.3, 0.5, 0.7]}
    )
    scans = read_records(study, table).scans
    assert scans.shape == (1, study.scan_channels, 64, 64) == (1, 6, 64, 64)
    np.testing.assert_array_equal(scans[0, 4], prepared(tmp_path / "007" / "x_t2.nii", **AS_IT_LIES)[0, 0])


def test_every_way_of_storing_a_volume_gives_one_array(tmp_path):
    image = nibabel.load(save_volume(tmp_path / "ras.nii", blob()))
    turned = image.as_reoriented([[2, -1], [0, -1], [1, 1]])
    nibabel.save(turned, tmp_path / "turned.nii.gz")
    nibabel.save(nibabel.MGHImage(turned.get_fdata(dtype="f4"), turned.affine), tmp_path / "turned.mgz")
    nibabel.save(nibabel.Spm2AnalyzeImage(turned.get_fdata(), turned.affine), tmp_path / "turned.img")
    save_volume(tmp_path / "gain.nii", 37 * blob()[..., None] + 500)
    paths = [tmp_path / name for name in ("ras.nii", "turned.nii.gz", "turned.mgz", "turned.hdr", "gain.nii")]
    for settings in ({}, {"volume": True}):
        first, *others = prepared(*paths, **AS_IT_LIES, **settings)
        for other in others:
            np.testing.assert_allclose(other, first, atol=1e-4)
    # The lump is brighter on the patient's right, which is the end of the first axis.
    assert first[0, 24:].sum() > 1.2 * first[0, :24].sum()


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    return path


def with_header(path, **fields):
    header = nibabel.Nifti1Header(save_volume(path, blob()).read_bytes()[:348])
    for name, value in fields.items():
        header[name] = value
    path.write_bytes(header.binaryblock + path.read_bytes()[348:])
    return path


def with_wrong_checksum(path):
    content = save_volume(path, blob()).read_bytes()
    path.write_bytes(content[:-8] + bytes(4) + content[-4:])
    return path


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda d: d / "gone.nii", "does not exist"),
        (lambda d: cut_short(save_volume(d / "a.nii.gz", blob())), "cut short"),
        (lambda d: cut_short(save_volume(d / "a.nii", blob())), "cut short"),
        (lambda d: cut_short(saved(d / "a.npy", blob()[0])), "cut short"),
        (lambda d: with_wrong_checksum(d / "a.nii.gz"), "damaged"),
        (lambda d: d / "gone.npy", "does not exist"),
        (lambda d: write(d / "a.npy", "text"), "not a scan"),
        (lambda d: write(d / "a.png", "text"), "not a scan"),
        (lambda d: write(d / "a.mgz", ""), "not a scan"),
        (lambda d: write(d / "a.doc", "text"), "no known format"),
        (lambda d: save_volume(d / "a.nii", np.where(blob() < 1, np.nan, blob())), "NaN"),
        (lambda d: saved(d / "a.npy", np.ones((8, 8))), "constant"),
        (lambda d: saved(d / "a.npy", np.array([[None, 1]] * 2)), "real numbers"),
        (lambda d: save_volume(d / "a.nii", np.stack([blob()] * 2, -1)), "fourth axis"),
        (lambda d: with_header(d / "a.nii", dim=[3, 30_000, 30_000, 30_000, 1, 1, 1, 1]), "limit"),
        (lambda d: with_header(d / "a.nii", sform_code=0), "which side is left"),
        (lambda d: save_volume(d / "a.nii", blob(), np.eye(4)), "not in the template's space"),
    ],
)
def test_a_bad_scan_is_named_with_its_patient_and_visit(make, words, tmp_path):
    path = make(tmp_path)
    message = refusal(study_of(image="scan", scans=AS_IT_LIES), visits(None, path))
    assert f"row 1 (patient p1, month 6): {path} " in message and words in message


def test_later_scans_are_never_opened_for_prediction(tmp_path):
    table = visits(saved(tmp_path / "a.npy", blob()[5]), tmp_path / "gone.npy")
    assert len(read_records(study_of(image="scan"), table, outcomes=False, until=3).scans) == 1


def test_a_small_array_is_not_copied_to_the_cache(tmp_path, cache):
    prepared(saved(tmp_path / "small.npy", blob()[5]))
    assert not list(cache.iterdir())
    prepared(saved(tmp_path / "large.npy", blob((60, 60, 60))))
    assert len(list(cache.iterdir())) == 1


def test_files_that_share_a_header_keep_their_own_voxels(tmp_path):
    for name, stored in (("a.nii", blob()), ("b.nii.gz", -blob()), ("c.nii", blob()), ("d.nii", 3 * blob())):
        image = nibabel.Nifti1Image(stored, np.eye(4), dtype="int16" if name > "c" else "float32")
        image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"moves the voxels along"))
        nibabel.save(image, tmp_path / name)
        np.testing.assert_allclose(series.read_scan(str(tmp_path / name)).values, stored, atol=0.01)
    nibabel.save(nibabel.Nifti2Image(blob(), np.eye(4)), tmp_path / "two.nii")
    np.testing.assert_array_equal(series.read_scan(str(tmp_path / "two.nii")).values, blob())


@pytest.mark.parametrize(("header", "voxels"), [("a.hdr", "a.img"), ("A.HDR", "A.IMG")])
def test_the_cache_notices_the_other_file_of_a_pair(header, voxels, tmp_path):
    nibabel.save(nibabel.Nifti1Pair(blob()[5:6], np.eye(4)), tmp_path / header)
    first = prepared(tmp_path / header)
    (-np.fromfile(tmp_path / voxels, np.float32)).tofile(tmp_path / "new")
    (tmp_path / "new").replace(tmp_path / voxels)
    np.testing.assert_array_equal(prepared(tmp_path / header), -first)


def test_the_cache_notices_files_settings_and_damage(tmp_path, cache, opened):
    path = picture(tmp_path / "a.tif", blob()[5])
    first = prepared(path)
    np.testing.assert_array_equal(prepared(path), first)
    assert len(opened) == 1
    assert {stat.S_IMODE(each.stat().st_mode) for each in (cache, *cache.iterdir())} == {0o700, 0o600}
    cut_short(next(cache.iterdir()))
    np.testing.assert_array_equal(prepared(path), first)
    assert prepared(path, normalise="all").max() <= 1.5 < first.max()
    before = path.stat()
    picture(tmp_path / "b.tif", -blob()[5]).replace(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(prepared(path), -first)


def test_a_stopped_run_resumes_and_runs_can_overlap(tmp_path, opened):
    paths = [picture(tmp_path / f"{n}.tif", blob(seed=n)[5]) for n in range(20)]
    refusal(study_of(image="scan", scans=INTENSITY | {"max_failed": 0}), visits(*paths[:10], tmp_path / "gone.npy"))
    opened.clear()
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: prepared(*paths, size=(64, 64)), range(3)))
    assert set(opened) == set(map(str, paths[10:]))
    for result in results:
        np.testing.assert_array_equal(result[:, 0], [resize(blob(seed=n)[5], (64, 64)) for n in range(20)])


def test_the_cache_keeps_to_its_limit(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("SURLON_CACHE_GB", str(50_000 / 2**30))
    assert prepared(*(picture(tmp_path / f"{n}.tif", blob(seed=n)[5]) for n in range(10))).any(axis=(1, 2, 3)).all()
    assert 0 < sum(entry.stat().st_size for entry in cache.iterdir()) <= 50_000


def test_a_file_named_twice_is_noted_and_paths_can_be_recoded(tmp_path):
    path = saved(tmp_path / "a.npy", blob()[5])
    records = read_records(study_of(image="scan", recode={"scan": {"no scan": ""}}), visits(path, "No scan", path))
    assert records.scan_index.tolist() == [0, -1, 1]
    assert "row 2 (patient p1, month 12) has the same scan as the data frame, row 0" in records.notes[0]
