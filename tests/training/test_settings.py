import pytest

import surlon
from surlon_sim import Variant
from surlon_sim.partitions import partition
from training import small


def study(**tables):
    settings = {"data": {"preset": "adnimerge-cn-mci"}, "prediction": {"landmarks": [12], "horizons": [12]}}
    return surlon.load_study(settings | tables)


@pytest.mark.parametrize(
    ("table", "first", "change"),
    [
        ("model", {"kind": "cox", "width": 8}, {"kind": "surlonformer"}),
        ("model", {"kind": "cnn-lstm"}, {"kind": "cox"}),
        ("model", {"preset": "paper", "smoothness": 3}, {"preset": None}),
        ("model", {"preset": "paper"}, {"kind": "promise"}),
        ("data", {"preset": "adnimerge-cn-mci", "numeric": ["AGE"]}, {"preset": "adnimerge-mci-ad"}),
        ("scans", {"volume": True}, {"volume": False}),
    ],
)
def test_changing_a_kind_or_preset_is_like_writing_it_from_the_start(table, first, change):
    changed = study(**{table: first}).with_settings(**{table: change})
    assert changed.model_dump() == study(**{table: first | change}).model_dump()


def test_a_variant_switches_as_the_study_does():
    volumes = study(scans={"volume": True})
    assert Variant("flat", {"scans": {"volume": False}}).applied_to(volumes).scans == study().scans


@pytest.mark.parametrize(
    "tables",
    [
        {"evaluation": {"test_fraction": 0.25, "folds": 3}},
        {"evaluation": {"test_fraction": 0}, "data": {"preset": "adnimerge-cn-mci", "split": "part"}},
    ],
)
def test_a_test_fraction_that_would_do_nothing_is_refused(tables):
    with pytest.raises(surlon.UserError, match=r"test_fraction and .* Keep one"):
        study(**tables)


def sites_of(settings):
    frame = small.table(30).assign(hospital="north")
    return list(partition(surlon.read_records(settings, frame), settings))


@pytest.mark.parametrize("keys", [{"sites": 4}, {"partition": "risk"}])
def test_simulated_sites_beside_a_site_column_are_refused_or_take_its_place(keys):
    with_column = small.study(data={"site": "hospital"})
    written = with_column.model_dump(exclude_unset=True) | {"simulation": keys}
    with pytest.raises(surlon.UserError, match="Keep one"):
        surlon.load_study(written)
    assert len(sites_of(surlon.load_study(written | {"data": written["data"] | {"site": ""}}))) == 4
    assert len(sites_of(with_column.with_settings(simulation=keys))) == 4
    assert len(sites_of(Variant("split", {"simulation": keys}).applied_to(with_column))) == 4


def test_keys_that_travel_as_json_are_not_taken_for_the_users():
    def travelled(settings):
        return surlon.Study.model_validate_json(settings.model_dump_json())

    changed = travelled(small.study()).with_settings(data={"site": "hospital"}, evaluation={"folds": 3})
    assert travelled(changed) == changed
    assert sites_of(travelled(changed)) == ["north"]


@pytest.mark.parametrize("kind", ["fpca-cox", "lofpca-cox"])
def test_a_model_of_scans_is_refused_without_them(kind):
    with pytest.raises(surlon.UserError, match="works on scans, and the study has none"):
        study(model={"kind": kind})
