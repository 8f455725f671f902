"""From fitted Cox models to coefficients, tests and messages. What cannot be trusted is left empty, with a reason."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surlon.core.spelling import listed
from surlon.estimation.hazard_newton import CoxSearch
from surlon.estimation.hazard_terms import SAME_WITHIN_SITES, UsableTerms
from surlon.features.covariates import Covariates
from surlon.features.table import column_terms
from surlon.study.schema import Study
from surlon.survival.hazard_ratios import (
    Coefficient,
    HazardRatios,
    ModelTest,
    SplineCurve,
    Stratum,
    beyond_chance,
    ratio_text,
)
from surlon.survival.outcome import CAUSE_NAMES, Cause

_NOT_USED = "the model does not use it"
_GROWING = (
    "its ratio is extreme, and may be 0 or infinite (separation). Merge the level with another, or remove the column"
)
_POINTS_ON_A_CURVE, _FAR_SCORE = 50, 4
_MATERIAL_CHANGE = 1.1
"""Of the ratio for a level, or for one standard deviation: the customary change-in-estimate criterion."""
_SHARE_OF_THE_EFFECT = 0.2
"""Sites that differ in risk shrink every pooled log ratio by a small share, even where nothing is confounded."""


@dataclass(frozen=True, eq=False)
class Analysis:
    """One cause under one baseline."""

    cause: Cause
    baseline: Stratum
    usable: UsableTerms
    search: CoxSearch | None
    refusal: str

    @cached_property
    def failure(self) -> str:
        """Why it has no estimate at all."""
        if self.search is None or self.search.settled:
            return self.refusal
        if (at := self.search.runaway) is not None:
            name = self.usable.terms[at].input
            return (
                f"'{name}' almost perfectly predicts the order of the events (monotone likelihood). Check that column"
            )
        far = [self.usable.terms[at].input for at in np.flatnonzero(self.search.extent * self.usable.used)]
        why = "a few patients outweigh all others" if self.search.outweighed else "the fit did not converge"
        if far:
            return f"{why}. Check the extreme values in {listed(dict.fromkeys(far))}, or take their logarithm"
        return f"{why}. Look for an input that almost perfectly predicts the order of the events (monotone likelihood)"

    @cached_property
    def why(self) -> dict[int, str]:
        """Of each term without an estimate, other than a reference."""
        why, terms = dict(self.usable.why), self.usable.terms
        if self.search is None or self.failure:
            return why
        collinear = np.flatnonzero(self.search.collinear).tolist()
        among = listed(dict.fromkeys(terms[at].name for at in collinear))
        why |= dict.fromkeys(np.flatnonzero(self.search.growing).tolist(), _GROWING)
        why |= dict.fromkeys(collinear, f"{among} are collinear, so their effects cannot be told apart. Remove one")
        broken = {terms[at].input: reason for at, reason in why.items() if not terms[at].levels}
        return {at: broken[term.input] for at, term in enumerate(terms) if term.input in broken} | why

    @cached_property
    def estimated(self) -> NDArray[np.bool_]:
        return self.usable.used & ~np.isin(np.arange(len(self.usable.terms)), [*self.why]) & (not self.failure)

    def of_input(self, name: str) -> NDArray[np.bool_]:
        return self.estimated & [term.input == name for term in self.usable.terms]


def results(study: Study, covariates: Covariates, robust: bool, analyses: Sequence[Analysis]) -> HazardRatios:
    pairs = [
        (one, two) for one in analyses for two in analyses if one.cause == two.cause and one.baseline < two.baseline
    ]
    return HazardRatios(
        coefficients=tuple(row for each in analyses for row in _coefficients(study, covariates, each, robust)),
        tests=tuple(test for each in analyses for test in _tests(study, each, robust)),
        curves=tuple(curve for each in analyses for curve in _curves(study, covariates, each, robust)),
        method=_far_values(analyses),
        notes=tuple(_notes(study, analyses)),
        confounded=tuple(text for pair in pairs for text in _confounded(study, covariates, *pair, robust)),
    )


def empty_rows(study: Study, cause: Cause, baseline: Stratum, why: str) -> Iterator[Coefficient]:
    """One for each numeric column, and each level but the first."""
    for term, name in column_terms(study):
        yield Coefficient(term=term, input=name, cause=cause, baseline=baseline, remark=why)


def _coefficients(study: Study, covariates: Covariates, own: Analysis, robust: bool) -> list[Coefficient]:
    rows = {row.term: row for row in empty_rows(study, own.cause, own.baseline, own.failure or _NOT_USED)}
    found = own.search.estimates.mixed(covariates.in_own_units(study)) if own.search and not own.failure else None
    for at, term in enumerate(own.usable.terms):
        if at in own.usable.references and term.name not in rows:
            continue
        row = Coefficient(term=term.name, input=term.input, cause=own.cause, baseline=own.baseline)
        if found and own.estimated[at]:
            errors = {"se": robust, "model_se": False, "robust_se": True}
            row = row.replace(beta=found.value[at], **{name: found.errors(kind)[at] for name, kind in errors.items()})
            rows[term.name] = row.replace(
                reference=" or ".join(own.usable.reference_of(term.input) * bool(term.levels))
            )
        else:
            rows[term.name] = row.replace(remark=own.failure or own.why.get(at, "it is the reference level"))
    return sorted(rows.values(), key=lambda row: study.data.inputs.index(row.input))


def _tests(study: Study, own: Analysis, robust: bool) -> Iterator[ModelTest]:
    if own.search is None or not own.estimated.any():
        return
    estimates, trends, timed = own.search.estimates, own.search.trends, own.usable.timed
    inputs = {name: chosen for name in study.data.inputs if (chosen := own.of_input(name)).any()}
    bends = np.array([term.name != term.input and not term.levels for term in own.usable.terms])
    wanted: list[tuple[Any, ...]] = [
        ("association", name, estimates, chosen, robust) for name, chosen in inputs.items()
    ]
    wanted += [("non-linearity", name, estimates, chosen & bends, robust) for name, chosen in inputs.items()]
    for kind in {robust, False}:
        for name, chosen in (*inputs.items(), (None, own.estimated)):
            wanted.append(("proportional hazards", name, trends, chosen & timed, kind))
    for test, name, vector, chosen, kind in wanted:
        if chosen.any():
            yield ModelTest(
                test=test,
                input=name,
                cause=own.cause,
                baseline=own.baseline,
                variance="robust" if kind else "model",
                chisq=vector.chisq(chosen, kind),
                df=int(chosen.sum()),
            )


def _curves(study: Study, covariates: Covariates, own: Analysis, robust: bool) -> Iterator[SplineCurve]:
    for name, spline in covariates.splines.items():
        if own.search and (chosen := own.of_input(name)).any():
            values = np.append(
                np.linspace(spline.knots[0], spline.knots[-1], _POINTS_ON_A_CURVE), np.median(spline.knots)
            )
            table = np.tile(covariates.mean, (len(values), 1))
            table[:, study.data.numeric.index(name)] = values
            terms = covariates.values(study, table) * covariates.gains(study) * chosen
            curve = own.search.estimates.mixed(terms[:-1] - terms[-1])
            yield SplineCurve(
                input=name,
                cause=own.cause,
                baseline=own.baseline,
                reference=values[-1],
                values=tuple(values[:-1]),
                beta=tuple(curve.value),
                se=tuple(curve.errors(robust)),
            )


def _far_values(analyses: Sequence[Analysis]) -> tuple[str, ...]:
    names = dict.fromkeys(
        own.usable.terms[at].input
        for own in analyses
        if own.search
        for at in np.flatnonzero(
            own.estimated & (own.search.jump == 0) & (np.abs(own.search.point.beta) * own.search.extent > _FAR_SCORE)
        )
    )
    advice = "These ratios depend on a few patients with extreme values, and their intervals may be too narrow"
    return (f"{advice}: {listed(names)}. Try the logarithm.",) * bool(names)


def _for(study: Study, cause: Cause) -> str:
    return f" for {CAUSE_NAMES[cause]}" * study.data.has_competing


def _notes(study: Study, analyses: Sequence[Analysis]) -> Iterator[str]:
    """What holds with a pooled baseline is not said again for the sites' own."""
    said = set()
    for own in analyses:
        where = _for(study, own.cause) + " with site baselines" * (own.baseline == "site")
        if own.failure and (own.cause, own.failure) not in said:
            said.add((own.cause, own.failure))
            yield f"There are no hazard ratios{where}: {own.failure}."
        for reason in dict.fromkeys(() if own.failure else own.why.values()):
            names = [own.usable.terms[at].name for at in sorted(own.why) if own.why[at] == reason]
            if names := [name for name in names if (own.cause, name) not in said]:
                said.update((own.cause, name) for name in names)
                each = f"for each, {reason}" if len(names) > 1 and "collinear" not in reason else reason
                yield f"There is no hazard ratio{where} for {listed(names)}: {each}."


def _confounded(study: Study, covariates: Covariates, pooled: Analysis, site: Analysis, robust: bool) -> Iterator[str]:
    terms, gains, of_cause = pooled.usable.terms, covariates.gains(study), _for(study, pooled.cause)
    if pooled.search is None or not pooled.estimated.any():
        return
    before, errors = pooled.search.estimates.value, pooled.search.estimates.errors(robust)
    whole_sites = {at for at, why in site.why.items() if why.endswith(SAME_WITHIN_SITES) and pooled.estimated[at]}
    for at in sorted(whole_sites):
        ratio = ratio_text(before[at] * gains[at], errors[at] * gains[at])
        yield f"'{terms[at].name}'{of_cause} has {ratio} pooled and none within sites"
    # A spline is judged by its straight part, to which its bends are orthogonal.
    both = np.flatnonzero(
        pooled.estimated & site.estimated & [bool(term.levels) or term.name == term.input for term in terms]
    )
    if site.search is None or not len(both):
        return
    after, later = site.search.estimates.value, site.search.estimates.errors(robust)
    change, unit = (after - before)[both], np.where(pooled.search.jump, pooled.search.jump, 1)[both]
    material = np.abs(change) * unit >= np.log(_MATERIAL_CHANGE)
    material &= np.abs(change) >= _SHARE_OF_THE_EFFECT * np.abs(after[both])
    for at in both[material & beyond_chance(change, np.stack([errors, later])[:, both] ** 2)]:
        # A ratio for one unit can be too near 1 to show a change.
        step = 1 if pooled.search.jump[at] else 10.0 ** round(-np.log10(gains[at]))
        one, two = (
            ratio_text(*(each[at] * gains[at] * step for each in own)) for own in ((before, errors), (after, later))
        )
        per = f" per {step:g}" * (step != 1) + " on average" * (terms[at].name in covariates.splines)
        yield f"'{terms[at].name}'{per}{of_cause} has {one} pooled and {two} within sites"
