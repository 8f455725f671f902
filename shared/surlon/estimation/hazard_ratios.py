"""Hazard ratios: unpenalised Cox models of a table, for each cause, with a pooled baseline and with the sites'."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from surlon.core.errors import NonFiniteError
from surlon.estimation.hazard_allowance import Allowance, allowance
from surlon.estimation.hazard_newton import CoxSearch, fit_together
from surlon.estimation.hazard_results import Analysis, empty_rows, results
from surlon.estimation.hazard_terms import UsableTerms
from surlon.estimation.job import Job
from surlon.features.covariates import AnalysisSet, Covariates, Floats, causes_of
from surlon.features.design import feature_groups
from surlon.features.groups.table import DampedTable
from surlon.models.fitted import FittedModel
from surlon.questions.analysis_counts import FAR, AnalysisCounts, RowCounts
from surlon.questions.hazard_sums import CoxPoint
from surlon.survival.event_times import EventTimes
from surlon.survival.grid import snap
from surlon.survival.hazard_ratios import HazardRatios, Stratum
from surlon.survival.outcome import Cause

_LEAST_SHARE_COMPLETE = 0.5
_FEWEST_EVENTS_FOR_A_TERM = 3
_MOST_PIECES, _MOST_INTERVALS = 64, 4096


def hazard_ratios(job: Job, model: FittedModel) -> HazardRatios:
    """`job` is the one that trained `model`, whose weights are the start."""
    edges, (sets,) = finer_grid(job), job.likelihood("the training patients", [job.training]).risk_sets
    training = AnalysisSet(
        selection=job.training.whole,
        complete=False,
        landmarks_used=sets.landmarks_used,
        covariates=Covariates.of(model.predictor.scaling),
    )
    starts = {cause: _table_weights(model.of_cause(cause)) for cause in causes_of(job.study)}
    cut = f"Follow-up ends at {edges[-1]:g}, since sums would otherwise show the few patients who are censored."
    method = (cut,) * (len(job.training_edges) < len(job.edges))

    def compute() -> HazardRatios:
        try:
            found = analyse(job, training, edges, starts)
        except NonFiniteError:
            found = _none(job, "a sum was too large. Check the inputs for extreme values")
        return found.replace(method=found.method + method * bool(found.patients))

    return job.checkpoint.remember(job.begin("hazard ratios"), HazardRatios, compute)


def finer_grid(job: Job) -> Floats:
    """Training's, with each interval cut by its number of events. Rounded times would shrink a strong effect."""
    study, edges = job.study, job.training_edges
    if study.prediction.time_step is not None:
        return edges
    counts = job.likelihood("the training patients", [job.training]).risk_sets[0].counts
    events = counts[..., [0, 3] if study.data.has_competing else [0]].max(axis=(0, 2))
    pieces = np.clip(2 * events - 1, 1, np.clip(_MOST_INTERVALS // len(edges), 1, _MOST_PIECES)).astype(int)
    begins = np.append(study.prediction.starts[0], edges[:-1])
    return np.unique(snap(np.concatenate([cuts[1:] for cuts in map(np.linspace, begins, edges, pieces + 1)])))


def analyse(job: Job, training: AnalysisSet, edges: Floats, starts: dict[Cause, Floats]) -> HazardRatios:
    """`starts` are coefficients on the table's standardised columns."""
    study, min_cell, terms = job.study, job.study.privacy.min_cell, training.covariates.terms(job.study)
    if not training.covariates.gain.any():
        return _none(job, "no input varies among enough patients")
    if (chosen := _choose_patients(job, AnalysisCounts(analysis=training, edges=edges))) is None:
        return _none(job, f"their rows differ from the prediction model's in fewer than {min_cell} patients")
    (analysis, patients, method), searches = chosen, {}
    question = RowCounts(analysis=analysis, edges=edges)
    counts = question.split(study, job.ask(question).round())
    robust = bool(counts["rows"] > patients)

    usable: dict[tuple[Cause, Stratum], UsableTerms] = {}
    times, refused = {}, {}
    for cause in causes_of(study):
        pooled = usable[cause, "pooled"] = UsableTerms.of(terms, counts, cause, min_cell, robust)
        if job.sites > 1:
            usable[cause, "site"] = pooled.within_sites(counts, cause, min_cell)
        events, least = counts[cause, "events"], max(min_cell, _FEWEST_EVENTS_FOR_A_TERM * pooled.used.sum())
        if counts[cause, "patients"] < min_cell or events.sum(axis=1).max() < least:
            refused[cause] = f"{pooled.used.sum()} terms need at least {least} events. Use fewer inputs"
        else:
            at, events = np.flatnonzero(events.any(axis=0)), events.astype(np.int64)
            at_risk = counts["at risk"][:, at].astype(np.int64)
            times[cause] = EventTimes(intervals=at, events=events[:, at], at_risk=at_risk)

    if times and (width := max(int(usable[cause, "pooled"].used.sum()) for cause in times)):
        allowed = allowance(patients, width, [*times.values()], len(_baselines(job)), robust, min_cell)
        if allowed is None:
            few = f"{patients:,} patients are too few for {width} terms, and the sums could be solved for their records"
            return _none(job, f"{few}. Use fewer inputs, or [privacy] min_cell = 1 if every site agrees")
        for (cause, baseline), own in usable.items():
            if cause in times and own.used.any():
                start = _start(job, starts[cause], analysis.covariates, own, _extent(counts))
                point = _point(cause, baseline, own, start, allowed, robust)
                searches[cause, baseline] = _search(job, point, times[cause], analysis.covariates, counts)
        fit_together(job.ask, study, analysis, edges, [*searches.values()], allowed.steps)
        method += tuple(_approximations(job, allowed))

    found = results(
        study,
        analysis.covariates,
        robust,
        [Analysis(*key, own, searches.get(key), refused.get(key[0], "")) for key, own in usable.items()],
    )
    return found.replace(
        patients=patients,
        rows=int(counts["rows"]),
        events={cause: int(counts[cause, "events"].sum()) for cause in causes_of(study)},
        idle_sites={cause: int(counts[cause, "idle sites"]) for cause in times if job.sites > 1},
        method=method + found.method,
    )


def _baselines(job: Job) -> tuple[Stratum, ...]:
    return ("pooled", "site") if job.sites > 1 else ("pooled",)


def _none(job: Job, why: str) -> HazardRatios:
    study, sentence = job.study, f"There are no hazard ratios: {why}."
    rows = (row for cause in causes_of(study) for own in _baselines(job) for row in empty_rows(study, cause, own, why))
    return HazardRatios(coefficients=tuple(rows), notes=(sentence,))


def _choose_patients(job: Job, question: AnalysisCounts) -> tuple[AnalysisSet, int, tuple[str, ...]] | None:
    """The first candidate whose sums, less those of training, would not be a few patients'."""
    min_cell, candidates = job.study.privacy.min_cell, question.candidates()
    counts = question.split(job.study, job.ask(question).round().astype(int))
    for at, candidate in enumerate(candidates):
        (patients, _, *apart), complete, (everyone, censored) = (
            counts[at].tolist(),
            counts[at & ~1][0],
            counts[at | 1][:2],
        )
        # Table 1 has everyone's total, which less that of the events is the censored patients'.
        apart.append(censored * (candidate.selection != question.analysis.selection))
        if patients < _LEAST_SHARE_COMPLETE * everyone or any(0 < count < min_cell for count in apart):
            continue
        few = f"sums would show fewer than [privacy] min_cell = {min_cell} patients or events by their difference"
        method = [f"The test patients are left out, since with them the {few} from training."] * (at > 1)
        if candidate.complete and patients < everyone:
            method.append(f"{everyone - patients:,} patients with a missing value are left out.")
        elif not candidate.complete:
            why = "fewer than half of the patients would be left" if 2 * complete < everyone else f"the {few}"
            method.append(
                f"Missing values are set to the mean, which can bias a ratio where many are missing. Without the "
                f"incomplete rows {why}."
            )
        return candidate, patients, tuple(method)
    return None


def _table_weights(model: FittedModel) -> Floats:
    """The linear score's first. They save steps, and sums at zero would be too like those of training."""
    predictor, columns = model.predictor, len(model.predictor.scaling.table_mean)
    return np.append(predictor.linear * predictor.scaling.feature_gain, np.zeros(columns))[:columns]


def _start(job: Job, weights: Floats, covariates: Covariates, usable: UsableTerms, extent: Floats) -> Floats:
    kept = weights[covariates.gain != 0]
    start = np.pad(kept, (0, len(usable.terms) - len(kept))) * usable.used
    if any(issubclass(group, DampedTable) for group in feature_groups(job.study)):
        # On the raw column, the same weight would let one far patient outweigh all others.
        start *= np.divide(np.arcsinh(extent), extent, out=np.ones(len(extent)), where=extent > 0)
    return start + usable.fixed / covariates.gains(job.study)


def _extent(counts: dict[Any, Floats]) -> Floats:
    return 1.5 * (FAR[:, None] * (counts["far"] > 0)).max(axis=0)


def _point(
    cause: Cause, baseline: Stratum, usable: UsableTerms, start: Floats, allowed: Allowance, robust: bool
) -> CoxPoint:
    return CoxPoint(
        cause=cause,
        stratified=baseline == "site",
        beta=start,
        used=usable.used,
        timed=usable.timed & usable.used,
        degree=allowed.degree,
        risk_sets=np.zeros((0, 1 + len(start))),
        # The row of the sandwich's middle for a level with few events is nearly those patients' inputs.
        robust=robust or (allowed.in_full and bool(usable.timed[usable.used].all())),
        over_time=allowed.in_full,
    )


def _search(
    job: Job, point: CoxPoint, times: EventTimes, covariates: Covariates, counts: dict[Any, Floats]
) -> CoxSearch:
    study, min_cell, basis = job.study, job.study.privacy.min_cell, np.zeros((0, 0))
    if min_cell > 1 and not point.stratified:
        degree = min(point.degree, times.highest_degree(min_cell))
        basis = times.basis(degree, min_cell)
        point = point.replace(degree=degree, risk_sets=np.zeros((basis.shape[1], 1 + len(point.beta))))
    two_values = (counts["third value"] == 0) | [bool(term.levels) for term in covariates.terms(study)]
    return CoxSearch(point, times, basis, covariates.gains(study) * two_values, _extent(counts), min_cell > 1)


def _approximations(job: Job, allowed: Allowance) -> Iterator[str]:
    if job.study.privacy.min_cell > 1:
        yield (
            "To keep to min_cell, times are rounded up to a grid, and with a pooled baseline the mean risk "
            "of those at risk is a smooth curve over time."
        )
    if not allowed.in_full:
        yield (
            "In a cohort this small, the test of proportional hazards takes the inputs' spread to be the same at all "
            "times, which needs fewer sums."
        )
