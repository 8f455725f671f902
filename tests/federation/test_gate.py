"""A real site's gate, asked directly."""

import hashlib
import json
import logging
from functools import reduce
from pathlib import Path

import numpy as np
import pytest

from federation import toy
from surlon.data.cohort.roles import Selection
from surlon.features.design import Design
from surlon.features.history import view_count
from surlon.features.moments import FeatureSums
from surlon.features.scaling import Scaling
from surlon.protocol import fixed_point
from surlon.protocol.codes import Code
from surlon.protocol.messages import MAX_BYTES, Header, Request, Terms
from surlon.protocol.roster import roster_hash
from surlon.study.hashing import study_hash
from surlon_client.approval import approve, withdraw
from surlon_client.gate import Gate
from surlon_client.hospital import Hospital
from surlon_client.membership import join
from surlon_client.metrics import SiteMetrics
from surlon_client.status import site_status
from surlon_server.enrolment import revoke
from surlon_sim.loopback import edit_toml

pytestmark = pytest.mark.usefixtures("toy_questions")
ONES = toy.Scaled(values=np.ones(2))


@pytest.fixture
def gate_of(folders):
    """Each call is a node that has just started."""
    hospitals = []

    def start(name):
        hospitals.append(Hospital(folders.sites[name], SiteMetrics()))
        return Gate(hospitals[-1])

    folders.approve(toy.study())
    yield start
    for hospital in hospitals:
        hospital.shut_down()


@pytest.fixture
def gate(gate_of):
    return gate_of("north")


@pytest.fixture
def ask(folders):
    roster = roster_hash(folders.server.federation().sites)

    def fields(question=ONES, *, study=None, roster=roster, run="a" * 32, kind="question", **header):
        terms = Terms(study=study_hash(study or toy.study()), roster=roster, run=run)
        header = Header(terms=terms, kind=kind, **{"question": type(question).__name__} | header)
        return Request(header, *question.pack()).fields()

    return fields


def summed(replies):
    words = reduce(fixed_point.add, (fixed_point.from_bytes(reply.blob, False) for reply in replies))
    return fixed_point.decode(words, len(replies))


def test_only_the_sum_of_all_sites_can_be_read(gate_of, ask):
    replies = [gate_of(name).handle(ask()) for name in ("north", "east", "west")]
    np.testing.assert_array_equal(summed(replies), [72, 72])
    for some in (replies[:1], replies[:2]):
        with pytest.raises(ValueError, match="did not cancel"):
            summed(some)


def test_asking_the_others_for_zero_does_not_uncover_one_site(gate_of, ask):
    nothing = ask(toy.Scaled(values=np.zeros(2)))
    with pytest.raises(ValueError, match="did not cancel"):
        summed([gate_of("north").handle(ask()), gate_of("east").handle(nothing), gate_of("west").handle(nothing)])


def test_each_number_and_each_run_has_its_own_mask(gate, ask):
    assert len({gate.handle(fields).blob for fields in (ask(), ask(number=1), ask(run="b" * 32))}) == 3


def test_a_repeated_question_gets_the_stored_answer_even_after_a_restart(gate_of, ask, monkeypatch):
    first = gate_of("north").handle(ask())
    monkeypatch.setattr(toy.Scaled, "compute", lambda self, site: np.array([1.0, 2.0]))
    assert gate_of("north").handle(ask()) == first
    assert gate_of("north").handle(ask(toy.Scaled(values=np.zeros(2)))).code is Code.MASK_USED


def test_settled_numbers_and_closed_runs_stay_closed(gate, ask):
    assert gate.handle(ask(number=0)).code is Code.OK
    assert gate.handle(ask(number=5, settled=3)).code is Code.OK
    assert [gate.handle(ask(number=n)).code for n in (0, 2, 3)] == [Code.CLOSED, Code.CLOSED, Code.OK]
    assert gate.handle(ask(kind="close")).code is Code.OK
    assert gate.handle(ask(number=6)).code is Code.CLOSED
    assert gate.handle(ask(run="b" * 32)).code is Code.OK


def test_withdrawal_ends_a_study_at_once_and_its_runs_for_good(folders, gate, ask):
    assert gate.handle(ask()).code is Code.OK
    withdraw(folders.sites["north"].path, study_hash(toy.study())[:12])
    assert gate.handle(ask()).code is Code.NOT_APPROVED
    folders.approve(toy.study())
    assert gate.handle(ask(number=1)).code is Code.CLOSED


def test_an_altered_study_and_a_changed_roster_are_refused(folders, gate, ask):
    assert gate.handle(ask(study=toy.study(seed=1))).code is Code.NOT_APPROVED
    assert gate.handle(ask(roster=roster_hash(folders.server.federation().sites[:2]))).code is Code.ROSTER_CHANGED
    assert gate.handle(ask()).code is Code.OK
    revoke(folders.server.path, "west")
    join(folders.sites["north"].path, folders.server.federation_file, lambda _: True)
    assert gate.handle(ask(number=1)).code is Code.ROSTER_CHANGED


@pytest.mark.parametrize("policy", [{"min_patients": 13}, {"min_cell": 11}, {"require_privacy": True}])
def test_a_policy_tightened_in_mid_study_holds_at_once(folders, gate, ask, policy):
    assert gate.handle(ask()).code is Code.OK
    edit_toml(folders.sites["north"].settings_file, policy=policy)
    assert gate.handle(ask(number=1)).code is Code.POLICY


def test_a_question_outside_the_catalogue_or_the_study_is_refused(gate, ask, monkeypatch):
    assert gate.handle(ask() | {"head": ask()["head"].replace("Scaled", "eval")}).code is Code.POLICY
    monkeypatch.setattr(toy.Scaled, "check", lambda self, study: int("too fine"))
    assert gate.handle(ask()).code is Code.POLICY


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"head": "{"}, Code.MALFORMED),
        ({"head": 3}, Code.MALFORMED),
        ({"head": '{"version": 2, "anything": "else"}'}, Code.VERSION),
        ({"description": "[" * 100_000}, Code.MALFORMED),
        ({"description": '{"values": "0", "extra": 1}'}, Code.MALFORMED),
        ({"description": '{"values": "0", "factor": NaN}'}, Code.MALFORMED),
        ({"description": '{"values": "0", "factor": 1e999}'}, Code.MALFORMED),
        ({"blob": toy.Scaled(values=np.array([np.inf])).pack()[1]}, Code.MALFORMED),
        ({"blob": b"\xff" * 64}, Code.MALFORMED),
        ({"blob": bytes(MAX_BYTES)}, Code.TOO_LARGE),
    ],
    ids=range(10),
)
def test_a_bad_message_is_refused_and_uses_no_mask(gate, ask, change, code):
    assert gate.handle(ask() | change).code is code
    assert gate.handle(ask()).code is Code.OK


def test_a_kind_of_sum_that_the_study_does_not_need_is_refused(gate, ask, monkeypatch):
    monkeypatch.setattr(toy.Scaled, "applies_to", lambda study: study.model.kind == "promise")
    assert gate.handle(ask()).code is Code.POLICY


def test_a_small_question_with_a_huge_answer_is_refused_before_it_is_computed(gate, ask, monkeypatch):
    monkeypatch.setattr(toy.Scaled, "shape", lambda self, study: (2**20, 2**20))
    assert gate.handle(ask()).code is Code.TOO_LARGE


def test_changed_data_are_refused_until_they_are_restored(folders, gate_of, ask):
    gate, table = gate_of("north"), folders.sites["north"].settings().data["main"].path
    assert gate.handle(ask()).code is Code.OK
    toy.write_table(table, time=3.0)
    assert gate.handle(ask(number=1)).code is Code.DATA_CHANGED
    assert gate_of("north").handle(ask(number=1)).code is Code.DATA_CHANGED
    header, *rows = toy.write_table(table).read_text().splitlines()
    table.write_text("\r\n".join([header, *reversed(rows)]))
    assert gate.handle(ask(number=1)).code is Code.OK


def test_approving_new_data_does_not_let_an_old_run_go_on(folders, gate, ask):
    assert gate.handle(ask()).code is Code.OK
    toy.write_table(folders.sites["north"].settings().data["main"].path, patients=13)
    shown = []
    approve(folders.sites["north"].path, toy.study(), lambda text: not shown.append(text), trust_coordinator=True)
    assert "the data have changed" in shown[0]
    assert gate.handle(ask(number=1)).code is Code.DATA_CHANGED
    assert gate.handle(ask(run="b" * 32)).code is Code.OK


def test_an_error_leaves_as_a_code_and_the_question_can_be_asked_again(gate, ask, monkeypatch, caplog):
    def fail(self, site):
        raise OSError(f"cannot read {site.records.patients[0]}")

    with monkeypatch.context() as patched, caplog.at_level(logging.ERROR, "surlon"):
        patched.setattr(toy.Scaled, "compute", fail)
        assert gate.handle(ask()).fields() == {"head": "site_error", "description": "", "blob": b""}
    assert "cannot read SECRET-0" in caplog.text
    assert gate.handle(ask()).code is Code.OK


def test_own_figures_are_withheld_by_default(gate, ask):
    assert gate.handle(ask(kind="figures")).code is Code.WITHHELD


def test_every_reply_is_in_the_audit_log_and_a_change_to_it_shows(folders, gate, ask):
    sent = [gate.handle(fields) for fields in (ask(), ask(), {}, ask(study=toy.study(seed=1)))]
    audit = folders.sites["north"].audit
    entries = [json.loads(line) for line in audit.path.read_text().splitlines()]
    assert [entry["event"] for entry in entries] == ["joined", "approved"] + ["reply"] * 4
    assert [(entry["code"], entry["reply_sha256"]) for entry in entries[2:]] == [
        (reply.code, hashlib.sha256(reply.blob).hexdigest()) for reply in sent
    ]
    assert audit.verify().broken_at is None
    audit.path.write_text(audit.path.read_text().replace("malformed", "ok"))
    assert audit.verify().broken_at == 6


def test_nothing_leaves_if_the_audit_log_cannot_be_written(folders, gate, ask):
    audit = folders.sites["north"].audit.path
    audit.unlink()
    audit.mkdir()
    with pytest.raises(IsADirectoryError):
        gate.handle(ask())


@pytest.mark.parametrize(("pooled_mean", "warned"), [(56.0, False), (660.0, True)])
def test_an_input_in_another_unit_is_shown_to_the_operator_alone(folders, gate, ask, pooled_mean, warned):
    views, features = view_count(toy.study()), len(Design.blank(toy.study()).columns)
    scaling = Scaling(
        table_mean=np.array([pooled_mean]),
        table_gain=np.full((views, 1), 0.25),
        scan_mean=np.zeros((0, 64, 64), np.float32),
        scan_gain=np.zeros((views, 0)),
        feature_mean=np.zeros(features),
        feature_gain=np.ones(features),
    )
    reply = gate.handle(ask(FeatureSums(selection=Selection(role="all"), scaling=scaling)))
    assert (reply.code, reply.description) == (Code.OK, "")
    assert ("WARNING: 'age' is 55.5" in site_status(folders.sites["north"].path)) == warned


def test_a_patient_who_is_only_counted_as_left_out_is_part_of_the_approved_data(folders, gate_of, ask):
    study = toy.study().with_settings(data={"include": {"age": {"min": 50}}})
    folders.approve(study)
    with folders.sites["north"].settings().data["main"].path.open("a") as table:
        table.write("SECRET-young,2.0,1,20\n")
    assert gate_of("north").handle(ask(study=study)).code is Code.DATA_CHANGED


@pytest.mark.parametrize("change", [lambda path: np.save(path, np.ones((4, 4))), Path.unlink], ids=["new", "gone"])
def test_a_changed_scan_is_refused_at_the_next_question(folders, gate, ask, change):
    study = toy.study(scans={"size": [4, 4]}).with_settings(data={"image": "{id}.npy"})
    for index in range(12):
        np.save(folders.root / f"SECRET-{index}.npy", np.eye(4) * (index + 1))
    folders.approve(study)
    assert gate.handle(ask(study=study)).code is Code.OK
    change(folders.root / "SECRET-7.npy")
    assert gate.handle(ask(study=study, number=1)).code is Code.DATA_CHANGED
