"""Competing events, delayed entry, and start and stop rows, from the table to the records."""

from dataclasses import replace
from io import StringIO

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lifelines import AalenJohansenFitter, KaplanMeierFitter

import surlon
from data.made_up import refusal, study_of
from surlon import UserError, read_records
from surlon.data.cohort.fingerprint import Fingerprint
from surlon.data.cohort.flow import CohortFlow, count_flow, flow_columns
from surlon.data.cohort.records import Reason
from surlon.data.cohort.roles import EVERYONE
from surlon.reports.check_plots import first_event_curves
from surlon.study.local import LocalColumns
from surlon.survival.outcome import Outcome
from surlon_client.data import data_hash
from surlon_client.snapshot import read_snapshot, write_snapshot

ONE_ROW = {"patient": "id", "time": "end", "event": "status", "time_unit": "months"}
ROWS = {"patient": "id", "visit_time": "start", "stop": "stop", "event": "status", "time_unit": "months"}
DIAGNOSED = {"patient": "id", "visit_time": "month", "time_unit": "months"}
RULE = {"column": "dx", "from": ["MCI"], "to": ["AD"], "competing": ["Dead"]}


def table(text):
    return pd.read_csv(StringIO(text.replace(" ", "\n")), dtype=str)


def ends(records):
    return list(zip(records.time.tolist(), (records.event + 2 * records.competing).tolist(), strict=True))


def cohort(patients=300, seed=0):
    random = np.random.default_rng(seed)
    entry = random.uniform(0, 20, patients) * (random.random(patients) < 0.5)
    end, status = entry + random.exponential(20, patients), random.integers(0, 3, patients)
    return pd.DataFrame({"id": range(patients), "entry": entry, "end": end, "status": status})


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (ONE_ROW | {"competing_values": [1]}, "Unless they are given"),
        (ONE_ROW | {"event_values": [1], "censored_values": [0, 2], "competing_values": [2]}, "more than once"),
        (ONE_ROW | {"entry": "since", "numeric": ["since"]}, "gives the outcome away"),
        (ONE_ROW | {"competing_time": "died", "numeric": ["died"]}, "gives the outcome away"),
        (ONE_ROW | {"entry": "end"}, "two parts of the outcome"),
        (ONE_ROW | {"competing_within": 3}, "is about competing_time"),
        (ROWS | {"numeric": ["stop"]}, "gives the outcome away"),
        (ROWS | {"time": "end"}, "Keep one"),
        (ROWS | {"entry": "since"}, "Remove entry"),
        (ROWS | {"patient": None}, "need patient"),
        (DIAGNOSED | {"outcome": RULE, "competing_values": [2]}, "use competing"),
        (DIAGNOSED | {"outcome": RULE | {"other": ["dead"]}}, "more than once"),
    ],
)
def test_keys_that_do_not_go_together(data, said):
    with pytest.raises(UserError, match=said):
        study_of(data)


def test_competing_codes():
    usual = study_of(ONE_ROW, competing_values=[2])
    assert ends(read_records(usual, table("id,end,status a,5,0 b,6,1 c,7,2.0"))) == [(5, 0), (6, 1), (7, 2)]
    uncensored = study_of(ONE_ROW, event_values=["pcm"], censored_values=[], competing_values=["death"])
    assert ends(read_records(uncensored, table("id,end,status a,5,Death b,6,pcm"))) == [(5, 2), (6, 1)]


def test_a_competing_diagnosis_ends_follow_up_unless_the_event_came_first():
    visits = table("id,month,dx a,0,MCI a,8,Dead a,12,Dead b,0,MCI b,6,AD b,9,Dead c,0,MCI c,6,MCI d,0,Dead")
    records = read_records(study_of(DIAGNOSED, outcome=RULE | {"onset": "midpoint"}), visits)
    assert ends(records) == [(8, 2), (3, 1), (6, 0)] and records.left_out.patients.tolist() == ["d"]


@pytest.mark.parametrize("onset", ["visit", "midpoint"])
def test_the_death_of_a_patient_who_is_left_out_refuses_nothing(onset):
    visits = table("id,month,dx,died a,0,MCI, a,60,MCI, b,0,AD,20 c,0,CN,50 d,0,MCI,6 d,6,MCI,6")
    records = read_records(study_of(DIAGNOSED, outcome=RULE | {"onset": onset}, competing_time="died"), visits)
    assert ends(records) == [(60, 0), (6, 2)] and records.left_out.patients.tolist() == ["b", "c"]


def test_a_column_of_competing_times():
    visits = table("id,end,status,moved a,5,0,5 b,5,0,7 c,5,0,20 d,5,1,5 e,5,1,9 f,5,1,3 g,5,0,")
    assert "competing_within" in refusal(study_of(ONE_ROW, competing_time="moved"), visits)
    records = read_records(study_of(ONE_ROW, competing_time="moved", competing_within=6), visits)
    assert ends(records) == [(5, 2), (7, 2), (5, 0), (5, 1), (5, 1), (3, 2), (5, 0)]
    assert "only the competing event counts" in records.notes[0] and "The other 1 stay censored" in records.notes[1]


def test_a_competing_flag_picks_the_times_that_count():
    visits = table("id,end,status,dead,last a,5,0,1,6 b,5,0,0,6 c,5,1,1,9")
    assert ends(read_records(study_of(ONE_ROW, competing_event="dead"), visits)) == [(5, 2), (5, 0), (5, 1)]
    timed = study_of(ONE_ROW, competing_event="dead", competing_time="last", competing_within=3)
    assert ends(read_records(timed, visits)) == [(6, 2), (5, 0), (5, 1)]


def test_a_date_of_death_ends_the_last_row():
    visits = table("id,start,stop,status,died a,0,4,1,7 a,4,9,0,7 b,0,3,0,3")
    records = read_records(study_of(ROWS, competing_time="died"), visits)
    assert ends(records) == [(4, 1), (3, 2)] and ends(records.episodes) == [(4, 1), (7, 2), (3, 2)]
    assert "'died' is before the end of follow-up" in records.notes[0]


def test_entry_and_stop_take_dates_origins_and_a_sites_own_names_and_units():
    dated = table("id,onset,seen,end,status a,20.12.99,30.12.99,19.01.00,1 b,01.03.01,01.03.01,11.03.01,0")
    records = read_records(study_of(ONE_ROW, origin="onset", entry="seen", time_unit="days"), dated)
    assert records.entry.tolist() == [10, 0] and records.time.tolist() == [30, 10]
    dated = table("id,start,stop,status a,2020-01-01,2020-01-11,0 a,2020-01-11,2020-02-01,1")
    records = read_records(study_of(ROWS, origin="first_visit", time_unit="days"), dated)
    assert records.episodes.entry.tolist() == [0, 10] and records.episodes.time.tolist() == [10, 31]
    local = LocalColumns(columns={"stop": "bis", "entry": "ab"}, time_unit="years")
    assert read_records(study_of(ROWS), table("id,start,bis,status a,0,2,1"), local=local).time.tolist() == [24]
    own = read_records(study_of(ONE_ROW, entry="entry"), table("id,ab,end,status a,1,2,1"), local=local)
    assert own.entry.tolist() == [12]


def test_prediction_needs_no_column_of_follow_up():
    study = study_of(ONE_ROW, entry="entry", competing_time="died", competing_event="dead", numeric=["x"])
    assert read_records(study, table("id,x a,1"), outcomes=False).entry is None
    assert read_records(study_of(ROWS), table("id,start a,0 a,3"), outcomes=False).episodes is None


@pytest.mark.parametrize(
    ("data", "text", "said"),
    [
        (ONE_ROW | {"entry": "entry"}, "id,entry,end,status a,0,5,1 b,7,5,1", "'entry' is '7', which is after"),
        (ONE_ROW | {"entry": "entry"}, "id,entry,end,status a,0,5,1 b,,5,1", "'entry' is blank"),
        (ONE_ROW | {"competing_values": [2]}, "id,end,status a,5,2 b,5,3", "'status' is '3'"),
        (ONE_ROW | {"competing_time": "died"}, "id,end,status,died a,5,0, b,5,1,3", "'died' is '3', but the patient"),
        (ONE_ROW | {"competing_time": "died"}, "id,end,status,died a,5,0, b,5,0,-1", "'died' is '-1', which is before"),
        (ONE_ROW | {"competing_event": "dead"}, "id,end,status,dead a,5,0,0 b,5,0,", "'dead' is blank"),
        (ONE_ROW | {"competing_event": "dead"}, "id,end,status,dead a,5,0,0 b,5,0,2", "'dead' is '2'"),
        (ROWS, "id,start,stop,status a,0,5,0 b,6,5,0", "'stop' is '5', which is before the row's start"),
        (ROWS, "id,start,stop,status a,0,5,0 b,0,,0", "'stop' is blank"),
        (ROWS, "id,start,stop,status b,0,5,0 b,4,9,1", "'start' is '4', but the data frame, row 0 lasts until '5'"),
        (ROWS | {"competing_values": [2]}, "id,start,stop,status b,0,5,2 b,5,9,0", "row 0 has a competing event"),
        (DIAGNOSED | {"outcome": RULE}, "id,month,dx b,0,MCI b,9,AD b,5,Dead", "'dx' is 'AD', after a competing"),
    ],
)
def test_bad_follow_up_is_refused_with_its_row_and_column(data, text, said, tmp_path):
    found = surlon.check(study_of(data), table(text))
    assert len(found.problems) == 1 and said in found.problems[0] and "row 1 (patient b" in found.problems[0]
    assert found.write(tmp_path)


def test_no_time_at_risk_is_left_out_and_said():
    entered = read_records(study_of(ONE_ROW, entry="entry"), table("id,entry,end,status a,1,9,0 b,5,5,1"))
    rows = read_records(study_of(ROWS), table("id,start,stop,status a,0,0,0 a,0,9,0 b,5,5,1"))
    for records in (entered, rows):
        assert records.patients.tolist() == ["a"] and records.left_out.reason.tolist() == [Reason.NO_TIME_AT_RISK]
        assert "no time at risk" in records.notes[0] and "1 with" in records.notes[0]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(
        st.lists(st.tuples(st.booleans(), st.integers(1, 3), st.integers(0, 2)), min_size=1, max_size=4),
        min_size=1,
        max_size=4,
    )
)
def test_rows_give_the_first_event_or_gap_as_a_loop_does(patients):
    rows, expected = [], []
    for number, steps in enumerate(patients):
        now, end = 0, None
        for step, (gap, length, status) in enumerate(steps):
            end = end or ((now, 0) if gap and step else None)
            rows.append((f"p{number}", now + gap, now := now + gap + length, status))
            end = end or ((now, status) if status else None)
            if status == 2:
                break
        expected.append(end or (now, 0))
    frame = pd.DataFrame(rows, columns=["id", "start", "stop", "status"])
    records = read_records(study_of(ROWS, competing_values=[2]), frame[::-1])
    assert ends(records) == expected and ends(records.episodes) == [row[2:] for row in rows]
    assert records.episodes.entry.tolist() == frame.start.tolist()


def test_a_check_speaks_of_repeated_events_and_gaps():
    visits = table("id,start,stop,status a,0,7,1 a,7,9,1 b,0,8,0 b,9,12,1")
    found = surlon.check(study_of(ROWS), visits)
    assert "repeated event" in found.notes[0] and "gap" in found.notes[1] and "1 first events of 3" in found.headline
    assert read_records(study_of(ROWS), visits, until=7).episodes.time.tolist() == [7, 9, 8]


def test_a_check_names_sites_without_events():
    found = surlon.check(study_of(ONE_ROW, site="site"), table("id,site,end,status a,north,9,1 b,south,9,0"))
    assert any("No patient has the event at site 'south'" in note for note in found.notes)


def test_the_flow_counts_each_patient_once_and_keeps_its_shape_for_other_studies():
    assert [flow_columns(study_of(ONE_ROW, image=image)) for image in (None, "scan")] == [10, 14]
    frame, study = cohort(), study_of(ONE_ROW, entry="entry", competing_values=[2])
    frame.loc[:4, "entry"] = frame.end[:5]
    counts = count_flow(read_records(study, frame), study)
    flow, kept = CohortFlow.of(study, counts), frame[5:]
    assert counts.sum() == flow.everyone == 300 and flow.without_time == (5,)
    assert flow.early_competing == (len(kept.query("end <= 6 and status == 2")),)
    assert flow.competing == (len(kept.query("end > 6 and status == 2")),)
    assert flow.late == (len(kept.query("entry > 6")),) and flow.patients == len(kept.query("end > 6"))
    assert flow.events == len(kept.query("end > 6 and status == 1"))


@pytest.mark.parametrize(
    ("data", "text", "changed"),
    [
        (ONE_ROW, "id,end,status a,9,0", "id,end,status a,9,2"),
        (ONE_ROW | {"entry": "entry"}, "id,entry,end,status a,1,9,0", "id,entry,end,status a,2,9,0"),
        (ROWS, "id,start,stop,status a,0,7,1 a,7,9,0", "id,start,stop,status a,0,7,1 a,7,8,0"),
        (ROWS, "id,start,stop,status a,0,7,1 a,7,9,0", "id,start,stop,status a,0,7,1 a,7,9,2"),
    ],
)
def test_hashes_and_snapshots_cover_all_of_follow_up(data, text, changed, tmp_path):
    study = study_of(data, competing_values=[2])
    one, other = (read_records(study, table(each)) for each in (text, changed))
    assert data_hash(one) != data_hash(other)
    assert Fingerprint.of(study, one, {}).differences(Fingerprint.of(study, other, {}), EVERYONE, EVERYONE)[-1] == 1
    write_snapshot(other, tmp_path / "copy")
    assert data_hash(read_snapshot(tmp_path / "copy", data_hash(other))) == data_hash(other)
    if "time" in data:
        without_ids = study_of(data, competing_values=[2], patient=None)
        assert read_records(without_ids, table(text)).keys != read_records(without_ids, table(changed)).keys


def test_late_entrants_differ_from_a_study_without_entry():
    study = study_of(ONE_ROW, entry="entry", competing_values=[2])
    records = read_records(study, cohort())
    with_entry, without = (Fingerprint.of(study, each, {}) for each in (records, replace(records, entry=None)))
    assert with_entry.differences(without, EVERYONE, EVERYONE)[-1] == (records.entry > 0).sum()


@pytest.mark.parametrize(
    ("column", "said"),
    [
        ("(status == 2 or (status == 1 and end > 15)) * 1", "the competing event"),
        ("entry * 30.4", "the entry ('entry')"),
        ("end - entry", "the time at risk"),
    ],
)
def test_inputs_that_restate_the_competing_event_or_the_entry(column, said):
    study = study_of(ONE_ROW, entry="entry", competing_values=[2], numeric=["x"])
    assert f"'x' restates {said}" in refusal(study, cohort().eval(f"x = {column}", engine="python"))


def test_a_count_of_rows_is_an_input_and_their_stop_is_not():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"id": np.repeat(range(60), 20), "count": np.tile(range(20), 60)})
    frame["stop"] = frame["count"] + random.uniform(0.9, 1, len(frame))
    frame["start"], frame["status"] = frame.groupby("id").stop.shift(fill_value=0), random.random(len(frame)) < 0.1
    assert read_records(study_of(ROWS, numeric=["count"]), frame).episodes
    for copy in (frame.stop * 30, frame.stop - frame.start, frame.status * (frame["count"] > 0) * 1):
        frame["status"] &= frame["count"] > 0
        assert "'x' restates" in refusal(study_of(ROWS, numeric=["x"]), frame.assign(x=copy))


def test_the_checks_curves_are_those_of_lifelines():
    frame = cohort()
    outcome = Outcome(*(each.to_numpy() for each in (frame.end, frame.status == 1, frame.status == 2, frame.entry)))
    times, survival, incidence = first_event_curves(outcome)
    free = KaplanMeierFitter().fit(frame.end, frame.status > 0, entry=frame.entry)
    risk = AalenJohansenFitter(calculate_variance=False).fit(frame.end, frame.status, 1, entry=frame.entry)
    assert survival == pytest.approx(free.survival_function_.loc[times].to_numpy().ravel())
    assert incidence == pytest.approx(risk.cumulative_density_.loc[times].to_numpy().ravel())
