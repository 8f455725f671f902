"""Without epsilon, a bounded question is a plain sum: no clipping, no sampling and no noise."""

from bisect import bisect_left

import numpy as np
import pytest
import torch

from privacy import slow
from privacy.made_up import ordinary_patients, patient, records_of, scan_study
from surlon.data.cohort.roles import Selection
from surlon.features.workspace import Workspace
from surlon.questions.bounded import blank_predictor
from surlon.questions.follow_up import LifeTable
from surlon.questions.gradients import LinearGradient, NetworkGradient
from surlon.questions.plan import plan_of
from surlon.questions.residuals import HazardResiduals

TRAIN = Selection(role="train")
EXACT = {"epsilon": None, "train_network": None}
# A batch this small would leave most patients out of a private step.
STUDY = scan_study(privacy=EXACT, training={"batch_size": 2})
RECORDS = records_of([*ordinary_patients(24), patient(100, size=3, time=12.1), patient(101, time=500)])
LOG_HAZARD = np.random.default_rng(0).normal(-1, 0.5, plan_of(STUDY).blank_hazard().log_hazard.shape)
LARGEST_PRIVATE_BOUND = 3.5 * len(STUDY.prediction.landmarks) ** 0.5


def answer(question, study=STUDY):
    question.check(study)
    found = Workspace(study, RECORDS).ask(question)
    assert found.shape == question.shape(study)
    return found


def stirred_predictor(study):
    random, blank = np.random.default_rng(1), blank_predictor(study)
    weights = (blank.network + random.normal(0, 0.2, blank.network.shape)).astype(np.float32)
    return blank.replace(network=weights, linear=random.normal(0, 0.1, blank.linear.shape))


def unclipped_sum(terms):
    assert terms.flatten(1).norm(dim=1).max() > LARGEST_PRIVATE_BOUND, "clipping would not show"
    return terms.sum(0).numpy()


def test_the_life_table_counts_each_patient_once_at_each_landmark():
    ends, starts = plan_of(STUDY).pieces[1:], STUDY.prediction.starts
    expected = np.zeros((len(starts), len(ends) + 1, 2))
    for own, reached in slow.training_patients(STUDY, RECORDS):
        for landmark in np.flatnonzero(reached):
            expected[landmark, bisect_left(ends, own.time[0] - starts[landmark]), int(own.event[0])] += 1
    assert expected[:, -1].any() and expected.any(axis=1).all()
    np.testing.assert_array_equal(answer(LifeTable(selection=TRAIN)), expected)


def test_the_linear_gradient_is_the_plain_sum():
    random, blank = np.random.default_rng(1), blank_predictor(STUDY)
    scale, coefficients = random.normal(0, 0.3, (2, len(blank.linear))) * (random.random(len(blank.linear)) < 0.8)
    question = LinearGradient(
        selection=TRAIN,
        purpose="linear score",
        scaling=blank.scaling,
        scale=scale,
        coefficients=coefficients,
        log_hazard=LOG_HAZARD,
    )
    expected, used = np.zeros(question.shape(STUDY)), np.append(scale != 0, np.ones(LOG_HAZARD.shape[1], bool))
    expected[used] = unclipped_sum(slow.linear_gradients(STUDY, RECORDS, question))
    np.testing.assert_allclose(answer(question), expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("kind", ["surlonformer", "promise"])
def test_the_network_gradient_is_the_plain_sum_over_everyone(kind):
    study = STUDY.with_settings(model={"kind": kind})
    predictor = stirred_predictor(study)
    question = NetworkGradient(selection=TRAIN, predictor=predictor, log_hazard=LOG_HAZARD, dropout_seed=5)
    expected = unclipped_sum(slow.network_gradients(study, RECORDS, question))
    np.testing.assert_allclose(answer(question, study), expected, rtol=1e-3, atol=1e-4)


@torch.no_grad()
def test_the_residuals_are_expected_less_observed_events():
    predictor, log_hazard, terms = stirred_predictor(STUDY), LOG_HAZARD + 1, []
    network = slow.network_of(STUDY, predictor)
    for own, _ in slow.training_patients(STUDY, RECORDS):
        (share, event), score = slow.exposure(STUDY, own), slow.outputs(STUDY, predictor, network, own, None)
        terms.append(share * torch.exp(torch.tensor(log_hazard) + score) - event)
    found = answer(HazardResiduals(selection=TRAIN, predictor=predictor, log_hazard=log_hazard))
    np.testing.assert_allclose(found, unclipped_sum(torch.stack(terms)), rtol=1e-6, atol=1e-9)
