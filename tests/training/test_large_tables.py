"""Blocks and threads, which only large tables meet, change no result."""

import threading
import weakref
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import surlon
import surlon_sim
from surlon.core import blocks, threads
from surlon.data.cohort import ids
from surlon.data.cohort.reading import read_records
from surlon.data.cohort.roles import Selection
from surlon.features.design import Design, row_features
from surlon.features.workspace import Workspace
from surlon_sim import site_threads
from tests.training import small


def results(study, table):
    run = surlon_sim.simulate(study, data=table)
    return run.metrics, run.coefficients, run.table1, run.model.predict(table, landmark=8), run.summary.notes


@pytest.mark.parametrize("model", [{"splines": ["a"], "summaries": True}, {"baseline": "site"}])
def test_small_blocks_on_threads_give_the_results_of_one_block(monkeypatch, model):
    study = small.study(model={"kind": "cox", **model}, simulation={"sites": 2})
    table = small.table(500)
    *expected, notes = results(study, table)

    askers, ask, before = set(), Workspace.ask, torch.get_num_threads()
    monkeypatch.setattr(Workspace, "ask", lambda *both: askers.add(threading.current_thread()) or ask(*both))
    monkeypatch.setattr(blocks, "NUMBERS_IN_A_BLOCK", 1)
    monkeypatch.setattr(blocks, "FEWEST_ROWS", 37)
    monkeypatch.setattr(threads, "ROWS_WORTH_A_THREAD", 1)
    monkeypatch.setattr(site_threads, "ROWS_WORTH_A_THREAD", 1)
    torch.set_num_threads(2)
    try:
        *found, own_notes = results(study, table)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
    assert len(askers - {threading.main_thread()}) == 2 and own_notes == notes
    for frames in zip(found, expected, strict=True):
        pd.testing.assert_frame_equal(*frames, rtol=1e-6)


def test_the_design_without_changes_scores_as_the_whole_one():
    study = small.study(model={"summaries": False, "splines": ["a"]})
    site = Workspace(study, surlon.read_records(study, small.table(300).drop_duplicates("id")))
    scaling = small.scaling_of(study, site.records)
    (features,), whole = row_features(site, [scaling]), Design(study, scaling).of_rows(site)
    assert features.values.shape[1] == whole.shape[1] - 2 * len(scaling.table_mean)
    np.testing.assert_array_equal(features.take(np.arange(len(whole))), whole)
    weights = torch.randn(whole.shape[1], dtype=torch.float64)
    np.testing.assert_allclose(features.scores(weights), whole @ weights.numpy())


def test_problems_come_in_the_order_of_the_columns_on_any_number_of_threads(monkeypatch):
    table = pd.DataFrame({f"x{number}": ["1", f"bad{number}"] for number in range(30)})
    data = {"time": "t", "event": "e", "time_unit": "days", "numeric": list(table)}
    study, messages = {"data": data, "prediction": {"landmarks": [0], "horizons": [1]}}, []
    monkeypatch.setattr(threads, "ROWS_WORTH_A_THREAD", 1)
    for cores in (1, 4):
        monkeypatch.setattr(threads, "cores", lambda cores=cores: cores)
        with pytest.raises(surlon.UserError, match="bad29") as error:
            surlon.read_records(study, table.assign(t=[1, 2], e=[0, 1]))
        messages.append(str(error.value))
    assert messages[0] == messages[1]


@settings(max_examples=400)
@given(
    st.sampled_from(["", "P", "0-", "7."]),
    st.lists(st.text("0017aA-.", min_size=1, max_size=3), unique=True, max_size=4),
)
def test_the_quick_look_at_ids_misses_no_twins(prefix, endings):
    names = [prefix + ending for ending in endings]
    with patch.object(ids, "_cannot_be_twins", return_value=False):
        expected = ids.twins(names)
    assert ids.twins(names) == expected


def test_a_site_keeps_no_mask_for_a_batch_that_has_passed():
    study = small.study()
    site = Workspace(study, read_records(study, small.table()))
    batches = [Selection(role="train", batch=batch, batches=20) for batch in range(20)]
    masks = [weakref.ref(site.chosen(selection)) for selection in batches]
    assert sum(mask() is not None for mask in masks) == 1
    np.testing.assert_array_equal(sum(map(site.chosen, batches)), site.chosen(Selection(role="train")))
