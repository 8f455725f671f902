"""Models of every kind, and unfinished runs, as format 1 stored them."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import surlon
from formats.studies import STUDIES, study_of, write_cohort
from surlon.questions.local_training import LocalNetworkUpdate
from surlon_server.run import run_study
from surlon_server.stored_checkpoint import StoredCheckpoint
from surlon_sim import simulate
from surlon_sim.in_process import federate

KINDS = Path(__file__).parent / "kinds"
EXPECTED = json.loads((KINDS / "expected.json").read_text())


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("cohort"))


def first_rows(model, table):
    return model.predict(table)[["risk_score", "survival"]].head(6).to_numpy(float)


@pytest.mark.parametrize("name", STUDIES)
def test_the_model_predicts_as_it_did_and_again_once_saved(name, table, tmp_path):
    model = surlon.load_model(KINDS / name)
    np.testing.assert_allclose(first_rows(model, table), EXPECTED[name], atol=1e-6, rtol=0)
    model.save(tmp_path)
    np.testing.assert_array_equal(first_rows(surlon.load_model(tmp_path), table), first_rows(model, table))


def resumed(name, table, tmp_path, **settings):
    """The finished run, and the questions that finishing it took."""
    study, asked = surlon.load_study(study_of(name, table)).with_settings(**settings), []

    def job(federation, _):
        ask = federation.ask
        federation.ask = lambda question: asked.append(question) or ask(question)
        with closing(StoredCheckpoint(shutil.copy(KINDS / name / "checkpoint.sqlite", tmp_path))) as stored:
            return run_study(study, federation, stored, None)

    return federate(study, {"site": surlon.read_records(study)}, job), asked


def assert_same_direction(*runs):
    """The linear score's size is weighed against the network."""
    weights = (run.model.predictor.linear for run in runs)
    np.testing.assert_allclose(*(each / np.linalg.norm(each) for each in weights), atol=1e-6)


def names(questions):
    return [type(question).__name__ for question in questions]


def test_an_exact_run_normalises_again_and_its_network_goes_on_from_its_weights(table, tmp_path):
    run, asked = resumed("fedavg", table, tmp_path, model={"summaries": False})
    assert "CountCohort" not in names(asked) and {"InputSums", "LocalLinearUpdate"} <= set(names(asked))
    with closing(
        sqlite3.connect(KINDS.joinpath("fedavg/checkpoint.sqlite").as_uri() + "?immutable=1", uri=True)
    ) as old:
        arrays = old.execute("SELECT arrays FROM steps WHERE key LIKE '%: network%'").fetchone()[0]
    untrained, kept, *_ = (each.members.weights[0] for each in asked if isinstance(each, LocalNetworkUpdate))
    assert not np.array_equal(kept, untrained)
    assert any(np.array_equal(kept, stored) for stored in safetensors.numpy.load(arrays).values())
    fresh = simulate(run.model.study, data=table)
    assert_same_direction(run, fresh)


def test_a_private_run_goes_on_from_its_last_step(table, tmp_path):
    _, asked = resumed("private", table, tmp_path)
    assert [(type(each).__name__, each.step) for each in asked] == [
        *[("NetworkGradient", 2), ("NetworkGradient", 3), ("HazardResiduals", 1), ("HazardResiduals", 2)],
        *[("ScoreSpread", 0), ("HorizonTables", 0)],
    ]


def test_a_run_that_screened_its_scans_validates_again_and_trains_todays_vision_encoder(table, tmp_path):
    run, asked = resumed("screened", table, tmp_path)
    assert "CountCohort" not in names(asked)
    assert names(asked).count("ScoreTestSums") == 1 + 5
    fresh = simulate(study_of("screened", table))
    assert_same_direction(run, fresh)
    kept, anew = ([loss for _, loss, _ in each.summary.curves[0].points] for each in (run, fresh))
    assert len(kept) > 1 and kept == pytest.approx(anew)


def test_a_stored_model_keeps_its_registration_and_can_be_tested_under_its_study_file(table):
    assert surlon.load_model(KINDS / "screened").study.scans.registration == "single"
    study = surlon.load_study(study_of("screened", table))
    assert study.scans.registration == "multistart"
    assert simulate(study, evaluate=KINDS / "screened").summary.study.scans.registration == "single"


@pytest.mark.parametrize("name", ["screened", "fedavg"])
def test_a_stored_network_is_tested_and_recalibrated_at_sites_whose_study_has_todays_inputs(name, table):
    study = surlon.load_study(study_of(name, table)).with_settings(simulation={"sites": 2})
    run = simulate(study, evaluate=KINDS / name, recalibrate=True)
    assert len(run.summary.site_figures) == 2
    np.testing.assert_allclose(first_rows(run.model, table)[:, 0], np.array(EXPECTED[name])[:, 0], atol=1e-6)
