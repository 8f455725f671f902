"""Every public name says how to call it, with an example that runs."""

import doctest
import inspect

import numpy as np
import pandas as pd
import pytest

import surlon
import surlon_client
import surlon_server
import surlon_sim
from surlon.survival.outcome import Outcome

PUBLIC = {
    name: getattr(package, name)
    for package in (surlon, surlon_client, surlon_server, surlon_sim)
    for name in package.__all__
} | {"Model.to_tensors": surlon.Model.to_tensors}
FIELDS_DESCRIBE_THEMSELVES = ("Batch", "Column", "Model", "Options", "Question", "Study", "UserError")
EXAMPLES = PUBLIC | {"Model.predict": surlon.Model.predict, "Model.to_torch": surlon.Model.to_torch, "Outcome": Outcome}


@pytest.fixture(scope="module")
def worked():
    """What the examples of `surlon` take as given."""
    random = np.random.default_rng(0)
    age = random.normal(70, 8, 120)
    time = 7 + random.exponential(20 * np.exp((70 - age) / 8))
    patients = {"id": range(120), "age": age, "sex": ["f", "m"] * 60, "time": time.clip(max=40), "event": time < 40}
    visits = pd.DataFrame(patients).merge(pd.DataFrame({"month": [0, 6]}), how="cross")
    columns = {"patient": "id", "visit_time": "month", "time": "time", "event": "event", "time_unit": "months"}
    inputs = {"numeric": ["age"], "categorical": {"sex": ["f", "m"]}}
    tables = {"data": columns | inputs, "model": {"kind": "cox"}, "prediction": {"landmarks": [6], "horizons": [12]}}
    study = surlon.load_study(tables)
    return {"surlon": surlon, "visits": visits, "study": study, "model": surlon_sim.simulate(study, data=visits).model}


@pytest.mark.parametrize("name", PUBLIC)
def test_every_argument_is_described(name):
    text = inspect.getdoc(PUBLIC[name])
    assert "\nExamples:\n    >>> " in text
    if name not in FIELDS_DESCRIBE_THEMSELVES:
        signature = inspect.signature(PUBLIC[name])
        assert [each for each in signature.parameters if each != "self" and f"\n    {each}: " not in text] == []
        assert "\nReturns:" in text or signature.return_annotation is None


# The demo is slow, and has a test of its own.
@pytest.mark.parametrize("name", [name for name in EXAMPLES if name != "demo"])
def test_the_example_runs(name, worked, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    public = EXAMPLES[name]
    names = worked | {"folder": tmp_path} | vars(inspect.getmodule(public))
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(public), names, name, None, None)
    assert doctest.DocTestRunner().run(example).failed == 0
