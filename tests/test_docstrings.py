"""The public names of the site, the coordinator and the simulations say how to call them, with an example that runs."""

import doctest
import inspect

import pytest

import surlon_client
import surlon_server
import surlon_sim

PUBLIC = {
    name: package
    for package in (surlon_client, surlon_server, surlon_sim)
    for name in package.__all__
    if name not in ("approve", "withdraw")
}


@pytest.mark.parametrize("name", PUBLIC)
def test_every_argument_is_described(name):
    public = getattr(PUBLIC[name], name)
    text, signature = inspect.getdoc(public), inspect.signature(public)
    assert [argument for argument in signature.parameters if f"\n    {argument}: " not in text] == []
    assert "\nReturns:" in text or signature.return_annotation is None
    assert "\nExample:\n    >>> " in text


# The demo is slow, and has a test of its own.
@pytest.mark.parametrize("name", [name for name in PUBLIC if name != "demo"])
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    public = getattr(PUBLIC[name], name)
    names = dict(vars(inspect.getmodule(public)))
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(public), names, name, None, None)
    assert doctest.DocTestRunner().run(example).failed == 0
