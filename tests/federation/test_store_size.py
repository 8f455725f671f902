"""What a site stores must not grow with the mere number of its runs and renewals."""

from contextlib import closing

import numpy as np
import pytest

from federation import toy
from federation.test_exclusion import EXACT, PRIVATE, TRAIN, Site
from surlon.features.moments import InputSums
from surlon.features.workspace import Workspace
from surlon.questions.differences import ChangedPatients, fingerprint_of, slots_of
from surlon_client import withdraw
from surlon_client.store import Store


@pytest.fixture
def site(tmp_path):
    found = Site(tmp_path)
    yield found
    found.hospital.shut_down()


def test_runs_and_renewals_on_the_same_data_add_only_the_runs_names(site):
    sizes = []
    for run in range(24):
        site.approve(EXACT)
        site.ask(EXACT, InputSums(selection=TRAIN, columns=np.ones(1, bool)), run=f"{run:02x}")
        withdraw(site.folder.path, EXACT)
        sizes.append(site.folder.database.stat().st_size)
    assert sizes[-1] - sizes[3] <= 20 * 1024
    with closing(Store(site.folder.database)) as store:
        fingerprints = store.fingerprints(("north",))
        assert (len(fingerprints), len(set(map(id, fingerprints.values())))) == (24, 1)
        assert len(store.approvals(ended_too=True)) == 1


def test_a_copy_that_a_crash_left_goes_with_the_next_approval(site):
    for name in ("0" * 64, "1" * 64 + ".partial"):
        (site.folder.state / "approved" / name).mkdir(parents=True)
    site.approve(PRIVATE)
    assert len(list((site.folder.state / "approved").iterdir())) == 1


def test_a_small_difference_does_not_hide_behind_a_run_that_shares_its_slot():
    def workspace(patients):
        return Workspace(toy.study().with_settings(data={"numeric": []}), toy.records(*[2.0] * patients))

    rival = next(name for name in map(str, range(10**5)) if slots_of(name)[0] == slots_of("near")[0])
    site = workspace(100)
    site.earlier = {"near": fingerprint_of(workspace(101)), rival: fingerprint_of(workspace(170))}
    assert 1 in site.ask(ChangedPatients(trains=False))
