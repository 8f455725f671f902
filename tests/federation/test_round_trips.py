"""Questions that share a round trip are each answered as they would be alone, and a study takes few trips."""

from contextlib import closing
from functools import partial

import numpy as np
import pytest

from benchmarks.trips import cox_study, public_table, trips_of
from federation import toy
from federation.linked import Linked
from privacy.made_up import table_study
from surlon.core.errors import NonFiniteError, RunError
from surlon.core.lockstep import in_next_trip, is_leading, map_together, together
from surlon.data.cohort.reading import read_records
from surlon.protocol.messages import RECORDS
from surlon_client import app
from surlon_client.audit import AuditLog
from surlon_server.run import run_study
from surlon_sim import simulate
from surlon_sim.cohorts.paper import paper_cohort, paper_study
from surlon_sim.in_process import federate

SITES = {"north": toy.records(1, 2), "east": toy.records(4), "west": toy.records(8, 16)}
EXACT = table_study(privacy={"epsilon": None})


def test_tasks_take_as_many_trips_as_the_longest_and_may_nest():
    trips = []

    def send(items):
        trips.append(items)
        return [item.upper() for item in items]

    def spell(word):
        return "".join(in_next_trip(send, letter) for letter in word)

    found = together(lambda: spell("abcd"), lambda: "", lambda: (map_together(spell, ["e", "fg"]), spell("h")))
    assert found == ("ABCD", "", (("E", "FG"), "H"))
    assert trips == [list("aef"), list("bg"), list("ch"), list("d")]


def test_an_error_in_one_task_ends_the_others_before_their_questions_leave():
    ended = []

    def waiting():
        try:
            in_next_trip(pytest.fail, "question")
        finally:
            ended.append(True)

    with pytest.raises(ZeroDivisionError):
        together(lambda: together(waiting, waiting), lambda: 1 / 0, pytest.fail)
    assert ended == [True, True]


def test_the_first_unfinished_task_leads():
    def leads(trips):
        return [in_next_trip(list, is_leading()) for _ in range(trips)]

    assert map_together(leads, [1, 3, 2]) == ([True], [False, True, True], [False, False])
    assert is_leading()


@pytest.mark.usefixtures("toy_questions")
@pytest.mark.parametrize(("size", "questions", "trips"), [(3, 3, 1), (1, len(RECORDS) + 1, 2), (800_000, 3, 2)])
def test_masked_questions_share_a_trip_as_far_as_a_message_holds_them(size, questions, trips):
    def job(federation, _):
        totals = map_together(lambda n: federation.ask(toy.Scaled(values=np.full(size, float(n)))), range(questions))
        np.testing.assert_array_equal(totals, np.tile(31 * np.arange(questions)[:, None], size))

    made = trips_of(lambda: federate(toy.study(simulation={"masks": True}), SITES, job))
    assert sum("Scaled" in names for names in made) == trips


@pytest.mark.usefixtures("toy_questions")
def test_a_site_sends_no_more_answers_than_a_message_holds(monkeypatch):
    sizes, message = [], app.Message

    def measured(replies, reply_to):
        sizes.append(sum(len(reply["blob"]) for reply in replies.values()))
        return message(replies, reply_to=reply_to)

    monkeypatch.setattr(app, "MAX_BYTES", 2000)
    monkeypatch.setattr(app, "Message", measured)
    question = toy.Scaled(values=np.ones(100))
    with pytest.raises(RunError):
        federate(toy.study(), SITES, lambda federation, _: map_together(federation.ask, [question] * 4))
    assert 1600 <= max(sizes) <= 2000


@pytest.mark.usefixtures("toy_questions")
def test_a_refusal_reaches_only_the_task_that_asked():
    def job(federation, _):
        def too_large():
            with pytest.raises(NonFiniteError, match="overflow"):
                federation.ask(toy.Scaled(values=np.array([1e8])))

        return together(too_large, lambda: federation.ask(toy.Scaled(values=np.ones(1))))[1]

    assert federate(toy.study(), SITES, job) == [31]


def test_real_sites_number_mask_and_audit_each_question_in_as_many_trips_as_a_simulation(tmp_path, monkeypatch):
    with closing(Linked(tmp_path, ("east", "north", "west"), monkeypatch)) as linked:
        linked.approve(EXACT)
        before = AuditLog(linked.sites["east"].audit.path).verify().entries
        deployed = trips_of(lambda: linked.run(EXACT))
        audited = AuditLog(linked.sites["east"].audit.path).verify().entries - before
    numbers = [asked.header.number for site, asked, _ in linked.exchanged if site == "east" and asked.header.question]
    assert numbers == list(range(len(numbers)))
    assert audited == sum(map(len, deployed)) > len(deployed)
    sites = {name: read_records(EXACT, tmp_path / f"{name}.csv") for name in linked.sites}
    assert deployed == trips_of(lambda: federate(EXACT, sites, partial(run_study, EXACT, out=None)))


@pytest.mark.parametrize("name", ["whas500", "gbsg2"])
def test_a_default_cox_study_takes_at_most_40_trips(name):
    rows = public_table(name)
    assert len(trips_of(lambda: simulate(cox_study(rows), data=rows))) <= 40


def test_a_study_on_scans_fits_its_linear_score_in_the_network_s_trips():
    study = paper_study(model={"members": 1}, data={"site": None}, simulation={"sites": 2})
    trips = trips_of(lambda: simulate(study, data=paper_cohort(250).records(study)))
    linear = [names for names in trips if {"SlopeCovariances", "QuadraticLoss", "CoxGradient", "FoldLoss"} & set(names)]
    assert len(linear) > 30 and all("SeparableLoss" in names for names in linear)
    assert len(trips) <= 150
