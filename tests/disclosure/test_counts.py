"""What the counts may not show. Two tables that differ only in that must get the same answer to a run's question."""

import numpy as np
import pandas as pd
import pytest

import surlon
from disclosure.totals import COLUMNS, cohort, of_kind, overheard, study_of
from surlon.features.moments import DepartureCounts, InputSquares
from surlon.features.workspace import Workspace
from surlon.protocol.codes import Code, Refusal
from surlon.questions.analysis_counts import RowCounts
from surlon.questions.characteristics import CharacteristicOverlaps, CharacteristicSums
from surlon.questions.differences import fingerprint_of
from surlon.questions.evaluation import RankedOutcomes, ScoreTables, SubgroupCounts
from surlon.questions.follow_up import ExitTimes
from surlon.questions.hazard_sums import HazardScores
from surlon_sim.in_process import federate

PATIENTS, TESTED = 400, 120
EVERYONE = {"test_fraction": 0}
FLAGGED = {"numeric": [*COLUMNS, "x", "y"]}


def first_questions(study, table, *kinds):
    heard = overheard(study, table)
    return [of_kind(heard, kind)[0][0] for kind in kinds]


def answer(question, study, table):
    return question.compute(Workspace(study, surlon.read_records(study, table)))


def tells_apart(question, study, one, other):
    return not np.array_equal(answer(question, study, one), answer(question, study, other))


def with_split(table):
    return table.assign(part=np.where(table.index < TESTED, "test", "train"))


@pytest.mark.parametrize(
    ("counts", "sums"),
    [(RowCounts, HazardScores), (CharacteristicOverlaps, CharacteristicSums)],
    ids=["rows", "table 1"],
)
def test_other_ordinary_measurements_give_the_same_counts(counts, sums):
    study, table = study_of(evaluation=EVERYONE), cohort(PATIENTS)
    others = table.assign(**cohort(PATIENTS, seed=1)[COLUMNS])
    counted, summed = first_questions(study, table, counts, sums)
    assert tells_apart(summed, study, table, others)
    assert not tells_apart(counted, study, table, others)


def test_departures_show_the_side_of_the_mean_and_not_the_distance():
    study, table = study_of(evaluation=EVERYONE), cohort(PATIENTS)
    farther = table.assign(**(3 * table[COLUMNS] - 2 * table[COLUMNS].mean()))
    counted, summed = first_questions(study, table, DepartureCounts, InputSquares)
    assert tells_apart(summed, study, table, farther)
    assert not tells_apart(counted, study, table, farther)


def test_an_extreme_value_shows_only_by_its_band():
    study, table = study_of(evaluation=EVERYONE), cohort(PATIENTS)
    (question,) = first_questions(study, table, RowCounts)
    seven, eleven, fifteen = (table.assign(a=table["a"].mask(table.index == 0, value)) for value in (7.5, 10.5, 15.5))
    assert tells_apart(question, study, eleven, fifteen)
    assert not tells_apart(question, study, seven, eleven)


def test_a_site_stops_counting_who_has_an_input_at_min_cell():
    study, table = study_of(evaluation=EVERYONE), cohort(PATIENTS)
    (question,) = first_questions(study, table, CharacteristicOverlaps)
    nine, ten, many = (table.assign(a=table["a"].where(table.index < count)) for count in (9, 10, 200))
    assert tells_apart(question, study, nine, ten)
    assert not tells_apart(question, study, ten, many)


def test_a_site_stops_counting_who_differs_between_landmarks_or_runs_at_min_cell():
    table = cohort(PATIENTS).assign(day=0)
    study = study_of(data={"visit_time": "day"}, prediction={"landmarks": [0, 8]}, evaluation=EVERYONE)
    visits = pd.concat([table, table.assign(day=7, a=table["a"] + 1)])
    (question,) = first_questions(study, visits, CharacteristicOverlaps)
    site, earlier = (Workspace(study, surlon.read_records(study, own)) for own in (visits, table[:200]))
    site.earlier = {"first": fingerprint_of(earlier)}
    (counts,) = question.split(study, question.compute(site))
    assert counts["inputs"][0].tolist() == [10, 10, 10]
    assert counts["runs"].max() == 10


def test_a_site_stops_counting_whom_a_term_sets_apart_at_min_cell():
    """This site's `x` is all above the pooled mean, so its patients are compared with their own median."""
    study = study_of(data=FLAGGED, evaluation=EVERYONE)
    table = cohort(PATIENTS).assign(x=lambda own: own.index % 2, y=lambda own: own["a"] ** 2)
    (question,) = first_questions(study, table, RowCounts)
    counts = question.split(study, answer(question, study, table.assign(x=table["x"] + 1)))
    for name in ("patients", "unusual", "third value", "lookalikes", ("event", "unlike site")):
        assert counts[name].max() == 10, name


def test_a_site_stops_counting_the_events_at_a_level_at_min_cell():
    """The level has 100 patients in each table, and another share of the same events."""
    study, table = study_of(data=FLAGGED, evaluation=EVERYONE), cohort(PATIENTS).assign(y=lambda own: own["a"] ** 2)
    table["event"] = table.index < 200
    nine, ten, many = (table.assign(x=1 * table.index.isin(range(200 - n, 300 - n))) for n in (9, 10, 50))
    (question,) = first_questions(study, many, RowCounts)
    assert tells_apart(question, study, nine, ten)
    assert not tells_apart(question, study, ten, many)


@pytest.mark.parametrize("weakened", [True, False], ids=["weakened", "default"])
def test_how_long_one_patient_had_two_levels_together(weakened, monkeypatch):
    """Everyone has three rows. Patient 0 alone has both flags, in one row or in two."""
    patients = cohort(PATIENTS).assign(x=lambda own: 1 * (own.index % 4 == 0), y=lambda own: 1 * (own.index % 4 == 1))
    first, second = (patients.assign(start=start, time=start + 2, event=False) for start in (0, 2))
    table = pd.concat([first, second, patients.assign(start=4)], ignore_index=True)
    once, twice = (table.assign(y=table["y"].mask(table.index.isin(rows), 1)) for rows in ([0], [0, PATIENTS]))
    data = {"patient": "id", "visit_time": "start", "stop": "time", "event": "event", "time_unit": "days"} | FLAGGED
    prediction = {"landmarks": [0], "horizons": [365]}
    study = surlon.load_study(
        {"data": data, "model": {"kind": "cox"}, "prediction": prediction, "evaluation": EVERYONE}
    )
    (question,) = first_questions(study, once, RowCounts)
    if weakened:
        monkeypatch.setattr(np, "ceil", lambda values, ceil=np.ceil: values if np.ndim(values) == 2 else ceil(values))
    assert tells_apart(question, study, once, twice) == weakened


def test_no_outcome_moves_a_subgroups_count():
    levels = {"categorical": {"x": [0, 1], "y": [0, 1, 2]}, "split": "part"}
    study = study_of(data=levels, evaluation={"subgroups": ["x", "y"]})
    table = with_split(cohort(PATIENTS)).assign(x=lambda own: own.index % 2, y=lambda own: own.index % 3)
    others = table.assign(**cohort(PATIENTS, seed=1)[["time", "event"]])
    counted, tabulated = first_questions(study, table, SubgroupCounts, ScoreTables)
    assert tells_apart(tabulated, study, table, others)
    assert not tells_apart(counted, study, table, others)


def assert_closed_by_default(question, weak, table):
    """The default run does not ask it, and a site of the default study refuses what the weakened run asked."""
    study = weak.with_settings(privacy={"min_cell": 10})
    assert not of_kind(overheard(study, table), type(question))
    with pytest.raises(Refusal) as refusal:
        federate(study, {"site": surlon.read_records(study, table)}, lambda sites, _: sites.ask(question))
    assert refusal.value.code is Code.POLICY


@pytest.mark.parametrize(
    "settings", [{"prediction": {"time_step": None}}, {"data": {"entry": "entry"}}], ids=["no step", "delayed entry"]
)
def test_exact_times_leave_only_where_min_cell_is_1(settings):
    table = cohort(150).assign(time=np.random.default_rng(0).uniform(10, 900, 150).round(3), entry=np.arange(150) % 5)
    weak = study_of(1, evaluation=EVERYONE, **settings)
    question, (patients, total, _) = of_kind(overheard(weak, table), ExitTimes)[-1]
    times = (question.edges[:-1] + np.diff(question.edges) * total / np.maximum(patients, 1))[patients > 0]
    np.testing.assert_allclose(times, np.unique(table["time"]), atol=1e-6)
    assert_closed_by_default(question, weak, table)


def test_single_outcomes_in_order_of_score_leave_only_where_min_cell_is_1():
    """With one harmful input, the order of the scores is that input's."""
    table, weak = with_split(cohort(PATIENTS)), study_of(1, data={"numeric": ["a"], "split": "part"})
    ((question, total),) = of_kind(overheard(weak, table), RankedOutcomes)
    tested = table[:TESTED].sort_values("a")
    case_weight, other_weight, case = question.split(total, weak)[0][0]
    np.testing.assert_allclose(case, tested["event"] & (tested["time"] <= 365))
    np.testing.assert_array_equal(case_weight + other_weight == 0, ~tested["event"] & (tested["time"] < 365))
    by_time = case_weight[case > 0][np.argsort(tested["time"].to_numpy()[case > 0])]
    assert (np.diff(by_time) >= 0).all() and by_time[0] < by_time[-1]
    assert_closed_by_default(question, weak, table)
