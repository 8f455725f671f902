"""From nothing to an approved study, and each mistake on the way."""

import json
import stat

import pytest

from federation import toy
from surlon.core.errors import UserError
from surlon.protocol.codes import Code
from surlon.protocol.messages import Greeting
from surlon.study.hashing import study_hash
from surlon_client.approval import approve, withdraw
from surlon_client.folder import SiteFolder, init_site
from surlon_client.membership import join
from surlon_client.status import site_status
from surlon_server import certificates
from surlon_server.enrolment import OwnCertificate, enrol, init_server, renew, revoke
from surlon_server.folder import ServerFolder
from surlon_server.roster_agreement import agree_on_roster, possible_rosters
from surlon_server.status import server_status
from surlon_sim.loopback import edit_toml


def yes(_):
    return True


def new_site(tmp_path, name="south"):
    init_site(tmp_path / "new", name, toy.write_table(tmp_path / "new.csv"))
    return SiteFolder(tmp_path / "new")


def test_the_hash_follows_every_shared_setting_and_no_local_one():
    plain, data = toy.study(), toy.study().data.model_dump(exclude_defaults=True)
    same = [
        toy.study(data=data | {"path": "elsewhere.csv", "site": "centre"}),
        toy.study(simulation={"sites": 9}),
        toy.study(federation={"sites": ["north"]}, training={"patience": plain.training.patience}),
        toy.study(seed=0, prediction={"landmarks": [0.0], "horizons": [1], "visit_window": 0.0}),
        type(plain).model_validate_json(plain.model_dump_json()),
    ]
    assert {study_hash(study) for study in same} == {study_hash(plain)}
    altered = [
        toy.study(seed=2**62),
        toy.study(seed=2**62 + 1),
        toy.study(privacy={"min_cell": 11}),
        toy.study(federation={"secure_aggregation": False}),
        toy.study(data=data | {"categorical": {"a": ["x"], "b": ["x"]}}),
        toy.study(data=data | {"categorical": {"b": ["x"], "a": ["x"]}}),
    ]
    assert len({study_hash(study) for study in [plain, *altered]}) == len(altered) + 1


def test_private_keys_are_the_owner_s_alone_and_in_no_public_file(folders):
    site, server = folders.sites["north"], folders.server
    for private in (site.state, site.results, site.keys_file, server.state, server.authority, server.identity):
        assert stat.S_IMODE(private.stat().st_mode) & 0o077 == 0
    public = site.request_file.read_text() + server.federation_file.read_text()
    assert not any(
        secret in public for secret in (site.keys().node_secret, site.keys().mask_secret, "PRIVATE", "SECRET")
    )


def test_init_replaces_no_keys(folders):
    with pytest.raises(UserError, match="exists"):
        init_server(folders.server.path, "localhost", 8443)
    with pytest.raises(UserError, match="exists"):
        init_site(folders.sites["north"].path, "north", folders.root)


@pytest.mark.parametrize("host", ["https://a.example", "a.example:443", "a; include /etc/passwd", "", "a\nb", "1.2.3"])
def test_a_host_that_is_no_name_is_refused_and_leaves_nothing(tmp_path, host):
    with pytest.raises(UserError, match="host"):
        init_server(tmp_path / "server", host, 8443)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("host", "listen"), [("localhost", "127.0.0.1"), ("::1", "::1"), ("Fl.example", "0.0.0.0")])
def test_a_coordinator_for_this_machine_listens_on_loopback_only(tmp_path, host, listen):
    init_server(tmp_path, host, 8443)
    assert str(ServerFolder(tmp_path).settings().listen) == listen


def test_a_site_s_name_and_path_stay_text(tmp_path):
    name, table = 'St. Mary\'s "Süd" {x} [y] #1', toy.write_table(tmp_path / 'a "b" \\ {c}.csv')
    init_site(tmp_path / "site", name, table)
    settings = SiteFolder(tmp_path / "site").settings()
    assert (settings.name, settings.data["main"].path) == (name, table)
    for bad in ("Global", "a\nb", " a", "", "\x1b[2J"):
        with pytest.raises(UserError, match="name"):
            init_site(tmp_path / "other", bad, table)


def test_the_institution_s_certificate_is_checked_as_a_site_will_check_it(tmp_path):
    def own(authority, host, ca=None, key=None):
        pem = certificates.issue(authority, host)
        for name, text in (
            ("cert", pem.partition("-----BEGIN PRIVATE")[0]),
            ("key", key or pem),
            ("ca", ca or authority),
        ):
            (tmp_path / name).write_text(text)
        return OwnCertificate(tmp_path / "cert", tmp_path / "key", tmp_path / "ca")

    authority, other, server = certificates.new_authority(), certificates.new_authority(), tmp_path / "server"
    for wrong, words in (
        ({"host": "other.example"}, "mismatch"),
        ({"host": "fl.example", "ca": other}, "would refuse it"),
        ({"host": "fl.example", "key": other}, "its own unencrypted"),
    ):
        with pytest.raises(UserError, match=words):
            init_server(server, "fl.example", 443, own=own(authority, **wrong))
    assert "PRIVATE" not in init_server(server, "fl.example", 443, own=own(authority, "fl.example")).ca
    with pytest.raises(UserError, match="--certificate"):
        renew(server)
    assert [renew(server, own(issuer, "fl.example"))[1] for issuer in (authority, other)] == [False, True]


def test_enrolment_is_all_or_nothing_and_may_be_repeated(folders, tmp_path):
    before, newcomer = folders.server.federation(), new_site(tmp_path)
    assert enrol(folders.server.path, [folders.sites["north"].request_file]) == before
    init_site(tmp_path / "twin", "North", tmp_path)
    with pytest.raises(UserError, match="north is enrolled with other keys"):
        enrol(folders.server.path, [newcomer.request_file, tmp_path / "twin" / "request.json"])
    assert folders.server.federation() == before


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda request: request["site"].update(mask_key="A" * 43 + "="), "damaged"),
        (lambda request: request["site"].update(node_key="!"), "damaged"),
        (lambda request: request.update(version=2, more="keys"), "format version 2"),
        (lambda request: request.update(protocol=2), "same release"),
        (lambda request: request.clear(), "no format version"),
    ],
)
def test_a_damaged_request_is_refused(folders, tmp_path, damage, words):
    file = new_site(tmp_path).request_file
    damage(request := json.loads(file.read_text()))
    file.write_text(json.dumps(request))
    with pytest.raises(UserError, match=f"request.json.*{words}"):
        enrol(folders.server.path, [file])


def test_revoked_keys_never_come_back(folders):
    west = folders.sites["west"]
    revoke(folders.server.path, "west")
    assert "west: revoked" in server_status(folders.server.path)
    with pytest.raises(UserError, match="revoked"):
        enrol(folders.server.path, [west.request_file])
    with pytest.raises(UserError, match="revoked"):
        join(west.path, folders.server.federation_file, yes)


def test_joining_needs_enrolment_and_consent(folders, tmp_path):
    site, shown = new_site(tmp_path), []
    with pytest.raises(UserError, match="south is not enrolled"):
        join(site.path, folders.server.federation_file, yes)
    federation = enrol(folders.server.path, [site.request_file])
    assert not join(site.path, folders.server.federation_file, shown.append)
    assert federation.fingerprint in shown[0]
    assert not site.federation_file.exists()


def test_approval_first_says_all_that_may_leave(folders):
    north, shown = folders.sites["north"].path, []
    assert approve(north, toy.study(), shown.append, trust_coordinator=True) is None
    known = toy.every_question()
    listed = {name for name, question in known.items() if question.reveals[1:].rstrip(".") + ".\n" in shown[0]}
    assert {"InputSums", "CoxGradient", "SeparableLoss", "ScoreTables"} <= listed
    unlisted = set(known) - listed
    assert {"PairSums", "LocalNetworkUpdate", "ScoreTestSums", "LocalLinearUpdate", "ClippedMoments"} <= unlisted
    assert "scan" not in shown[0]
    assert "only the total over all 3 sites" in shown[0]
    assert "No study is approved" in site_status(north)
    assert approve(north, toy.study(), yes, trust_coordinator=True)[:12] in site_status(north)


@pytest.mark.parametrize("federation", [{"sites": ["north", "east"]}, {"secure_aggregation": False}])
def test_a_study_without_secure_aggregation_needs_the_site_s_leave(folders, federation):
    north, shown = folders.sites["north"], []
    with pytest.raises(UserError, match=r"site\.toml, policy: require_secure_aggregation"):
        approve(north.path, toy.study(federation=federation), yes, trust_coordinator=True)
    edit_toml(north.settings_file, policy={"require_secure_aggregation": False})
    approve(north.path, toy.study(), yes, trust_coordinator=True)
    approve(north.path, toy.study(federation=federation), shown.append, trust_coordinator=True)
    assert "WITHOUT secure aggregation" in shown[0]
    assert ("the totals of west" in shown[0]) == ("sites" in federation)


def test_a_withdrawn_study_still_counts_in_the_warnings_about_differences(folders):
    north, shown = folders.sites["north"], []
    edit_toml(north.settings_file, policy={"require_secure_aggregation": False})
    withdraw(north.path, approve(north.path, toy.study(), yes, trust_coordinator=True))
    toy.write_table(north.settings().data["main"].path, patients=13)
    approve(north.path, toy.study(federation={"sites": ["north", "east"]}), shown.append, trust_coordinator=True)
    assert "the totals of west" in shown[0]
    assert "the data have changed" in shown[0]


def test_each_data_set_has_its_own_columns_and_unit(folders, tmp_path):
    north, shown = folders.sites["north"], []
    table = toy.write_table(north.path / "other.csv", patients=15)
    table.write_text(table.read_text().replace("age", "Alter"))
    edit_toml(
        north.settings_file, data={"other": {"path": "other.csv", "time_unit": "days", "columns": {"age": "Alter"}}}
    )
    with pytest.raises(UserError, match="data sets main, other"):
        approve(north.path, toy.study(), yes, trust_coordinator=True)
    approve(north.path, toy.study(), shown.append, trust_coordinator=True, data_set="other")
    assert "15 of 15 patients" in shown[0]


def agreed(enrolled, said):
    greetings = (
        (site, Greeting(site=site, sites=tuple(roster)) if roster else Code.NOT_APPROVED) for site, roster in said
    )
    return "".join(sorted(agree_on_roster(greetings, possible_rosters(enrolled))))


@pytest.mark.parametrize("fourth", [[], [("d", None)], [("d", "abcd")], [("d", "d")]])
def test_a_fourth_hospital_changes_nothing_for_a_study_approved_by_three(fourth):
    assert agreed("abcd", [*fourth, ("a", "abc"), ("b", "abc"), ("c", "abc")]) == "abc"


def test_nobody_is_left_out_of_a_study_that_was_approved_with_them():
    everyone = [(site, "abcd") for site in "abcd"]
    assert agreed("abcd", everyone) == "abcd"
    with pytest.raises(UserError, match=r"Site d \(not_approved\)"):
        agreed("abcd", [*everyone[:3], ("d", None)])
    with pytest.raises(UserError, match=r"Site a \(roster_changed\)"):
        agreed("abc", everyone[:3])
