"""Sites join, leave and renew their keys, and no study and no spent budget is lost on the way."""

import json
from contextlib import closing
from pathlib import Path

import pytest

from federation.linked import Linked
from privacy.made_up import table_study
from surlon.core.errors import UserError
from surlon.protocol.roster import EnrolmentRequest, FederationFile
from surlon_client import approve, init_site, join, site_status, withdraw
from surlon_client.folder import SiteFolder
from surlon_client.keys import SiteKeys
from surlon_client.membership import leave, renew_keys
from surlon_server import enrol, revoke

NAMES = ("east", "north", "west")
PRIVATE = table_study(privacy={"epsilon": 6})
SHARED_NOISE = table_study(privacy={"epsilon": 3, "colluding_sites": 0})
EXACT = table_study(privacy={"epsilon": None})
STORED = Path(__file__).parents[1] / "formats" / "stored" / "site"


def yes(_):
    return True


@pytest.fixture
def linked(tmp_path, monkeypatch):
    with closing(Linked(tmp_path, NAMES, monkeypatch)) as federation:
        yield federation


def join_again(linked, names=NAMES):
    for name in names:
        join(linked.sites[name].path, linked.server.federation_file, yes)


def renew(linked, name):
    renew_keys(linked.sites[name].path)
    enrol(linked.server.path, [linked.sites[name].request_file])


def events(site):
    return [json.loads(line)["event"] for line in site.audit.path.read_text().splitlines()]


@pytest.mark.parametrize("study", [SHARED_NOISE, EXACT], ids=["private", "exact"])
def test_an_open_study_finishes_through_each_step_of_a_renewal(linked, study):
    east = linked.sites["east"]
    linked.approve(study)
    steps = (
        lambda: renew_keys(east.path),
        lambda: enrol(linked.server.path, [east.request_file]),
        lambda: join_again(linked, ["north"]),
        lambda: join_again(linked, ["east"]),
        lambda: renew(linked, "east"),
        lambda: join_again(linked),
        lambda: linked.approve(study, ["east"]),
    )
    for number, step in enumerate(steps, 1):
        assert linked.run(study, until=number) is None
        step()
        linked.stop()
    assert linked.run(study).summary.sites == NAMES
    assert linked.masks_used_twice() == []
    assert east.audit.verify().broken_at is None


def test_earlier_keys_are_kept_for_a_study_that_has_not_begun_and_deleted_after_it(linked):
    east, before = linked.sites["east"], linked.sites["east"].keys()
    linked.approve(EXACT)
    renew(linked, "east")
    assert "The keys are new" in site_status(east.path)
    join_again(linked)
    assert "The keys are new" not in site_status(east.path)
    assert linked.run(EXACT)
    withdraw(east.path, EXACT)
    join_again(linked)
    assert before.mask_secret not in east.keys_file.read_text()
    linked.approve(second := EXACT.with_settings(seed=1))
    assert linked.run(second, "second")


def test_a_revoked_site_comes_back_with_its_ledger_and_not_with_an_empty_one(linked):
    east, fresh, shown = linked.sites["east"], SiteFolder(linked.root / "fresh"), []
    linked.approve(PRIVATE)
    assert linked.run(PRIVATE, until=3) is None
    revoke(linked.server.path, "east")
    init_site(fresh.path, "east", linked.root / "east.csv")
    with pytest.raises(UserError, match="ledger is empty"):
        enrol(linked.server.path, [fresh.request_file])
    with pytest.raises(UserError, match="site renew-keys"):
        join_again(linked, ["east"])

    renew(linked, "east")
    join_again(linked)
    with pytest.raises(UserError, match="max_epsilon"):
        approve(east.path, PRIVATE.with_settings(name="again"), yes)
    linked.approve(PRIVATE)
    assert linked.run(PRIVATE, "anew")
    assert "ε = 4 of 10" in site_status(east.path)

    revoke(linked.server.path, "east")
    enrol(linked.server.path, [fresh.request_file], new_ledger=True)
    join(fresh.path, linked.server.federation_file, shown.append)
    assert "WARNING: a site of this name has taken part before" in shown[0]


def test_only_the_enrolled_keys_can_name_their_successors(linked):
    east, west = linked.sites["east"], linked.sites["west"]
    stolen = east.keys()
    stolen.request("east").write(first := linked.root / "first.json")
    west.keys().renewed().request("east").write(posing := linked.root / "posing.json")
    with pytest.raises(UserError, match="east is enrolled with other keys"):
        enrol(linked.server.path, [posing])
    renew(linked, "east")
    with pytest.raises(UserError, match="have been replaced"):
        enrol(linked.server.path, [first])
    stolen.renewed().request("east").write(posing)
    with pytest.raises(UserError, match="east is enrolled with other keys"):
        enrol(linked.server.path, [posing])
    endorsed = EnrolmentRequest.read(east.request_file)
    endorsed.model_copy(update={"site": SiteKeys.generate().public("east")}).write(posing)
    with pytest.raises(UserError, match="did not sign these"):
        enrol(linked.server.path, [posing])
    federation = revoke(linked.server.path, "east")
    assert not federation.vouches_for(stolen.public("east"))


@pytest.mark.parametrize("order", ["leave first", "enrol first"])
def test_one_site_leaves_and_another_joins_while_an_approval_without_either_stands(linked, order):
    linked.enrol("zoo")
    linked.approve(standing := EXACT.with_settings(federation={"sites": NAMES}), NAMES)

    def leaving():
        assert leave(linked.sites.pop("zoo").path, yes)
        revoke(linked.server.path, "zoo")
        join_again(linked, linked.sites)

    for step in (leaving, lambda: linked.enrol("bay"))[:: 1 if order == "leave first" else -1]:
        step()
    assert linked.run(standing).summary.sites == NAMES
    linked.approve(later := EXACT.with_settings(seed=1))
    assert linked.run(later, "later").summary.sites == ("bay", *NAMES)


def test_leaving_waits_for_a_private_study_and_keeps_the_ledger_and_no_patients(linked):
    east, shown = linked.sites["east"], []
    linked.approve(PRIVATE)
    assert linked.run(PRIVATE, until=3) is None
    with pytest.raises(UserError, match="every site has paid for it"):
        leave(east.path, yes)
    assert linked.run(PRIVATE)
    assert not leave(east.path, shown.append)
    assert "will be withdrawn" in shown[0]
    assert east.federation_file.exists()
    assert leave(east.path, yes)
    assert not list(east.state.rglob("*.npz"))
    assert events(east)[-2:] == ["withdrawn", "left"]
    assert "none has been joined" in site_status(east.path)
    join_again(linked, ["east"])
    assert "ε = 4 of 10" in site_status(east.path)


def test_the_files_of_0_1_0_keep_their_text_and_their_fingerprint():
    files = {"federation.json": FederationFile, "request.json": EnrolmentRequest, "state/keys.json": SiteKeys}
    for name, kind in files.items():
        assert kind.read(STORED / name).model_dump_json(indent=2) + "\n" == (STORED / name).read_text()
    joined = json.loads((STORED / "state" / "audit.jsonl").read_text().splitlines()[0])
    assert FederationFile.read(STORED / "federation.json").fingerprint == joined["fingerprint"]
