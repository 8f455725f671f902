"""A plan as a table for people, and as privacy.json for other accountants."""

import json
from collections.abc import Iterator
from math import sqrt
from pathlib import Path

from surlon.data.cohort.roles import trainings
from surlon.features.scaling import lacks_range
from surlon.privacy.budget import Budget
from surlon.questions.allocation import require_enough_budget, training_patients, whole_noises, worst_epsilon
from surlon.questions.plan import private_plan
from surlon.reports.content import PrivacySummary, Table
from surlon.study.schema import Study

FORMAT_VERSION = 2


def write_statement(study: Study, sites: int, path: Path) -> None:
    budget, honest = private_plan(study).budget, study.privacy.honest_sites(sites)
    releases = [
        release.model_dump(exclude={"steps_in_answer"})
        | {"site_noise_multiplier": release.share(honest).noise_multiplier}
        for release in budget.releases
    ]
    statement = {
        "format_version": FORMAT_VERSION,
        "epsilon": budget.epsilon,
        "delta": budget.delta,
        "neighbours": "adding or removing one patient at one site",
        "sites": sites,
        "colluding_sites": sites - honest,
        "worst_case_epsilon": worst_epsilon(study, sites),
        "releases": releases,
    }
    path.write_text(json.dumps(statement, indent=1) + "\n", encoding="utf-8")


def privacy_summary(study: Study, sites: int, left: dict[str, float]) -> PrivacySummary:
    budget = private_plan(study).budget
    return PrivacySummary(
        epsilon=budget.epsilon,
        delta=budget.delta,
        releases=release_table(budget),
        collusion=_collusion(study, sites),
        left=left,
    )


def _collusion(study: Study, sites: int) -> str:
    if (honest := study.privacy.honest_sites(sites)) == 1:
        return ""
    colluding = sites - honest
    assumed = f"at most {colluding} of the {sites} sites collude{'s' * (colluding == 1)} with the coordinator"
    if not colluding:
        assumed = "no site colludes with the coordinator, or studies the questions and the model by itself"
    local = " Local training steps keep the whole noise, which they cannot share." * (
        study.training.strategy != "exact"
    )
    return (
        f"The noise is shared: each site adds 1/{honest} of its variance, so that ε holds if {assumed}. In the worst "
        f"case, where all other sites collude, ε = {worst_epsilon(study, sites):g}.{local}"
    )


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
    yield (
        f"Each site spends ε = {budget.epsilon:g} at δ = {budget.delta:g}, for adding or removing one patient. "
        f"A patient has one role, and pays: {costs}."
    )
    if collusion := _collusion(study, sites):
        yield collusion
    if lacking := lacks_range(study).sum():
        yield f"Inputs without a public range: {lacking}. Normalisation finds theirs, within the budget."
    final = trainings(study)[-1]
    noise = plan.release("life table", final).noise * sqrt(whole_noises(study, sites, "life table"))
    weights = budget.affordable_weights(whole_noises(study, sites))
    yield (
        f"With {sites} site{'s' * (sites > 1)}, a count of training patients is off by about {noise:.0f} in "
        f"{training_patients(study, final):,.0f}, and the budget pays for about {weights:,.0f} weights. "
        "The linear score takes its features from coarse to fine."
    )
    if study.kind.network is not None and not plan.has("network"):
        yield "The network is not trained, so the model is its linear score. [privacy] train_network = true trains it."
