"""A plan as a table for people, and as privacy.json for other accountants."""

import json
from collections.abc import Iterator
from math import sqrt
from pathlib import Path

from surlon.data.cohort.roles import trainings
from surlon.privacy.budget import Budget
from surlon.questions.allocation import require_enough_budget, training_patients
from surlon.questions.plan import private_plan
from surlon.reports.content import PrivacySummary, Table
from surlon.study.schema import Study

FORMAT_VERSION = 1


def write_statement(study: Study, path: Path) -> None:
    budget = private_plan(study).budget
    releases = [release.model_dump(exclude={"steps_in_answer"}) for release in budget.releases]
    statement = {
        "format_version": FORMAT_VERSION,
        "epsilon": budget.epsilon,
        "delta": budget.delta,
        "releases": releases,
    }
    path.write_text(json.dumps(statement, indent=1) + "\n", encoding="utf-8")


def privacy_summary(study: Study, left: dict[str, float]) -> PrivacySummary:
    budget = private_plan(study).budget
    return PrivacySummary(epsilon=budget.epsilon, delta=budget.delta, releases=release_table(budget), left=left)


def release_table(budget: Budget) -> Table:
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
            for r in budget.releases
        ),
    )


def in_plain_words(study: Study, sites: int) -> Iterator[str]:
    """What the plan means for a study at this many sites. Raises `UserError` if it could learn nothing there."""
    plan = private_plan(study)
    budget = plan.budget
    require_enough_budget(study, sites)
    costs = ", ".join(f"{budget.cost(role):.3g} for {role}" for role in budget.roles)
    yield f"Each site spends ε = {budget.epsilon:g} at δ = {budget.delta:g}. A patient has one role, and pays: {costs}."
    final = trainings(study)[-1]
    table = plan.release("life table", final)
    yield (
        f"With {sites} site{'s' * (sites > 1)}, a count of training patients is off by about "
        f"{table.noise * sqrt(sites):.0f} in {training_patients(study, final):,.0f}, and the budget pays for about "
        f"{budget.affordable_weights(sites):,.0f} weights. The linear score takes its features from coarse to fine."
    )
    if study.kind.network is not None and not plan.has("network"):
        yield "The network is not trained, so the model is its linear score. [privacy] train_network = true trains it."
