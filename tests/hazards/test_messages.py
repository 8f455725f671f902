"""Bad input gets a message and an empty cell, and sites that confound get a flag. The model is always delivered."""

import numpy as np
import pandas as pd
import pytest

import surlon
from benchmarks.hazard_ratios import SCORES, score_sums
from surlon.estimation.between_sites import loss_within_sites
from surlon.reports.hazard_ratios import hazard_ratio_sections
from surlon.survival.hazard_ratios import HazardRatios
from surlon_sim import simulate
from training import clinic, small

on_both = pytest.mark.parametrize("min_cell", [1, 10])


def ran(table, min_cell=10, numeric=(), out=None, **data):
    data |= {"numeric": ["a", "b", *numeric]}
    run = simulate(clinic.study(competing=False, data=data, privacy={"min_cell": min_cell}), out, data=table)
    assert np.isfinite(run.model.predictor.linear).all()
    return run.coefficients.set_index(["baseline", "term"]), " ".join(run.summary.notes), run.summary


def flags_of(summary):
    return [flag for section in summary.extra_sections for flag in section.flags]


@pytest.fixture
def table():
    return clinic.cohort(competing=0)


def assert_empty(rows, *terms, baseline="pooled"):
    assert rows.loc[baseline].drop(columns="cause").isna().all(axis=1).pipe(lambda empty: set(empty.index[empty])) == {
        *terms
    }


@on_both
def test_collinear_columns_are_named_and_the_others_keep_their_ratios(table, min_cell):
    table["c"] = np.random.default_rng(0).normal(size=len(table))
    rows, notes, _ = ran(table.assign(total=table["b"] + 2 * table["c"]), min_cell, ["c", "total"])
    assert_empty(rows, "b", "c", "total")
    assert "'b', 'c', 'total'" in notes and "collinear" in notes
    without = ran(table, min_cell, ["c"])[0]
    assert rows.loc["pooled", "a"]["beta"] == pytest.approx(without.loc["pooled", "a"]["beta"], abs=2e-3)


@on_both
@pytest.mark.parametrize("levels", [["x", "y", "spared"], ["spared", "x", "y"]], ids=["last", "reference"])
def test_a_level_without_events_is_named_and_its_patients_drop_out(table, min_cell, levels):
    spared = (table["status"] == "censored") & (table["id"] % 4 == 0)
    table["arm"] = np.where(spared, "spared", np.where(table["id"] % 3, "x", "y"))
    rows, notes, summary = ran(table, min_cell, categorical={"arm": levels})
    assert_empty(rows, "arm=spared", *["arm=x"] * (levels[0] == "spared"))
    assert "'arm=spared'" in notes and "separation" in notes
    assert {row.reference for row in summary.hazard_ratios.coefficients if row.term == "arm=y"} == {"x"}
    limit = ran(table[~spared], min_cell, categorical={"arm": ["x", "y"]})[0]
    np.testing.assert_allclose(rows["beta"][limit.index], limit["beta"], atol=1e-4 if min_cell == 1 else 0.01)


@on_both
@pytest.mark.parametrize("values", ["two", "many"])
def test_a_column_that_gives_the_order_of_the_events_is_named(table, min_cell, values):
    rows, notes, _ = ran(
        table.assign(leak=1 * (table["time"] < 3) if values == "two" else -table["time"].rank()),
        min_cell,
        ["leak"],
        trusted=["leak"],
    )
    assert rows.xs("leak", level="term")["hr"].isna().all()
    assert "'leak'" in notes and ("separation" in notes or "monotone likelihood" in notes)


def test_a_constant_column_and_a_rare_level_are_left_empty(table):
    table = table.assign(one=1, arm=np.where(table["id"] < 3, "rare", np.where(table["id"] % 2, "x", "y")))
    rows, notes, summary = ran(table, numeric=["one"], categorical={"arm": ["x", "y", "rare"]})
    assert_empty(rows, "one", "arm=rare")
    assert "'one' is not used" in notes and "'arm = rare' is not used" in notes
    assert {row.reference for row in summary.hazard_ratios.coefficients if row.term == "arm=y"} == {"x or rare"}


@pytest.mark.parametrize(("patients", "columns", "why"), [(90, 28, "events"), (90, 6, "patients are too few")])
def test_too_few_events_or_patients_for_the_terms(table, patients, columns, why):
    more = {f"x{at}": own for at, own in enumerate(np.random.default_rng(0).normal(size=(columns, patients)))}
    rows, notes, _ = ran(table[:patients].assign(**more), numeric=more)
    assert rows["hr"].isna().all() and "There are no hazard ratios" in notes and why in notes


def test_a_site_without_events_and_a_column_that_is_constant_within_sites(table):
    table.loc[table["site"] == "east", "status"] = "censored"
    rows, notes, summary = ran(
        table.assign(beds=table["site"].map({"north": 100, "south": 250, "east": 400})), numeric=["beds"]
    )
    assert_empty(rows)
    assert_empty(rows, "beds", baseline="site")
    assert "1 site has no event ('east')" in notes and "'beds': it is constant within each site" in notes
    assert "'beds'" in flags_of(summary)[0] and "east" not in summary.hazard_ratios.model_dump_json(exclude={"notes"})


@pytest.mark.parametrize(
    ("missing", "patients", "words"), [(53, 547, "41 to 60 patients with a"), (400, 600, "than half")]
)
def test_missing_values(table, missing, patients, words):
    table.loc[: missing - 1, "b"] = np.nan
    found = ran(table)[2].hazard_ratios
    assert found.patients == patients and words in found.method[0]


def test_the_card_states_who_is_left_out_and_hazards_that_are_not_proportional(table, tmp_path):
    table["split"] = np.where(table["id"] < 595, "train", "test")
    table.loc[:52, "b"] = np.nan
    table["early"] = np.random.default_rng(0).normal(size=600) + np.where(
        table["time"] < 2, 1, -1 * (table["time"] < 6)
    )
    _, notes, _ = ran(table, numeric=["early"], out=tmp_path / "run", split="split")
    card = (tmp_path / "run" / "model_card.md").read_text(encoding="utf-8")
    assert "leave out the test patients" in notes and "test_fraction = 0" in notes and "leave out the test" in card
    assert "41 to 60 patients with a missing value" in card and "do not look proportional" in card
    assert "535 to 554 training patients, with about" in card and "542" not in card.partition("## Hazard ratios")[2]


@pytest.mark.parametrize(
    ("patients", "models", "words"),
    [
        (240, {("event", "pooled"), ("competing", "pooled")}, "no hazard ratios with site baselines: 240 patients"),
        (130, {("event", "pooled"), ("event", "site")}, "no hazard ratios for the competing event: 130 patients"),
    ],
)
def test_a_small_cohort_loses_models_one_by_one(patients, models, words):
    more = {f"x{at}": own for at, own in enumerate(np.random.default_rng(1).normal(size=(3, patients)))}
    study = clinic.study(data={"numeric": ["a", "b", *more]}, evaluation={"test_fraction": 0})
    run = simulate(study, data=clinic.cohort(patients).assign(**more))
    assert set(run.coefficients.dropna().groupby(["cause", "baseline"]).groups) == models
    assert words in " ".join(run.summary.notes)


def test_an_event_counts_once_and_a_cause_without_events_is_named(table):
    found = simulate(clinic.study(prediction={"landmarks": [0, 1, 2]}), data=table).summary.hazard_ratios
    events = (table["status"] == "event").sum()
    assert f"with {events} events" in found.who and found.events["event"] > 2 * events
    assert "for the competing event: none of the patients who are analysed has that event" in " ".join(found.notes)


def scanner_cohort():
    """The scanner has no effect, but it is commoner at the clinic, whose patients are at higher risk."""
    random, site = np.random.default_rng(0), np.repeat(["clinic", "population"], 1000)
    scanner = random.random(2000) < np.where(site == "clinic", 0.8, 0.2)
    time, end = 12 * random.exponential(np.where(site == "clinic", 5, 20)), 12 * random.uniform(3, 10, 2000)
    columns = {"site": site, "scanner": scanner * 1, "time": np.minimum(time, end).round(2) + 0.01}
    return pd.DataFrame(columns | {"event": (time <= end) * 1})


def test_confounding_by_site_is_flagged_with_both_ratios_and_the_remedy(tmp_path):
    data = {"site": "site", "time": "time", "event": "event", "numeric": ["scanner"], "time_unit": "months"}
    settings = {
        "prediction": {"landmarks": [0], "horizons": [60]},
        "model": {"members": 1},
        "training": {"max_steps": 5},
    }
    run = simulate(surlon.load_study({"data": data} | settings), tmp_path / "run", data=scanner_cohort())
    rows = pd.read_csv(tmp_path / "run" / "coefficients.csv")
    assert ",".join(rows) == "term,cause,baseline,beta,se,hr,lower,upper,p"
    pd.testing.assert_frame_equal(rows, run.coefficients)
    assert rows.set_index("baseline").loc["site", ["hr", "lower", "upper"]].tolist() == pytest.approx(
        [0.86, 0.73, 1], abs=0.01
    )
    (flag,) = flags_of(run.summary)
    assert "'scanner' has 1.9" in flag and "0.86 (0.73 to 1.00) within sites" in flag and 'baseline = "site"' in flag
    assert (tmp_path / "run" / "figures" / "forest.svg").exists()


def test_sites_that_are_alike_are_not_flagged(table):
    assert not flags_of(ran(table)[2])


@pytest.mark.parametrize(("design", "sections", "flags"), [(SCORES[0], 0, 0), (SCORES[2], 1, 0), (SCORES[3], 1, 1)])
def test_an_honest_score_at_sites_sorted_by_risk_gets_a_remark_and_no_flag(design, sections, flags):
    found = (HazardRatios(score_loss=loss_within_sites(score_sums(design, 3000, seed))) for seed in range(40))
    shown = [list(hazard_ratio_sections(clinic.study(), own)) for own in found]
    assert np.mean([len(own) for own in shown]) == pytest.approx(sections, abs=0.05)
    assert np.mean([any(section.flags for section in own) for own in shown]) == pytest.approx(flags, abs=0.15)


@pytest.mark.parametrize("confounded", [False, True])
def test_a_model_of_scans_is_flagged_by_its_score(confounded):
    """The scans show `a`. It is either the patient's own risk, or only tells a site with a high one."""
    random, site = np.random.default_rng(0), np.arange(2000) % 2
    a = random.normal(size=2000) + 3 * site
    time = np.ceil(random.exponential(40 / np.exp(1.5 * site if confounded else a / 2)))
    table = pd.DataFrame(
        {"id": range(2000), "site": site, "month": 0, "a": a, "end": time.clip(max=60), "died": 1 * (time < 60)}
    )
    data = {"site": "site", "numeric": ["a"], "categorical": {}}
    study = small.scan_study(data=data, model={"kind": "cox"}, prediction={"landmarks": [0]})
    study = study.with_settings(evaluation={"test_fraction": 0.5})
    run = simulate(study, data=small.with_scans(study, table))
    assert run.coefficients.empty and "Hazard ratios" not in [own.title for own in run.summary.extra_sections]
    assert ["The risk score mostly tells sites apart" in flag for flag in flags_of(run.summary)] == [True] * confounded
