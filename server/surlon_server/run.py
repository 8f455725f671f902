"""A whole study: each fold's training and evaluation, the final model, and the run folder."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from surlon.api.model import Model
from surlon.core.bundle import Bundle
from surlon.core.errors import RunError, UserError
from surlon.core.files import writing_to
from surlon.core.lockstep import together
from surlon.core.spelling import listed
from surlon.core.terminal import Watcher, unwatched
from surlon.data.cohort.flow import CohortFlow
from surlon.data.cohort.roles import Selection
from surlon.estimation.characteristics import Characteristics, describe, describe_privately
from surlon.estimation.checkpoint import Checkpoint
from surlon.estimation.cohort_flow import cohort_flow, unexpected_size
from surlon.estimation.descent import Descent
from surlon.estimation.fit import Fit, fit_model
from surlon.estimation.hazard_ratios import hazard_ratios
from surlon.estimation.job import Job
from surlon.estimation.overlaps import changes_since_earlier_runs, jobs_of, require_enough_change
from surlon.estimation.site_figures import FiguresRequest, SiteFigures, combine_figures, shown
from surlon.features.table import column_names
from surlon.features.workspace import Workspace
from surlon.models.conformance import check_plugin
from surlon.models.files import write_model
from surlon.models.fitted import FittedModel
from surlon.questions.allocation import require_enough_budget
from surlon.questions.analysis_counts import has_hazard_ratios
from surlon.questions.characteristics import described_sets
from surlon.reports.content import RunSummary, Section, TrainingCurve
from surlon.reports.equation import equation_sections
from surlon.reports.folder import write_results
from surlon.reports.hazard_ratios import COLUMNS, coefficients_frame, hazard_ratio_sections
from surlon.reports.mixture import mixture_sections
from surlon.reports.privacy import privacy_summary
from surlon.reports.splines import spline_sections
from surlon.reports.table1 import table1_of, table1_section
from surlon.study.schema import Study
from surlon.survival.hazard_ratios import HazardRatios
from surlon.survival.metrics.folds import combine
from surlon.survival.metrics.results import Evaluation
from surlon.workflows.units.profiles import unlike_sites
from surlon_server.effects import effects_of
from surlon_server.federation import Federation
from surlon_server.run_folder import MODEL


@dataclass(frozen=True)
class Run:
    """A finished study: its `model`, and the `summary` that its report shows."""

    model: Model
    summary: RunSummary

    @property
    def metrics(self) -> pd.DataFrame:
        """The rows of metrics.csv."""
        return self.summary.metrics

    @property
    def table1(self) -> pd.DataFrame:
        """The rows of table1.csv."""
        return table1_of(self.summary)

    @property
    def coefficients(self) -> pd.DataFrame:
        """The rows of coefficients.csv, and none for a study that has no hazard ratios."""
        return coefficients_frame(self.summary.hazard_ratios)[COLUMNS]


class _Tested(Bundle):
    evaluation: Evaluation
    sites: dict[str, SiteFigures]


class _Sections(Bundle):
    sections: tuple[Section, ...]


def run_study(
    study: Study,
    federation: Federation,
    checkpoint: Checkpoint,
    out: Path | None,
    watch: Watcher = unwatched,
    simulated: Sequence[Workspace] = (),
) -> Run:
    """Train and evaluate, write the run folder if there is one, and give every site the model.

    The run's own model knows no site's baseline and no scanner's effect, except those of the `simulated` patients.
    """
    if not (column_names(study) or study.scan_channels):
        raise UserError(
            "[data] has no inputs to learn from. Add a numeric column, a categorical one with two or more levels, "
            "or an image."
        )
    study = federation.with_scans_found(study).at_sites(federation.sites)
    if study.is_private:
        check_plugin(study)
        require_enough_budget(study, len(federation.began_with))
    # A site that cannot pay refuses now, before any other is charged.
    first_method = study.is_private and federation.first_method()
    ask = checkpoint.keeping_totals(federation.ask) if study.is_private else federation.ask
    whole = Job(study, ask, len(federation.began_with), checkpoint, watch, first_method=first_method)
    if not study.is_private:
        changes = whole.remember(
            "changes since earlier runs", lambda: changes_since_earlier_runs(federation.ask, trains=True)
        )
        require_enough_change(study, changes)
    noise = whole.noise("cohort flow")
    flow, _ = together(
        lambda: checkpoint.remember("cohort flow", CohortFlow, lambda: cohort_flow(federation.ask, study, noise)),
        lambda: None if study.is_private else whole.edges,
    )

    tested, held_out, jobs = [], None, jobs_of(whole)
    for job in jobs[:-1]:
        fit = _finished(fit_model(job), out)
        tested.append(_test(fit, federation))
        held_out = fit, tested[-1].evaluation
    fit = _finished(fit_model(job := jobs[-1]), out)
    own_test, ratios, characteristics = together(
        lambda: _test(fit, federation) if job.training.role == "train" else None,
        lambda: hazard_ratios(fit.estimator.job, fit.model) if has_hazard_ratios(study) else HazardRatios(),
        lambda: _characteristics(whole, fit.model, flow),
    )
    if own_test:
        tested.append(own_test)
        held_out = fit, own_test.evaluation
    left_out = (
        [study.federation.sites[each.training.fold] for each in jobs[:-1]] if study.evaluation.leave_site_out else []
    )
    if left_out:
        sites = {
            name: SiteFigures(evaluation=test.evaluation, baseline=())
            for name, test in zip(left_out, tested, strict=True)
        }
    elif len(tested) == 1:
        sites = tested[0].sites
    else:
        sites = combine_figures([test.sites for test in tested], _site_figures(job, federation, fit.model, None))

    final = fit.model.replace(levels=fit.estimator.levels)
    # Sites that a simulation has made up could not be told apart afterwards.
    model = Model.of(final.at_sites(simulated, baselines=bool(study.data.site) or len(federation.sites) == 1))
    unlike = [note for everyone in simulated if not study.is_private for note in unlike_sites(study, everyone.records)]
    lacks_scans = study.kind.without_scans and not study.scan_channels
    notes = (
        *unlike,
        *fit.notes,
        *_unsupported_horizons(model),
        *unexpected_size(study, flow, noise),
        *_untested(study, left_out),
    )
    notes = *notes, *_of_the_folds(jobs), *_without_a_baseline(model, federation.sites), *_departed(federation)
    sections = (
        *(_about_the_model(job, fit.model) if study.kind.insight and not study.is_private else ()),
        table1_section(study, characteristics),
        *spline_sections(model),
        *equation_sections(model),
    )
    effects = effects_of(ratios, fit, held_out, simulated)
    notes = *notes, *effects.notes
    summary = RunSummary(
        study=model.study,
        sites=federation.sites,
        flow=flow,
        curves=tuple(_curve(name, descent) for name, descent in fit.curves.items() if descent.training_loss),
        chosen=fit.chosen,
        notes=(study.kind.without_scans, *notes) if lacks_scans else notes,
        evaluation=combine([test.evaluation for test in tested]) if tested else None,
        baseline=model.baseline,
        competing_baseline=model.competing and model.competing.baseline,
        site_figures=sites,
        privacy=privacy_summary(study, len(federation.sites), federation.epsilon_left()) if study.is_private else None,
        hazard_ratios=effects,
        extra_sections=(*hazard_ratio_sections(study, effects), *sections),
    )
    if out is not None:
        watch("Writing the results", 0, 1)
        with writing_to(out):
            model.save(out / MODEL)
            write_results(out, summary)
    federation.deliver(final)
    return Run(model, summary)


def _finished(fit: Fit, out: Path | None) -> Fit:
    if fit.stopped is None:
        return fit
    kept = ""
    if out is not None:
        write_model(out / MODEL, fit.model.at_sites([]))
        kept = f" The last good model is in {out / MODEL}."
    raise RunError(f"{fit.stopped}{kept} Lower [training] learning_rate, and run again.")


def _test(fit: Fit, federation: Federation) -> _Tested:
    job, model = fit.estimator.job, fit.model
    test = job.training.replace(role="test")

    def compute() -> _Tested:
        evaluation, own = together(
            lambda: fit.estimator.evaluate(model, test),
            lambda: {} if job.study.evaluation.leave_site_out else _site_figures(job, federation, model, test),
        )
        return _Tested(evaluation=evaluation, sites=own)

    job.begin("evaluating")
    return job.checkpoint.remember(job.stage("evaluation"), _Tested, compute)


def _about_the_model(job: Job, model: FittedModel) -> tuple[Section, ...]:
    patients = int(job.likelihood("the training patients", [job.training]).risk_sets[0].exits[-1].sum())
    job.begin("attributions")
    return job.checkpoint.remember(
        job.stage("attributions"),
        _Sections,
        lambda: _Sections(sections=tuple(mixture_sections(job.ask, model, job.training, patients))),
    ).sections


def _characteristics(job: Job, model: FittedModel, flow: CohortFlow) -> Characteristics:
    study, scaling = job.study, model.predictor.scaling
    if study.is_private:
        return describe_privately(study, scaling, flow)
    edges = job.edges
    return job.checkpoint.remember(
        "table 1", Characteristics, lambda: describe(job.ask, study, described_sets(study), scaling, edges)
    )


def _site_figures(
    job: Job, federation: Federation, model: FittedModel, test: Selection | None
) -> dict[str, SiteFigures]:
    if len(federation.sites) == 1 or job.study.is_private:
        return {}
    return shown(federation.own_figures(FiguresRequest(model=model, test=test, training=job.training, edges=job.edges)))


def _curve(name: str, descent: Descent) -> TrainingCurve:
    points = [(step, loss, descent.validation_loss.get(step)) for step, loss in enumerate(descent.training_loss)]
    return TrainingCurve(name=name, points=tuple(points))


def _untested(study: Study, left_out: Sequence[str]) -> tuple[str, ...]:
    if not left_out or not (others := [name for name in study.federation.sites if name not in left_out]):
        return ()
    return (
        f"These sites trained every model and were not tested: {listed(others, 20)}. Their sums, alone or "
        f"by difference, would rest on fewer than [privacy] min_cell = {study.privacy.min_cell} patients.",
    )


def _departed(federation: Federation) -> Iterator[str]:
    if left := [site for site in federation.began_with if site not in federation.sites]:
        yield (
            f"{listed(left, 20)} left while the study ran. The sums until then include those patients, as the "
            "cohort's counts may, and the later sums do not."
        )


def _of_the_folds(jobs: Sequence[Job]) -> Iterator[str]:
    first, min_cell = jobs[0], jobs[0].study.privacy.min_cell
    if first.intervals != jobs[-1].intervals:
        yield (
            f"A fold has fewer than {min_cell} censored patients, whom sums would reveal. So the models that were "
            f"tested learnt only from follow-up up to {first.training_edges[-1]:.4g} {first.study.data.time_unit}."
        )
    if not first.scores_competing:
        yield (
            f"A fold has fewer than {min_cell} competing events, which sums would reveal. So the models that were "
            "tested give every patient the same competing hazard."
        )


def _without_a_baseline(model: FittedModel, sites: Sequence[str]) -> Iterator[str]:
    """Only a simulation knows which."""
    if model.study.model.baseline == "site":
        others = [name for name in sites if name not in model.site_baselines]
        which = f" Here that is {listed(others, 20)}." if 0 < len(others) < len(sites) else ""
        yield f"A site with fewer than {model.study.privacy.min_cell} training events gets the pooled baseline.{which}"


def _unsupported_horizons(model: FittedModel) -> tuple[str, ...]:
    prediction = model.study.prediction
    return tuple(
        f"At landmark {landmark:g}, follow-up ends after {end - start:g} {model.study.data.time_unit}, "
        "so the model predicts no further."
        for landmark, start, end in zip(prediction.landmarks, prediction.starts, model.baseline.follow_up, strict=True)
        if end < start + prediction.horizons[-1] - 1e-9
    )
