import numpy as np
import pandas as pd
import pytest
from lifelines.statistics import multivariate_logrank_test

from benchmarks.known_risk import evaluate_everyone, known_cohort, known_model, known_study, records_of
from surlon.data.study_file import load_study
from surlon.estimation.estimator import NETWORK_SHARE
from surlon.features.workspace import Workspace
from surlon.reports.closing import print_summary
from surlon.reports.content import PrivacySummary, RunSummary, Section, Table
from surlon.reports.metric_tables import remarks
from surlon.reports.page import write_report
from surlon.reports.sections import Contents, study_text
from surlon.reports.site import write_site_report

STUDY = known_study(landmarks=[6])


def page_of(summary, folder):
    write_report(summary, folder / "report.html")
    return (folder / "report.html").read_text(encoding="utf-8")


def test_a_stored_summary_gives_the_same_page(summary, tmp_path):
    assert page_of(RunSummary.unpack(*summary.pack()), tmp_path) == page_of(summary, tmp_path)


def test_without_test_patients_the_page_says_so(summary, tmp_path):
    page = page_of(summary.replace(evaluation=None, site_figures={}, curves=()), tmp_path)
    assert "has not been tested" in page
    assert "AUC" not in page


def test_missing_estimates_are_explained(summary, tmp_path):
    evaluation = evaluate_everyone(known_model(summary.study), known_cohort(5, 0))
    page = page_of(summary.replace(evaluation=evaluation, site_figures={}), tmp_path)
    assert "All figures at landmarks 0 and 6: no estimate, because there are fewer than 10 patients." in page
    assert "own metrics can be shown" in page


def test_privacy_and_a_models_own_sections(summary):
    extra = Section(title="Attention", tables=[Table(header=["Visit"], rows=[["latest"]])])
    private = summary.replace(privacy=PrivacySummary(epsilon=8, delta=1e-5), extra_sections=(extra,))
    sections = {section.title: section for section in Contents.of(private).sections}
    assert sections["Attention"] == extra
    assert "ε = 8 at δ = 1e-05" in sections["Privacy"].text[0]
    assert "does not depend on the seed" in sections["Repeating this run"].text[0]


def test_the_listed_study_can_be_run_again_and_names_no_folder(tmp_path):
    text = study_text(STUDY.with_settings(data={"path": tmp_path / "visits.csv"}))
    (tmp_path / "again.toml").write_text(text, encoding="utf-8")
    assert load_study(tmp_path / "again.toml").model_dump() == STUDY.model_dump()


def test_the_closing_table_fits_a_terminal(summary, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    print_summary(summary)
    printed, row = capsys.readouterr().out, summary.evaluation.find("auc", 6, 24)
    assert f"{row.value:.3f} ({row.lower:.2f}–{row.upper:.2f})" in printed
    assert "[red]a note[/blue]" in printed
    assert "This model tells" in printed


def test_a_sites_report_uses_its_test_patients(tmp_path):
    write_site_report(Workspace(STUDY, known_cohort(200, 0)), known_model(STUDY), tmp_path)
    assert 30 < pd.read_csv(tmp_path / "metrics.csv")["patients"].max() < 60
    assert "flatter" not in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_after_cross_validation_a_sites_report_warns_and_tests_its_thirds(tmp_path):
    study, records = known_study(landmarks=[0]).with_settings(evaluation={"folds": 4}), known_cohort(60, 0, effect=0.3)
    write_site_report(Workspace(study, records), known_model(study), tmp_path)
    thirds = np.argsort(np.argsort(records.numeric[:, 0])) // 20
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"p = {multivariate_logrank_test(records.time, thirds, records.event).p_value:.3f}" in page
    assert "flatter" in page


@pytest.mark.parametrize(
    ("time", "event"),
    [([3], [1]), ([30], [1]), ([30, 40, 50], [0, 0, 0]), ([30, 30, 30], [1, 1, 1]), ([7, 8, 9], [0, 1, 0])],
)
def test_a_tiny_site_gets_a_report(tmp_path, time, event):
    study = STUDY.with_settings(evaluation={"test_fraction": 0})
    write_site_report(Workspace(study, records_of(np.arange(len(time)), time, event)), known_model(study), tmp_path)
    assert "p = nan" not in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("share", ["0%", "37%"])
def test_the_page_gives_the_networks_share(summary, share):
    sections = {each.title: each for each in Contents.of(summary.replace(chosen={NETWORK_SHARE: share})).sections}
    assert f"The network gives {share} of the variation" in " ".join(sections["Training"].text)


def test_a_private_page_draws_no_steps_and_blames_no_site(summary):
    privacy = {"epsilon": 8, "expected_patients": 300, "bounds": {"x": [-4, 4]}}
    private = summary.replace(study=summary.study.with_settings(privacy=privacy), site_figures={})
    sections = {section.title: section for section in Contents.of(private).sections}
    assert {series.style for series in sections["Survival by risk group"].charts[0].series} == {"points"}
    assert "Differences between sites" not in sections


def test_a_note_on_a_few_metrics_names_them(summary):
    rows = [
        row.noting("odd") if row.metric == "auprc" and row.horizon == 12 else row
        for row in summary.evaluation.estimates
    ]
    assert "AUPRC at landmarks 0 and 6 (horizon 12): odd." in remarks(rows)


def test_with_a_competing_event_the_risk_groups_show_cumulative_incidence(summary):
    codes = {"event_values": ["dementia"], "censored_values": ["well"], "competing_values": ["dead"]}
    curve = summary.evaluation.curves[0].replace(elapsed=(0, 12), survival=(1, 0.5), incidence=(0, 0.2))
    both = summary.replace(
        study=summary.study.with_settings(data=codes), evaluation=summary.evaluation.replace(curves=(curve,))
    )
    (chart,) = {each.title: each for each in Contents.of(both).sections}["Cumulative incidence by risk group"].charts
    assert (chart.y_label, chart.series[0].y) == ("Cumulative incidence", (0, 0.2))
