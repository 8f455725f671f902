import json
import subprocess
import sys

import dp_accounting
import pytest
import tomli_w
from typer.testing import CliRunner

from privacy.made_up import DATA, PRIVACY, scan_study, table, table_study
from surlon.api.checking import check
from surlon.cli import app
from surlon.core.errors import UserError
from surlon.data.study_file import load_study
from surlon.features.scaling import lacks_range
from surlon.features.workspace import Workspace
from surlon.questions.allocation import budget_of
from surlon.questions.plan import plan_of
from surlon.reports.privacy import write_statement
from surlon_sim.simulation import simulate


def independent_epsilon(statement, honest_sites):
    """The worst role's cost by Google's accountant, from the noise that so many sites add together."""
    costs = []
    for role in {role for release in statement["releases"] for role in release["roles"]}:
        accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=statement["epsilon"] / 4000)
        for release in (release for release in statement["releases"] if role in release["roles"]):
            together = honest_sites**0.5 if release["shared"] else 1
            event = dp_accounting.GaussianDpEvent(release["site_noise_multiplier"] * together)
            if release["sample_rate"] < 1:
                event = dp_accounting.PoissonSampledDpEvent(release["sample_rate"], event)
            accountant.compose(event, release["steps"])
        costs.append(accountant.get_epsilon(statement["delta"]))
    return max(costs)


@pytest.mark.parametrize(
    "study",
    [
        table_study(),
        table_study(privacy={"epsilon": 0.5, "delta": 1e-7}, evaluation={"test_fraction": 0}),
        table_study(evaluation={"folds": 2}, training={"strategy": "fedavg", "penalizer": 0.1}),
        scan_study(privacy={"epsilon": 3}, training={"batch_size": 90, "strategy": "fedprox"}),
        table_study(privacy={"colluding_sites": 1, "bounds": {}}),
        table_study(privacy={"colluding_sites": 0}, evaluation={"folds": 2}, training={"strategy": "fedavg"}),
        scan_study(privacy={"epsilon": 3, "colluding_sites": 1, "image_bounds": None}, training={"batch_size": 90}),
    ],
    ids=["split", "no test", "folds", "sampled", "shared", "shared local", "shared sampled"],
)
def test_another_accountant_confirms_epsilon_and_little_is_wasted(study, tmp_path):
    write_statement(study, 4, tmp_path / "privacy.json")
    statement = json.loads((tmp_path / "privacy.json").read_text())
    assert statement["epsilon"] == study.privacy.epsilon
    honest = statement["sites"] - statement["colluding_sites"]
    assert 0.97 * statement["epsilon"] < independent_epsilon(statement, honest) <= statement["epsilon"]
    if honest > 1:
        worst, sampled = statement["worst_case_epsilon"], any(r["sample_rate"] < 1 for r in statement["releases"])
        assert (0.85 if sampled else 0.99) * worst < independent_epsilon(statement, 1) <= worst


def test_the_model_grows_with_the_budget():
    def trains_network(patients):
        study = scan_study(
            privacy={"train_network": None, "expected_patients": patients}, training={"batch_size": 10**5}
        )
        return "network" in [release.name for release in budget_of(study).releases]

    assert (trains_network(600), trains_network(20_000)) == (False, True)


def test_only_a_short_table_goes_without_relevance_however_ample_the_budget():
    ample = {"expected_patients": 50_000, "bounds": {}, "train_network": None}
    wide = table_study(data={"numeric": [f"c{index}" for index in range(200)]}, privacy=ample)
    studies = table_study(privacy=ample), wide, scan_study(privacy=ample, model={"kind": "cox"})
    assert [plan_of(study).has("relevance") for study in studies] == [False, True, True]


def study_file(folder, privacy, **tables):
    settings = {"data": DATA, "prediction": {"landmarks": [0], "horizons": [6]}} | tables
    privacy = {key: value for key, value in (PRIVACY | privacy).items() if value is not None}
    (folder / "study.toml").write_text(tomli_w.dumps(settings | {"privacy": privacy}))
    return folder / "study.toml"


@pytest.mark.parametrize(
    ("privacy", "tables", "message"),
    [
        ({"colluding_sites": 3}, {"federation": {"sites": ["a", "b", "c"]}}, "leaves no site.*Use 0 to 2"),
        ({"colluding_sites": -1}, {}, "colluding_sites: must be greater than or equal to 0"),
        ({"colluding_sites": 1}, {"federation": {"secure_aggregation": False}}, "needs .federation. secure_agg"),
        ({"bounds": PRIVACY["bounds"] | {"z": [0, 1]}}, {}, "bounds names 'z'"),
        ({"bounds": {"x": [1, 1], "y": [0, 1]}}, {}, "bounds.x: write it as"),
        ({"expected_patients": None}, {}, "epsilon needs expected_patients"),
        ({"delta": 0.002}, {}, "above 1 / expected_patients"),
        ({"epsilon": 0}, {}, "epsilon: must be greater than 0"),
        ({"train_network": True}, {"model": {"kind": "cox"}}, "train_network is for"),
        ({}, {"model": {"kind": "fpca-cox"}}, "fpca-cox model cannot be private: its features come from exact sums"),
    ],
)
def test_a_study_that_cannot_be_private_is_refused_when_it_is_read(tmp_path, privacy, tables, message):
    with pytest.raises(UserError, match=f"study.toml.*{message}"):
        load_study(study_file(tmp_path, privacy, **tables))


def test_scans_that_are_normalised_one_by_one_need_no_bounds():
    assert not lacks_range(scan_study(scans={"normalise": "all"}, privacy={"image_bounds": None})).any()


def test_a_budget_too_small_is_refused_before_any_question(tmp_path, monkeypatch):
    monkeypatch.setattr(Workspace, "ask", None)
    with pytest.raises(UserError, match=r"too small to learn anything from 600 expected patients at 50 sites"):
        simulate(table_study(privacy={"epsilon": 0.5}, simulation={"sites": 50}), data=table(100))
    path = study_file(tmp_path, {"epsilon": 0.01})
    assert "too small" in check(path, table(100)).problems[0]
    assert f"{path}: [privacy] epsilon = 0.01 is too small" in str(invoke(path).exception)


def invoke(path):
    return CliRunner().invoke(app, ["privacy", "plan", str(path)])


def test_the_plan_is_shown_without_any_data(tmp_path):
    shown = " ".join(invoke(study_file(tmp_path, {})).output.split())
    assert "linear score" in shown and "ε = 8 at δ = 1e-05" in shown and "The network is not trained" in shown
    assert "sets no [privacy] epsilon" in str(invoke(study_file(tmp_path, {"epsilon": None})).exception)


def test_opacus_is_not_loaded_until_a_plan_is_needed():
    modules = "surlon.workflows.prediction, surlon_client.hospital, surlon_sim.simulation"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'opacus' not in sys.modules"], check=True)
