"""The sums behind hazard ratios, alone and beside those of training. Each attack must work on a weakened study."""

import numpy as np
import pytest

import surlon
from disclosure.solving import from_risk_sums
from disclosure.totals import CLOSE, COLUMNS, by_chance, cohort, of_kind, overheard, recovered, study_of
from surlon.data.cohort.roles import Selection
from surlon.estimation.hazard_allowance import Allowance
from surlon.features.workspace import Workspace
from surlon.protocol.codes import Refusal
from surlon.questions.catalogue import questions_of
from surlon.questions.hazard_sums import HazardInformation, HazardScores, RiskSetMoments
from surlon.questions.within_sites import WithinSiteSums
from surlon.survival.event_times import EventTimes
from surlon.survival.partial_likelihood import TiedRiskSets
from surlon_sim.in_process import federate

EVERYONE = {"evaluation": {"test_fraction": 0}}
on_both = pytest.mark.parametrize("min_cell", [1, 10], ids=["weakened", "default"])


def is_first_row(guess, table):
    return bool(np.abs(guess[:4] - table.loc[0, COLUMNS].to_numpy(float)).max() < CLOSE)


def in_own_units(study, question, standardised):
    covariates = question.analysis.covariates
    return standardised / covariates.gains(study) + covariates.centres(study)


def patients_terms(study, question, records):
    """For each point, a function from everyone's inputs to each patient's part in its sums, written the slow way.

    The attacker is given each patient's outcome and site, and every site's own risk sets.
    """
    ((_, rows), *_), min_cell = question.rows(Workspace(study, records)), study.privacy.min_cell
    slots, times, covariates = np.arange(rows.slots), question.times["event"], question.analysis.covariates
    at_risk = (rows.first[:, None] <= slots) & (slots < rows.stop[:, None])
    fails = (slots == rows.stop[:, None] - 1) & rows.event[:, None]
    for point in question.points:
        basis = times.basis(point.degree, min_cell)[:, : len(point.risk_sets)]
        hazard, mean = np.zeros(at_risk.shape), np.zeros((*at_risk.shape, 4))
        for group in [records.site == name for name in set(records.site)] if point.stratified else [slice(None)]:
            weighted = rows.risk(point.beta)[group, None] * np.insert(rows.x[group], 0, 1, axis=1)
            own = fails[group].sum(0), np.stack([at_risk[group].T @ weighted, fails[group].T @ weighted])
            sets = TiedRiskSets.of(
                *own if point.stratified else (times.events[0], times.moments(basis @ point.risk_sets))
            )
            hazard[group] = at_risk[group] * sets.hazard[0].T - fails[group] * sets.relief[0].T
            mean[group] = sets.mean
        weights = times.kaplan_meier ** np.arange(3)[:, None]

        def terms(inputs, point=point, basis=basis, hazard=hazard, mean=mean, weights=weights):
            x = (inputs - covariates.mean) * covariates.gain
            expected, about = hazard * np.exp((x @ point.beta).clip(-20, 20))[:, None], x[:, None] - mean
            scores = weights[:2] @ ((fails - expected)[..., None] * about)
            parts = {
                "outliers": np.zeros(len(x)),
                "score": scores[:, 0],
                "expected": (basis.T * expected[:, None]) @ basis,
            }
            parts["offset"] = (basis.T * expected[:, None]) @ about
            if isinstance(question, HazardInformation):
                spread = [
                    (about * (own * expected)[..., None]).mT @ about for own in weights[: 1 + 2 * point.over_time]
                ]
                both = scores[:, : 1 + point.over_time].reshape(len(x), -1)[:, : 8 * point.robust]
                parts |= {"time score": scores[:, 1] * point.timed, "information": np.stack(spread, 1)}
                parts["products"] = both[:, None] * both[..., None]
                parts["margins"] = np.zeros((len(x), len(spread), 5))
            return np.hstack([each.reshape(len(x), -1) for each in parts.values()])

        yield terms


@pytest.mark.parametrize("weakened", [True, False], ids=["weakened", "default"])
def test_all_of_a_runs_totals_with_those_for_hazard_ratios(weakened, monkeypatch):
    """The default cohort is about the smallest that gets hazard ratios. The weakened one has no limit on sums."""
    if weakened:
        monkeypatch.setattr("surlon.estimation.hazard_ratios.allowance", lambda *_: Allowance(6, 16, True))
        monkeypatch.setattr(EventTimes, "highest_degree", lambda *_: 16)
    patients = 14 if weakened else 128
    table = cohort(patients).assign(site=np.arange(patients) % 2, event=np.arange(patients) >= 24 * (not weakened))
    table["time"] = table["time"].rank(method="first")
    study = study_of(data={"site": "site"}, **EVERYONE)
    heard, records = overheard(study, table), surlon.read_records(study, table)
    asked = of_kind(heard, HazardScores)
    terms = [own for question, _ in asked for own in patients_terms(study, question, records)]
    totals = np.concatenate([total for _, total in asked])
    distinct = np.unique(totals.round(9), return_index=True)[1]

    def more(rows):
        here, *moved = (
            np.hstack([own(at) for own in terms])[:, distinct] for at in (rows, *rows + 1e-6 * np.eye(4)[:, None])
        )
        return here.sum(0) - totals[distinct], ((np.stack(moved, 1) - here[:, None]) / 1e-6).reshape(rows.size, -1).T

    assert np.abs(more(records.numeric)[0]).max() < 1e-6
    assert weakened or len(distinct) <= records.numeric.size / 3
    guesses = from_risk_sums(heard, records.time, records.event, steps=12, more=more)
    found = recovered(guesses, records.numeric)
    assert found > patients / 2 if weakened else found <= by_chance(records.numeric, patients)


@on_both
def test_the_one_patient_who_is_unlike_their_site(min_cell):
    """That column's row of the stratified Hessian is theirs, less the mean of their site's risk sets."""
    table = cohort(4000).assign(site=np.arange(4000) % 2, scanner=np.arange(4000) % 2)
    table[COLUMNS] = np.random.default_rng(1).normal(size=(4000, 4))
    table.loc[0, ["scanner", "time"]] = 1, 200
    study = study_of(min_cell, data={"site": "site", "numeric": [*COLUMNS, "scanner"]}, **EVERYONE)
    question, total = of_kind(overheard(study, table), HazardInformation)[-1]
    row = question.split(study, total)[1, "information"][0, -1]
    jump = question.analysis.covariates.gain[-1]
    assert is_first_row(in_own_units(study, question, jump * row / (row[-1] or 1)), table) == (min_cell == 1)


@on_both
def test_the_one_event_at_a_level(min_cell):
    """The level's row of the sandwich's middle is nearly that patient's."""
    table = cohort(6000).assign(level=1 * (np.arange(6000) < 600))
    table[COLUMNS] = np.random.default_rng(1).normal(size=(6000, 4))
    table.loc[:599, "event"] = np.arange(600) == 0
    table.loc[0, "time"] = 100
    study = study_of(min_cell, data={"numeric": [*COLUMNS, "level"]}, simulation={"sites": 1}, **EVERYONE)
    question, total = of_kind(overheard(study, table), HazardInformation)[-1]
    sums = question.split(study, total)
    row = sums[0, "products"][4, :5] if sums[0, "products"].size else np.ones(5)
    jump = question.analysis.covariates.gain[-1]
    assert is_first_row(in_own_units(study, question, jump * row / row[4]), table) == (min_cell == 1)
    assert bool(sums[0, "time score"][4]) == (min_cell == 1)


@pytest.mark.parametrize("checked", [False, True], ids=["weakened", "default"])
@pytest.mark.parametrize("how", ["incomplete", "tested"])
def test_the_one_event_by_which_the_analysis_differs_from_training(checked, how, monkeypatch):
    """Both give the events' total of each input."""
    table = cohort(300).assign(e=np.random.default_rng(1).normal(size=300), split="train")
    table.loc[:19, "event"] = np.arange(20) == 0
    table.loc[:19, "e" if how == "incomplete" else "split"] = np.nan if how == "incomplete" else "test"
    if not checked:
        counts = HazardScores.split
        monkeypatch.setattr(
            "surlon.questions.analysis_counts.AnalysisCounts.split",
            lambda *asked: {at: own * [1, 0, 0, 0] for at, own in counts(*asked).items()},
        )
    held_out = {"data": {"split": "split"}} if how == "tested" else EVERYONE
    study = study_of(data={"numeric": [*COLUMNS, "e"]}).with_settings(**held_out)
    heard = overheard(study, table)
    trained = table[table["event"] & (table["split"] == "train")]
    question, total = of_kind(heard, HazardScores)[0]
    sums, events = question.split(study, total), question.times["event"].events.sum()
    of_events = in_own_units(study, question, (sums[0, "score"] + sums[0, "offset"][0]) / events)[:4] * events
    difference = (of_events - trained[COLUMNS].sum().to_numpy()) * (1 if how == "tested" else -1)
    assert is_first_row(difference, table) != checked


@pytest.mark.parametrize("censored", [1, 10])
def test_a_test_set_with_few_censored_patients_is_not_summed(censored):
    """Its events' total, taken from its total in Table 1, would be theirs."""
    table = cohort(300).assign(split=np.where(np.arange(300) < 40, "test", "train"))
    table.loc[:39, "event"] = np.arange(40) >= censored
    asked = of_kind(overheard(study_of(data={"split": "split"}), table), HazardScores)
    assert {question.analysis.selection.role for question, _ in asked} == {"train" if censored == 1 else "all"}


@pytest.mark.parametrize("events", [9, 10])
def test_the_scores_of_a_few_test_events_are_not_summed_within_sites(events):
    """The cohort is too small for hazard ratios, so the check for confounding by site falls to the score."""
    row = np.arange(90)
    event = np.where(row < 30, row < events, row % 3 != row // 3 % 3)
    table = cohort(90).assign(site=row % 3, split=np.where(row < 30, "test", "train"), event=event)
    asked = of_kind(overheard(study_of(data={"site": "site", "split": "split"}), table), WithinSiteSums)
    assert [round(total[0]) for _, total in asked] == ([] if events == 9 else [10])


def test_single_risk_sets_are_summed_only_where_min_cell_is_1():
    study, table = study_of(1, **EVERYONE), cohort(150)
    question, total = of_kind(overheard(study, table), RiskSetMoments)[0]
    failing = question.split(study, total)["event"][1, question.times["event"].events[0] == 1]
    guesses = in_own_units(study, question, failing[:, 1:] / failing[:, :1])
    assert recovered(guesses, table[COLUMNS].to_numpy()) == len(guesses) > 75
    assert "RiskSetMoments" not in questions_of(study_of())


def test_a_site_refuses_finer_sums_than_a_run_needs():
    study, table = study_of(**EVERYONE), cohort(300)
    usual = of_kind(overheard(study, table), HazardInformation)[0][0]
    pooled, slots = usual.points[0], usual.times["event"].events.size
    of_a_fold = usual.analysis.replace(selection=Selection(role="all", inner=0, validation=True))
    refused = {
        "finer in time": usual.replace(points=(pooled.replace(degree=9, risk_sets=np.zeros((10, 5))),)),
        "not a smooth curve": usual.replace(points=(pooled.replace(risk_sets=np.ones((2, slots, 5))),)),
        "one model of each": usual.replace(points=(pooled, pooled)),
        "of everyone": usual.replace(analysis=of_a_fold),
    }

    def put(sites, _):
        for words, question in refused.items():
            with pytest.raises(Refusal, match=words):
                sites.ask(question)
        return sites.ask(usual)

    assert federate(study, {"site": surlon.read_records(study, table)}, put).any()
    assert HazardInformation.quota(study) == 4
