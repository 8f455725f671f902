"""What the check of units shows: in an exact study rough figures, and in a private one nothing without noise."""

import re

import numpy as np
import pytest

import surlon
from disclosure.test_at_a_site import Sites
from federation.unlike import at_first_site, cohort, study_of
from surlon.core.errors import UserError
from surlon.data.cohort.roles import EVERYONE, trainings
from surlon.features.moments import InputCounts
from surlon.features.site_profile import SiteProfile
from surlon.features.workspace import Workspace
from surlon.questions.range_counts import RangeCounts
from surlon_client.request_validator import quota_of

EXACT, PRIVATE = study_of(), study_of(privacy={"epsilon": 4, "expected_patients": 3000})
RIGHT = cohort(3000)
WRONG = at_first_site(RIGHT, "creatinine", lambda values: values / 88.4)


def profile_of(table):
    return SiteProfile.of(EXACT, surlon.read_records(EXACT, table)).terms()


def test_a_profile_does_not_show_how_extreme_a_patient_is():
    table = cohort(40)
    extreme = [table.assign(creatinine=table["creatinine"].mask(table["id"] == 0, value)) for value in (500, 5e6)]
    assert np.array_equal(*map(profile_of, extreme))


def test_a_profile_has_no_figure_of_fewer_than_min_cell_patients():
    assert not profile_of(cohort(9)).any()
    few = cohort(40).assign(creatinine=lambda table: table["creatinine"].where(table["id"] < 9))
    assert profile_of(few)[0].any(axis=0).tolist() == [True, False, True, True]


def refuses(sites, study, *questions):
    try:
        sites.do(lambda federation, _: [federation.ask(question) for question in questions], study)
    except UserError as error:
        assert "(implausible)" in str(error)
        return "Site a " in str(error)
    return False


def test_made_up_profiles_are_counted_against_the_quota_even_when_refused(tmp_path):
    sites = Sites(tmp_path)
    sites.write(cohort())
    sites.approve(EXACT)
    others = 3 * profile_of(cohort().eval("creatinine = creatinine * 1000"))
    probes = [InputCounts(selection=EVERYONE, profiles=others + n * 1e-6) for n in range(200)]
    quota = quota_of(probes[0], EXACT)

    def refusal(federation, probe):
        with pytest.raises(UserError) as error:
            federation.ask(probe)
        return re.search(r"Site a \((\w+)\)", str(error.value))[1]

    codes = sites.do(lambda federation, _: [refusal(federation, probe) for probe in probes[: quota + 1]], EXACT)
    assert codes == ["implausible"] * quota + ["quota"]


def first_site_stops(root, monkeypatch, study, held, answered_from):
    """The sites hold one table, and their noisy answers are those of another."""
    root.mkdir()
    sites, first = Sites(root), RangeCounts.first(study, trainings(study)[0])
    sites.write(held)
    sites.approve(study)
    parts = [surlon.read_records(study, answered_from[answered_from["id"] % 3 == home]) for home in range(3)]
    answers = {part.keys.tobytes(): Workspace(study, part).ask(first) for part in parts}
    with monkeypatch.context() as patch:
        patch.setattr(RangeCounts, "compute", lambda _, site: answers[site.records.keys.tobytes()])
        return refuses(sites, study, first, first.replace(step=1, first_total=sum(answers.values())))


@pytest.mark.parametrize("held", [RIGHT, WRONG], ids=["right", "wrong"])
def test_a_private_stop_follows_from_the_noisy_answer_whatever_the_data(tmp_path, monkeypatch, held):
    assert first_site_stops(tmp_path / "1", monkeypatch, PRIVATE, held, answered_from=WRONG)
    assert not first_site_stops(tmp_path / "2", monkeypatch, PRIVATE, held, answered_from=RIGHT)


def test_an_answer_with_only_a_share_of_the_noise_stops_nothing(tmp_path, monkeypatch):
    shared = PRIVATE.with_settings(privacy={"colluding_sites": 1})
    assert not first_site_stops(tmp_path / "1", monkeypatch, shared, WRONG, answered_from=WRONG)


def test_a_failure_of_the_local_warning_does_not_show(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("surlon.reports.site.write_site_report", lambda *arguments: None)
    monkeypatch.setattr("surlon_client.units.noisy_pool_doubts", lambda *arguments: calls.append(1) or 1 / 0)
    sites = Sites(tmp_path)
    sites.write(RIGHT)
    sites.approve(PRIVATE)
    sites.run(PRIVATE)
    assert len(calls) == 3
