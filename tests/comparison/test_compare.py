import pickle
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from typer.testing import CliRunner

from surlon.cli import app
from surlon.core.errors import UserError
from surlon.data.cohort.reading import read_records
from surlon.data.cohort.roles import Selection, trainings
from surlon.data.study_file import load_study
from surlon.survival.forecast import Forecast
from surlon_sim import Variant, compare, simulate
from surlon_sim.cohorts.paper import paper_cohort, paper_study
from surlon_sim.comparison.latest_scan import with_latest_scan
from surlon_sim.comparison.paired import Design, summarise
from surlon_sim.comparison.sources import SyntheticSource
from surlon_sim.comparison.table_1 import Reproduction, published, reproduce
from surlon_sim.comparison.truth import truth_variant
from surlon_sim.comparison.variants import crossed, model_variant
from surlon_sim.partitions import partition

STUDY = """
[data]
path = "visits.csv"
time = "time"
event = "event"
time_unit = "months"
numeric = ["signal", "noise"]
[model]
kind = "cox"
[prediction]
landmarks = [0]
horizons = [12]
[training]
penalizer = 0.01
[simulation]
sites = 2
scanner = "scanner"
"""


@pytest.fixture
def study(tmp_path):
    random = np.random.default_rng(0)
    signal, noise = random.normal(size=(2, 240))
    time = random.exponential(30 * np.exp(-signal)).round(2) + 0.01
    table = {"signal": signal, "noise": noise, "time": np.minimum(time, 60), "event": (time < 60).astype(int)}
    pd.DataFrame(table | {"scanner": random.choice(["a", "b"], 240)}).to_csv(tmp_path / "visits.csv", index=False)
    (tmp_path / "study.toml").write_text(STUDY)
    return load_study(tmp_path / "study.toml")


class Spy:
    """A variant that scores by the first input, and remembers what it was shown."""

    proportional = True

    def __init__(self):
        self.trained, self.tested = [], []

    def __call__(self, study, records):
        self.trained.append(records)
        return self

    def forecast(self, records, at, device="cpu"):
        self.tested.append(records)
        score = records.numeric[:, 0]
        return Forecast(score, lambda ahead: np.exp(-np.exp(score)[:, None] * ahead / 30))


@dataclass
class Counting:
    """Runs cells as a worker would get them, and can be interrupted."""

    limit: int = 1000
    ran: int = 0

    def __call__(self, run, cells):
        for cell in cells:
            if self.ran == self.limit:
                raise KeyboardInterrupt
            self.ran += 1
            yield run(pickle.loads(pickle.dumps(cell)))


def test_a_variant_gets_the_figures_that_simulate_gives(study):
    study = study.with_settings(evaluation={"folds": 2}, privacy={"min_cell": 1})
    figures = compare(study, references=["pooled"], device="cpu").summary.set_index(["variant", "metric"])["mean"]
    evaluation = simulate(study, device="cpu").summary.evaluation
    for name in ("cox", "pooled"):
        for metric in ("auc", "brier"):
            assert figures[name, metric] == pytest.approx(evaluation.mean(metric), abs=1e-6)


def test_variants_with_fewer_inputs_keep_the_folds_and_never_see_their_test_outcomes(study):
    whole, part = Spy(), Spy()
    compare(study, [Variant("whole", fit=whole), Variant("part", {"data": {"numeric": ["noise"]}}, fit=part)], folds=2)
    assert len(whole.tested) == 2
    for fold in range(2):
        assert list(whole.tested[fold].patients) == list(part.tested[fold].patients)
        assert np.array_equal(part.tested[fold].numeric[:, 0], whole.tested[fold].numeric[:, 1])
        assert set(whole.trained[fold].patients) == set(whole.tested[1 - fold].patients)
        assert whole.tested[fold].time is None and whole.tested[fold].event is None


def test_leaving_a_site_out_tests_on_it_and_trains_on_the_rest(study):
    study, spy = study.with_settings(simulation={"sites": 3}), Spy()
    found = compare(study, [Variant("spy", fit=spy)], leave_one_site_out=True, references=["alone"])
    sites = {name: set(own.patients) for name, own in partition(read_records(study), study).items()}
    for run, trained, tested in zip(found.runs.itertuples(), spy.trained, spy.tested, strict=True):
        assert set(tested.patients) == sites[run.held_out]
        others = [run.variant.removesuffix(" alone")] if "alone" in run.variant else set(sites) - {run.held_out}
        assert set(trained.patients) == set().union(*(sites[name] for name in others))
    assert len(found.runs) == 3 + 3 * 2


def test_it_resumes_and_never_reuses_a_result_of_other_data_or_settings(study, tmp_path):
    def cells_run(study, **options):
        compare(study, out=tmp_path / "out", folds=2, map_cells=(counting := Counting(**options)))
        return counting.ran

    with pytest.raises(KeyboardInterrupt):
        cells_run(study, limit=1)
    assert cells_run(study) == 1
    summary = (tmp_path / "out" / "summary.csv").read_bytes()
    next((tmp_path / "out").glob("cells-*/*.json")).write_text("{")
    assert cells_run(study) == 1
    assert (tmp_path / "out" / "summary.csv").read_bytes() == summary
    with pytest.raises(KeyboardInterrupt):
        cells_run(study.with_settings(training={"penalizer": 1}), limit=0)
    pd.read_csv(study.data.path).assign(noise=lambda table: -table["noise"]).to_csv(study.data.path, index=False)
    with pytest.raises(KeyboardInterrupt):
        cells_run(study, limit=0)


def test_a_column_that_only_a_variant_reads_is_covered_too(study, tmp_path):
    table, variants = pd.read_csv(study.data.path), [Variant("spy", {"data": {"site": "scanner"}}, fit=(spy := Spy()))]
    for scanners in (table["scanner"], table["scanner"], table["scanner"].to_numpy()[::-1]):
        compare(study, variants, tmp_path / "out", data=table.assign(scanner=scanners), folds=2)
    assert len(spy.trained) == 4


def test_a_site_too_small_to_train_alone_is_reported_and_the_rest_goes_on(study):
    table = pd.read_csv(study.data.path).assign(hospital=["small"] * 6 + ["large"] * 234)
    found = compare(study.with_settings(data={"site": "hospital"}), data=table, references=["alone"], folds=2)
    assert found.summary.query("metric == 'auc'")["runs"].tolist() == [2, 2, 0]
    assert found.runs.query("variant == 'small alone'")["failure"].str.contains("min_cell").all()


def test_the_command_keeps_names_as_text(study, tmp_path):
    (tmp_path / "more.toml").write_text("['=[bold]$\\x$']\ndata.numeric = ['noise']")
    options = ["--out", str(tmp_path / "out"), "--variants", str(tmp_path / "more.toml"), "--folds", "2"]
    result = CliRunner().invoke(app, ["compare", str(tmp_path / "study.toml"), *options], catch_exceptions=False)
    assert "=[bold]$\\x$" in result.output
    auc = pd.read_csv(tmp_path / "out" / "summary.csv").query("metric == 'auc'")
    assert auc["variant"].tolist() == ["cox", "'=[bold]$\\x$"]
    assert auc["difference"].iloc[1] < -0.15
    assert (tmp_path / "out" / "comparison.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"variants": [Variant("a", {"prediction": {"horizons": [1]}})]}, "'prediction' is not a table"),
        ({"variants": [Variant("a", {"data": {"event": "x"}})]}, "event is the same for all"),
        ({"variants": [Variant("a", {"data": {"numeric": ["scanner"]}})]}, "no input 'scanner'"),
        ({"variants": [Variant("a", {"model": {"widht": 3}})]}, "variant 'a', model.*'width'"),
        ({"variants": [Variant("a"), Variant("a")]}, "Two variants"),
        ({"references": ["central"]}, "Use pooled, alone"),
        ({"folds": 3, "leave_one_site_out": True}, "Keep one"),
        ({"folds": 1}, "from 2 to 20"),
        ({"variants": [Variant("a", {"privacy": {"min_cell": 999}})]}, "No variant could be trained.*min_cell"),
    ],
)
def test_mistakes_are_explained(study, arguments, message):
    with pytest.raises(UserError, match=message):
        compare(study, **arguments)


def test_a_folder_that_holds_something_else_is_left_alone(study, tmp_path):
    with pytest.raises(UserError, match="not a comparison"):
        compare(study, out=tmp_path)


def test_another_kind_starts_from_its_own_defaults(study):
    assert model_variant("surlonformer").applied_to(study).model.changes
    wide = paper_study(model={"width": 32})
    assert [variant.applied_to(wide).model.width for variant in crossed(wide, ["surlonformer", "paper"])] == [32, 16]


def test_the_partition_by_scanner_gives_each_site_mostly_one(study):
    study = study.with_settings(simulation={"partition": "scanner"})
    first, second = (np.mean(own.site == "a") for own in partition(read_records(study), study).values())
    assert first > 0.7 and second < 0.3


def test_the_latest_scan_is_the_latest_by_the_landmark():
    records = paper_cohort(20).records(paper_study())
    kept = with_latest_scan(records, 13).scan_index >= 0
    visits = pd.DataFrame({"patient": records.owner, "time": records.visit_time}).query("time <= 13")
    assert np.flatnonzero(kept).tolist() == visits.groupby("patient")["time"].idxmax().tolist()


def results_of(values):
    """From (variants, seeds, folds)."""
    index = pd.MultiIndex.from_product(map(range, values.shape), names=["variant", "seed", "held_out"])
    table = pd.DataFrame({"value": values.ravel(), "landmark": 0, "horizon": 1, "metric": "auc"}, index).reset_index()
    return table.astype({"variant": str})


def test_fresh_cohorts_get_the_paired_t_interval():
    values = np.random.default_rng(1).normal(size=(2, 6, 4))
    row = summarise(results_of(values), ["0", "1"], "0", Design(4, fresh=True)).query("metric == 'auc'").iloc[1]
    expected = stats.ttest_rel(values[1].mean(1), values[0].mean(1)).confidence_interval()
    assert (row["difference_lower"], row["difference_upper"]) == pytest.approx(expected)


def test_more_seeds_on_the_same_patients_do_not_narrow_the_interval_past_what_they_can_tell():
    random, design, covered = np.random.default_rng(2), Design(4, fresh=False), []
    index = pd.MultiIndex.from_product([range(10), range(4)], names=["seed", "held_out"])
    for _ in range(200):
        patients = random.normal(size=100)
        runs = pd.Series([fold.mean() for _ in range(10) for fold in np.split(random.permutation(patients), 4)], index)
        _, lower, upper = design.mean_and_interval(runs)
        covered.append(lower < 0 < upper)
    assert 0.9 < np.mean(covered) < 0.995
    assert np.isnan(Design(1, fresh=False).mean_and_interval(runs)[1])


def test_more_seeds_on_the_same_sites_add_no_degrees_of_freedom(study):
    found = compare(
        study.with_settings(data={"site": "scanner"}), [Variant("spy", fit=Spy())], seeds=3, leave_one_site_out=True
    )
    index = pd.MultiIndex.from_product([range(3), ["a", "b"]], names=["seed", "held_out"])
    _, *interval = found.design.mean_and_interval(pd.Series([0.70, 0.72] * 3, index))
    assert interval == pytest.approx(0.71 + np.array([-1, 1]) * stats.t.ppf(0.975, 1) * 0.01 * np.sqrt(3))


def test_a_variant_that_lacks_the_hard_horizon_is_not_flattered():
    short = results_of(np.full((2, 1, 2), 0.1)).assign(metric="brier")
    long = short.assign(horizon=2, value=[0.3, 0.3, np.nan, 0.3])
    rows = summarise(pd.concat([short, long]), ["0", "1"], "0", Design(2, fresh=False)).query("metric == 'brier'")
    assert rows[["mean", "runs"]].to_numpy() == pytest.approx(np.array([[0.2, 2], [0.2, 1]]))
    assert rows["difference"].iloc[1] == 0


class Scaled(Spy):
    def __init__(self, shift):
        super().__init__()
        self.shift = shift

    def forecast(self, records, at, device="cpu"):
        plain = super().forecast(records, at)
        return Forecast(10 * plain.score + self.shift, plain.survival)


def test_a_function_may_score_on_any_scale(study):
    found = compare(study, [Variant("plain", fit=Spy()), Variant("points", fit=Scaled(100))], folds=2)
    assert found.summary.query("variant == 'points'")["difference"].abs().max() < 1e-9
    with pytest.raises(UserError, match="no 'pionts'"):
        found.against("pionts")
    with pytest.raises(UserError, match=r"'broken'.*not a number"):
        compare(study, [Variant("broken", fit=Scaled(np.nan))], folds=2)


def test_leaving_a_site_out_gives_a_private_model_the_whole_budget(study):
    seen = []
    privacy = {"epsilon": 8, "expected_patients": 240, "bounds": {"signal": [-4, 4], "noise": [-4, 4]}}
    variant = Variant("private", {"privacy": privacy}, fit=lambda study, _: seen.append(study) or Spy())
    compare(study.with_settings(evaluation={"folds": 3}), [variant], leave_one_site_out=True)
    assert trainings(seen[0]) == [Selection(role="all")]


def test_an_interval_stays_between_0_and_1():
    row = summarise(results_of(np.array([[[0.6, 0.9]]])), ["0"], "0", Design(2, fresh=False)).iloc[0]
    assert (row["lower"], row["mean"], row["upper"]) == (0, 0.75, 1)


def test_the_published_table_has_the_papers_means():
    means = published("paper").mean()
    assert (means["gap"], means["brier"]) == pytest.approx((0.056, 0.158), abs=5e-4)


def test_reproduce_sets_its_figures_beside_the_published_ones(capsys):
    source, study = SyntheticSource(paper_cohort, 100), paper_study(training={"penalizer": 1})
    found = Reproduction(compare(study, [truth_variant(source), model_variant("fpca-cox")], data=source, folds=2))
    table = found.table.set_index(["model", "landmark", "horizon"]).sort_index()
    assert table.loc[("fpca-cox", 12, 24), "published_auc"] == 0.547
    assert table.loc["true risk", "auc"].mean() > 0.75
    gap = table.loc["true risk", "auc"] - table.loc["fpca-cox", "auc"]
    assert table.loc["fpca-cox", "gap"].to_numpy() == pytest.approx(gap.to_numpy())
    found.print()
    assert "(0.833)" in capsys.readouterr().out


def test_reproduce_writes_its_table(tmp_path):
    reproduce(tmp_path, runs=1, models=[], patients=100)
    assert pd.read_csv(tmp_path / "table_1.csv")["published_auc"].iloc[1] == 0.833
