import pytest

import surlon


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
