"""Every table of a biostatistician's study is the same between real sites as in a simulation."""

from contextlib import closing

import pandas as pd
import pytest
import tomli_w

import surlon
from deployment.cohort import needs_nginx
from surlon.core.errors import UserError
from surlon_client import approve
from surlon_server import run_deployed
from surlon_sim import simulate
from surlon_sim.loopback import LoopbackFederation, edit_toml
from training.clinic import cohort, study, true_risks

pytestmark = needs_nginx
TABLE = cohort(1500, late=True, sites=True).assign(sex=lambda table: table["id"].mod(2).map({0: "f", 1: "m"}))
STUDY = study(late=True, data={"categorical": {"sex": ["f", "m"]}})


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    root = tmp_path_factory.mktemp("biostatistics")
    tables = {name: root / f"{name}.csv" for name in sorted(set(TABLE["site"]))}
    for name, path in tables.items():
        TABLE[TABLE["site"] == name].drop(columns="site").to_csv(path, index=False)
    with pytest.MonkeyPatch.context() as patch, closing(LoopbackFederation(root, tables)) as federation:
        patch.setenv("OMP_NUM_THREADS", "1")
        for site in federation.sites.values():
            edit_toml(site.settings_file, policy={"share_metrics": True})
        federation.start()
        yield federation


def between_sites(live, name, settings):
    path = live.root / f"{name}.toml"
    path.write_text(tomli_w.dumps(settings.model_dump(mode="json", exclude_defaults=True)))
    live.approve(path)
    run_deployed(live.server.path, path, live.root / name)
    return live.root / name


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("split", {"model": {"splines": ["a"]}, "evaluation": {"thresholds": [0.2], "subgroups": ["sex"]}}),
        ("sites", {"model": {"baseline": "site"}, "evaluation": {"leave_site_out": True}}),
    ],
)
def test_real_sites_give_the_simulations_tables(live, name, settings):
    settings = STUDY.with_settings(name=name, **settings)
    real, simulated = between_sites(live, name, settings), live.root / f"{name}-simulated"
    model = simulate(settings, simulated, data=TABLE).model
    files = {file.relative_to(real) for file in real.rglob("*.csv")}
    assert {"coefficients.csv", "table1.csv", "metrics.csv", "equation.csv"} <= set(map(str, files))
    # Only a simulation holds every site's own baseline.
    for file in (file for file in files if name == "split" or not file.stem.startswith(("baseline", "equation"))):
        pd.testing.assert_frame_equal(pd.read_csv(real / file), pd.read_csv(simulated / file), atol=1e-5, obj=str(file))
    east = TABLE[TABLE["site"] == "east"]
    own = max(live.sites["east"].path.rglob("model.json"), key=lambda file: file.stat().st_mtime).parent
    pd.testing.assert_frame_equal(surlon.predict(own, east.drop(columns="site")), model.predict(east), atol=1e-6)


def test_a_site_that_keeps_its_metrics_refuses_to_be_left_out(live):
    site = live.sites["north"]
    edit_toml(site.settings_file, policy={"share_metrics": False})
    with pytest.raises(UserError, match="share_metrics is false"):
        approve(site.path, STUDY.with_settings(evaluation={"leave_site_out": True}), bool, trust_coordinator=True)


def test_real_sites_train_both_causes_under_epsilon(live):
    private = STUDY.with_settings(name="private", privacy={"epsilon": 8, "expected_patients": 1000})
    rows = surlon.predict(between_sites(live, "private", private) / "model", TABLE, horizons=10)
    rows = rows.set_index("patient").loc[TABLE["id"].astype(str)]
    assert rows["competing_risk"].corr(pd.Series(true_risks(TABLE, 10)[1], rows.index)) > 0.7
    assert "competing event: linear score" in (live.root / "private" / "privacy.json").read_text()
