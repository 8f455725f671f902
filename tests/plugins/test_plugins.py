"""Model kinds from another package, installed by pip."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from lifelines.utils import concordance_index
from torch import nn

import surlon
from surlon.data.cohort.roles import EVERYONE
from surlon.features.workspace import Workspace
from surlon.models.objectives.full_likelihood import FullLikelihood
from surlon.models.patient_gradients import PatientLoss
from surlon.models.predictor import build_network
from surlon.privacy import noise
from surlon.questions.bounded import blank_predictor
from surlon.questions.follow_up import CountCohort, count, shared_grid
from surlon.questions.likelihood import PooledLikelihood
from surlon.questions.patient_inputs import example_patients
from surlon.questions.plan import plan_of
from surlon.questions.scorers import ModelScorer
from surlon.study import kinds
from surlon_sim import simulate

PRIVATE = {"epsilon": 8, "expected_patients": 1500, "bounds": {"dose": [-3, 3], "age": [-3, 3]}}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    target = tmp_path_factory.mktemp("site-packages")
    package = Path(__file__).parent / "package"
    install = (
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        target,
        package,
    )
    subprocess.run([sys.executable, "-m", *install], check=True, capture_output=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(target)
        yield target
    kinds.find_kind.cache_clear()


@pytest.fixture(autouse=True)
def _seeded_noise(monkeypatch):
    generator = np.random.default_rng(0)
    monkeypatch.setattr(noise, "_secure_generator", lambda: generator)


def cohort(patients, seed):
    """The risk is U-shaped in the dose, which a linear score cannot see."""
    random = np.random.default_rng(seed)
    dose, age = random.normal(size=(2, patients))
    time = 2 + random.exponential(20 * np.exp(-1.5 * (abs(dose) - 0.8) - 0.2 * age))
    table = pd.DataFrame(
        {"id": range(patients), "dose": dose, "age": age, "time": time.clip(max=40), "event": time < 40}
    )
    return table.merge(pd.DataFrame({"month": [0, 1]}), how="cross")


TRAINING, FRESH = cohort(1500, 0), cohort(1000, 1)


def study_of(kind, **tables):
    columns = {"patient": "id", "visit_time": "month", "time": "time", "event": "event", "time_unit": "months"}
    return surlon.load_study(
        {
            "data": columns | {"numeric": ["dose", "age"]},
            "model": {"kind": kind, "changes": False},
            "prediction": {"landmarks": [0, 1], "horizons": [12]},
            "training": {"max_steps": 60, "learning_rate": 0.05, "network_penalizer": 0.01},
            "evaluation": {"test_fraction": 0},
            "simulation": {"sites": 2},
        }
    ).with_settings(**tables)


def fresh_concordance(model):
    rows = model.predict(FRESH, landmark=1).astype({"patient": int}).sort_values("patient")
    return concordance_index(FRESH["time"][::2], -rows["risk_score"], FRESH["event"][::2])


@pytest.fixture(scope="module")
def linear_concordance():
    return fresh_concordance(simulate(study_of("cox"), data=TRAINING).model)


@pytest.mark.parametrize(
    ("kind", "tables"),
    [
        ("visit-gru", {}),
        ("visit-mlp", {"training": {"strategy": "fedavg", "max_steps": 15}}),
        ("visit-mlp", {"privacy": PRIVATE | {"train_network": True}}),
        ("squares", {}),
        ("squares", {"privacy": PRIVATE}),
    ],
    ids=["network", "averaged network", "private network", "feature group", "private feature group"],
)
def test_a_plug_in_learns_what_a_linear_score_cannot(installed, linear_concordance, kind, tables, tmp_path):
    model = simulate(study_of(kind, **tables), data=TRAINING).model
    assert fresh_concordance(model) > linear_concordance + 0.08
    model.save(tmp_path)
    pd.testing.assert_frame_equal(surlon.predict(tmp_path, FRESH), model.predict(FRESH))
    scores = model.to_torch()(model.to_tensors(FRESH)).detach().numpy()
    np.testing.assert_allclose(scores.ravel(), model.predict(FRESH)["risk_score"], atol=1e-4)


def test_a_fused_recurrent_layer_trains_privately(installed):
    study = study_of("visit-gru", privacy=PRIVATE | {"train_network": True}, training={"max_steps": 3})
    model = simulate(study, data=TRAINING[:200]).model
    assert not np.allclose(model.predictor.network, build_network(study).vector())


def test_one_patient_at_a_time_gives_the_vectorised_gradients(installed):
    study = study_of("visit-mlp", model={"linear_path": False}, privacy=PRIVATE)
    hazard = plan_of(study).blank_hazard()
    loss = PatientLoss(build_network(study), FullLikelihood.on(study, hazard), len(hazard.pieces) - 1, None)
    patients = example_patients(loss.objective, "cpu")
    assert loss.can_vectorise(patients)
    torch.testing.assert_close(loss.gradients(patients), loss.gradients(patients, vectorised=False))
    loss.train()
    assert not torch.equal(*(loss.gradients(patients)[0] for _ in range(2))), "private dropout must not follow a seed"


def test_dropout_acts_in_training_alone_and_both_trips_see_one_mask(installed, monkeypatch):
    study = study_of("visit-gru", model={"linear_path": False})
    site = Workspace(study, surlon.read_records(study, TRAINING[:400]))
    edges = shared_grid(site.ask, study)
    likelihood = PooledLikelihood.from_counts(site.ask, study, edges, [EVERYONE], count(site.ask, edges, [EVERYONE]))
    plain, first, second = (ModelScorer(predictor=blank_predictor(study), dropout_seed=seed) for seed in (None, 1, 2))
    losses = [likelihood.loss(scorer).item() for scorer in (plain, first, second, first, plain)]
    assert len(set(losses)) == 3
    assert losses[3:] == [losses[1], losses[0]]
    kept = likelihood.loss_and_gradient(first)[1]
    monkeypatch.setattr("surlon.questions.cox.may_keep", lambda *_: False)
    np.testing.assert_allclose(likelihood.loss_and_gradient(first)[1], kept, atol=1e-9)


def test_buffers_and_frozen_weights_are_stored_and_never_trained(installed, tmp_path):
    study = study_of("visit-mlp", model={"linear_path": False}, training={"max_steps": 5, "penalizer": 0.1})
    simulate(study, data=TRAINING[:600]).model.save(tmp_path)
    first = build_network(study).module
    # Another seed stands for a release of torch, or of the plug-in, that would draw other values.
    description = json.loads((tmp_path / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps(description | {"study": description["study"] | {"seed": 5}}))
    module = surlon.load_model(tmp_path).to_torch()
    trained = module.network.members[-1].module
    assert torch.equal(trained.phase, first.phase) and torch.equal(trained.frozen.weight, first.frozen.weight)
    assert not torch.equal(trained.head[1].weight, first.head[1].weight)
    inputs = surlon.load_model(tmp_path).to_tensors(FRESH)
    assert torch.equal(module(inputs), module(inputs))
    assert not torch.equal(module.train()(inputs), module(inputs))


def test_options_are_checked_and_filled_in(installed):
    assert study_of("visit-gru").model.options == {"hidden": 12}
    assert build_network(study_of("visit-gru", model={"options": {"hidden": 5}})).module.visits.hidden_size == 5
    tables = study_of("visit-gru").model_dump(exclude_unset=True)
    with pytest.raises(surlon.UserError, match=r"model.options: unknown key 'hiden'. Did you mean 'hidden'"):
        surlon.load_study(tables | {"model": {"kind": "visit-gru", "options": {"hiden": 5}}})
    with pytest.raises(surlon.UserError, match="has no options"):
        surlon.load_study(tables | {"model": {"kind": "cox", "options": {"hidden": 5}}})


def test_a_kind_that_is_missing_or_broken_is_named_with_the_remedy(installed, tmp_path):
    with pytest.raises(surlon.UserError, match=r"no model kind 'gru' is installed.*visit-gru.*surlon\.models"):
        study_of("gru")
    with pytest.raises(surlon.UserError, match=r"'broken' could not be loaded from surlon_visit_gru:absent.*Correct"):
        study_of("broken")
    simulate(study_of("squares"), data=TRAINING[:400]).model.save(tmp_path / "model")
    FRESH.to_csv(tmp_path / "visits.csv")
    command = [sys.executable, "-m", "surlon", "predict", "model", "visits.csv", "--out", "risks.csv"]
    without = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert without.returncode == 2
    assert "no model kind 'squares' is installed" in without.stderr
    paths = os.pathsep.join([str(installed), os.environ.get("PYTHONPATH", "")])
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths}, check=True, capture_output=True)


def network(forward, **parts):
    class Faulty(nn.Module):
        def __init__(self, study):
            super().__init__()
            self.layer = nn.Linear(surlon.table_width(study), 1)
            nn.init.zeros_(self.layer.weight)
            for name, build in parts.items():
                part = build()
                self.register_buffer(name, part) if torch.is_tensor(part) else self.add_module(name, part)

        def forward(self, batch):
            by_visit = self.layer(batch.table)[..., 0]
            return forward(self, by_visit, by_visit.take_along_dim(batch.visible - 1, dim=1), batch)

    return surlon.ModelKind(network=Faulty)


def group(values, **changes):
    class Faulty(surlon.FeatureGroup):
        name = "faulty"

        def columns(self):
            return [surlon.Column("x", "x")]

        def values(self, records, encoded, visits):
            return values(records, visits)

    return surlon.ModelKind(features=(type("Faulty", (Faulty,), changes),))


def with_running_mean(self, _, scores, batch):
    if self.training:
        self.mean += batch.table.mean()
    return scores


def with_changed_batch(self, _, scores, batch):
    batch.table.mul_(2)
    return scores


FAULTS = {
    r"returned shape \(5, 3\) for 5 patients at 2 landmarks. Return .* \(5, 2\)": network(
        lambda _, by_visit, *rest: by_visit
    ),
    r"returned shape \(2, 5\)": network(lambda _, __, scores, batch: scores.T),
    "returned a tuple": network(lambda _, __, scores, batch: (scores,)),
    r"failed on a batch.*table \(5, 3, 2\)": network(lambda self, by_visit, *_: self.layer(by_visit)),
    r"in torch.float64.*follow the batch's dtype": network(lambda _, __, scores, batch: scores @ torch.eye(2)),
    r"'norm' is a BatchNorm1d.*GroupNorm or torch.nn.LayerNorm": network(
        lambda *_: None, norm=lambda: nn.BatchNorm1d(2)
    ),
    "network makes a patient's score depend on other": network(lambda _, __, scores, batch: scores - scores.mean(0)),
    "network reads visits after the landmark": network(lambda _, by_visit, scores, batch: scores + by_visit[:, 2:3]),
    "'mean' changes during training": network(with_running_mean, mean=lambda: torch.zeros(())),
    "or over the padding": network(lambda _, __, scores, batch: scores / batch.table.shape[1]),
    "its network reads visits after": network(
        lambda _, __, scores, batch: scores + batch.observed.sum((1, 2))[:, None]
    ),
    "backward pass failed.*in-place": network(lambda _, __, scores, batch: scores.exp().mul_(2)),
    "group Faulty reads visits after": group(
        lambda records, visits: np.diff(records.offsets)[records.owner[visits], None]
    ),
    r"Faulty returned shape \(12, 1\)": group(lambda records, visits: records.numeric[:, :1]),
    "another group is named 'table'": group(len, name="table"),
    "list of surlon.Column": group(len, columns=lambda _: ["x"]),
    "Faulty asks CountCohort. List that": group(len, fit=lambda _, ask, selection: ask(CountCohort())),
    "changes its batch in place": network(with_changed_batch),
    "'drawn' is another each time": network(lambda *given: given[2], drawn=lambda: torch.tensor(np.random.rand())),
    "random in evaluation mode": network(lambda _, __, scores, batch: nn.functional.dropout(scores)),
    "could not be built.*one argument": surlon.ModelKind(network=nn.Linear),
    "Return a torch.nn.Module": surlon.ModelKind(network=lambda study: len),
    r"Faulty returned shape \(3,\)": group(lambda records, visits: records.numeric[visits, 0]),
    "Faulty makes a patient's score depend": group(
        lambda records, visits: records.numeric[visits, :1] - np.nanmean(records.numeric)
    ),
    "Faulty reads visits after": group(
        lambda records, visits: records.numeric[records.offsets[records.owner[visits] + 1] - 1, :1]
    ),
}


@pytest.fixture
def register(monkeypatch):
    def as_entry_point(kind):
        point = SimpleNamespace(value="mine:KIND", load=lambda: kind)
        points = type("Points", (list,), {"__getitem__": lambda *_: point})([point])
        monkeypatch.setattr(kinds, "entry_points", lambda **_: points)
        kinds.find_kind.cache_clear()
        return study_of("mine", training={"max_steps": 3})

    yield as_entry_point
    kinds.find_kind.cache_clear()


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_plug_in_is_refused_with_cause_and_remedy(message, register):
    study = register(FAULTS[message])
    with pytest.raises(surlon.UserError, match=message):
        simulate(study, data=TRAINING[:400])
    if "asks" not in message:
        assert re.search(message, surlon.check(study, TRAINING[:400]).problems[0])


@pytest.mark.parametrize("name", ["VisitGru", "COUNTING", "MoreVisitsThanUsual", "causal mask"])
def test_the_manuals_examples_train_save_and_explain(name, register, tmp_path):
    manual = {"__name__": __name__}
    for code in re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/plugins.md").read_text(), re.S):
        exec(code, manual)
    others = {
        "MoreVisitsThanUsual": surlon.ModelKind(features=(manual["MoreVisitsThanUsual"],)),
        "causal mask": network(lambda *given: given[2], mask=lambda: nn.Transformer.generate_square_subsequent_mask(4)),
    }
    np.save(tmp_path / "scan.npy", np.eye(8))
    study = register((manual | others)[name]).with_settings(data={"image": "scan"}, scans={"size": [8, 8]})
    table = TRAINING[:400].assign(scan=str(tmp_path / "scan.npy"))
    simulate(study, data=table).model.save(tmp_path / "model")
    model = surlon.load_model(tmp_path / "model")
    assert surlon.explain(model, table, 3).occlusion is not None
    scores = model.to_torch().double()(model.to_tensors(table).to(torch.float64)).detach().numpy()
    np.testing.assert_allclose(scores.ravel(), model.predict(table)["risk_score"], atol=1e-5)
