"""Reading pictures, their statistics, and models on them."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import ndimage, stats

import surlon
from pictures.drawn import agreement, cohort, grainy, saved, study_of
from surlon.data.scans import pictures
from surlon.data.scans.descriptors import local_descriptors, prepare_picture
from surlon.data.scans.errors import ScanError
from surlon.data.scans.texture import describe, statistics
from surlon.features.design import Design
from surlon.study.scans import ScanSettings
from surlon_sim import simulate

SETTINGS = ScanSettings(method="pictures", size=(16, 16))
SMALL = {"size": [16, 16]}
COLOURED = grainy(shape=(37, 50))
GREY = COLOURED[..., 0]
NAMES = [each.name for each in statistics()]


def planes(picture):
    return (np.atleast_3d(picture).transpose(2, 0, 1) / 255).astype(np.float32)


def named(picture):
    return dict(zip(NAMES, describe(planes(picture))[0], strict=True))


def test_statistics_ignore_turns_and_flips():
    usual = describe(planes(COLOURED))
    for moved in (np.rot90(COLOURED), COLOURED[::-1], COLOURED[:, ::-1]):
        np.testing.assert_allclose(describe(planes(moved)), usual, atol=1e-3)
    assert len(set(NAMES)) == len(NAMES) and np.abs(usual).max() < 6


def test_statistics_against_scipy():
    found, lightness = named(COLOURED), COLOURED.mean(axis=2) / 255
    detail = lightness - ndimage.convolve(lightness, np.outer([1, 2, 1], [1, 2, 1]) / 16, mode="nearest")
    assert found["lightness percentile 90"] == pytest.approx(4 * (np.percentile(lightness, 90) - 0.5), abs=0.01)
    assert found["detail at 1 px"] == pytest.approx(np.log(30 * np.sqrt(np.mean(detail**2)) + 0.003), abs=1e-4)
    skewed = (255 * (GREY / 255) ** 3).astype(np.uint8)
    assert named(skewed)["lightness skewness"] == pytest.approx(np.arcsinh(stats.skew(skewed.ravel())), rel=0.04)

    def pattern(window):
        lighter = window[[0, 1, 2, 5, 8, 7, 6, 3]] > window[4]
        return lighter.sum() if (lighter != np.roll(lighter, 1)).sum() <= 2 else 9

    shares = np.bincount(ndimage.generic_filter(GREY, pattern, 3, mode="nearest").ravel()) / GREY.size
    patterns = [value for name, value in named(GREY).items() if name.endswith("neighbours at 1 px")]
    np.testing.assert_allclose(patterns, 10 * np.sqrt(shares) - 3, atol=1e-5)


def test_spots_are_told_by_shade_and_stripes_by_alignment():
    seeds = np.random.default_rng(0).random((64, 64)) < 0.01
    dark = named(230 - 1500 * ndimage.gaussian_filter(seeds.astype(float), 1.5))
    stripes = named(np.tile(128 + 60 * np.sin(np.arange(64)), (64, 1)))
    assert dark["dark spots at 1 px"] > dark["light spots at 1 px"] + 1 and dark["skewness at 1 px"] < -1
    assert stripes["overall alignment at 1 px"] > dark["overall alignment at 1 px"] + 2


def test_every_way_to_store_a_picture(tmp_path):
    picture, turned = Image.fromarray(COLOURED), Image.Exif()
    turned[0x0112] = 6
    palette, preview = picture.quantize(32), {"save_all": True, "append_images": [picture.reduce(4)]}
    hidden = np.dstack([COLOURED, 255 * (GREY > 100)]).astype(np.uint8)
    np.save(tmp_path / "array.npy", COLOURED / 255)
    for path, shown in (
        (saved(tmp_path / "palette.png", palette), np.asarray(palette.convert("RGB"))),
        (saved(tmp_path / "alpha.png", hidden), np.where(hidden[..., 3:], COLOURED, 255).astype(np.uint8)),
        (saved(tmp_path / "cmyk.tif", picture.convert("CMYK")), COLOURED),
        (saved(tmp_path / "exif.png", np.rot90(COLOURED), exif=turned), COLOURED),
        (saved(tmp_path / "preview.TIFF", picture, **preview), COLOURED),
        (saved(tmp_path / "deep.png", GREY.astype(np.uint16) * 257), GREY),
        (saved(tmp_path / "float.tif", (GREY / 255).astype(np.float32)), GREY),
        (saved(tmp_path / "bits.png", GREY > 128), ((GREY > 128) * 255).astype(np.uint8)),
        (str(tmp_path / "array.npy"), COLOURED),
    ):
        found, plain = (prepare_picture(each, SETTINGS) for each in (path, saved(tmp_path / "plain.png", shown)))
        np.testing.assert_allclose(found.channels, plain.channels, atol=1e-5, err_msg=path)
        np.testing.assert_allclose(found.descriptors, plain.descriptors, atol=1e-3, err_msg=path)


def test_grey_has_no_colour_and_values_of_any_range_are_stretched(tmp_path):
    grey = prepare_picture(saved(tmp_path / "grey.png", GREY), SETTINGS)
    assert (grey.channels[1:] == 0.5).all()
    assert (grey.quality.brightness, grey.quality.contrast) == pytest.approx((GREY.mean() / 255, GREY.std() / 255))
    one, other = (
        prepare_picture(saved(tmp_path / "raw.tif", GREY.astype(np.int32) * gain + 500), SETTINGS) for gain in (4, 90)
    )
    np.testing.assert_allclose(one.descriptors, other.descriptors, atol=1e-3)


def test_tiny_and_huge_pictures(tmp_path, monkeypatch):
    for shape in ((2, 2), (3, 40)):
        tiny = prepare_picture(saved(tmp_path / "tiny.png", grainy(shape=shape)), SETTINGS)
        assert tiny.channels.shape == (3, 16, 16) and np.isfinite(tiny.descriptors).all()
    monkeypatch.setattr(pictures, "MOST_PIXELS", GREY.size)
    huge = saved(tmp_path / "huge.png", COLOURED.repeat(3, 0).repeat(3, 1))
    np.testing.assert_allclose(prepare_picture(huge, SETTINGS).descriptors, describe(planes(COLOURED))[0], atol=1e-4)


def test_what_is_not_a_picture_is_named(tmp_path):
    (tmp_path / "text.png").write_text("no picture")
    np.save(tmp_path / "volume.npy", np.random.default_rng(0).random((8, 8, 8)))
    for path, cause in (
        (str(tmp_path / "text.png"), "damaged or not a scan"),
        (str(tmp_path / "volume.npy"), "is not a flat picture"),
        (saved(tmp_path / "pages.tif", GREY, save_all=True, append_images=[Image.fromarray(GREY)]), "several pages"),
        (saved(tmp_path / "pink.png", Image.new("RGB", (9, 9), "pink")), "is constant"),
        (saved(tmp_path / "line.png", GREY[:1]), "is not an image"),
        (saved(tmp_path / "nan.tif", np.where(GREY > 128, np.nan, 1).astype(np.float32)), "NaN"),
    ):
        with pytest.raises(ScanError, match=cause) as error:
            prepare_picture(path, SETTINGS)
        assert path in str(error.value)


def test_local_descriptors_say_where(tmp_path):
    picture = grainy(shape=(64, 64), grain=3)
    picture[:32, 32:] = grainy(shape=(32, 32), grain=0.3)
    path = saved(tmp_path / "corner.png", picture)
    assert local_descriptors(path, SETTINGS, 2)[:, NAMES.index("detail at 1 px")].argmax() == 1
    np.testing.assert_array_equal(local_descriptors(path, SETTINGS, 1)[0], prepare_picture(path, SETTINGS).descriptors)
    assert np.isfinite(local_descriptors(saved(path, picture[:2, :2]), SETTINGS, 3)).all()


@pytest.fixture(scope="module")
def grains(tmp_path_factory):
    return cohort(tmp_path_factory.mktemp("grains"), 120)


def test_the_default_learns_a_grain_that_shrinking_loses(grains):
    study = study_of(SMALL, model={"kind": "cox", "patches": 4})
    model = simulate(study, data=grains[:90]).model
    assert model.study.scans.prepared_as == "pictures" and agreement(model, grains[90:]) > 0.9


def test_the_default_learns_a_place_that_the_statistics_cannot_see(tmp_path):
    def draw(seed, risk):
        """One corner is as much lighter as the opposite one is darker, so a half turn reverses the risk."""
        picture = grainy(seed).astype(float)
        picture[:6, :6] += 25 * risk
        picture[-6:, -6:] -= 25 * risk
        return picture.clip(0, 255).astype(np.uint8)

    table = cohort(tmp_path, 120, draw)
    model = simulate(study_of(SMALL, model={"kind": "cox", "patches": 4}), data=table[:90]).model
    assert agreement(model, table[90:]) > 0.85


def test_views_of_descriptors_and_patches_against_the_whole(grains, tmp_path):
    brighter = saved(tmp_path / "brighter.png", np.asarray(Image.open(grains["picture"][0])) + np.uint8(10))
    visits = pd.DataFrame({"id": 1, "month": [0, 3, 6], "picture": [grains["picture"][0], "", brighter]})
    study = study_of(SMALL | {"method": "pictures"}, data={"visit_time": "month"}, model={})
    records, design = surlon.read_records(study, visits, outcomes=False), Design.blank(study)
    features = pd.DataFrame(design.matrix(records, np.arange(3)), columns=design.of_columns("name"))
    np.testing.assert_allclose(features["lightness mean change"], [0, 0, 4 * 10 / 255], atol=1e-5)
    assert features["lightness mean level"][1] == features["lightness mean level"][0] != 0
    assert features.filter(regex="^patch.*change").abs().max(axis=None) < 1e-4
    assert features.filter(regex="^patch.*mean level").abs().max(axis=None) > 0.1


@pytest.mark.parametrize("kind", ["surlonformer", "promise"])
def test_networks_stand_on_the_descriptors(grains, kind):
    study = study_of(SMALL, model={"kind": kind, "patches": 1}, training={"max_steps": 2})
    assert agreement(simulate(study, data=grains).model, grains) > 0.85


def test_the_draft_names_the_method(grains, tmp_path):
    grains.drop(columns="risk").to_csv(tmp_path / "visits.csv", index=False)
    assert 'method = "pictures"' in surlon.draft_study(tmp_path / "visits.csv").text


def test_a_study_without_an_encoder_loads_neither_library():
    code = (
        "import sys, surlon; surlon.load_study({'data': {'time': 't', 'event': 'e', 'time_unit': 'days', 'image': 'i'},"
        "'prediction': {'landmarks': [0], 'horizons': [1]}}); print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
