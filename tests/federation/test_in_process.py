import numpy as np
import pytest

from federation import toy
from privacy.made_up import table, table_study
from surlon.core.errors import NonFiniteError, RunError
from surlon.protocol.codes import Refusal
from surlon.protocol.messages import MAX_BYTES, Reply
from surlon_sim import simulate
from surlon_sim.in_process import federate

pytestmark = pytest.mark.usefixtures("toy_questions")
SITES = {"north": toy.records(1, 2), "east": toy.records(4), "west": toy.records(8, 16)}


@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("kind", [toy.Scaled, toy.WideScaled])
@pytest.mark.parametrize("values", [[[0.5, -3.0], [0.0, 1024.25]], -2.0, []])
def test_the_answer_is_the_sum_over_the_sites(masks, kind, values):
    values = np.array(values)
    study = toy.study(simulation={"masks": masks})
    sites, total = federate(study, SITES, lambda federation, _: (federation.sites, federation.ask(kind(values=values))))
    assert sites == ("north", "east", "west")
    np.testing.assert_array_equal(total, values * 31, strict=True)


@pytest.mark.parametrize(
    ("value", "factor", "error", "words"),
    [
        (1e308, 1, NonFiniteError, "Site north .non_finite"),
        (1e8, 1, NonFiniteError, "refused.\nSite west .overflow"),
        (np.nan, 1, NonFiniteError, "Scaled holds"),
        (1.0, np.inf, NonFiniteError, "Scaled holds"),
    ],
)
def test_a_sum_that_cannot_be_right_is_an_error_and_the_run_goes_on(value, factor, error, words):
    def job(federation, _):
        with pytest.raises(error, match=words):
            federation.ask(toy.Scaled(values=np.array([value]), factor=factor))
        return federation.ask(toy.Scaled(values=np.ones(1)))

    assert federate(toy.study(simulation={"masks": True}), SITES, job) == [31]


def test_a_simulated_site_s_exception_arrives_as_it_is(monkeypatch):
    monkeypatch.setattr(toy.Scaled, "compute", lambda self, site: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        federate(toy.study(), SITES, lambda federation, _: federation.ask(toy.Scaled(values=np.ones(1))))


def test_only_the_catalogue_is_answered():
    class Unlisted(toy.Scaled):
        pass

    with pytest.raises(Refusal, match="'Unlisted' is not among the sums that were approved"):
        federate(toy.study(), SITES, lambda federation, _: federation.ask(Unlisted(values=np.ones(1))))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"head": "a traceback"}, "code is unknown"),
        ({"blob": "text"}, "wrong type"),
        ({"blob": bytes(8)}, "takes 16 bytes, not 8"),
        ({"blob": bytes(MAX_BYTES + 1)}, "over the size limit"),
        ({"blob": bytes(16)}, "do not add up"),
    ],
    ids=range(5),
)
def test_the_coordinator_refuses_a_bad_reply(monkeypatch, change, words):
    def job(federation, _):
        fields = Reply.fields
        monkeypatch.setattr(Reply, "fields", lambda reply: fields(reply) | change)
        federation.ask(toy.Scaled(values=np.ones(1)))

    with pytest.raises(RunError, match=words):
        federate(toy.study(), SITES, job)


def test_sites_give_their_own_figures_for_a_model_from_another_study():
    study = table_study(privacy={"epsilon": None}, training={"penalizer": 0.1}, simulation={"sites": 3})
    model = simulate(study, data=table(150)).model
    run = simulate(study.with_settings(name="validation"), data=table(150, seed=1), evaluate=model)
    assert len(run.summary.site_figures) == 3
