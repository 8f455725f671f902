"""Columns that were filled in during follow-up: refused by a check, and left out or read as visits by a draft."""

import tomllib

import numpy as np
import pandas as pd
import pytest

import surlon
from data.made_up import refusal, study_of, write
from surlon.data.cohort.reading import read
from surlon.data.tables.findings import Findings


def cohort(patients=400, seed=0, effect=0.5):
    """The follow-up, and what it came from."""
    random = np.random.default_rng(seed)
    risk = random.normal(size=patients)
    onset, last = random.exponential(30 * np.exp(-effect * risk)) + 0.1, random.uniform(10, 60, patients)
    columns = {
        "id": range(patients),
        "month": 0,
        "end": np.minimum(onset, last).round(1),
        "died": (onset < last) * 1,
        "risk": risk,
        "age": random.normal(70, 8, patients).round(1),
    }
    hidden = {
        "last": last,
        "after": onset + random.exponential(15, patients),
        "other": random.exponential(50, patients),
    }
    return pd.DataFrame(columns), pd.DataFrame(hidden | {"chance": random.random(patients)})


def refused(table, landmark=0, **inputs):
    return set(read(study_of(landmarks=[landmark], **inputs), table, Findings()).leaks)


LATER = {
    "a later visit": lambda t, h: t.risk.where(t.end > 12),
    "one that some missed": lambda t, h: t.risk.where((t.end > 12 + h.chance) & (t.id % 3 > 0)),
    "with a code for the gaps": lambda t, h: t.age.where(t.end > 12, -99),
    "a later endpoint": lambda t, h: np.minimum(h.after, h["last"]).round(1),
    "in days": lambda t, h: (np.minimum(h.after, h["last"]) * 30.44).round(),
    "an earlier endpoint": lambda t, h: np.minimum(h.other, t.end).round(1),
    "blank without it": lambda t, h: h.other.where(h.other < t.end),
    "an unrelated endpoint": lambda t, h: np.minimum(h.other, h["last"]).round(1),
    "the time of some visit": lambda t, h: h.chance * t.end,
    "an age at another endpoint": lambda t, h: (t.age + np.minimum(h.after, h["last"]) / 12).round(2),
    "a count of visits": lambda t, h: t.end // 5 + 1,
    "the event within a year": lambda t, h: t.died * (t.end <= 12),
}


@pytest.mark.parametrize("kind", LATER)
def test_a_later_column_is_refused_under_any_name(kind):
    table, hidden = cohort()
    table["x"] = LATER[kind](table, hidden)
    assert refused(table, numeric=["risk", "age", "x"]) == {"x"}
    assert not refused(table, numeric=["risk", "age", "x"], trusted=["x"])


@pytest.mark.parametrize("listed", [["a", "b"], ["b"]])
@pytest.mark.parametrize("endpoint", ["after", "other"])
def test_a_second_status_is_refused_with_or_without_its_time(listed, endpoint):
    table, hidden = cohort()
    limit = hidden["last"] if endpoint == "after" else table.end
    table = table.assign(
        a=np.minimum(hidden[endpoint], limit).round(1), b=(hidden[endpoint] < limit) * 1, arm=table.id % 2
    )
    assert refused(table, numeric=["arm", *listed]) == set(listed)
    message = refusal(study_of(landmarks=[0], numeric=listed), table)
    assert "'b' is the status that goes with 'a'" in message and "trusted" in message


def test_an_endpoint_that_shares_only_the_trials_end_is_refused():
    table, hidden = cohort()
    table = table.assign(end=hidden.after.clip(upper=30).round(), died=(hidden.after < 30) * 1, arm=table.id % 2)
    table = table.assign(
        a=hidden.other.clip(upper=30), b=(hidden.other < 30) * 1, mmse=(27 + 4 * table.risk).round().clip(0, 30)
    )
    assert refused(table, numeric=["arm", "a", "b", "mmse"]) == {"a", "b"}


def test_what_is_known_by_the_first_landmark_passes():
    table, hidden = cohort()
    table = table.assign(x=LATER["a later visit"](table, hidden), stay=np.minimum(table.end, 12 * hidden.chance))
    assert refused(table, numeric=["x", "stay"]) == {"x", "stay"}
    assert not refused(table, landmark=12, numeric=["x", "stay"])


def test_an_approved_study_goes_on():
    table, hidden = cohort()
    table["x"] = LATER["a later visit"](table, hidden)
    assert not read(study_of(landmarks=[0], numeric=["x"]), table, Findings(), approved=True).leaks


@pytest.mark.parametrize("patients", [15, 60, 400, 6000])
def test_baseline_columns_pass_however_much_they_tell(patients):
    for seed in range(6):
        table, hidden = cohort(patients, seed, effect=seed / 2)
        columns = {
            "tested if ill": table.age.where(hidden.chance < 1 / (1 + np.exp(-2 * table.risk))),
            "too ill to test": table.age.where(hidden.chance > 0.9 / (1 + np.exp(-2 * table.risk))),
            "expected months": 30 * np.exp(-seed / 2 * table.risk),
            "entry year": 2020 - hidden["last"] / 12,
            "score": (27 - 3 * table.risk).round().clip(0, 30),
            "carrier": np.maximum(table.died, hidden.chance < 0.5),
            "age at onset": table.age - 5 * hidden.chance,
        }
        assert not refused(table.assign(**columns, years=table.end / 12), numeric=["risk", "age", *columns]), seed


def draft(tmp_path, table):
    table.to_csv(tmp_path / "t.csv", index=False)
    found = surlon.draft_study(tmp_path / "t.csv", relative_to=tmp_path)
    write(tmp_path / "s.toml", found.text)
    return tomllib.loads(found.text)["data"], dict(question.split(": ", 1) for question in found.questions)


def wide_table(names, months=(0, 6, 18), **more):
    table, hidden = cohort()
    scores = [(28 - table.risk * (1 + month / 12) + hidden.chance).round().where(table.end > month) for month in months]
    table = table[["id", "end", "died", "age"]].rename(columns={"end": "followup_months"})
    return table.assign(**dict(zip(names, scores, strict=True)), **more)


@pytest.mark.parametrize(
    "names",
    [
        ["moca_m0", "moca_m6", "moca_m18"],
        ["moca_bl", "moca_6mo", "moca_18mo"],
        ["moca", "moca month 6", "moca month 18"],
        ["BL_moca", "M06_moca", "M18_moca"],
        ["mocaM0", "mocaM6", "mocaM18"],
        ["moca0", "moca6", "moca18"],
    ],
    ids=" ".join,
)
def test_times_in_the_names_make_visits(tmp_path, names):
    table = wide_table(names)
    data, _ = draft(tmp_path, table)
    assert data["wide"] == {"visit": [0, 6, 18], "moca": names} and data["numeric"] == ["age", "moca"]
    assert len(surlon.read_records(tmp_path / "s.toml").visit_time) == table[names].count().sum()


def test_the_names_unit_becomes_the_follow_ups(tmp_path):
    table = wide_table(["a_y0", "a_m6", "a_y2"], (0, 6, 24)).drop(columns="id")
    # Nothing else shows that these times, of up to 5, are not months.
    data, questions = draft(tmp_path, table.assign(time=table.pop("followup_months") / 12))
    assert (data["time_unit"], data["wide"]["visit"]) == ("years", [0, 0.5, 2]) and "time_unit" in questions
    assert len(surlon.read_records(tmp_path / "s.toml")) == 400


@pytest.mark.parametrize(
    ("scores", "clock"),
    [("score.{}", "date.{}"), ("v{}_score", "v{}_date"), ("score{}", "visit_month_{}")],
)
def test_a_family_of_times_makes_visits(tmp_path, scores, clock):
    names, titles = ([pattern.format(number) for number in (1, 2, 3)] for pattern in (scores, clock))
    table = wide_table(names)
    for name, title, month in zip(names, titles, (0, 6, 18), strict=True):
        dates = pd.Timestamp("2015-01-01") + pd.to_timedelta(table.id + round(month * 30.44), "D")
        table[title] = (dates if "date" in title else table.id * 0 + month).where(table[name].notna())
    data, _ = draft(tmp_path, table)
    assert data["wide"] == {data["visit_time"]: titles, "score": names} and data["numeric"] == ["age", "score"]
    assert set(surlon.read_records(tmp_path / "s.toml").visit_time.round()) == {0, 6, 18}


@pytest.mark.parametrize("names", [["cdr_bl", "cdr_v2", "cdr_v3"], ["cdr1", "cdr2", "cdr3"]], ids=" ".join)
@pytest.mark.parametrize("gaps", [True, False])
def test_visits_without_times_are_left_out_with_a_question(tmp_path, names, gaps):
    table = wide_table(names)
    data, questions = draft(tmp_path, table if gaps else table.assign(**table[names].ffill(axis=1)))
    assert data["numeric"] == ["age", names[0]] and "wide" not in data and names[1] in questions["wide"]
    text = (tmp_path / "s.toml").read_text().replace('0, "?", "?"', "0, 6, 18").replace(f'"age", "{names[0]}"', '"cdr"')
    for line in ("[data.wide]", "visit = ", "cdr = "):
        text = text.replace(f"\n# {line}", f"\n{line}")
    records = surlon.read_records(write(tmp_path / "s.toml", text.replace("[data]", '[data]\nvisit_time = "visit"')))
    assert set(records.visit_time) == {0, 6, 18}


def test_the_baselines_measure_at_another_time_is_left_out(tmp_path):
    table = wide_table(["cdr_pre", "cdr_exit"], (0, 0)).assign(cdr_raters=lambda t: t.id % 4)
    data, questions = draft(tmp_path, table)
    assert data["numeric"] == ["age", "cdr_pre", "cdr_raters"] and "'cdr_exit'" in questions["trusted"]


def test_a_diagnosis_at_each_visit_is_the_outcome(tmp_path):
    table = wide_table(["a_bl", "a_m6", "a_m18"])
    diagnoses = {f"dx_m{month}": np.where(table.followup_months > month, "MCI", "AD") for month in (0, 6, 18)}
    data, _ = draft(tmp_path, table.drop(columns=["followup_months", "died"]).assign(**diagnoses))
    records = surlon.read_records(tmp_path / "s.toml")
    assert data["numeric"] == ["age", "a"] and records.event.sum() == (table.followup_months <= 18).sum()


def test_numbered_columns_that_are_no_visits_stay_inputs(tmp_path):
    table, _ = cohort()
    random, stage = np.random.default_rng(1), table.id % 3
    columns = {name: random.normal(size=400) for name in ("x1", "x2", "x3", "vitamin_d3", "urine_24h")}
    columns |= {"ADAS11": table.risk, "ADAS13": table.risk + 0.1, "m_M0": (stage == 0) * 1, "m_M1": (stage == 1) * 1}
    data, questions = draft(tmp_path, table[["id", "died"]].assign(months=table.end, **columns))
    assert data["numeric"] == list(columns) and not questions


def test_of_two_endpoints_one_is_drafted_whole(tmp_path):
    table, hidden = cohort()
    columns = {"os_months": np.minimum(hidden.after, hidden["last"]).round(1), "pfs_months": table.end}
    columns |= {"pfs_event": table.died, "os_event": (hidden.after < hidden["last"]) * 1}
    data, questions = draft(tmp_path, table[["id", "age"]].assign(**columns))
    assert (data["time"], data["event"], data["numeric"]) == ("pfs_months", "pfs_event", ["age"])
    assert "'os_months', 'os_event'" in questions["event"]


@pytest.mark.parametrize("shuffled", [False, True])
def test_the_id_and_the_follow_up_are_found_by_their_values(tmp_path, shuffled):
    table, _ = cohort(80)
    rows = [
        (n + 7, end, died, month, n * month % 11)
        for n, _, end, died, *_ in table.values
        for month in range(0, int(end) + 1, 6)
    ]
    table = pd.DataFrame(rows, columns=["nr", "lfu", "status", "months", "lvef"])
    data, _ = draft(tmp_path, table.sample(frac=1, random_state=0) if shuffled else table)
    assert [data[key] for key in ("patient", "visit_time", "time", "numeric")] == ["nr", "months", "lfu", ["lvef"]]


def test_a_redcap_export_has_its_outcome_on_a_row_of_its_own(tmp_path):
    table, _ = cohort(60)
    visits = [table[["id", "risk"]].assign(redcap_event_name=f"m{month}_arm_1", month=month) for month in (0, 6)]
    closing = table[["id", "died"]].assign(
        redcap_event_name="end_arm_1", followup_months=table.end, reason=table.id % 3
    )
    export = pd.concat([*visits, closing]).assign(visit_complete=2, redcap_data_access_group="north")
    data, _ = draft(tmp_path, export.rename(columns={"id": "record_id"}))
    roles = [data[key] for key in ("site", "visit_time", "time", "event", "numeric")]
    assert roles == ["redcap_data_access_group", "month", "followup_months", "died", ["risk"]]


def yearly(names, gaps="exact"):
    """A score at the start and after each year, with gaps of some kind."""
    table, hidden = cohort()
    random, before = np.random.default_rng(5), np.nan
    reach = table.end + (gaps == "loose") * random.exponential(8, len(table))
    table = table[["id", "end", "died", "age"]].rename(columns={"end": "followup_months"})
    for year, name in enumerate(names):
        score = (50 + 20 * hidden.chance + random.normal(size=len(table))).round(1)
        table[name] = score if gaps == "none" else score.where(reach > 12 * year, before)
        before = table[name] if gaps == "carried" else np.nan
    return table


@pytest.mark.parametrize("gaps", ["exact", "loose", "carried", "none"])
@pytest.mark.parametrize(("name", "first"), [("gds_w{}", 1), ("gds_w{}", 0), ("gds_m{}", 1), ("h{}gds", 1)])
def test_numbers_that_count_the_visits_are_no_times(tmp_path, name, first, gaps):
    names = [name.format(first + number) for number in range(3)]
    data, questions = draft(tmp_path, yearly(names, gaps))
    assert "wide" not in data and data["numeric"] == ["age", names[0]] and names[1] in questions["wide"]


@pytest.mark.parametrize("gaps", ["exact", "loose", "carried"])
def test_a_unit_that_the_gaps_contradict_is_asked_about(tmp_path, gaps):
    data, questions = draft(tmp_path, yearly(["gds_wk0", "gds_wk4", "gds_wk8"], gaps))
    assert "wide" not in data and data["numeric"] == ["age", "gds_wk0"] and "wide" in questions


@pytest.mark.parametrize(
    ("names", "gaps"),
    [
        (["gds_y0", "gds_y1", "gds_y2"], "exact"),
        (["gds_year0", "gds_year1", "gds_year2"], "none"),
        (["waist_cm", "waist_12m_cm", "waist_24m_cm"], "carried"),
        (["lab_bl_crp", "lab_m12_crp", "lab_m24_crp"], "loose"),
        (["GDS [baseline]", "GDS [1 year]", "GDS [2 years]"], "loose"),
        (["gds_0mois", "gds_12mois", "gds_24mois"], "loose"),
    ],
    ids=str,
)
def test_a_time_anywhere_in_the_names_makes_visits(tmp_path, names, gaps):
    data, _ = draft(tmp_path, yearly(names, gaps))
    assert list(data["wide"].values()) == [[0, 12, 24], names]


def test_a_second_kind_of_numbering_is_left_out_too(tmp_path):
    waves = yearly(["h1gds", "h2gds"], "loose")[["h1gds", "h2gds"]]
    data, questions = draft(tmp_path, yearly(["a_m0", "a_m12"]).join(waves))
    assert data["numeric"] == ["age", "h1gds", "a"] and "'h2gds'" in questions["trusted"]


def test_a_value_that_is_carried_forward_is_a_gap():
    table, _ = cohort()
    table = table.join(yearly(["one", "two", "three"], "carried")[["one", "two", "three"]])
    inputs = ["one", "age", "two", "risk", "three"]
    assert refused(table, numeric=inputs) == {"two", "three"}
    assert refused(table, landmark=12, numeric=inputs) == {"three"}
    assert not refused(table.assign(two=table.one.where(table.id % 4 > 0, table.age)), numeric=["one", "two"])


@pytest.mark.parametrize(("name", "kept"), [("bp_{}_sitting", [5]), ("x{}", [5, 7])])
def test_a_later_visits_column_takes_its_later_siblings_along(tmp_path, name, kept):
    table, hidden = cohort()
    columns = {5: table.age, 6: table.risk.where(table.end > 12), 7: hidden.chance}
    table = table[["id", "died"]].assign(months=table.end, **{name.format(at): columns[at] for at in columns})
    assert draft(tmp_path, table)[0]["numeric"] == [name.format(at) for at in kept]


def test_panels_that_rise_together_stay_inputs(tmp_path):
    table, _ = cohort()
    names = [*(f"x{at}" for at in range(1, 51)), "COL1A1", "COL3A1", "COL5A1", "204531_s_at", "204532_s_at"]
    columns = {name: table.risk + np.random.default_rng(at + 1).normal(0, 0.5, 400) for at, name in enumerate(names)}
    data, questions = draft(tmp_path, table[["id", "died"]].assign(months=table.end, **columns))
    assert data["numeric"] == names and not questions


@pytest.mark.parametrize("patients", [3, 6, 9])
@pytest.mark.parametrize("follow_up", ["fuyrs", "lfu"])
def test_a_handful_of_patients_are_not_taken_for_their_rows(tmp_path, patients, follow_up):
    rows = [(n + 1, at + n / 10, 4.5 + n, n % 2, (7 * n + 3 * at) % 11) for n in range(patients) for at in range(3)]
    data, questions = draft(tmp_path, pd.DataFrame(rows, columns=["no", "time", follow_up, "status", "ef"]))
    assert (data["patient"], data["visit_time"]) == ("no", "time")
    assert data.get("time") == "fuyrs" if follow_up == "fuyrs" else "time" in questions


@pytest.mark.parametrize("patients", [200, 3000])
@pytest.mark.parametrize(("times", "values"), [(5, 10), (4, 12), (30, 10), (8, 20)])
def test_a_table_that_repeats_a_few_rows_passes(patients, times, values):
    at = np.arange(patients)
    table = pd.DataFrame(
        {"id": at, "month": 0, "end": 12 + 6 * (at % times), "died": (at % 7 < 3) * 1, "x": at % values}
    )
    assert not refused(table, numeric=["x"])
