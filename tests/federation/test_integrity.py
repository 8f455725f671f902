"""A folder that has lost something gives back no patient and no budget, and replaces no good backup."""

import shutil
from contextlib import closing

import pytest

from federation.test_restoring import EXACT, LATER, Site
from privacy.test_ledger import FLOW, STUDY
from surlon.core.errors import UserError
from surlon.study.hashing import study_hash
from surlon_client import exclude, leave, renew_keys, site_status, withdraw
from surlon_client.exclusions import Exclusion, Exclusions
from surlon_client.snapshot import snapshot_keys


@pytest.fixture
def site(tmp_path):
    with closing(Site(tmp_path)) as one:
        yield one


def yes(_):
    return True


@pytest.mark.parametrize("left", [None, "{"], ids=["deleted", "damaged"])
def test_a_lost_list_of_exclusions_stops_the_site_until_it_is_restored(site, left):
    exclude(site.north.path, "0-7", yes)
    site.back_up(journal=False)
    site.lose("excluded.json")
    if left:
        site.north.exclusions.write_text(left)
    for act in (site.back_up, lambda: site.approve(LATER), lambda: exclude(site.north.path, "0-8", yes)):
        with pytest.raises(UserError, match="lists the patients who have withdrawn"):
            act()
    assert "lists the patients who have withdrawn" in site_status(site.north.path)
    site.restore()
    site.approve(LATER)
    assert len(snapshot_keys(site.north.snapshot(study_hash(LATER)))) == 199


def test_the_journal_shows_a_folder_that_was_put_back(site):
    withdraw(site.north.path, STUDY)
    site.back_up()
    earlier = shutil.copytree(site.north.path, site.root / "earlier")
    site.approve(STUDY)
    site.ask(FLOW)
    site.lose()
    earlier.rename(site.north.path)
    for act in (lambda: site.approve(LATER), lambda: site.ask(FLOW), site.back_up):
        with pytest.raises(UserError, match="older than its journal"):
            act()
    site.restore()
    assert site.left() == 4
    site.approve(LATER)


@pytest.mark.parametrize(("lost", "cause"), [("audit.jsonl", "lost lines"), ("site.sqlite", "missing or damaged")])
def test_a_good_backup_is_not_replaced_by_that_of_a_damaged_folder(site, lost, cause):
    site.back_up()
    good = site.file.read_bytes()
    site.lose(lost)
    with pytest.raises(UserError, match=cause):
        site.back_up()
    assert site.file.read_bytes() == good
    site.restore()
    site.back_up()
    assert site.approved() == [study_hash(STUDY)]


def test_a_backup_that_fails_gives_up_no_journal(site):
    site.back_up()
    site.lose("ledger.sqlite")
    with pytest.raises(UserError, match="no backup was made"):
        site.back_up(journal=False)
    assert len(list(site.file.parent.glob("journal-*"))) == 2


@pytest.mark.parametrize("approved_after_the_backup", [False, True])
def test_a_withdrawal_is_covered_although_a_restore_has_lost_the_run(site, approved_after_the_backup):
    withdraw(site.north.path, STUDY)
    steps = [lambda: site.approve(EXACT), site.back_up]
    for step in steps[:: -1 if approved_after_the_backup else 1]:
        step()
    site.lose()
    assert ("before you exclude" in site.restore()) == approved_after_the_backup
    if approved_after_the_backup:
        site.approve(EXACT)
    exclude(site.north.path, "0-7", yes)
    assert len(Exclusions.at(site.north.exclusions).entries[0].cover) >= EXACT.privacy.min_cell


def test_the_journal_knows_of_new_keys_and_of_leaving(site):
    site.back_up()
    renew_keys(site.north.path)
    site.lose()
    assert "renewed its keys after the backup" in site.restore()
    leave(site.north.path, yes)
    site.lose()
    site.restore()
    assert not site.north.federation_file.exists()


def test_a_site_leaves_altogether_while_its_journal_is_out_of_reach(site):
    site.approve(LATER)
    site.back_up()
    site.file.parent.rename(site.root / "unmounted")
    with pytest.raises(UserError, match="That is done here"):
        leave(site.north.path, yes)
    assert site.approved() == [] and not site.north.federation_file.exists()


def test_a_list_of_a_hundred_thousand_patients_can_be_read_again(tmp_path):
    tags = tuple(f"{number:024x}" for number in range(100_000))
    entry = Exclusion(id="a", time="2030-01-01T00:00Z", secret="00", data_set=None, names=tags, keys=tags)
    Exclusions(entries=(entry,)).write(tmp_path / "excluded.json")
    assert Exclusions.at(tmp_path / "excluded.json").entries == (entry,)
