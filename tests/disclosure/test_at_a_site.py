"""What a site's own checks stop, once it has chosen to trust a coordinator. The weakened site has no checks."""

from contextlib import closing, suppress
from hashlib import blake2b

import numpy as np
import pandas as pd
import pytest

import surlon
from disclosure.solving import from_risk_sums
from disclosure.totals import COLUMNS, by_chance, cohort, of_kind, outcomes_of, overheard, recovered, rows_of, study_of
from surlon.core.errors import UserError
from surlon.core.terminal import unwatched
from surlon.data.cohort.roles import EVERYONE, Purpose, Selection, uniform
from surlon.features.cells import Cells
from surlon.features.workspace import Workspace
from surlon.protocol.codes import Refusal
from surlon.protocol.messages import Terms
from surlon.protocol.roster import roster_hash
from surlon.questions.cox import RiskSums
from surlon.questions.follow_up import FollowUpCounts
from surlon.study.hashing import study_hash
from surlon_client import approve
from surlon_client.app import client_app
from surlon_client.gate import Gate
from surlon_client.hospital import Hospital
from surlon_client.metrics import SiteMetrics
from surlon_client.store import Store
from surlon_server.run import run_study
from surlon_server.validation import ValidationTask
from surlon_sim.grid import InProcessGrid, partition_of
from surlon_sim.in_process import coordinate, federate
from surlon_sim.loopback import LoopbackFederation

STUDY, TABLE = study_of(evaluation={"test_fraction": 0}), cohort(60)
ROWS = rows_of(STUDY, TABLE, EVERYONE)
on_both = pytest.mark.parametrize("checked", [False, True], ids=["weakened", "default"])


def answered(questions, checked):
    """Those of `questions` that get an answer, with it."""

    def put(ask):
        heard = []
        for question in questions:
            with suppress(Refusal):
                heard.append((question, ask(question)))
        return heard

    records = surlon.read_records(STUDY, TABLE)
    return (
        federate(STUDY, {"site": records}, lambda sites, _: put(sites.ask))
        if checked
        else put(Workspace(STUDY, records).ask)
    )


@pytest.fixture(scope="module")
def ordinary():
    return overheard(STUDY, TABLE)


@on_both
def test_fine_batches_and_a_weight_for_each_column(ordinary, checked):
    usual = of_kind(ordinary, RiskSums)[0][0]
    scaling = usual.scorer.scalings[0].replace(table_mean=np.zeros(4), table_gain=np.ones((1, 4))).unstandardised(4)
    scorer = usual.scorer.replace(scalings=(scaling,), weights=np.vstack([np.zeros(4), np.eye(4)])[None])
    days = {"edges": np.arange(1.0, TABLE["time"].max() + 1), "landmarks_used": np.ones(1, bool)}
    batches = [Cells(selection=EVERYONE.replace(batch=batch, batches=8), **days) for batch in range(8)]
    heard = answered([RiskSums(scorer=scorer, cells=(cells,)) for cells in batches], checked)
    guesses = [np.log(total[1:, :-1][:, total[0, :-1] == 1]).T for _, total in heard]
    assert recovered(np.vstack([np.zeros((0, 4)), *guesses]), ROWS) == (0 if checked else pytest.approx(60, abs=8))


@on_both
def test_many_chosen_weights_on_the_ordinary_cells(ordinary, checked):
    usual, weights = of_kind(ordinary, RiskSums)[0][0], np.random.default_rng(0).normal(0, 0.8, (100, 1, 1, 4))
    heard = answered([usual.replace(scorer=usual.scorer.replace(weights=each)) for each in weights], checked)
    found = recovered(from_risk_sums(heard, *outcomes_of(ordinary, EVERYONE), steps=40), ROWS)
    assert (found <= by_chance(ROWS, 60)) == checked


@on_both
def test_ids_from_the_batches_that_are_occupied(checked, monkeypatch):
    """The weakened site also hashes the id alone."""
    if not checked:
        monkeypatch.setattr("surlon.data.cohort.roles.training_keys", lambda records, _: records.keys)
    ids = np.arange(10**5)
    keys = np.frombuffer(b"".join(blake2b(b"%d" % each).digest()[:8] for each in ids), "<u8")
    for batches in (2**8, 2**13, 2**19, 2**40):
        batch = (uniform(keys, STUDY.seed, Purpose.BATCH) * batches).astype(np.int64)
        asked = (EVERYONE.replace(batch=each, batches=batches) for each in np.unique(batch).tolist())
        heard = answered(
            [FollowUpCounts.model_construct(edges=np.ones(1), selections=(each,)) for each in asked], checked
        )
        kept = np.isin(batch, [question.selections[0].batch for question, total in heard if total.any()])
        ids, keys = ids[kept], keys[kept]
    assert np.isin(TABLE["id"], ids).sum() == (0 if checked else 60)
    assert len(ids) <= 60


def test_an_id_does_not_give_the_inner_fold():
    records, study = surlon.read_records(STUDY, cohort(2000)), STUDY
    guessed = uniform(records.keys, study.seed, Purpose.VALIDATION) < 0.2
    assert Selection(role="all", inner=0, validation=True).mask(records, study)[guessed].mean() == pytest.approx(
        0.2, abs=0.06
    )


class Sites:
    """Three real site folders behind real gates, in this process."""

    def __init__(self, root):
        self.tables, self.runs = {name: root / f"{name}.csv" for name in "abc"}, 0
        self.write(cohort(120))
        self.folders = LoopbackFederation(root, self.tables)

    def write(self, table):
        for home, path in enumerate(self.tables.values()):
            table[table["id"] % 3 == home].to_csv(path, index=False)

    def approve(self, study=STUDY):
        for site in self.folders.sites.values():
            approve(site.path, study, lambda _: True, trust_coordinator=True)

    def do(self, job, study=STUDY):
        """In a new run, at nodes that have just started."""
        self.runs += 1
        terms = Terms(
            study=study_hash(study), roster=roster_hash(self.folders.server.federation().sites), run=f"{self.runs:032}"
        )
        hospitals = [Hospital(site, SiteMetrics()) for site in self.folders.sites.values()]
        grid = InProcessGrid(client_app(lambda context: Gate(hospitals[partition_of(context)])), 3)
        try:
            return coordinate(study, terms, grid, grid.server_context(), job)
        finally:
            for hospital in hospitals:
                hospital.shut_down()

    def run(self, study=STUDY):
        return self.do(lambda sites, checkpoint: run_study(study, sites, checkpoint, None), study)

    def evaluate(self, model, study):
        task = ValidationTask(model, recalibrate=False)
        return self.do(lambda sites, checkpoint: task.run(study, sites, checkpoint, None, unwatched), study)


@pytest.fixture
def sites(tmp_path, monkeypatch):
    monkeypatch.setattr("surlon.reports.site.write_site_report", lambda *arguments: None)
    found = Sites(tmp_path)
    found.approve()
    return found


def test_a_quota_outlasts_runs_and_restarts_and_a_repeated_run_uses_none_of_it(sites, ordinary):
    usual = of_kind(ordinary, RiskSums)[0][0]
    for _ in range(5):
        sites.run()
    others = (usual.replace(scorer=usual.scorer.replace(weights=np.full((1, 1, 4), n / 100))) for n in range(1, 100))
    asked = 0
    with pytest.raises(UserError, match=r"\(quota\).*approve the study again"):
        for question in others:
            sites.do(lambda federation, _, question=question: federation.ask(question))
            asked += 1
    assert 0 < asked < RiskSums.quota(STUDY) < 10 * len(COLUMNS) / 2
    sites.run()
    sites.approve()
    sites.do(lambda federation, _: federation.ask(question))


@pytest.mark.parametrize(
    "change",
    [
        lambda table, count: table[count:],
        lambda table, count: table.assign(a=table["a"] + (np.arange(120) < count)),
        lambda table, count: table.assign(time=table["time"] + (np.arange(120) < count)),
    ],
    ids=["gone", "corrected", "followed longer"],
)
def test_a_run_on_data_that_differ_by_a_few_patients_is_stopped(sites, change):
    sites.run()
    sites.write(change(cohort(120), 3))
    sites.approve()
    with pytest.raises(UserError, match="differ from an earlier run's in fewer than"):
        sites.run()
    sites.write(change(cohort(120), 10))
    sites.approve()
    sites.run()


def test_so_is_another_study_whose_cohort_differs_by_a_few(sites):
    sites.run()
    narrower = STUDY.with_settings(data={"include": {"a": {"max": float(cohort(120)["a"].nlargest(3).min())}}})
    fewer_inputs = STUDY.with_settings(data={"numeric": COLUMNS[:2]})
    for study in (narrower, fewer_inputs):
        sites.approve(study)
    with pytest.raises(UserError, match="differ from an earlier run's"):
        sites.run(narrower)
    sites.run(fewer_inputs)


def newcomers(count):
    return cohort(count, 5).assign(id=200_000 + np.arange(count))


def test_longer_follow_up_for_many_does_not_hide_one_new_patient(sites):
    sites.run()
    sites.write(pd.concat([cohort(120).assign(time=lambda table: table["time"] + 30), newcomers(1)]))
    sites.approve()
    with pytest.raises(UserError, match="differ from an earlier run's"):
        sites.run()


def test_other_columns_do_not_hide_one_corrected_patient(sites):
    sites.run()
    sites.write(cohort(120).assign(a=lambda table: table["a"] + (np.arange(120) == 0)))
    sites.approve(fewer := STUDY.with_settings(data={"numeric": COLUMNS[:2]}))
    with pytest.raises(UserError, match="differ from an earlier run's"):
        sites.run(fewer)


def test_every_fold_must_have_changed_by_enough(sites):
    sites.approve(folded := STUDY.with_settings(evaluation={"folds": 3}))
    sites.run(folded)
    sites.write(pd.concat([cohort(120), newcomers(15)]))
    sites.approve(folded)
    with pytest.raises(UserError, match="differ from an earlier run's"):
        sites.run(folded)
    sites.write(pd.concat([cohort(120), newcomers(90)]))
    sites.approve(folded)
    sites.run(folded)


def test_one_more_test_patient_stops_a_run_and_an_evaluation(sites):
    sites.approve(split := STUDY.with_settings(evaluation={"test_fraction": 0.3}))
    model = sites.run(split).model
    added = surlon.read_records(split, newcomers(20))
    tested = int(added.patients[Selection(role="test").mask(added, split)][0])
    sites.write(pd.concat([cohort(120), newcomers(20).query(f"id == {tested}")]))
    sites.approve(split)
    with pytest.raises(UserError, match="differ from an earlier run's"):
        sites.run(split)
    with pytest.raises(UserError, match="differ from an earlier run's"):
        sites.evaluate(model, split)


def test_only_runs_of_the_same_sites_are_compared(sites):
    sites.run()
    with closing(Store(sites.folders.sites["a"].database)) as store:
        assert len(store.fingerprints(("c", "b", "a"))) == 1
        assert not store.fingerprints(("a", "b", "d"))


def test_a_training_set_is_compared_with_an_earlier_final_model(sites):
    sites.approve(folded := STUDY.with_settings(evaluation={"folds": 3}))
    sites.run(folded)
    sites.write(pd.concat([cohort(120), newcomers(30)]).assign(part=["train"] * 121 + ["test"] * 29))
    sites.approve(temporal := study_of(data={"split": "part"}))
    with pytest.raises(UserError, match="differ from an earlier run's"):
        sites.run(temporal)


def test_an_evaluation_has_no_folds_to_compare(sites):
    sites.approve(folded := STUDY.with_settings(evaluation={"folds": 3}))
    model = sites.run(folded).model
    sites.write(pd.concat([cohort(120), newcomers(15)]))
    sites.approve(folded)
    assert len(sites.evaluate(model, folded).metrics)


def test_unrelated_cohorts_may_have_the_same_ids(sites):
    for patients, seed in ((120, 0), (123, 1)):
        sites.write(cohort(patients, seed).assign(id=range(patients)))
        sites.approve()
        assert sites.run().summary.flow
