"""A site whose data are plainly wrong stops before training. Sites that merely differ do not."""

import re
from contextlib import closing

import numpy as np
import pytest

import surlon
from federation.linked import Linked
from federation.unlike import UnlikeSites, at_first_site, cohort, set_data, study_of
from surlon.core.errors import UserError
from surlon.features.site_profile import SiteProfile
from surlon.workflows.units.profiles import profile_doubts
from surlon.workflows.units.values import missing_codes
from surlon_client import approve
from surlon_sim import simulate

STUDY = study_of()
PRIVATE = study_of(privacy={"epsilon": 8, "expected_patients": 1500})
IN_MG_DL = at_first_site(cohort(), "creatinine", lambda values: values / 88.4)
LARGE_IN_MG_DL = at_first_site(cohort(1500), "creatinine", lambda values: values / 88.4)


@pytest.fixture
def sites(tmp_path, monkeypatch):
    monkeypatch.setattr("surlon.reports.site.write_site_report", lambda *arguments: None)
    return UnlikeSites(tmp_path)


def stopped(run):
    """The sites that refuse, and what they refuse."""
    with pytest.raises(UserError, match="implausible") as error:
        run()
    return re.findall(r"Site (\w+) \(", str(error.value)), str(error.value).split()[0]


@pytest.mark.parametrize(
    ("column", "change", "remedy"),
    [
        ("creatinine", lambda values: values / 88.4, "scale"),
        ("creatinine", lambda values: values * 88.4, "scale"),
        ("age", lambda values: values * 12, "scale"),
        ("days", lambda values: values / 30.4, "time_unit"),
        ("died", lambda values: 1 - values, "recode"),
        ("male", lambda values: values + 1, "recode"),
    ],
)
def test_only_the_wrong_site_stops_and_before_any_input_is_summed(sites, column, change, remedy):
    sites.write(at_first_site(cohort(), column, change))
    sites.approve(STUDY)
    assert stopped(lambda: sites.run(STUDY)) == (["a"], "InputSums")
    assert all(words in sites.status() for words in ("is stopped", f'"{column}"', f"`{remedy}", "other sites"))
    assert "other sites" not in sites.status("b")


@pytest.mark.parametrize(
    "settings",
    [
        {"model": {"kind": "surlonformer", "linear_path": False}},
        {"training": {"strategy": "fedavg"}},
        {"evaluation": {"folds": 2}},
    ],
    ids=str,
)
def test_whatever_the_model(sites, settings):
    sites.write(IN_MG_DL)
    sites.approve(study := study_of(**settings))
    assert stopped(lambda: sites.run(study)) == (["a"], "InputSums")


def test_and_when_a_model_is_only_tested(sites):
    sites.write(IN_MG_DL)
    sites.approve(STUDY)
    model = simulate(STUDY, data=cohort(seed=1)).model
    assert stopped(lambda: sites.evaluate(model, STUDY)) == (["a"], "InputCounts")


def test_the_stop_outlasts_a_restart_and_the_mended_study_gives_the_right_model(sites):
    sites.write(IN_MG_DL)
    sites.approve(STUDY)
    assert stopped(lambda: sites.run(STUDY)) == stopped(lambda: sites.resume(STUDY))
    sites.set(scale={"creatinine": 88.4})
    sites.approve(STUDY)
    found, right = sites.run(STUDY).model, simulate(STUDY, data=cohort()).model
    assert found.predictor.linear == pytest.approx(right.predictor.linear, abs=1e-4)
    assert "other sites" not in sites.status()


def test_mending_a_few_patients_is_no_small_change_since_the_stopped_run(sites):
    table = cohort().assign(
        creatinine=lambda table: table["creatinine"].mask((table["id"] % 3 == 0) & (table["id"] > 20))
    )
    sites.write(at_first_site(table, "creatinine", lambda values: values / 88.4))
    sites.approve(STUDY)
    assert stopped(lambda: sites.run(STUDY))[0] == ["a"]
    sites.write(table)
    sites.approve(STUDY)
    sites.run(STUDY)


@pytest.mark.parametrize(
    ("study", "table", "question"),
    [(STUDY, IN_MG_DL, "InputSums"), (PRIVATE, LARGE_IN_MG_DL, "RangeCounts")],
    ids=["exact", "private"],
)
def test_once_the_operator_confirms_the_column_the_same_run_goes_on(sites, study, table, question):
    sites.write(table)
    sites.approve(study)
    assert stopped(lambda: sites.run(study)) == stopped(lambda: sites.resume(study)) == (["a"], question)
    sites.set(confirmed=["Creatinine"])
    sites.resume(study)
    assert "'creatinine'" not in sites.status()


def test_the_coordinator_resumes_it_from_its_checkpoint(tmp_path, monkeypatch):
    with closing(Linked(tmp_path, "abc", monkeypatch)) as linked:
        for home, name in enumerate("abc"):
            IN_MG_DL[IN_MG_DL["id"] % 3 == home].to_csv(tmp_path / f"{name}.csv", index=False)
        linked.approve(STUDY)
        for _ in range(2):
            assert stopped(lambda: linked.run(STUDY))[0] == ["a"]
            linked.stop()
        set_data(linked.sites["a"], confirmed=["creatinine"])
        linked.run(STUDY)
        assert len({request.header.terms.run for _, request, _ in linked.exchanged if request.header.question}) == 1
        assert not linked.masks_used_twice()


@pytest.mark.parametrize(
    ("column", "change", "mending"),
    [
        ("days", lambda values: values / 30.4375, {"time_unit": "months"}),
        ("died", lambda values: 1 - values, {"recode": {"died": {"0": 1, "1": 0}}}),
    ],
    ids=["time_unit", "recode"],
)
def test_the_other_remedies_let_the_study_run(sites, column, change, mending):
    sites.write(at_first_site(cohort(), column, change))
    sites.set(**mending)
    sites.approve(STUDY)
    sites.run(STUDY)
    assert "WARNING" not in sites.status()


def test_with_shared_noise_the_site_only_warns_its_operator(sites):
    sites.write(LARGE_IN_MG_DL)
    sites.approve(study := PRIVATE.with_settings(privacy={"colluding_sites": 1, "epsilon": 4}))
    sites.run(study)
    assert "'creatinine' is" in sites.status()


def test_so_it_does_of_its_follow_up_in_a_private_study(sites):
    sites.write(at_first_site(cohort(1500), "days", lambda values: values / 30.4))
    sites.approve(PRIVATE)
    sites.run(PRIVATE)
    assert "`time_unit`" in sites.status() and "WARNING" not in sites.status("b")


@pytest.mark.parametrize(
    ("study", "change", "words", "mending"),
    [
        (
            STUDY,
            lambda values: values.mask(values.index < 12, 999),
            "is 999 for 4 patients",
            {"recode": {"creatinine": {"999": ""}}},
        ),
        (
            PRIVATE,
            lambda values: values.mask(values.index < 12, -9),
            "is -9 for 4 patients",
            {"confirmed": ["creatinine"]},
        ),
        (
            PRIVATE.with_settings(privacy={"bounds": {"creatinine": [30, 900]}}),
            lambda values: values / 88.4,
            "range for it is 30 to 900",
            {"scale": {"creatinine": 88.4}},
        ),
    ],
    ids=["999", "-9", "beyond its range"],
)
def test_what_a_site_can_see_alone_is_refused_at_approval(sites, study, change, words, mending):
    sites.write(at_first_site(cohort(), "creatinine", change))
    with pytest.raises(UserError, match=words):
        approve(sites.folders.sites["a"].path, study, pytest.fail, trust_coordinator=not study.is_private)
    sites.set(**mending)
    sites.approve(study)


def test_a_simulation_tells_the_researcher():
    study = study_of(data={"site": "hospital"})
    table = IN_MG_DL.assign(hospital=np.array(list("abc"))[IN_MG_DL["id"] % 3])
    for notes in (simulate(study, data=table).summary.notes, surlon.check(study, data=table).notes):
        (note,) = (note for note in notes if "other sites" in note)
        assert "'a'" in note and "'creatinine'" in note and "would stop" in note


def stops(*tables):
    profiles = [SiteProfile.of(STUDY, surlon.read_records(STUDY, table)) for table in tables]
    pooled = sum(profile.terms() for profile in profiles)
    return [any(doubt.plain for doubt in profile_doubts(STUDY, profile, pooled)) for profile in profiles]


def test_the_majority_is_one_of_sites_and_not_of_patients():
    right, wrong = cohort(30), cohort(3000).eval("creatinine = creatinine / 88.4")
    assert stops(wrong, right, right) == [True, False, False]
    assert stops(wrong, wrong, right, right, right) == [True, True, False, False, False]
    assert stops(wrong, right) == [True, True]
    assert stops(wrong) == [False]


@pytest.mark.parametrize(
    "change",
    [
        {"age": lambda t: t["age"] - 40},
        {"male": 0},
        {"male": 1},
        {"days": lambda t: t["days"] / 3},
        {"died": 0},
        {"creatinine": np.nan},
    ],
    ids=["young", "women", "men", "new centre", "no events", "not measured"],
)
def test_other_patients_do_not_stop_a_study(change):
    assert not any(stops(cohort(seed=1).assign(**change), cohort(seed=2), cohort(seed=3)))


@pytest.mark.parametrize(("here", "elsewhere"), [((8, 15), (26, 30)), ((60, 70), (20, 30)), ((8, 17), (50, 84))])
def test_a_ward_at_one_end_of_a_score_or_a_dose_is_not_stopped(here, elsewhere):
    random = np.random.default_rng(0)
    ranges = here, elsewhere, elsewhere
    tables = [cohort(150, seed).assign(creatinine=random.integers(*each, 150)) for seed, each in enumerate(ranges)]
    assert not any(stops(*tables))


@pytest.mark.parametrize(
    "values", [[-1, 0, 1, 2], [-9, -6, -2, 0, 4, 12], [99, 97, 95, 90, 80], [999, 700, 450, 300], [-1, 1]], ids=str
)
def test_true_values_that_look_like_codes(values):
    table = cohort().assign(creatinine=np.resize(values, 240))
    assert not list(missing_codes(STUDY, surlon.read_records(STUDY, table)))
