"""Files that an earlier release wrote still open, and still mean the same. write.py made them."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from pydantic import Field, create_model

import surlon
from surlon.core.errors import UserError
from surlon.core.settings import read_toml
from surlon.data.cohort.flow import GROUPS, CohortFlow
from surlon.data.cohort.roles import Selection
from surlon.privacy.accounting import epsilon_of
from surlon.privacy.release import Gaussian
from surlon.protocol.codes import Code
from surlon.protocol.fixed_point import encode
from surlon.protocol.messages import Greeting, Header, Request, Terms
from surlon.protocol.roster import EnrolmentRequest, roster_hash
from surlon.questions.follow_up import CountCohort, LifeTable
from surlon.study.hashing import settings_digest, stored_study, study_hash
from surlon.study.schema import Study
from surlon.study.training import TrainingSettings
from surlon_client import approve, site_status, withdraw
from surlon_client.data import data_hash, reading_of
from surlon_client.folder import SiteFolder
from surlon_client.gate import Gate
from surlon_client.hospital import Hospital
from surlon_client.ledger import Ledger
from surlon_client.metrics import SiteMetrics
from surlon_client.snapshot import read_snapshot
from surlon_client.store import Store
from surlon_server.stored_checkpoint import StoredCheckpoint
from surlon_sim.comparison.store import open_store

STORED = Path(__file__).parent / "stored"
EXPECTED = json.loads((STORED / "expected.json").read_text())
TERMS = Terms(**EXPECTED["terms"])
LIFE_TABLE = LifeTable(selection=Selection(role="train"))


@pytest.fixture
def stored(tmp_path):
    """A copy, because opening a database writes beside it."""
    return shutil.copytree(STORED, tmp_path / "stored")


@pytest.fixture
def site(stored):
    return SiteFolder.existing(stored / "site")


@pytest.fixture
def study(stored):
    return surlon.load_study(stored / "study.toml")


def reply_to(site, request):
    hospital = Hospital(site, SiteMetrics())
    try:
        return Gate(hospital).handle(request.fields())
    finally:
        hospital.shut_down()


def greet(site, study):
    header = Header(terms=TERMS.replace(study=study_hash(study)), kind="greet")
    return reply_to(site, Request(header, settings_digest(study)))


def ask_life_table(site, terms=TERMS, number=1):
    header = Header(terms=terms, kind="question", question="LifeTable", number=number, settled=number)
    return reply_to(site, Request(header, *LIFE_TABLE.pack()))


def charges(site):
    with closing(Ledger(site.ledger)) as ledger:
        return [(each.study, each.name, each.epsilon, each.delta, each.answered) for each in ledger.charges()]


def holds(now, then):
    """Whether every value of the JSON `then` is still in `now`, which may have more keys."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


def test_the_files_are_small_and_name_no_folder_of_the_machine_that_wrote_them():
    contents = [path.read_bytes() for path in STORED.rglob("*") if path.is_file()]
    assert sum(map(len, contents)) < 200_000
    assert not any(name in content for content in contents for name in (b"/tmp/", b"tests/formats"))


def test_the_model_predicts_the_stored_numbers(stored, study, tmp_path):
    model = surlon.load_model(stored / "model")

    def predicted(model):
        frame = surlon.predict(model, study.data.path, landmark=6, horizons=[12, 24])
        return frame[["risk_score", "survival"]].head(12).to_numpy(float)

    np.testing.assert_allclose(predicted(model), EXPECTED["predictions"], atol=1e-6)
    for without in ({"network": None}, {"linear": 0 * model.predictor.linear}):
        part = model.replace(predictor=model.predictor.replace(**without))
        assert np.abs(predicted(part) - EXPECTED["predictions"]).max() > 1e-4
    model.save(tmp_path / "again")
    np.testing.assert_array_equal(predicted(surlon.load_model(tmp_path / "again")), predicted(model))
    now, then = (json.loads((folder / "model.json").read_text()) for folder in (tmp_path / "again", stored / "model"))
    assert (now["format_version"], then["format_version"]) == (2, 1)
    assert holds(now["study"], then["study"])


def test_the_privacy_statement_adds_up_to_its_epsilon():
    statement = json.loads((STORED / "privacy.json").read_text())
    assert (statement["format_version"], statement["epsilon"], statement["delta"]) == (1, 8, 1e-5)
    releases = [Gaussian(**release) for release in statement["releases"]]
    for role in ("train", "test"):
        assert 7.9 < epsilon_of([each for each in releases if role in each.roles], 1e-5, 0.01) <= 8


def test_the_keys_the_request_and_the_federation_keep_their_fingerprints(site):
    request, federation = EnrolmentRequest.read(site.request_file), site.federation()
    assert site.member().fingerprint == request.site.fingerprint == EXPECTED["site_fingerprint"]
    assert federation.fingerprint == EXPECTED["federation_fingerprint"]
    assert roster_hash(federation.sites) == TERMS.roster


def test_the_approval_still_fits_its_study_file_and_its_data(site, study):
    """If this fails after a default has changed, every site has to approve again and private studies pay twice."""
    with closing(Store(site.database)) as store:
        (approval,) = store.approvals()
    assert approval.study == study_hash(study) == TERMS.study
    assert settings_digest(stored_study(approval.settings, approval.study)) == settings_digest(study)
    assert approval.sites == ("east", "north", "west")
    assert approval.data == data_hash(reading_of(study, site.settings().data[approval.data_set]).checked())


def test_the_snapshot_holds_the_table_and_the_scans(site, study):
    table = reading_of(study, site.settings().data["main"]).checked()
    records = read_snapshot(site.snapshot(TERMS.study), data_hash(table))
    assert (len(records) + len(records.left_out), len(records.scans)) == (64, 6)
    assert len(records.left_out) > 0
    np.testing.assert_array_equal(records.numeric, table.numeric)
    np.testing.assert_array_equal(records.scans[5, 0], np.load(STORED / "data" / "2-6.npy"))


def test_a_number_that_was_answered_is_not_masked_again(site):
    assert ask_life_table(site).code is Code.MASK_USED
    assert ask_life_table(site, number=2).code is Code.OK
    assert charges(site) == [(TERMS.study, "stored", 8, 1e-5, 2)]


def test_an_upgraded_step_goes_to_one_question_only(site, study):
    with closing(Ledger(site.ledger)) as ledger, closing(Store(site.database)) as store:
        terms = study, store.approvals()[0].data, site.settings().policy
        first = ledger.once(*terms, CountCohort(), pytest.fail)
        np.testing.assert_array_equal(ledger.once(*terms, CountCohort(), pytest.fail), first)
        with closing(sqlite3.connect(site.ledger)) as database, database:
            stored = dict(database.execute("SELECT stage, question FROM answers"))
    assert stored["cohort flow"] == CountCohort().digest() != stored["life table"]
    assert first.shape == CountCohort().shape(study) and first[:, :GROUPS].all() and not first[:, GROUPS:].any()


def test_the_ledger_repeats_its_noise_and_charges_nothing_more(site, study):
    def noisy_answers():
        with closing(sqlite3.connect(site.ledger)) as database:
            return dict(database.execute("SELECT stage, noisy FROM answers"))

    before = noisy_answers()
    site.database.unlink()
    approve(site.path, study, lambda _: True)
    sent = []
    with patch(
        "surlon.protocol.fixed_point.encode", lambda values, *rest: sent.append(values) or encode(values, *rest)
    ):
        assert ask_life_table(site).code is Code.OK
    assert sent[0].tobytes() == before["life table"]
    assert noisy_answers() == before
    assert charges(site) == [(TERMS.study, "stored", 8, 1e-5, 2)]


def test_the_audit_chain_is_whole_and_goes_on(site):
    entries = [json.loads(line) for line in site.audit.path.read_text().splitlines()]
    assert [entry.get("question") or entry.get("kind") or entry["event"] for entry in entries] == [
        "joined",
        "approved",
        "greet",
        "PrivateCohort",
        "PrivateLifeTable",
    ]
    ask_life_table(site, number=2)
    assert "8 entries, hash chain intact" in site_status(site.path)
    its_own = dict.fromkeys(("version", "time", "previous", "question", "number", "request_sha256", "reply_sha256"))
    assert holds(
        json.loads(site.audit.path.read_text().splitlines()[-1]) | its_own,
        entries[-1] | its_own,
    )


def test_the_checkpoint_resumes_after_its_last_step(stored):
    with closing(StoredCheckpoint(stored / "checkpoint.sqlite")) as checkpoint:
        flow = checkpoint.remember("cohort flow", CohortFlow, pytest.fail)
    assert flow.landmarks == (6,)
    assert flow.counts[0, -2:].tolist() == EXPECTED["in_the_cohort"]


def test_a_resumed_run_is_told_the_first_number_that_the_site_has_not_answered(site, study):
    greeting = greet(site, study)
    assert Greeting.unpack(greeting.description, greeting.blob).unused == 2


def test_a_comparison_finds_its_finished_cell(stored):
    with open_store(stored / "compared") as store:
        cell, text = store.find(EXPECTED["cell"]), (store.folder / f"{EXPECTED['cell']}.json").read_text()
    assert holds(cell.model_dump(mode="json"), json.loads(text))
    c_indices = {each.value for each in cell.estimates if each.metric == "harrell_c"} - {None}
    assert c_indices
    assert c_indices <= set(EXPECTED["c_indices"])


def in_a_later_release(monkeypatch, stored, **training_keys):
    """The stored study file, as a release with these keys in [training] would read it."""
    training = create_model("Training", __base__=TrainingSettings, **training_keys)
    later = create_model("Later", __base__=Study, training=(training, Field(default_factory=training)))
    for module in ("study.hashing", "questions.allocation"):
        monkeypatch.setattr(f"surlon.{module}.Study", later)
    return later.model_validate(read_toml(stored / "study.toml"))


def test_a_new_key_costs_neither_the_approval_nor_the_budget(monkeypatch, stored, site, study):
    later = in_a_later_release(monkeypatch, stored, warm_up=(int, 7))
    greeting = greet(site, later)
    assert Greeting.unpack(greeting.description, greeting.blob).epsilon_left == 2
    assert greet(site, study).code is Code.VERSION
    withdraw(site.path, later)
    approve(site.path, later, lambda _: True)
    assert ask_life_table(site, TERMS.replace(study=study_hash(later), run="2" * 32)).code is Code.OK
    assert charges(site) == [(TERMS.study, "stored", 8, 1e-5, 2)]


def test_a_changed_default_is_not_taken_for_the_approved_study(monkeypatch, stored, site):
    later = in_a_later_release(monkeypatch, stored, patience=(int, 31))
    assert greet(site, later).code is ask_life_table(site).code is Code.NOT_APPROVED
    with pytest.raises(UserError, match="already spent its budget"):
        approve(site.path, later, lambda _: True)
    assert charges(site) == [(TERMS.study, "stored", 8, 1e-5, 2)]


def test_an_earlier_approval_keeps_its_registration(site, study):
    with closing(Store(site.database)) as store:
        assert store.approvals()[0].as_it_was_read(study).scans.registration == "single"
        approve(site.path, study, lambda _: True)
        assert store.approvals()[0].as_it_was_read(study).scans.registration == "multistart"
