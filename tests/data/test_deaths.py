"""`init` and `check` make the user decide what a death, or a third status, means."""

import re
import tomllib

import numpy as np
import pandas as pd
import pytest

import surlon
from data.made_up import refusal, study_of
from surlon.data.cohort.reading import read
from surlon.data.tables.findings import Findings
from surlon_client.data import ApprovedData, data_hash
from surlon_client.settings import DataSet

DEMENTIA = {"patient": "id", "time": "months", "event": "dementia", "time_unit": "months"}
_RANDOM = np.random.default_rng(0)
MONTHS, STATUS = _RANDOM.uniform(1, 100, 200).round(1), _RANDOM.integers(0, 3, 200)
DIED = STATUS == 2
TABLE = pd.DataFrame({"id": range(200), "months": MONTHS, "dementia": (STATUS == 1) * 1})


def where_died(values):
    return pd.Series(values).where(DIED)


def decided(draft):
    """The draft with its suggestions for competing events taken."""
    keys = "event_values|censored_values|competing|competing_(?:values|time|event|within)"
    return tomllib.loads(re.sub(rf"(?m)^# ((?:{keys}) = )", r"\1", draft.text))


def diagnoses(last):
    first = pd.DataFrame({"id": range(200), "month": 0, "dx": "MCI"})
    return pd.concat([first, first.assign(month=MONTHS, dx=np.array(["MCI", "AD", last])[STATUS])])


@pytest.mark.parametrize(
    ("columns", "remedy"),
    [
        ({"death_month": where_died(MONTHS + 2)}, 'competing_time = "death_month"'),
        ({"TimeToDeath": np.where(DIED, MONTHS, 0)}, 'competing_time = "TimeToDeath"'),
        ({"dtime": MONTHS + 3, "death": DIED * 1}, 'competing_time = "dtime" and competing_event = "death"'),
        ({"NACCDIED": DIED * 1}, 'competing_event = "NACCDIED"'),
        ({"vital_status": np.where(DIED, "Dead", "Alive")}, 'competing_event = "vital_status"'),
        ({"alive": ~DIED}, "a 0/1 column of deaths"),
        ({"died": DIED + 1}, "a 0/1 column of deaths"),
        ({"age_at_death": where_died(70 + MONTHS / 12)}, "a 0/1 column of deaths"),
        ({"date_of_death": where_died(pd.date_range("2010", periods=200))}, "a 0/1 column of deaths"),
    ],
)
def test_deaths_beside_another_endpoint_need_a_decision(columns, remedy):
    table = TABLE.assign(**columns)
    assert remedy in refusal(study_of(DEMENTIA), table)
    assert "net risk" in surlon.read_records(study_of(DEMENTIA, censor_deaths=True), table).notes[0]


@pytest.mark.parametrize(
    ("event", "columns"),
    [
        ("died", {"death_month": MONTHS + 2}),
        ("E", {"death_month": pd.Series(MONTHS + 2 * DIED).where(STATUS > 0)}),
        ("E", {"time_to_death": MONTHS}),
        ("E", {"vital_status": (STATUS != 1) * 1}),
        ("dementia", {"death_month": where_died(MONTHS + 50)}),
        ("dementia", {"death_month": pd.Series(MONTHS + 5).where(STATUS == 1), "died": STATUS == 1}),
        ("dementia", {"mother_died": DIED, "mortality_score": MONTHS, "studied": DIED, "width": MONTHS}),
        ("dementia", {"death_date": None}),
    ],
)
def test_no_alarm_in_a_study_of_death_or_without_deaths_that_end_follow_up(event, columns):
    table = TABLE.rename(columns={"dementia": event}).assign(**columns)
    assert surlon.read_records(study_of(DEMENTIA, event=event), table).notes == ()


def test_deaths_that_come_too_late_to_count_are_decided():
    table = TABLE.assign(died=DIED, death_month=where_died(MONTHS * 1.1))
    records = surlon.read_records(study_of(DEMENTIA, competing_time="death_month", competing_within=5), table)
    assert records.competing.sum() == (DIED & (MONTHS <= 50)).sum()


def test_other_deaths_compete_with_one_cause_of_death():
    table = TABLE.assign(cancer_death=STATUS == 1, death_month=pd.Series(MONTHS).where(STATUS > 0))
    assert "competing_time" in refusal(study_of(DEMENTIA, event="cancer_death"), table)


def test_a_death_among_the_diagnoses_needs_a_decision():
    rule = {"column": "dx", "from": ["MCI"], "to": ["AD"], "other": ["Deceased"]}
    study = study_of({"patient": "id", "visit_time": "month", "time_unit": "months", "outcome": rule})
    assert 'outcome.competing = ["Deceased"]' in refusal(study, diagnoses("Deceased"))


def test_a_death_that_is_listed_as_censoring_is_a_decision_and_gets_a_note():
    study = study_of(DEMENTIA, event="status", event_values=["pcm"], censored_values=["censor", "death"])
    table = TABLE.assign(status=np.array(["censor", "pcm", "death"])[STATUS], died=DIED)
    (note,) = surlon.read_records(study, table).notes
    assert "net risk" in note and "competing_values" in note


def test_an_approved_study_goes_on_and_an_evaluation_gets_a_note(tmp_path):
    study, table = study_of(DEMENTIA), TABLE.assign(died=DIED)
    table.to_csv(tmp_path / "t.csv", index=False)
    approved = data_hash(surlon.read_records(study, TABLE))
    assert len(ApprovedData(study, DataSet(path=tmp_path / "t.csv"), approved).records) == 200
    assert "net risk" in read(study, table, Findings(), trains=False).checked().notes[0]


@pytest.mark.parametrize(
    "table",
    [
        TABLE.drop(columns="dementia").assign(status=STATUS),
        TABLE.drop(columns="dementia").assign(status=np.array(["alive", "relapse", "dead"])[STATUS]),
        TABLE.drop(columns="dementia").assign(status=np.array(["alive", "dead", "transplanted"])[STATUS]),
        TABLE.assign(death_month=where_died(MONTHS + 2))[["id", "death_month", "months", "dementia"]],
        TABLE.assign(died=DIED * 1),
        diagnoses("Dead"),
    ],
)
def test_a_draft_waits_for_a_decision_and_suggests_a_competing_event(table):
    draft = surlon.draft_study(table)
    assert "competing" in draft.questions[0].split(":")[0]
    assert surlon.check(tomllib.loads(draft.text), table).problems
    records = surlon.read_records(decided(draft), table)
    assert (records.competing.sum(), records.event.sum()) == (DIED.sum(), (STATUS == 1).sum())
    assert not records.numeric.size


def test_a_draft_asks_which_of_two_endpoints_is_the_event():
    draft = surlon.draft_study(TABLE.assign(died=DIED * 1)[["id", "died", "months", "dementia"]])
    assert draft.questions[0].startswith("event: is the event 'died', or 'dementia'?")


def test_drafts_of_real_cohorts(real_data):
    def drafted(name):
        draft = surlon.draft_study(real_data / name)
        return draft, decided(draft), real_data / name

    _, study, path = drafted("r_survival/mgus2.csv")
    records = surlon.read_records(study, path)
    assert (records.event.sum(), records.competing.sum()) == (115, 860)
    _, study, path = drafted("r_survival/myeloma.csv")
    assert (surlon.read_records(study, path).entry > 0).sum() == 1688 and study["data"]["numeric"] == ["year"]
    _, study, path = drafted("r_survival/cgd.csv")
    records = surlon.read_records(study, path)
    assert (records.event.sum(), records.episodes.event.sum()) == (44, 76) and "enum" in study["data"]["numeric"]
    draft, _, path = drafted("pbc/pbc2.csv")
    found = surlon.check(tomllib.loads(draft.text), path)
    assert "'transplanted'" in draft.questions[0] and "'transplanted'" in found.notes[0] and not found.problems


def test_a_flag_named_alive_is_not_read_backwards():
    table, data = TABLE.assign(alive=1 - DIED), DEMENTIA | {"competing_event": "alive"}
    assert "by its name a 1 means that there was no competing event" in refusal(study_of(data), table)
    records = surlon.read_records(study_of(data, recode={"alive": {"1": "alive", "0": "dead"}}), table)
    assert records.competing.sum() == DIED.sum()


def test_a_time_of_death_or_last_contact_needs_its_flag():
    study = study_of(DEMENTIA, competing_time="last_contact")
    assert "nobody would be censored" in refusal(study, TABLE.assign(last_contact=MONTHS))


@pytest.mark.parametrize("order", [["AD", "Dead"], ["Dead", "AD"], ["MCI", "Dead"], ["Dead", "MCI"]])
def test_at_one_time_the_event_beats_a_death_and_a_death_any_other_diagnosis(order):
    table = pd.DataFrame({"id": 1, "month": [0, 12, 12], "dx": ["MCI", *order]})
    outcome = {"column": "dx", "from": ["MCI"], "to": ["AD"], "competing": ["Dead"]}
    study = study_of(time=None, event=None, outcome=outcome, same_time="last")
    records = surlon.read_records(study, table)
    assert (records.event.item(), records.competing.item()) == ("AD" in order, "AD" not in order)


def test_start_and_stop_rows_that_begin_together_overlap_whatever_same_time_says():
    table = pd.DataFrame({"id": 1, "start": 0, "stop": [100, 200], "event": [1, 0]})
    study = study_of(visit_time="start", stop="stop", time=None, event="event", same_time="last")
    assert "overlap" in refusal(study, table)
