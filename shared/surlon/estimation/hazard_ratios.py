"""Hazard ratios: unpenalised Cox models of a table, for each cause, with a pooled baseline and with the sites'."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from surlon.core.arrays import Floats
from surlon.core.errors import NonFiniteError
from surlon.core.wording import in_words
from surlon.estimation.cross_cells import CrossCells
from surlon.estimation.hazard_allowance import Allowance, allowance
from surlon.estimation.hazard_columns import analysed_columns
from surlon.estimation.hazard_newton import CoxSearch, fit_together
from surlon.estimation.hazard_patients import Chosen, choose_patients
from surlon.estimation.hazard_results import Analysis, empty_rows, results
from surlon.estimation.hazard_terms import UsableTerms
from surlon.estimation.job import Job
from surlon.features.covariates import AnalysisSet, Covariates, causes_of
from surlon.features.design import feature_groups
from surlon.features.groups.table import DampedTable
from surlon.features.scaling import gain_of
from surlon.models.fitted import FittedModel
from surlon.questions.analysis_counts import FAR, AnalysisCounts, RowCounts
from surlon.questions.hazard_sums import CoxPoint
from surlon.survival.event_times import EventTimes
from surlon.survival.grid import snap
from surlon.survival.hazard_ratios import HazardRatios, Stratum
from surlon.survival.outcome import Cause

_FEWEST_EVENTS_FOR_A_TERM = 3
_MOST_PIECES, _MOST_INTERVALS = 64, 4096


def hazard_ratios(job: Job, model: FittedModel) -> HazardRatios:
    """`job` is the one that trained `model`, whose weights are the start."""
    edges, (sets,) = finer_grid(job), job.likelihood("the training patients", [job.training]).risk_sets
    cut = f"Follow-up ends at {edges[-1]:g}, since sums would otherwise reveal the few patients who are censored."
    method = (cut,) * (len(job.training_edges) < len(job.edges))

    def compute() -> HazardRatios:
        try:
            covariates, notes = analysed_columns(job, model.predictor.scaling, sets)
            training = AnalysisSet(
                selection=job.training.whole, complete=False, landmarks_used=sets.landmarks_used, covariates=covariates
            )
            starts = {cause: _table_weights(model.of_cause(cause), covariates) for cause in causes_of(job.study)}
            found = analyse(job, training, edges, starts)
        except NonFiniteError:
            return _none(job, "a sum was too large. Check the inputs for extreme values")
        return found.replace(method=found.method + method * bool(found.patients), notes=notes + found.notes)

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
    if (chosen := choose_patients(job, AnalysisCounts(analysis=training, edges=edges))) is None:
        return _none(
            job,
            f"their rows differ from the prediction model's in fewer than {min_cell} patients, whom the difference "
            "would reveal",
        )
    analysis, patients, method, notes = chosen.analysis, chosen.patients, chosen.method, chosen.notes
    question = RowCounts(analysis=analysis, edges=edges)
    counts = question.split(study, job.ask(question).round())
    robust = bool(counts["rows"] > patients)

    usable: dict[tuple[Cause, Stratum], UsableTerms] = {}
    times, refused, searches = {}, {}, {}
    for cause in causes_of(study):
        pooled = usable[cause, "pooled"] = UsableTerms.of(terms, counts, cause, min_cell, robust)
        if job.sites > 1:
            usable[cause, "site"] = pooled.within_sites(counts, cause, min_cell)
        events, least = counts[cause, "events"], _FEWEST_EVENTS_FOR_A_TERM * pooled.used.sum()
        if not events.any():
            refused[cause] = "none of the patients who are analysed has that event"
        elif min(counts[cause, "patients"], events.sum(axis=1).max()) < min_cell:
            refused[cause] = f"fewer than [privacy] min_cell = {min_cell} patients have that event"
        elif events.sum(axis=1).max() < least:
            refused[cause] = f"{_terms(pooled.used.sum())} would need at least {least} events. Use fewer inputs"
        else:
            at, events = np.flatnonzero(events.any(axis=0)), events.astype(np.int64)
            at_risk = counts["at risk"][:, at].astype(np.int64)
            times[cause] = EventTimes(intervals=at, events=events[:, at], at_risk=at_risk)

    if wanted := [key for key, own in usable.items() if key[0] in times and own.used.any()]:
        width = max(int(usable[key].used.sum()) for key in wanted)
        few = f"{chosen.who} are too few for {_terms(width)}"
        remedy = "Use fewer inputs, or set [privacy] min_cell = 1 if every site agrees"
        for models in _fewer_and_fewer(wanted):
            causes, baselines = map(dict.fromkeys, zip(*models, strict=True))
            most = max(int(usable[key].used.sum()) for key in models)
            if allowed := allowance(patients, most, [times[own] for own in causes], len(baselines), robust, min_cell):
                break
        else:
            none = _none(job, f"{few}, so the patients' records could be worked out from the sums. {remedy}")
            return none.replace(method=method, notes=none.notes + notes)
        refused |= {cause: f"{few} and two causes. {remedy}" for cause, _ in wanted if cause not in causes}
        if "site" not in baselines and any(baseline == "site" for _, baseline in wanted):
            usable = {key: own for key, own in usable.items() if key[1] == "pooled"}
            notes += (f"There are no hazard ratios with site baselines: {few} and both baselines. {remedy}.",)
        for key in models:
            own, covariates = usable[key], analysis.covariates
            cells = CrossCells.of(study, covariates, own, counts, patients) if min_cell > 1 else None
            cells = cells if cells and cells.withheld.any() else None
            start = _start(job, starts[key[0]], covariates, own, _extent(counts))
            point = _point(*key, own, start, allowed, robust)
            searches[key] = _search(job, point, times[key[0]], covariates, counts, cells)
        fit_together(job.ask, study, analysis, edges, [*searches.values()], allowed.steps)
        method += tuple(_approximations(job, allowed, any(own.cells for own in searches.values())))

    found = results(
        study,
        analysis.covariates,
        robust,
        [Analysis(*key, own, searches.get(key), refused.get(key[0], "")) for key, own in usable.items()],
    )
    distinct = {
        cause: int(counts[cause, "events" if study.data.stop else "patients"].sum()) for cause in causes_of(study)
    }
    return found.replace(
        patients=patients,
        distinct_events=distinct,
        who=_who(chosen, int(counts["rows"]), distinct, min_cell),
        notes=notes + found.notes,
        rows=int(counts["rows"]),
        events={cause: int(counts[cause, "events"].sum()) for cause in causes_of(study)},
        idle_sites={cause: int(counts[cause, "idle sites"]) for cause in times if job.sites > 1},
        method=method + found.method,
    )


def _fewer_and_fewer(models: list[tuple[Cause, Stratum]]) -> Iterator[list[tuple[Cause, Stratum]]]:
    """All of them; the pooled ones; and the same for the first cause alone."""
    for own in (models, [model for model in models if model[0] == models[0][0]]):
        yield own
        yield [model for model in own if model[1] == "pooled"]


def _terms(count: int) -> str:
    return f"{count} term{'s' * (int(count) != 1)}"


def _who(chosen: Chosen, rows: int, events: dict[Cause, int], min_cell: int) -> str:
    def number(count: int) -> str:
        if not (chosen.rounded and count):
            return f"{count:,}"
        return f"fewer than {min_cell}" if count < min_cell else f"about {round(count / min_cell) * min_cell:,}"

    words = in_words(
        f"{number(count)} {'competing ' * (cause == 'competing')}events" for cause, count in events.items()
    )
    return f"{chosen.who}{f' in {rows:,} rows' * (rows > chosen.patients and not chosen.rounded)}, with {words}"


def _baselines(job: Job) -> tuple[Stratum, ...]:
    return ("pooled", "site") if job.sites > 1 else ("pooled",)


def _none(job: Job, why: str) -> HazardRatios:
    study, sentence = job.study, f"There are no hazard ratios: {why}."
    rows = (row for cause in causes_of(study) for own in _baselines(job) for row in empty_rows(study, cause, own, why))
    return HazardRatios(coefficients=tuple(rows), notes=(sentence,))


def _table_weights(model: FittedModel, covariates: Covariates) -> Floats:
    """The linear score's first. They save steps, and sums at zero would be too like those of training."""
    predictor, columns = model.predictor, len(model.predictor.scaling.table_mean)
    weights = np.append(predictor.linear * predictor.scaling.feature_gain, np.zeros(columns))[:columns]
    return weights * predictor.scaling.table_gain[0] * gain_of(covariates.gain, 0)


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
        withheld=np.zeros((len(start),) * 2, bool),
        degree=allowed.degree,
        risk_sets=np.zeros((0, 1 + len(start))),
        # The row of the sandwich's middle for a level with few events is nearly those patients' inputs.
        robust=robust or (allowed.in_full and bool(usable.timed[usable.used].all())),
        over_time=allowed.in_full,
    )


def _search(
    job: Job,
    point: CoxPoint,
    times: EventTimes,
    covariates: Covariates,
    counts: dict[Any, Floats],
    cells: CrossCells | None,
) -> CoxSearch:
    study, min_cell, basis = job.study, job.study.privacy.min_cell, np.zeros((0, 0))
    if min_cell > 1 and not point.stratified:
        degree = min(point.degree, times.highest_degree(min_cell))
        basis = times.basis(degree, min_cell)
        point = point.replace(degree=degree, risk_sets=np.zeros((basis.shape[1], 1 + len(point.beta))))
    point = point.replace(withheld=cells.withheld) if cells else point
    two_values = (counts["third value"] == 0) | [bool(term.levels) for term in covariates.terms(study)]
    return CoxSearch(point, times, basis, covariates.gains(study) * two_values, _extent(counts), min_cell > 1, cells)


def _approximations(job: Job, allowed: Allowance, sparse: bool) -> Iterator[str]:
    if job.study.privacy.min_cell > 1:
        yield (
            "So that no sum covers fewer than min_cell patients, times are rounded up to a grid and, with a pooled "
            "baseline, the mean risk of those at risk is approximated by a smooth curve over time."
        )
    if sparse:
        yield (
            "Where few patients have a combination of two inputs' values, their contribution to the standard errors is "
            "estimated from their number, because its exact sum would reveal them."
        )
    if not allowed.in_full:
        yield (
            "In a cohort this small, the test of proportional hazards takes the inputs' spread to be the same at all "
            "times, which needs fewer sums."
        )
