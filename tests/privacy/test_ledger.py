import os
import re
import shutil
import signal
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from privacy.made_up import baseline_of, ordinary_patients, records_of, table, table_study
from privacy.one_of_each import questions
from surlon.core.errors import UserError
from surlon.data.cohort.roles import EVERYONE, Selection
from surlon.estimation.site_figures import FiguresRequest
from surlon.models.fitted import FittedModel
from surlon.protocol.codes import Code
from surlon.protocol.messages import Header, Request, Terms
from surlon.protocol.roster import roster_hash
from surlon.questions.allocation import budget_of
from surlon.questions.bounded import blank_predictor
from surlon.questions.follow_up import CountCohort, FollowUpReach, LifeTable
from surlon.questions.horizon_tables import ScoreSpread
from surlon.questions.plan import plan_of
from surlon.questions.residuals import HazardResiduals
from surlon.study.hashing import study_hash
from surlon_client.app import client_app
from surlon_client.approval import approve, withdraw
from surlon_client.data import data_hash
from surlon_client.epoch import epoch_of
from surlon_client.gate import Gate
from surlon_client.hospital import Hospital
from surlon_client.ledger import Ledger
from surlon_client.metrics import SiteMetrics
from surlon_client.settings import Policy
from surlon_client.snapshot import read_snapshot, write_snapshot
from surlon_client.status import site_status
from surlon_server.federation import Federation
from surlon_server.run import run_study
from surlon_sim.grid import InProcessGrid, partition_of
from surlon_sim.in_process import coordinate
from surlon_sim.loopback import LoopbackFederation, edit_toml

STUDY = table_study(privacy={"epsilon": 6})
TRAIN, TEST = Selection(role="train"), Selection(role="test")
FLOW = CountCohort(selection=EVERYONE)
BLANK = blank_predictor(STUDY)
RESIDUALS = HazardResiduals(selection=TRAIN, predictor=BLANK, log_hazard=plan_of(STUDY).blank_hazard().log_hazard)
MODEL = FittedModel(study=STUDY, predictor=BLANK, baseline=baseline_of(STUDY, RESIDUALS.log_hazard))


class Sites:
    """Real site folders behind real gates, in this process."""

    def __init__(self, root, names):
        self.tables = {name: root / f"{name}.csv" for name in names}
        for seed, path in enumerate(self.tables.values()):
            table(200, seed).to_csv(path, index=False)
        self.folders, self.hospitals, self.runs = LoopbackFederation(root, self.tables), [], 0
        self.north = self.folders.sites["north"]
        edit_toml(self.north.settings_file, policy={"require_secure_aggregation": False})
        self.folders.approve(STUDY)

    def start(self, name="north"):
        self.metrics = SiteMetrics()
        self.hospitals.append(Hospital(self.folders.sites[name], self.metrics))
        return Gate(self.hospitals[-1])

    def new_run(self, study=STUDY):
        self.runs += 1
        roster = roster_hash(self.folders.server.federation().sites)
        return Terms(study=study_hash(study), roster=roster, run=f"{self.runs:032}")

    def ask(self, question, study=STUDY, kind="question"):
        """In a new run, at a node that has just started."""
        epochs = tuple(filter(None, [epoch_of(self.north)]))
        header = Header(terms=self.new_run(study), kind=kind, question=type(question).__name__, epochs=epochs)
        return self.start().handle(Request(header, *question.pack()).fields())

    def run(self, study=STUDY):
        gates = [self.start(name) for name in self.tables]
        grid = InProcessGrid(client_app(lambda context: gates[partition_of(context)]), len(gates))
        terms, context = self.new_run(study), grid.server_context()
        return coordinate(
            study, terms, grid, context, lambda sites, checkpoint: run_study(study, sites, checkpoint, None)
        )

    def charges(self, name="north"):
        with closing(Ledger(self.folders.sites[name].ledger)) as ledger:
            return [(charge.epsilon, charge.answered) for charge in ledger.charges()]

    def close(self):
        for hospital in self.hospitals:
            hospital.shut_down()


@pytest.fixture
def site(tmp_path):
    with closing(Sites(tmp_path, ["north"])) as one:
        yield one


@pytest.fixture
def sites(tmp_path, monkeypatch):
    monkeypatch.setattr("surlon.reports.site.write_site_report", lambda *arguments: None)
    with closing(Sites(tmp_path, ["north", "east", "west"])) as three:
        yield three


def test_a_study_run_again_gets_the_same_answers_and_nothing_back(sites):
    first, second = sites.run(), sites.run()
    assert first.model.digest() == second.model.digest()
    assert len(list((sites.north.path / "results").iterdir())) == 1
    assert first.summary.evaluation == second.summary.evaluation
    assert second.summary.privacy.left == {"north": 4, "east": 4, "west": 4}
    assert sites.charges() == [(6, sum(release.answers for release in budget_of(STUDY).releases))]
    assert "Privacy budget left: ε = 4 of 10" in site_status(sites.north.path)
    assert sites.metrics.registry.get_sample_value("surlon_node_epsilon_left") == 4


@pytest.mark.parametrize(("policy", "code"), [({"max_epsilon": 5}, "budget"), ({"min_cell": 11}, "policy")])
def test_no_site_is_charged_for_a_study_that_another_must_refuse(sites, policy, code):
    edit_toml(sites.folders.sites["west"].settings_file, policy=policy)
    with pytest.raises(UserError, match=rf"\({code}\)"):
        sites.run()
    assert sites.charges("north") == sites.charges("west") == []


def test_studies_add_up_to_the_sites_cap(site):
    second, third = (STUDY.with_settings(name=name, privacy={"epsilon": 3}) for name in ("second", "third"))
    site.folders.approve(second), site.folders.approve(third)
    assert [site.ask(FLOW, study).code for study in (STUDY, second, third)] == [Code.OK, Code.OK, Code.BUDGET]
    assert site.charges() == [(6, 1), (3, 1)]
    with pytest.raises(UserError, match="max_epsilon is 10, of which 9 is spent, and the study needs 3 more"):
        site.folders.approve(third)
    with pytest.raises(UserError, match="max_delta"):
        site.folders.approve(STUDY.with_settings(privacy={"epsilon": 1, "delta": 1e-4}))


def test_each_step_of_the_plan_is_answered_once_whatever_the_run(site):
    first = site.ask(RESIDUALS)
    withdraw(site.north.path, STUDY)
    assert not site.north.snapshot(study_hash(STUDY)).exists()
    shown = []
    approve(site.north.path, STUDY, lambda text: not shown.append(text))
    assert "has been charged already" in shown[0]
    assert site.ask(RESIDUALS) == first
    other = RESIDUALS.replace(log_hazard=RESIDUALS.log_hazard + 1)
    assert [site.ask(other.replace(step=step)).code for step in range(3)] == [Code.BUDGET, Code.OK, Code.POLICY]
    assert site.charges() == [(6, 2)]


def test_a_step_that_fails_is_charged_and_only_the_same_question_may_follow(site, monkeypatch):
    """Otherwise questions that fail for some data would be a free and exact test of the data."""
    other = RESIDUALS.replace(log_hazard=RESIDUALS.log_hazard + 1)
    with monkeypatch.context() as patched:
        patched.setattr(HazardResiduals, "total", lambda *_: 1 / 0)
        assert site.ask(RESIDUALS).code is Code.SITE_ERROR
    assert site.charges() == [(6, 0)]
    assert [site.ask(question).code for question in (other, other.replace(step=1), FLOW)] == [Code.BUDGET] * 3
    assert [site.ask(question).code for question in (RESIDUALS, FLOW)] == [Code.OK] * 2


def as_format_1(ledger):
    with closing(sqlite3.connect(ledger)) as database:
        for column in ("first_method", "roster", "colluding_sites", "worst_epsilon"):
            database.execute(f"ALTER TABLE charges DROP COLUMN {column}")
        database.executescript("UPDATE answers SET question = 'hashed otherwise'; PRAGMA user_version = 1")


def test_upgrading_the_ledger_replays_its_answers_and_gives_an_unanswered_step_one_more_try(site, monkeypatch):
    first, failing = site.ask(FLOW), RESIDUALS.replace(log_hazard=RESIDUALS.log_hazard + 1)
    with monkeypatch.context() as patched:
        patched.setattr(HazardResiduals, "total", lambda *_: 1 / 0)
        assert site.ask(failing).code is Code.SITE_ERROR
    as_format_1(site.north.ledger)
    assert site.ask(FLOW) == first
    with monkeypatch.context() as patched:
        patched.setattr(HazardResiduals, "total", lambda *_: 1 / 0)
        assert site.ask(RESIDUALS).code is Code.SITE_ERROR
    assert site.ask(failing).code is Code.BUDGET
    assert site.ask(RESIDUALS).code is Code.OK
    assert site.charges() == [(6, 2)]


def test_a_study_from_format_1_is_run_again_by_the_method_that_its_answers_belong_to(sites, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(Federation, "first_method", lambda _: True)
        first = sites.run()
    for folder in sites.folders.sites.values():
        as_format_1(folder.ledger)
    assert sites.run().model.digest() == first.model.digest()


def test_a_setting_outside_the_hash_does_not_make_another_question(site):
    spread = ScoreSpread(selection=TEST, model=MODEL)
    first = site.ask(spread)
    assert first.code is Code.OK
    assert site.ask(spread.replace(model=MODEL.replace(study=STUDY.with_settings(simulation={"sites": 9})))) == first


def test_nothing_outside_the_plan_is_answered_or_charged(site):
    wide = BLANK.replace(scaling=BLANK.scaling.replace(table_gain=np.ones((150, 1, 2))))
    outside = [
        FollowUpReach(),
        CountCohort(selection=TRAIN),
        FLOW.replace(step=1),
        LifeTable(selection=TEST),
        LifeTable(selection=EVERYONE),
        LifeTable(selection=TRAIN.replace(batches=100)),
        LifeTable(selection=TRAIN.replace(fold=1)),
        RESIDUALS.replace(predictor=wide),
        RESIDUALS.replace(log_hazard=np.zeros(3)),
        ScoreSpread(selection=TRAIN, model=MODEL),
        ScoreSpread(selection=TEST, model=MODEL.replace(study=STUDY.with_settings(seed=1))),
        ScoreSpread(selection=TEST, model=MODEL.replace(predictor=wide)),
    ]
    assert [site.ask(question).code for question in outside] == [Code.POLICY] * len(outside)
    edit_toml(site.north.settings_file, policy={"share_metrics": True})
    figures = FiguresRequest(model=MODEL, test=TEST, training=TRAIN, edges=np.ones(1))
    assert site.ask(figures, kind="figures").code is Code.WITHHELD
    site.folders.approve(plain := STUDY.with_settings(privacy={"epsilon": None}))
    assert site.ask(LifeTable(selection=TRAIN), plain).code is Code.POLICY
    assert site.charges() == []


@pytest.mark.parametrize("strategy", ["exact", "fedavg"])
def test_an_exact_study_is_refused_every_bounded_question_but_the_cohort_flow(site, strategy):
    """There they would be neither clipped nor noised, and approval does not list them."""
    study = table_study(privacy={"epsilon": None}, training={"strategy": strategy}).with_settings(
        model={"kind": "surlonformer"}
    )
    site.folders.approve(study)
    for question in questions(study):
        question.check(study)
        assert site.ask(question, study).code is (Code.OK if question == FLOW else Code.POLICY), type(question).__name__
    assert site.charges() == []


def test_no_code_depends_on_the_data_after_approval(site):
    site.tables["north"].write_text("no longer a table")
    edit_toml(site.north.settings_file, policy={"min_patients": 1000})
    overflowing = RESIDUALS.replace(
        predictor=BLANK.replace(linear=np.full(2, 1e308)), log_hazard=RESIDUALS.log_hazard + 1e308
    )
    assert [site.ask(question).code for question in (FLOW, overflowing)] == [Code.OK, Code.OK]


def test_a_study_that_has_spent_cannot_be_approved_on_other_data(site):
    site.ask(FLOW)
    withdraw(site.north.path, STUDY)
    table(201).to_csv(site.tables["north"], index=False)
    with pytest.raises(UserError, match="already spent its budget, on other data"):
        site.folders.approve(STUDY)


def test_the_snapshot_holds_the_approved_records_and_no_ids(tmp_path):
    records = records_of(ordinary_patients(12)).take(np.array([7, 3, 5]))
    write_snapshot(records, tmp_path / "copy")
    assert read_snapshot(tmp_path / "copy", data_hash(records)).patients.tolist() == ["0", "1", "2"]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_site_killed_at_any_statement_never_has_an_answer_without_its_charge(tmp_path):
    def killed_at(moment, path, sent):
        """A child answers two questions, and is killed as SQLite begins its statement number `moment`."""
        if not (child := os.fork()):
            try:
                ledger, statements = Ledger(path, new=True), iter(range(moment, -1, -1))
                ledger._database.set_trace_callback(lambda _: next(statements) or os.kill(os.getpid(), signal.SIGKILL))
                for step in (0, 1):
                    ledger.once(STUDY, "data", Policy(), RESIDUALS.replace(step=step), lambda: RESIDUALS.log_hazard)
                    (sent / str(step)).touch()
            finally:
                os._exit(0)
        return os.WIFSIGNALED(os.waitpid(child, 0)[1])

    seen = set()
    for moment in range(100):
        (folder := tmp_path / str(moment)).mkdir()
        was_killed = killed_at(moment, folder / "ledger", folder)
        sent = [step for step in (0, 1) if (folder / str(step)).exists()]
        with closing(Ledger(folder / "ledger")) as ledger:
            charges = [(charge.epsilon, charge.answered) for charge in ledger.charges()]
            assert charges == [(6, len(sent))] or not (charges or sent)
            for step in (0, 1):
                again = ledger.once(
                    STUDY, "data", Policy(), RESIDUALS.replace(step=step), lambda: RESIDUALS.log_hazard + 1
                )
                assert again.any() == (step not in sent)
            assert ledger.spent(Policy()) == (6, 1e-5)
        seen.add(len(sent))
        if not was_killed:
            break
    assert seen == {0, 1, 2}


def test_a_copy_of_a_running_sites_folder_without_side_files_remembers_what_was_spent(site, tmp_path):
    site.ask(FLOW)
    copy = shutil.copytree(site.north.path, tmp_path / "copy", ignore=shutil.ignore_patterns("*.sqlite-*", "audit*"))
    with pytest.raises(UserError, match="of which 6 is spent"):
        approve(copy, STUDY.with_settings(name="second"), lambda _: True)


@pytest.mark.parametrize("answered", [0, 1], ids=["before the charge", "after the first answer"])
@pytest.mark.parametrize("first_release", [False, True], ids=["", "with the log of 0.1.0"])
def test_an_old_ledger_gives_back_no_budget_and_no_step(site, answered, first_release):
    gate, terms = site.start(), site.new_run()
    for number, question in enumerate((FLOW, RESIDUALS)):
        if number == answered:
            old = site.north.ledger.read_bytes()
        header = Header(terms=terms, kind="question", question=type(question).__name__, number=number)
        assert gate.handle(Request(header, *question.pack()).fields()).code is Code.OK
    site.close()
    site.north.ledger.write_bytes(old)
    if first_release:
        lines = site.north.audit.path.read_text().replace('"version": 2', '"version": 1').splitlines(keepends=True)
        site.north.audit.path.write_text("".join(line for line in lines if not re.search('"(charged|noised)"', line)))
    with pytest.raises(UserError, match="of which 6 is spent"):
        site.folders.approve(STUDY.with_settings(name="second"))
    assert site.ask(RESIDUALS).code is Code.BUDGET
    assert site.charges() == [(6, answered)]


def test_no_damaged_byte_in_the_audit_log_keeps_the_ledger_shut(site):
    site.ask(FLOW)
    whole = site.north.audit.path.read_bytes()
    for at in range(0, len(whole), 3):
        site.north.audit.path.write_bytes(whole[:at] + b"x" + whole[at + 1 :])
        assert site.charges()[0] == (6, 1)
