"""The maps against masking pixels by hand and running the whole model."""

from dataclasses import replace

import numpy as np
import pytest

from explanation.small import SPOT, small_model, small_records, small_study
from surlon.explanation import masks, reuse
from surlon.explanation.case import Case
from surlon.explanation.occlusion import maskings, occlude
from surlon.explanation.regions import Regions
from surlon.explanation.typical import typical_scans, usual_course
from surlon.features.patches import Patching
from surlon.models.networks.vision import VisionEncoder
from surlon.study.kinds import BUILT_IN


def case_of(study, patient=1, at=18):
    records = small_records(study)
    return Case.of(small_model(study, records), records, patient, at)


def by_hand(case, name, where):
    history = case.history
    visits = [visit for visit, row in enumerate(history.scan_index) if row >= 0]
    scans = history.scans[history.scan_index]
    for visit, usual, typical in zip(visits, usual_course(case), typical_scans(case), strict=True):
        if name == "change":
            scans[visit][:, where] = (scans[visit] if visit == visits[0] else usual)[:, where]
        elif name in ("all_visits", f"visit_{visit + 1}"):
            scans[visit][:, where] = typical[:, where]
    index = np.where(history.scan_index >= 0, np.arange(len(scans)), -1)
    masked = replace(history, scans=scans, scan_index=index)
    return case.model.forecast(history, case.at).score[0] - case.model.forecast(masked, case.at).score[0]


def assert_as_by_hand(case, detail):
    found = occlude(case, detail)
    fills = np.stack([masking.fills for masking in found.maskings])
    whole = case.score - masks.scores_by_whole_model(case, fills, found.regions)
    np.testing.assert_allclose(found.by_region, whole, atol=1e-9)
    assert np.abs(found.by_region[0]).max() > 1e-3
    for name, values in found.effect.items():
        for region in (len(found.regions) // 3, len(found.regions) - 1):
            where = found.regions.labels == region
            np.testing.assert_allclose(values[where], by_hand(case, name, where), atol=1e-9, err_msg=name)
    return found


@pytest.fixture(scope="module")
def case():
    return case_of(small_study())


@pytest.mark.parametrize("kind", BUILT_IN)
def test_every_kind_gives_the_maps_of_masking_by_hand(kind):
    found = assert_as_by_hand(case_of(small_study(kind=kind)), detail=1)
    assert list(found.effect) == ["all_visits", "change", "visit_1", "visit_3", "visit_4"]


@pytest.mark.parametrize(
    "settings",
    [{"preset": "paper", "vision_layers": 2}, {"size": (9, 12, 5), "patches": 2}, {"image": ["scan", "other"]}],
    ids=["as published", "volumes", "two contrasts"],
)
def test_parts_of_patches_give_them_too(settings):
    assert_as_by_hand(case_of(small_study(**settings)), detail=2)


def test_a_fine_pattern_is_masked_with_its_patch():
    study = small_study()
    records = small_records(study)
    records.scans[..., 8:12, 0:4] += (records.numeric[:, 0, None, None, None] - 70) / 5 * np.array([1, -1, 1, -1])
    model = small_model(study, records)
    assert model.predictor.scaling.groups["patches"]["pattern"].any()
    assert_as_by_hand(Case.of(model, records, 1, 18), detail=2)


def test_small_chunks_change_nothing(case, monkeypatch):
    monkeypatch.setattr(reuse, "chunk_floats", lambda _: 100_000)
    monkeypatch.setattr(masks, "_PIXELS_AT_ONCE", 10_000)
    assert_as_by_hand(case, detail=3)


def test_one_scan_has_one_map(case):
    alone = Case.of(case.model, case.history, 0, at=6)
    assert list(assert_as_by_hand(alone, detail=1).effect) == ["all_visits"]


def test_a_first_visit_without_a_scan(case):
    late = replace(case.history, scan_index=np.array([-1, 5, 7, -1]))
    assert list(assert_as_by_hand(replace(case, history=late), detail=1).effect)[2:] == ["visit_2", "visit_3"]


def test_a_scan_is_encoded_again_only_if_a_mask_touches_it_or_the_first(case, monkeypatch):
    encoded, encode = [], VisionEncoder.encode
    monkeypatch.setattr(VisionEncoder, "encode", lambda *given: encoded.append(len(given[1])) or encode(*given))
    regions, fills = Regions.of(Patching.of(case.study), 1), {each.name: each.fills for each in maskings(case)}
    for name in ("visit_4", "visit_1"):
        reuse.scores_by_reuse(case, fills[name][None], regions)
    assert encoded == [3 + len(regions), 3 + 3 * len(regions)]


def test_the_map_finds_the_spot_and_says_which_way_it_points():
    study = small_study(kind="cox")
    records = small_records(study)
    model = small_model(study, records)
    brightness = records.scans[records.offsets[:-1], 0][:, *SPOT].mean((1, 2))
    for patient, sign in ((brightness.argmax(), 1), (brightness.argmin(), -1)):
        found = occlude(Case.of(model, records, patient, 18))
        effect, sensitivity = sign * found.effect["all_visits"], found.sensitivity["all_visits"]
        assert effect[SPOT].min() == np.abs(effect).max()
        assert sensitivity[SPOT].max() == sensitivity.max() < effect.max()
        assert sensitivity.sum() == pytest.approx(np.abs(effect).sum())


@pytest.mark.parametrize(("detail", "count"), [(1, 16), (2, 7 * 8), (100, 14 * 15)])
def test_the_table_of_regions_tiles_the_scan(case, detail, count):
    found, painted = occlude(case, detail), np.zeros((14, 15))
    for row in found.table.itertuples():
        painted[row.row_start : row.row_stop, row.column_start : row.column_stop] += row.change
    assert len(found.table) == count
    np.testing.assert_allclose(painted, found.effect["change"], atol=1e-9)
