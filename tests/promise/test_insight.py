import numpy as np
import pandas as pd
import pytest

import surlon
from surlon.features.workspace import Workspace
from surlon.models.insight import insight
from surlon.models.predictor import build_network
from surlon.questions.mixture_insight import MixtureInsight
from surlon.reports.mixture import mixture_sections
from training import small

HORIZONS = np.array([6.0, 12])


@pytest.fixture(scope="module")
def history(curved):
    records = surlon.read_records(*curved)
    patients = np.flatnonzero(records.at_risk(8))[:60]
    return records.take(patients, records.visits_by(8)[patients])


def test_attributions_add_up_to_the_score_and_find_the_input_that_matters(run, history):
    model = run[0].model
    found, scaling = insight(model, history, 8.0, HORIZONS), model.predictor.scaling
    average = model.predictor.replace(scaling=scaling.replace(table_gain=0 * scaling.table_gain))
    own, neutral = (each.outputs(model.study, history, np.full(60, 8.0))[:, 0] for each in (model.predictor, average))
    np.testing.assert_allclose(found.attributions.sum((1, 2)), own - neutral, atol=0.01)
    a, _, arm = np.abs(found.attributions).sum(1).mean(0)
    assert a > 3 * arm


def test_attention_and_components_are_those_of_the_prediction(run, history):
    model = run[0].model.replace(calibration=None)
    found = insight(model, history, 8.0, HORIZONS)
    np.testing.assert_allclose(np.bincount(history.owner, found.attention), 1)
    mixed = (found.weights[..., None] * found.risks).sum(1)
    np.testing.assert_allclose(mixed, 1 - model.forecast(history, 8).survival(HORIZONS))
    alone = insight(model, history.take(np.array([7])), 8.0, HORIZONS)
    np.testing.assert_allclose(alone.attention, found.attention[history.owner == 7])


def test_the_report_holds_pooled_sums_and_none_over_a_few_patients(run, history):
    model, asked = run[0].model, []

    def sections(parts):
        sites = [Workspace(model.study, history.take(share)) for share in np.array_split(np.arange(60), parts)]

        def ask(question):
            asked.append((question, sum(site.ask(question) for site in sites)))
            return asked[-1][1]

        return mixture_sections(ask, model, small.EVERYONE, 60)

    pooled = sections(1)
    assert sections(3) == pooled
    (_, counts), (_, sums) = asked[-2:]
    few = (counts[1:] > 0) & (counts[1:] < 10)
    attention = MixtureInsight.split(sums, model.study).attention
    assert few.any() and not attention[few].any() and attention[counts[1:] >= 10].all()
    found = insight(model, history, 8.0, HORIZONS)
    assert attention[0] == pytest.approx(found.attention[history.offsets[1:] - 1] @ np.diff(history.offsets))
    page = (run[1] / "report.html").read_text()
    assert len(pooled) == 3 and all(section.title.split("'")[0] in page for section in pooled)


def test_an_untrained_network_is_said_to_be_so(run, history):
    model = run[0].model
    model = model.replace(predictor=model.predictor.replace(network=build_network(model.study, 0).vector()))
    _, last = mixture_sections(Workspace(model.study, history).ask, model, small.EVERYONE, 60)
    assert "an untrained one" in last.text[0]


def test_explain_writes_all_three(run, curved, history, tmp_path):
    patient = history.patients[np.diff(history.offsets).argmax()]
    surlon.explain(run[1] / "model", curved[1], patient, tmp_path, landmark=8)
    assert list(pd.read_csv(tmp_path / "attributions.csv")["input"]) == ["a", "b", "arm"]
    assert pd.read_csv(tmp_path / "attention.csv")["attention"].sum() == pytest.approx(1)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "components.csv").groupby("horizon")["weight"].sum(), 1)
    assert "Attention by recency" in (tmp_path / "explanation.html").read_text()
