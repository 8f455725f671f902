from contextlib import closing

import pytest
from typer.testing import CliRunner

from federation.linked import Linked
from privacy.made_up import table_study
from surlon.core.errors import UserError
from surlon.data.study_file import load_study
from surlon.protocol.codes import Code
from surlon.protocol.messages import Header, Request, Terms
from surlon.protocol.offers import Offer
from surlon.study.hashing import study_hash
from surlon.study.schema import Study
from surlon_client import approve, open_offers, site_status
from surlon_client.commands import app
from surlon_client.offers import MOST_KEPT
from surlon_server import offer

NAMES = ("east", "north", "west")
STUDY = table_study(data={"path": "/coordinator/SECRET.csv"}, name='Ünï "x" = 1')
SCANS = {"data": {"time": "t", "event": "e", "time_unit": "days", "image": "scan"}}
SCANS |= {"prediction": {"landmarks": [0], "horizons": [1]}}


@pytest.fixture
def linked(tmp_path, monkeypatch):
    with closing(Linked(tmp_path, NAMES, monkeypatch)) as federation:
        yield federation


def send(linked, study, terms=None):
    header = Header(terms=terms or Terms.before_a_run(study), kind="offer")
    return linked.handle("east", Request(header, *Offer.of(study, NAMES).pack()).fields()).code


def test_an_offered_study_runs_only_once_every_site_has_approved_it(linked):
    assert offer(linked.server.path, STUDY) == dict.fromkeys(NAMES, False)
    linked.enrol("south")
    for name in NAMES:
        with pytest.raises(UserError, match=r"\(not_approved\)"):
            linked.run(STUDY)
        (file,) = open_offers(site := linked.sites[name].path)
        assert "SECRET" not in file.read_text()
        assert f"surlon site approve {site} {file}" in CliRunner().invoke(app, ["offers", str(site)]).output
        assert approve(site, file, lambda _: True) == study_hash(STUDY)
        assert open_offers(site) == []
    assert linked.run(STUDY).summary.sites == NAMES
    assert offer(linked.server.path, STUDY.with_settings(federation={"sites": NAMES})) == dict.fromkeys(NAMES, True)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": {"preset": "paper", "linear_path": True}},
        {"evaluation": {"folds": 3}, "seed": 5},
        {"privacy": {"epsilon": 2, "expected_patients": 500}, "training": {"strategy": "fedavg"}},
        {"data": SCANS["data"] | {"categorical": {"z": ["b", "a"], "a b": ["1", "0"]}}},
    ],
)
def test_the_file_at_the_site_is_the_coordinator_s_study(linked, settings):
    study = load_study(SCANS | settings)
    offer(linked.server.path, study)
    assert study_hash(load_study(*open_offers(linked.sites["east"].path))) == study_hash(study)


def test_an_offer_cannot_mislead_its_reader_or_name_a_file(linked):
    assert send(linked, STUDY.with_settings(name="safe\u202eefasnu")) is Code.MALFORMED
    assert send(linked, table_study(data={"missing": ["\x1b[2J\nfalse line"]})) is Code.MALFORMED
    assert send(linked, table_study(data={"recode": {"x": {"\r": 1}}})) is Code.MALFORMED
    assert send(linked, STUDY, Terms.before_a_run(table_study())) is Code.VERSION
    assert send(linked, Study.model_validate(SCANS | {"scans": {"template": "a-patient.nii"}})) is Code.POLICY
    assert open_offers(linked.sites["east"].path) == []


def test_a_later_offer_leaves_a_file_that_has_been_read_as_it_is(linked):
    offer(linked.server.path, STUDY)
    (file,) = open_offers(site := linked.sites["east"].path)
    read = file.read_text()
    offer(linked.server.path, STUDY.with_settings(federation={"sites": NAMES[:2]}))
    assert len(open_offers(site)) == 2 and file.read_text() == read


def test_an_offer_that_its_reader_has_spoilt_is_listed(linked):
    send(linked, STUDY)
    (file,) = open_offers(site := linked.sites["east"].path)
    file.write_text(file.read_text() + "read by the privacy office\n")
    assert str(file) in site_status(site)
    assert "Delete this file" in CliRunner().invoke(app, ["offers", str(site)]).output


def test_offers_cannot_fill_the_disk(linked):
    for seed in range(MOST_KEPT + 2):
        assert send(linked, STUDY.with_settings(seed=seed)) is Code.OK
    assert len(open_offers(linked.sites["east"].path)) == MOST_KEPT
