"""Who approved a study, and until when."""

import json
import os
import pwd
from contextlib import closing
from datetime import UTC, date, datetime, timedelta

import pytest
from typer.testing import CliRunner

from federation import toy
from privacy.made_up import table
from privacy.test_ledger import FLOW, STUDY, TRAIN, Sites
from surlon.core.errors import UserError
from surlon.protocol.codes import Code
from surlon.protocol.messages import Header, Request
from surlon.questions.follow_up import LifeTable
from surlon_client import approve, term
from surlon_client.commands import app
from surlon_client.store import Store
from surlon_sim.loopback import edit_toml

START = datetime(2040, 3, 1, 12, tzinfo=UTC)


@pytest.fixture
def clock(monkeypatch):
    def set_to(**later):
        monkeypatch.setattr(term, "now", lambda: START + timedelta(**later))

    set_to()
    return set_to


def approved(site, **options):
    approve(site.path, toy.study(), lambda _: True, trust_coordinator=True, **options)
    with closing(Store(site.database)) as store:
        return store.approvals()[0], json.loads(site.audit.path.read_text().splitlines()[-1])


def test_the_approver_and_the_term_are_stored_and_audited(folders, clock):
    approval, line = approved(folders.sites["north"], approver=" Data office ", expires="90d")
    assert (approval.approver, approval.given, approval.expires) == ("Data office", START, START + timedelta(90))
    assert (line["approver"], line["expires"]) == ("Data office", "2040-05-30T12:00:00+00:00")
    assert line["account"] == pwd.getpwuid(os.getuid()).pw_name
    assert "by Data office" in approval.term_in_words and "until 2040-05-3" in approval.term_in_words
    clock(days=90)
    assert "EXPIRED" in approval.term_in_words


def test_an_account_without_a_name_is_its_number(folders, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: 1_234_567)
    approval, _ = approved(folders.sites["north"])
    assert (approval.approver, approval.expires) == ("uid 1234567", None)


@pytest.mark.parametrize(
    ("given", "end"),
    [
        ("12h", START + timedelta(hours=12)),
        ("2 Weeks", START + timedelta(14)),
        (timedelta(3), START + timedelta(3)),
        ("2040-04-01T08:00+02:00", datetime(2040, 4, 1, 6, tzinfo=UTC)),
        ("2040-04-01", datetime(2040, 4, 1, 23, 59, 59).astimezone()),
        (date(2040, 4, 1), datetime(2040, 4, 1, 23, 59, 59).astimezone()),
    ],
)
def test_a_term_is_a_date_or_a_duration(clock, given, end):
    assert term.end_of_term(given, None) == end


@pytest.mark.parametrize(
    "options",
    [{"expires": each} for each in ("", "90", "6m", "-1d", "0d", "01/04/2041", "2040-02-01", "9" * 12 + "d", "31d")]
    + [{"approver": each} for each in (" ", "two\nlines")],
    ids=str,
)
def test_a_bad_term_or_name_approves_nothing(folders, clock, options):
    site = folders.sites["north"]
    edit_toml(site.settings_file, policy={"max_approval_days": 30})
    before = site.audit.path.read_text()
    with pytest.raises(UserError, match=f"^--{next(iter(options))}"):
        approved(site, **options)
    assert site.audit.path.read_text() == before


def test_the_policys_longest_term_is_the_default(folders, clock):
    edit_toml(folders.sites["north"].settings_file, policy={"max_approval_days": 30})
    assert approved(folders.sites["north"])[0].expires == START + timedelta(30)


def test_the_command_takes_both(folders, clock, tmp_path):
    (file := tmp_path / "study.toml").write_text(
        '[data]\npatient = "id"\ntime = "time"\nevent = "event"\ntime_unit = "months"\nnumeric = ["age"]\n'
        "[prediction]\nlandmarks = [0]\nhorizons = [1]\n"
    )
    options = ["--yes", "--trust-coordinator", "--approver", "Data office", "--expires", "2040-06-30"]
    result = CliRunner().invoke(app, ["approve", str(folders.sites["north"].path), str(file), *options])
    assert "Approver: Data office\nExpires: 2040-06-30 23:59" in result.output


def test_a_loaded_run_stops_at_expiry_and_goes_on_uncharged_although_the_export_has_moved_on(tmp_path, clock):
    with closing(Sites(tmp_path, ["north"])) as site:
        approve(site.north.path, STUDY, lambda _: True, expires="1d")
        gate, terms = site.start(), site.new_run()

        def ask(question, number):
            header = Header(terms=terms, kind="question", question=type(question).__name__, number=number)
            return gate.handle(Request(header, *question.pack()).fields())

        first = ask(FLOW, 0)
        clock(days=1)
        assert first.code is Code.OK
        assert {ask(FLOW, 0).code, ask(LifeTable(selection=TRAIN), 1).code} == {Code.NOT_APPROVED}
        table(210, 7).to_csv(site.tables["north"], index=False)
        approve(site.north.path, STUDY, lambda _: True, expires="1d")
        assert ask(FLOW, 0) == first
        assert ask(LifeTable(selection=TRAIN), 1).code is Code.OK
        assert site.charges() == [(6, 2)]
