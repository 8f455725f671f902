"""A plan as a table for people, and as privacy.json for other accountants."""

import json
from collections.abc import Iterator
from math import sqrt
from pathlib import Path

from surlon.models.kinds import kind_of
from surlon.privacy.plan import Plan, plan_of, planned, require_enough_budget, training_patients, trainings
from surlon.reports.content import Table
from surlon.study.schema import Study

FORMAT_VERSION = 1


def write_statement(study: Study, path: Path) -> None:
    plan = plan_of(study)
    releases = [release.model_dump(exclude={"steps_in_answer"}) for release in plan.releases]
    statement = {"format_version": FORMAT_VERSION, "epsilon": plan.epsilon, "delta": plan.delta, "releases": releases}
    path.write_text(json.dumps(statement, indent=1) + "\n", encoding="utf-8")


def release_table(plan: Plan) -> Table:
    return Table(
        header=("Release", "Patients", "Sensitivity", "Noise multiplier", "Sample rate", "Steps"),
        rows=tuple(
            (
                r.name,
                ", ".join(r.roles),
                f"{r.sensitivity:g}",
                f"{r.noise_multiplier:g}",
                f"{r.sample_rate:g}",
                str(r.steps),
            )
            for r in plan.releases
        ),
    )


def in_plain_words(study: Study, sites: int) -> Iterator[str]:
    """What the plan means for a study at this many sites. Raises `UserError` if it could learn nothing there."""
    plan = plan_of(study)
    require_enough_budget(study, sites)
    costs = ", ".join(f"{plan.cost(role):.3g} for {role}" for role in plan.roles)
    yield f"Each site spends ε = {plan.epsilon:g} at δ = {plan.delta:g}. A patient has one role, and pays: {costs}."
    final = trainings(study)[-1]
    table = planned(study, "life table", final)
    assert table is not None
    yield (
        f"With {sites} site{'s' * (sites > 1)}, a count of training patients is off by about "
        f"{table.noise * sqrt(sites):.0f} in {training_patients(study, final):,.0f}, and the budget pays for about "
        f"{plan.affordable_weights(sites):,.0f} weights. The linear score takes its features from coarse to fine."
    )
    if kind_of(study).network is not None and planned(study, "network", final) is None:
        yield "The network is not trained, so the model is its linear score. [privacy] train_network = true trains it."
