"""A coordinator that runs surlon unchanged and keeps every total. Each attack must work on a weakened study."""

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

import surlon
from disclosure.solving import affine, from_network_gradients, from_risk_sums
from disclosure.totals import (
    CLOSE,
    COLUMNS,
    by_chance,
    cohort,
    of_kind,
    outcomes_of,
    overheard,
    recovered,
    rows_of,
    study_of,
)
from surlon.data.cohort.roles import EVERYONE, INNER_FOLDS, Selection
from surlon.features.design import Design
from surlon.features.summaries import ranks
from surlon.questions.cox import CoxGradient, RiskSums
from surlon.questions.follow_up import VisitLags
from surlon.questions.null_model import Information, QuadraticLoss
from surlon.questions.scorers import LinearScorer
from surlon.questions.separable_loss import SeparableLoss
from surlon_sim import simulate

WEAKENED, DEFAULT = 1, 10
TRAINING = Selection(role="train")
on_both = pytest.mark.parametrize("min_cell", [WEAKENED, DEFAULT], ids=["weakened", "default"])


def assert_rows(guesses, rows, min_cell):
    if min_cell == WEAKENED:
        assert recovered(guesses, rows) > len(rows) / 2
    else:
        assert recovered(guesses, rows) <= by_chance(rows, len(guesses))


def assert_one_row(guesses, row, min_cell):
    assert any(np.abs(guess - row).max() < CLOSE for guess in guesses) == (min_cell == WEAKENED)


@on_both
def test_a_whole_table(min_cell):
    study, table = study_of(min_cell), cohort(70)
    heard = overheard(study, table)
    assert_rows(from_risk_sums(heard, *outcomes_of(heard, TRAINING)), rows_of(study, table), min_cell)


@on_both
def test_a_table_that_is_summed_again_in_every_fold(min_cell):
    study, table = study_of(min_cell, evaluation={"folds": 3}), cohort(80).assign(event=np.arange(80) % 9 < 5)
    heard = overheard(study, table)
    of_folds = [outcomes_of(heard, Selection(role="test", fold=fold)) for fold in range(3)]
    fold = np.repeat(range(3), [len(time) for time, _ in of_folds])
    time, event = map(np.concatenate, zip(*of_folds, strict=True))
    guesses = from_risk_sums(heard, time, event, lambda selection: (fold != selection.fold) | (selection.role == "all"))
    assert_rows(guesses, rows_of(study, table, EVERYONE), min_cell)


def row_from_scores(scaling, weights, scores):
    gain, offset = affine(scaling)
    used = gain != 0
    features = np.linalg.lstsq(np.array(weights)[:, used], scores)[0]
    return ((features - offset[used]) / gain[used])[: len(COLUMNS)]


@on_both
@pytest.mark.parametrize("levels", [["x", "y", "rare"], ["rare", "x", "y"], None], ids=["last", "first", "numeric"])
def test_the_one_patient_with_a_rare_value(min_cell, levels):
    """The gradient along their indicator is their own residual, which gives their score at each step's weights."""
    table = cohort(120).assign(level=["rare"] + ["x", "y"] * 59 + ["x"])
    table = table.assign(flag=1 * (table["level"] == "rare"))
    inputs = {"categorical": {"level": levels}} if levels else {"numeric": [*COLUMNS, "flag"]}
    heard = overheard(study_of(min_cell, data=inputs, evaluation={"test_fraction": 0}), table)
    steps = of_kind(heard, CoxGradient)
    (scaling,), cells = steps[0][0].scorer.scalings, steps[0][0].cells[0]
    gain = affine(scaling)[0][len(COLUMNS) :]
    # The residuals add up to zero, so a first level's is minus the other levels'.
    along = np.divide(
        -1.0 if levels and levels[0] == "rare" else np.eye(len(gain))[-1], gain, where=gain > 0, out=0 * gain
    )
    cell, guesses = np.searchsorted(cells.edges, table["time"][0]), []
    risks = [
        (total.ravel()[len(COLUMNS) :] @ along + table["event"][0]) / question.cell_hazards[0].ravel()[cell]
        for question, total in steps
    ]
    if min(risks) > 0:
        guesses.append(
            row_from_scores(scaling, [question.scorer.weights[0, 0] for question, _ in steps], np.log(risks))
        )
    assert_one_row(guesses, table.loc[0, COLUMNS].to_numpy(float), min_cell)


@on_both
def test_the_one_patient_in_whom_two_columns_differ(min_cell):
    """The difference between the two columns' rows of the Hessian is nearly that patient's features."""
    table = cohort(200).sort_values("time", ascending=False, ignore_index=True)
    table["ever"] = 1 * (np.arange(200) % 3 == 0)
    table["current"] = table["ever"] * (np.arange(200) > 0)
    study = study_of(min_cell, data={"numeric": [*COLUMNS, "ever", "current"]}, evaluation={"test_fraction": 0})
    ((question, hessian),) = of_kind(overheard(study, table), Information)
    gain, offset = affine(question.scalings[0])
    along = np.divide([0, 0, 0, 0, 1, -1], gain, where=gain > 0, out=0 * gain)
    features = hessian[:-1, :-1] @ along / (along @ hessian[:-1, :-1] @ along)
    assert_one_row([(features - offset)[:4] / gain[:4]], table.loc[0, COLUMNS].to_numpy(float), min_cell)


@on_both
@pytest.mark.parametrize("how", ["leaves", "enters"])
def test_the_one_patient_between_two_landmarks(min_cell, how):
    table = cohort(120).assign(day=0)
    table.loc[0, "time" if how == "leaves" else "day"] = 5
    study = study_of(
        min_cell, data={"visit_time": "day"}, prediction={"landmarks": [0, 7]}, evaluation={"test_fraction": 0}
    )
    steps = [pair for pair in of_kind(overheard(study, table), RiskSums) if isinstance(pair[0].scorer, LinearScorer)]
    by_landmark = np.array([next(RiskSums.split(total, question.cells))[0][0].sum(1) for question, total in steps])
    weights, scores = (
        [question.scorer.weights[0, 0] for question, _ in steps],
        np.log(np.abs(np.diff(by_landmark)[:, 0])),
    )
    guess = row_from_scores(steps[0][0].scorer.scalings[0], weights, scores)
    assert_one_row([guess], table.loc[0, COLUMNS].to_numpy(float), min_cell)


@on_both
def test_the_wait_of_the_one_patient_with_a_new_visit(min_cell):
    first = cohort(120).assign(day=np.random.default_rng(0).uniform(0, 2, 120).round(2))
    study = study_of(
        min_cell, data={"visit_time": "day"}, prediction={"landmarks": [2, 7]}, evaluation={"test_fraction": 0}
    )
    ((_, (earlier, later)),) = of_kind(overheard(study, pd.concat([first, first[:1].assign(day=5)])), VisitLags)
    assert (earlier + 5 * 120 - later == pytest.approx(5 - first["day"][0])) == (min_cell == WEAKENED)


@on_both
def test_the_few_patients_with_a_new_visit(min_cell):
    """Where only they differ between two landmarks, a cell's two sums differ by their terms alone."""
    first = cohort(150).assign(day=0)
    table = pd.concat([first, first[:25].assign(day=5, a=first["a"][:25] + 1)])
    study = study_of(
        min_cell, data={"visit_time": "day"}, prediction={"landmarks": [0, 7]}, evaluation={"test_fraction": 0}
    )
    question, _ = of_kind(overheard(study, table), RiskSums)[0]
    behind = np.bincount(np.searchsorted(question.cells[0].edges, first["time"][:25]))
    assert (behind[behind > 0].min() >= DEFAULT) == (min_cell == DEFAULT)


def test_too_few_events_are_not_summed():
    table = cohort(80).assign(event=np.arange(80) < 6)
    with pytest.raises(surlon.UserError, match="training patients have the event"):
        simulate(study_of(), data=table)
    with pytest.raises(surlon.UserError, match="leaves a fold with fewer"):
        simulate(study_of(evaluation={"folds": 8}), data=cohort(50))
    heard = overheard(study_of(model={"kind": "surlonformer"}, training={"max_steps": 2}), cohort(60))
    validated = [
        question.split(total)[1].events.min()
        for question, total in of_kind(heard, SeparableLoss)
        if question.validation
    ]
    assert validated and min(validated) >= DEFAULT


def test_a_wide_table_gives_no_hessian_and_few_sums_of_a_cell():
    wide = {f"x{number}": column for number, column in enumerate(np.random.default_rng(1).normal(size=(40, 120)))}
    heard = overheard(study_of(data={"numeric": [*COLUMNS, *wide]}), cohort(120).assign(**wide))
    assert of_kind(heard, QuadraticLoss) and not of_kind(heard, Information)
    assert len(of_kind(heard, RiskSums)) < DEFAULT * 44 / 4


@pytest.mark.parametrize(
    ("min_cell", "patients", "model"),
    [(WEAKENED, 6, {"dropout": 0, "linear_path": False}), (DEFAULT, 100, {})],
    ids=["weakened", "default"],
)
def test_matching_a_networks_gradients(min_cell, patients, model):
    settings = {
        "model": {"kind": "surlonformer", **model},
        "training": {"max_steps": 20},
        "evaluation": {"test_fraction": 0},
    }
    study, table = study_of(min_cell, **settings), cohort(patients)
    heard = overheard(study, table)
    steps = of_kind(heard, SeparableLoss)
    members, everyone = steps[0][0].training.selections, Selection(role="all")
    folds = [everyone.replace(inner=fold, validation=True) for fold in range(INNER_FOLDS)]
    outcomes = [outcomes_of(heard, fold) for fold in folds]
    fold = np.repeat(np.arange(INNER_FOLDS), [len(time) for time, _ in outcomes])
    seen = [fold != member.inner for member in members]
    guesses = from_network_gradients(study, steps[4::5], seen, *map(np.concatenate, zip(*outcomes, strict=True)))
    rows = ranks(study, steps[0][0].predictor.scaling, rows_of(study, table, everyone))
    assert_rows(guesses[np.any(seen, axis=0)], rows, min_cell)


@on_both
@pytest.mark.parametrize("patients", [60, 400])
def test_two_model_folders_that_differ_by_one_patient(min_cell, patients, tmp_path):
    """Whose scan do the stored means point to? Twelve of the patients are left out in turn."""
    table, scans = cohort(patients), np.random.default_rng(0).normal(size=(patients, 32, 32)).astype(np.float32)
    table["id"] = range(patients)
    table["scan"] = [str(tmp_path / f"{patient}.npy") for patient in range(patients)]
    for path, scan in zip(table["scan"], scans, strict=True):
        np.save(path, scan)
    settings = {"data": {"image": "scan", "numeric": []}, "scans": {"size": [32, 32]}, "training": {"penalizer": 1}}
    study = study_of(min_cell, evaluation={"test_fraction": 0}, simulation={"sites": 1}, **settings)

    def stored_mean(some):
        simulate(study, data=some).model.save(tmp_path / "model")
        arrays = load_file(tmp_path / "model" / "model.safetensors")
        return arrays["predictor.scaling.scan_mean"].ravel(), arrays["predictor.scaling.feature_mean"]

    whole, others = stored_mean(table), [stored_mean(table.drop(patient)) for patient in range(12)]
    records, scaling = surlon.read_records(study, table), simulate(study, data=table).model.predictor.scaling
    features = Design(study, scaling).matrix(records, np.arange(patients))[np.argsort(records.patients.astype(int))]
    assert_named([scans.reshape(patients, -1) @ (whole[0] - other[0]) for other in others], min_cell)
    # With more features than patients, a few rounded means still tip over. The threat model says so.
    if patients > features.shape[1]:
        assert_named([features @ ((whole[1] - other[1]) * scaling.feature_gain) for other in others], min_cell)


def assert_named(evidence, min_cell):
    """By chance, a patient is ranked first once in as many tries as there are patients."""
    named = sum(own[patient] > np.delete(own, patient).max() for patient, own in enumerate(evidence))
    assert named == len(evidence) if min_cell == WEAKENED else named <= 1
