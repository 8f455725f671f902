from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import surlon
from federation.toy import every_question
from privacy import made_up
from privacy.made_up import ordinary_patients, patient, records_of, scan_study
from privacy.one_of_each import TEST, questions
from surlon.data.cohort.roles import EVERYONE, trainings
from surlon.features.design import Design
from surlon.features.workspace import Workspace
from surlon.models.networks.surlonformer import SurLonFormer
from surlon.privacy.noise import clipped_sum, poisson_sample
from surlon.questions.allocation import budget_of
from surlon.questions.bounded import BoundedQuestion
from surlon.questions.gradients import LinearGradient, NetworkGradient
from surlon.questions.plan import plan_of

STUDIES = {kind: scan_study(model={"kind": kind}) for kind in ("surlonformer", "promise")}
STUDIES["no ranges"] = scan_study(privacy={"bounds": {}, "image_bounds": None, "colluding_sites": 1})
OTHERS = ordinary_patients(9)

extreme_patients = st.builds(
    patient,
    st.integers(100, 10**6),
    visits=st.sampled_from([1, 2, 40]),
    size=st.sampled_from([0, 1, 30, 1e6, 1e37, 1e300]),
    time=st.sampled_from([1e-6, 6, 6.000001, 12.000001, 18, 1e9]),
    event=st.booleans(),
    held_out=st.booleans(),
)
EARLIEST_EVENT = patient(100, visits=40, size=30, time=12.000001)


def neighbours(study, others, added):
    middle = len(others) // 2
    return [Workspace(study, records_of([*others[:middle], *extra, *others[middle:]])) for extra in ([], [added])]


def movement(value, sites):
    with np.errstate(all="ignore"):
        return np.linalg.norm(value(sites[1]) - value(sites[0]))


def share_of_bound(question, sites):
    question.check(sites[0].study)
    release = question.release(sites[0].study)
    return round(movement(lambda site: question.total(site, release), sites) / release.sensitivity, 12)


def test_the_property_covers_every_bounded_question_and_every_release():
    study = STUDIES["no ranges"]
    assert set(map(type, questions(study))) == {q for q in every_question().values() if issubclass(q, BoundedQuestion)}
    assert {question.release(study) for question in questions(study)} == set(budget_of(study).releases)


@pytest.mark.parametrize("kind", STUDIES)
@settings(max_examples=16)
@given(extreme_patients, st.sampled_from([0, 1, 9]), st.integers(0, 99), st.sampled_from([0.3, 0.3, 1e3]))
@example(EARLIEST_EVENT, 9, 0, 0.3)
@example(EARLIEST_EVENT | {"held_out": True}, 9, 0, 0.3)
@example(patient(101, visits=40, size=1e300, time=6.000001), 9, 0, 0.3)
def test_one_patient_moves_no_release_past_its_bound(kind, added, others, seed, wildness):
    study = STUDIES[kind]
    sites = neighbours(study, OTHERS[:others], added)
    for question in questions(study, seed, wildness):
        share = share_of_bound(question, sites)
        assert share <= 1, type(question).__name__
        if question.selection != EVERYONE and (question.selection == TEST) != added["held_out"]:
            assert share == 0, f"{type(question).__name__} touches a role that it does not list"


@pytest.mark.parametrize("held_out", [False, True])
def test_one_long_history_does_not_lengthen_the_others_padding(held_out, monkeypatch):
    forward, study = SurLonFormer.forward, STUDIES["surlonformer"]

    def overflows_on_long_padding(self, batch):
        return forward(self, batch) * (torch.inf if batch.time.shape[1] > 4 else 1)

    monkeypatch.setattr(SurLonFormer, "forward", overflows_on_long_padding)
    sites = neighbours(study, ordinary_patients(60), patient(100, visits=9, held_out=held_out))
    assert all(share_of_bound(question, sites) <= 1 for question in questions(study, wildness=0.3))


def test_the_bounds_are_not_slack():
    study = STUDIES["no ranges"]
    for question in questions(study, wildness=0.3):
        added = [patient(100, size=size, time=12.1, held_out=question.selection == TEST) for size in (5, 500)]
        assert max(share_of_bound(question, neighbours(study, OTHERS, each)) for each in added) > 0.5, type(
            question
        ).__name__


def test_the_same_property_fails_for_a_clipped_batch_cox_loss():
    def clipped_gradient(site):
        """Each patient's part of the partial likelihood's gradient is clipped to 1, as Opacus would."""
        features = torch.tensor(np.nan_to_num(site.records.numeric[site.records.offsets[:-1]]))
        time, event = map(torch.tensor, site.records.outcome)
        score = features.sum(1).requires_grad_()
        risk_sets = score.expand(len(time), -1).masked_fill(time < time[:, None], -torch.inf).logsumexp(1)
        (derivative,) = torch.autograd.grad(((risk_sets - score) * event).sum(), score)
        return clipped_sum([derivative[:, None] * features], 1)

    outlasts_everyone = patient(100, visits=1, time=1e9, event=False) | {"numeric": np.full((1, 2), 30.0)}
    sites = neighbours(STUDIES["surlonformer"], ordinary_patients(60), outlasts_everyone)
    assert movement(clipped_gradient, sites) > 5
    assert all(share_of_bound(question, sites) <= 1 for question in questions(STUDIES["surlonformer"], wildness=0.3))


@pytest.mark.parametrize("kind", STUDIES)
def test_a_site_without_patients_sends_the_plans_noise(kind):
    study = STUDIES[kind]
    site, standardised = Workspace(study, records_of([])), []
    for question in questions(study):
        first, second = site.ask(question), site.ask(question)
        assert first.shape == question.shape(study)
        assert (first != second).mean() > 0.99
        standardised += [answer.ravel() / question.release(study).noise for answer in (first, second)]
    pooled = np.concatenate(standardised)
    assert abs(pooled.mean()) < 0.15
    assert pooled.std() == pytest.approx(1, abs=0.1)


@pytest.mark.system_noise
def test_samples_are_poisson_and_do_not_follow_any_seed():
    draws = []
    for _ in range(400):
        np.random.seed(0), torch.manual_seed(0)
        draws.append(poisson_sample(100, 0.2))
    sizes = np.sum(draws, axis=1)
    assert sizes.mean() == pytest.approx(20, abs=1)
    assert sizes.var() == pytest.approx(16, rel=0.4)


def test_the_network_sees_only_the_plans_sample():
    study = scan_study(training={"batch_size": 45, "max_steps": 2})
    question = next(each for each in questions(study, wildness=0.3) if isinstance(each, NetworkGradient))
    release, site = question.release(study), Workspace(study, records_of([patient(1)]))
    assert release.sample_rate == 0.1
    assert [each.name for each in budget_of(study).releases if each.sample_rate < 1] == ["network"]
    assert 0 < sum(question.total(site, release).any() for _ in range(150)) < 40


@pytest.mark.parametrize("seed", range(4))
def test_weights_made_to_amplify_rounding_do_not_pass_the_linear_gradients_bound(seed):
    random, columns = np.random.default_rng(seed), [f"c{number}" for number in range(40)]
    study = made_up.table_study(
        data={"numeric": columns}, privacy={"bounds": dict.fromkeys(columns, (-4, 4))}, evaluation={"test_fraction": 0}
    )
    table = made_up.table(400)
    records = surlon.read_records(study, table.assign(**{name: random.normal(size=len(table)) for name in columns}))
    cancelling = random.normal(size=40)
    cancelling[-1] -= cancelling.sum()
    question = LinearGradient(
        selection=trainings(study)[0],
        purpose="linear score",
        scaling=Design.blank(study).scaling.replace(feature_mean=np.full(40, -1e30), feature_gain=np.full(40, 1e-30)),
        scale=np.ones(40),
        coefficients=3e16 * cancelling,
        log_hazard=plan_of(study).blank_hazard().log_hazard,
    )
    release = question.release(study)
    for size in range(392, 400):
        without, with_one = (
            question.total(Workspace(study, records.take(np.arange(first, size))), release) for first in (1, 0)
        )
        assert np.linalg.norm(with_one - without) <= release.sensitivity


@pytest.mark.parametrize("kind", ["surlonformer", "promise"])
@settings(max_examples=8)
@given(extreme_patients, st.sampled_from([0, 0.4, 0.7, 0.999]), st.integers(0, 99))
@example(patient(100, time=18, event=False), 0.7, 0)
@example(patient(100, time=18, event=False, held_out=True), 0, 0)
def test_nor_does_one_who_enters_late_or_has_a_competing_event(kind, added, unseen, seed):
    study = STUDIES[kind].with_settings(data={"competing_values": [2], "entry": "entry"})
    sites = neighbours(study, OTHERS, added)
    for at, site in enumerate(sites):
        records = site.records
        entry = records.time * np.where(records.patients == str(added["key"]), unseen, 0.5)
        sites[at] = Workspace(study, replace(records, competing=~records.event, entry=entry))
    asked = questions(study, seed, 0.3)
    assert {question.release(study) for question in asked} == set(budget_of(study).releases)
    assert all(share_of_bound(question, sites) <= 1 for question in asked)
    assert budget_of(study).cost("train") <= study.privacy.epsilon
