"""What competing events, delayed entry and site baselines add to the totals. Each attack must work when weakened."""

import numpy as np
import pytest

import surlon
from disclosure.solving import affine
from disclosure.test_curious import WEAKENED, assert_one_row, on_both, row_from_scores
from disclosure.totals import COLUMNS, cohort, of_kind, overheard, study_of
from surlon.data.cohort.roles import Selection
from surlon.features.moments import FeatureSums
from surlon.features.workspace import Workspace
from surlon.questions.cox import RiskSums
from surlon.questions.null_model import Information, ScoreSums
from surlon.questions.stratified import StratifiedLoss

EVERYONE_TRAINS = {"test_fraction": 0}


def totals_over_the_events(heard):
    """For each cause, the features' total over its events: the score statistic, plus what was expected."""
    pairs = zip(of_kind(heard, ScoreSums), of_kind(heard, Information), strict=True)
    return [scores[0, 0] + information[-1, :-1] for (_, scores), (_, information) in pairs]


def raw(heard, features):
    gain, offset = affine(of_kind(heard, Information)[0][0].scalings[0])
    return (features - offset) / gain


def total_over_everyone(heard):
    scaling, ((_, (patients, total, _)),) = of_kind(heard, Information)[0][0].scalings[0], of_kind(heard, FeatureSums)
    return (total - patients * scaling.feature_mean) * scaling.feature_gain


@on_both
@pytest.mark.parametrize("others", [[1], [1, 2]], ids=["all have the event", "all have one of two"])
def test_the_one_censored_patient(min_cell, others):
    table = cohort(120).assign(event=np.resize(others, 120))
    table.loc[0, "event"] = 0
    data = {"competing_values": [2]} if 2 in others else {}
    heard = overheard(study_of(min_cell, data=data, evaluation=EVERYONE_TRAINS), table)
    guess = raw(heard, total_over_everyone(heard) - sum(totals_over_the_events(heard)))
    assert_one_row([guess], table.loc[0, COLUMNS].to_numpy(float), min_cell)


@on_both
@pytest.mark.parametrize("censored", [0, 30])
def test_the_one_patient_with_a_competing_event(min_cell, censored):
    table = cohort(120).assign(event=[2] + [0] * censored + [1] * (119 - censored))
    heard = overheard(study_of(min_cell, data={"competing_values": [2]}, evaluation=EVERYONE_TRAINS), table)
    totals = totals_over_the_events(heard)
    guesses = [raw(heard, each) for each in (totals[-1], total_over_everyone(heard) - totals[0])]
    assert_one_row(guesses, table.loc[0, COLUMNS].to_numpy(float), min_cell)


@on_both
def test_the_one_patient_who_enters_late(min_cell):
    """Each cell's sum is a known mix of the patients' risks. The attack looks for a mix of cells that is theirs."""
    table = cohort(120).assign(entry=0.0)
    table.loc[0, ["entry", "time", "event"]] = 200, min(set(range(260, 400)) - set(table["time"])), True
    study = study_of(min_cell, data={"entry": "entry"}, evaluation=EVERYONE_TRAINS)
    steps = [pair for pair in of_kind(overheard(study, table), RiskSums) if pair[0].gradient_follows]
    records, cells = surlon.read_records(study, table), steps[0][0].cells[0]
    placement = cells.place(Workspace(study, records))
    shares = placement.hazards(placement.event.new_tensor(np.eye(cells.size))).numpy()
    mix = np.linalg.lstsq(shares, 1.0 * (records.entry > 0))[0]
    scores = [np.log(abs(total[0, :-1] @ mix)) for _, total in steps]
    guess = row_from_scores(steps[0][0].scorer.scalings[0], [each.scorer.weights[0, 0] for each, _ in steps], scores)
    assert_one_row([guess], table.loc[0, COLUMNS].to_numpy(float), min_cell)
    if min_cell != WEAKENED:
        assert np.diag(shares @ np.linalg.pinv(shares)).max() < 0.5


@on_both
def test_the_one_patient_who_is_unlike_their_site(min_cell):
    """Their indicator's row of the Hessian is their own features, less their site's mean, which is near everyone's."""
    table = cohort(6000).assign(site=np.resize([*"ABC"], 6000), flag=np.resize([0, 1, 0], 6000))
    table.loc[0, ["flag", "time"]] = 1, 300
    study = study_of(
        min_cell,
        data={"numeric": [*COLUMNS, "flag"], "site": "site"},
        model={"baseline": "site"},
        evaluation=EVERYONE_TRAINS,
    )
    heard = overheard(study, table)
    assert of_kind(heard, StratifiedLoss)
    ((question, hessian),) = of_kind(heard, Information)
    gain = affine(question.scalings[0])[0]
    weights = question.nulls[0].events(Workspace(study, records := surlon.read_records(study, table)))[0]
    centre = weights @ records.numeric[:, :4] / weights.sum()
    guess = centre + hessian[4, :4] / (hessian[4, 4] or 1) * gain[4] / gain[:4]
    assert_one_row([guess], table.loc[0, COLUMNS].to_numpy(float), min_cell)


@on_both
def test_the_one_censored_patient_of_a_fold(min_cell):
    study, table = (
        study_of(min_cell, evaluation={"folds": 2}),
        cohort(200).sort_values("id", key=lambda ids: ids.astype(str)),
    )
    tested = Selection(role="test").mask(surlon.read_records(study, table), study)
    table["event"] = np.where(tested, tested.cumsum() > 1, table["event"])
    heard = overheard(study, table)
    censored = []
    for at in (0, -1):
        own = [of_kind(heard, kind)[at] for kind in (FeatureSums, ScoreSums, Information)]
        gain, offset = affine(own[-1][0].scalings[0])
        patients = own[0][1][0, 0] - own[-1][1][-1, -1]
        censored.append((total_over_everyone(own) - totals_over_the_events(own)[0] - patients * offset) / gain)
    assert_one_row([censored[1] - censored[0]], table[COLUMNS].to_numpy()[tested][0], min_cell)


@pytest.mark.parametrize("censored", [3, 40])
def test_the_fit_and_the_baseline_sum_no_cells_that_differ_by_a_few(censored):
    """The fit's last weights are the baseline's."""
    table = cohort(200).assign(event=np.arange(200) >= censored)
    (fit, _), (baseline, _) = of_kind(overheard(study_of(evaluation=EVERYONE_TRAINS), table), RiskSums)[-2:]
    sizes = [np.searchsorted(np.sort(table["time"]), each.cells[0].edges[:-1], "right") for each in (fit, baseline)]
    assert len(sizes[0]) < len(sizes[1]) and np.isin(*sizes).all()
