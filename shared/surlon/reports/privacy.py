"""A plan as a table for people, and as privacy.json for other accountants."""

import json
from collections.abc import Iterator
from math import sqrt
from pathlib import Path

from surlon.data.cohort.roles import trainings
from surlon.features.scaling import lacks_range
from surlon.privacy.budget import Budget
from surlon.questions.allocation import Stage, require_enough_budget, training_patients, whole_noises, worst_epsilon
from surlon.questions.plan import private_plan
from surlon.reports.content import Cell, PrivacySummary, Table
from surlon.study.schema import Study

FORMAT_VERSION = 2
ABOUT_RELEASES = (
    "Each release is a sum over patients, to which noise is added. The sensitivity is the most that one patient can "
    "change that sum. The noise's standard deviation is the sensitivity times the noise multiplier. The sum is "
    "released once in each step, over the share of patients that the sample rate gives."
)
_CONTENTS: dict[Stage, str] = {
    "cohort flow": "how many patients take part, and how many are left out",
    "life table": "how many patients had the event or left follow-up, in a few intervals",
    "normalisation": "the range, mean and spread of each input",
    "relevance": "how strongly each input is associated with the outcome",
    "linear score": "the gradients that train the model's linear part",
    "network": "the gradients that train the neural network",
    "baseline": "expected less observed events, which give the baseline hazard",
    "score spread": "the mean and spread of the test patients' risk scores",
    "score tables": "the test patients' outcomes by risk group, which give the metrics",
}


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
    local = " In local training steps the noise cannot be shared, so each site adds all of it." * (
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
                Cell(text=r.name, detail=next(text for stage, text in _CONTENTS.items() if r.name.endswith(stage))),
                ", ".join(r.roles),
                f"{r.sensitivity:g}",
                f"{r.noise_multiplier:g}",
                f"{r.sample_rate:g}",
                str(r.steps),
            )
            for r in budget.releases
        ),
    )


def release_contents(budget: Budget) -> Iterator[str]:
    """What each kind of release holds, for a terminal, where the table has no room for it."""
    for stage, text in _CONTENTS.items():
        if any(release.name.endswith(stage) for release in budget.releases):
            yield f"  {stage}: {text}"


def in_plain_words(study: Study, sites: int) -> Iterator[str]:
    """What the plan means for a study at this many sites. Raises `UserError` if it could learn nothing there."""
    plan = private_plan(study)
    budget = plan.budget
    require_enough_budget(study, sites)
    costs = ", ".join(f"ε = {budget.cost(role):.3g} for '{role}'" for role in budget.roles)
    yield (
        f"Each site spends ε = {budget.epsilon:g} at δ = {budget.delta:g}, for adding or removing one patient. A "
        f"smaller ε protects more. A patient bears only the cost of the one set that they are in: {costs}."
    )
    if collusion := _collusion(study, sites):
        yield collusion
    if lacking := lacks_range(study).sum():
        yield (
            f"Inputs without a public range: {lacking}. Their ranges are estimated from the data, which uses part of "
            "the budget."
        )
    final = trainings(study)[-1]
    noise = plan.release("life table", final).noise * sqrt(whole_noises(study, sites, "life table"))
    weights = budget.affordable_weights(whole_noises(study, sites))
    yield (
        f"With {sites} site{'s' * (sites > 1)}, the noise moves a count of training patients by about {noise:.0f} in "
        f"{training_patients(study, final):,.0f}, and the budget is enough to learn about {weights:,.0f} coefficients. "
        "If the linear score could have more, it keeps the simplest, such as values before their changes."
    )
    if study.kind.network is not None and not plan.has("network"):
        yield (
            "The network is not trained, so the model is its linear score. To train it, set [privacy] train_network = "
            "true."
        )
