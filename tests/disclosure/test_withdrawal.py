"""A coordinator that knows who has withdrawn, and compares the totals of the runs before and after."""

from contextlib import closing
from itertools import combinations

import numpy as np
import pytest

import surlon
import surlon_client
from disclosure.test_at_a_site import Sites
from disclosure.totals import COLUMNS, cohort, study_of
from surlon.core.errors import UserError
from surlon.data.cohort.fingerprint import test_sets as folds_of
from surlon.data.cohort.roles import EVERYONE, INNER_FOLDS, Selection
from surlon.data.cohort.roles import tests as held_out
from surlon.features.moments import InputSums
from surlon_client.cover import Cover, Grouping, choose_cover
from surlon_client.data import ApprovedData
from surlon_client.exclusion import exclude
from surlon_client.exclusions import names_of
from surlon_client.store import Store

STUDY = study_of(evaluation={"folds": 2})
TABLE = cohort(1500).assign(event=lambda table: np.arange(len(table)) % 2 == 0)
OWN = TABLE[TABLE["id"] % 3 == 0]


@pytest.fixture
def sites(tmp_path, monkeypatch):
    monkeypatch.setattr("surlon.reports.site.write_site_report", lambda *arguments: None)
    found = Sites(tmp_path)
    found.write(TABLE)
    found.approve(STUDY)
    return found


def withdraws(sites, patient):
    return exclude(sites.folders.sites["a"].path, str(patient), lambda _: True)


def summed(sites):
    """The records that site a's sums are over."""
    site = sites.folders.sites["a"]
    with closing(Store(site.database)) as store:
        (approval,) = store.approvals()
    return ApprovedData(approval.approved_study(), site.settings().data["main"], approval.data).records


def input_sums(sites):
    def ask(federation, _):
        return [
            federation.ask(InputSums(selection=Selection(role="train", fold=fold), columns=np.ones(4, bool)))
            for fold in range(2)
        ]

    return np.array(sites.do(ask, STUDY))


@pytest.mark.parametrize("covered", [False, True], ids=["weakened", "default"])
def test_the_difference_of_two_runs_sums_of_inputs(sites, monkeypatch, covered):
    if not covered:
        monkeypatch.setattr("surlon_client.exclusion.choose_cover", lambda *_: Cover(names_of([]), names_of([])))
    before, patient = input_sums(sites), OWN.iloc[0]
    withdraws(sites, patient["id"])
    difference = (before - input_sums(sites)).ravel()
    found = [np.isclose(difference, value, atol=1e-4).any() for value in patient[COLUMNS].astype(float)]
    assert found == [not covered] * len(COLUMNS)


def test_runs_and_evaluations_go_on_after_each_withdrawal(sites):
    model = sites.run(STUDY).model
    for patient in OWN["id"][:2]:
        assert "stays approved" in withdraws(sites, patient)
        assert sites.run(STUDY).model.digest() != model.digest()
        assert len(sites.evaluate(model, STUDY).metrics)
        # The others know nothing of a withdrawal, so their quotas run on.
        for other in "bc":
            surlon_client.approve(sites.folders.sites[other].path, STUDY, lambda _: True, trust_coordinator=True)


def isolated(versions, groups):
    """The patients whose record is a linear combination of the totals over each group in each version."""
    totals = np.array([version & group for version in versions for group in groups], float)
    return np.flatnonzero(np.einsum("ij,ji->i", np.linalg.pinv(totals), totals) > 1 - 1e-6)


@pytest.mark.parametrize("cover", ["anyone", "the same again", "default"])
def test_no_mix_of_all_runs_folds_and_outcomes_is_one_patient(sites, monkeypatch, cover):
    everyone = summed(sites)
    fold, names = folds_of(STUDY, everyone), names_of(everyone.patients)
    if cover == "anyone":
        unlike = iter(names[~everyone.event][:80].reshape(4, 20))
        monkeypatch.setattr("surlon_client.exclusion.choose_cover", lambda *_: Cover(next(unlike), names[:0]))
    if cover == "the same again":
        alike = names[fold == 0][-40:]
        monkeypatch.setattr("surlon_client.exclusion.choose_cover", lambda *_: Cover(alike, names[:0]))
    versions, leaving = [np.ones(len(everyone), bool)], []
    for _ in range(4):
        # A cover is drawn in secret, and one who is in it changes no sum by withdrawing.
        leaving.append(np.flatnonzero((fold == 0) & everyone.event & versions[-1])[0])
        input_sums(sites)
        withdraws(sites, everyone.patients[leaving[-1]])
        versions.append(np.isin(everyone.keys, summed(sites).keys))
    groups = [(fold == each) & (everyone.event == event) for each in range(2) for event in (False, True)]
    found = isolated(versions, groups)
    if cover != "default":
        assert set(leaving[1:]) <= set(found)
        return
    assert not len(found)
    for (one, two), group in ((pair, group) for pair in combinations(versions, 2) for group in groups):
        assert np.count_nonzero((one ^ two) & group) not in range(1, 10)
    # Each cover has taken the place of the one before.
    assert [np.count_nonzero(~version) for version in versions] == [0, 20, 21, 22, 23]


@pytest.mark.parametrize("event", [False, True])
def test_the_counts_do_not_tell_the_outcome(sites, event):
    before = summed(sites)
    input_sums(sites)
    withdraws(sites, before.patients[before.event == event][0])
    after = summed(sites)
    assert (len(before) - len(after), before.event.sum() - after.event.sum()) == (20, 10)


def test_no_inner_fold_differs_by_a_few(sites):
    before = summed(sites)
    input_sums(sites)
    withdraws(sites, before.patients[0])
    after = summed(sites)
    for inner in range(INNER_FOLDS):
        fold = EVERYONE.replace(inner=inner, validation=True)
        assert len(np.setxor1d(*(each.keys[fold.mask(each, STUDY)] for each in (before, after)))) > 100
    for test in held_out(STUDY):
        assert np.isin(after.keys[test.mask(after, STUDY)], before.keys[test.mask(before, STUDY)]).all()


def test_a_cover_fills_the_groups_of_every_study_and_landmark():
    studies = [STUDY, study_of(seed=3, prediction={"landmarks": [0, 200]}), study_of(seed=4, evaluation={"folds": 5})]
    records = surlon.read_records(STUDY, TABLE)
    names, nobody = names_of(records.patients), names_of([])
    for patient in range(5):
        cover = choose_cover([Grouping.of(each, records) for each in studies], names[[patient]], nobody, nobody)
        gone = np.isin(names, [*cover.fresh, names[patient]])
        for study in studies:
            for part in (records.event, records.at_risk(study.prediction.starts[-1])):
                counts = np.unique(np.column_stack([folds_of(study, records), part])[gone], axis=0, return_counts=True)
                assert counts[1].min() >= 10


def test_a_cover_has_the_inputs_that_the_patient_has():
    records = surlon.read_records(STUDY, TABLE.assign(a=TABLE["a"].where(np.arange(1500) % 15 == 0)))
    names, has = names_of(records.patients), ~np.isnan(records.numeric[:, 0])
    cover = choose_cover([Grouping.of(STUDY, records)], names[has][:1], names[:0], names[:0])
    assert np.isin(cover.fresh, names[has]).sum() >= 9


def test_a_site_with_too_few_like_the_patient_leaves_exact_runs_stopped(sites):
    few = OWN[OWN["event"]][:4]
    sites.write(TABLE[(TABLE["id"] % 3 > 0) | ~TABLE["event"] | TABLE["id"].isin(few["id"])])
    sites.approve(STUDY)
    sites.run(STUDY)
    # The second could be covered, but then the guard would pass a difference in which the first is the only event.
    for patient in (few["id"].iloc[0], OWN[~OWN["event"]]["id"].iloc[0]):
        assert "too few patients like them" in withdraws(sites, patient)
        with pytest.raises(UserError, match="differ from an earlier run's"):
            sites.run(STUDY)


def test_test_sets_that_are_too_small_are_never_summed_again_and_another_seed_goes_on(sites):
    folds = folds_of(STUDY, surlon.read_records(STUDY, OWN))
    first = np.array(sorted(OWN["id"], key=str))[folds == 0]
    events = OWN[OWN["event"] & OWN["id"].isin(first)]["id"]
    sites.write(TABLE[~TABLE["id"].isin(events[4:])])
    sites.approve(STUDY)
    sites.run(STUDY)
    before = summed(sites)
    assert "is withdrawn, because it has seed = 0" in withdraws(sites, events.iloc[0])
    with pytest.raises(UserError, match="use another, such as 1"):
        sites.approve(STUDY.with_settings(name="under another name"))
    sites.approve(other := STUDY.with_settings(seed=1))
    after = summed(sites)
    assert (len(before) - len(after), before.event.sum() - after.event.sum()) == (20, 10)
    sites.run(other)


def test_nobody_is_set_aside_if_no_run_has_summed_the_patient(sites):
    withdraws(sites, OWN["id"].iloc[0])
    assert len(summed(sites)) == len(OWN) - 1
