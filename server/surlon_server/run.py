"""A whole study: each fold's training and evaluation, the final model, and the run folder."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from surlon.core.bundle import Bundle
from surlon.core.errors import RunError, UserError
from surlon.core.files import writing_to
from surlon.core.terminal import Watcher, unwatched
from surlon.data.cohort.roles import Selection
from surlon.estimation.checkpoint import Checkpoint
from surlon.estimation.evaluation import evaluate_held_out
from surlon.estimation.fit import Fit, fit_model
from surlon.estimation.job import Job, Stored
from surlon.estimation.network import Descent
from surlon.estimation.site_figures import FiguresRequest, SiteFigures, combine_figures, shown
from surlon.features.table import column_names
from surlon.models.fitted import FittedModel
from surlon.models.kinds import kind_of
from surlon.questions.cohort_flow import CohortFlow, cohort_flow
from surlon.reports.content import RunSummary, Section, TrainingCurve
from surlon.reports.mixture import mixture_sections
from surlon.study.schema import Study
from surlon.survival.follow_up import shared_grid
from surlon.survival.metrics.folds import combine
from surlon.survival.metrics.results import Evaluation
from surlon_server.federation import Federation
from surlon_server.private.study import run_private
from surlon_server.run_folder import MODEL, write_results


@dataclass(frozen=True)
class Run:
    model: FittedModel
    summary: RunSummary

    @property
    def metrics(self) -> pd.DataFrame:
        """The rows of metrics.csv."""
        return self.summary.metrics


class _Tested(Bundle):
    evaluation: Evaluation
    sites: dict[str, SiteFigures]


class _Sections(Bundle):
    sections: tuple[Section, ...]


def run_study(
    study: Study, federation: Federation, checkpoint: Checkpoint, out: Path | None, watch: Watcher = unwatched
) -> Run:
    """Train and evaluate, write the run folder if there is one, and give every site the model."""
    if not (column_names(study) or study.scan_channels):
        raise UserError(
            "[data] has no inputs to learn from. Add a numeric column, a categorical one with two or more levels, "
            "or an image."
        )
    if study.is_private:
        return _delivered(*run_private(study, federation, checkpoint, watch), federation, out, watch)
    ask = federation.ask
    flow = checkpoint.remember("cohort flow", CohortFlow, lambda: cohort_flow(ask, study))
    edges = checkpoint.remember("time grid", Stored, lambda: Stored(array=shared_grid(ask, study))).array

    def trained(name: str, training: Selection) -> tuple[Job, Fit]:
        job = Job(study, ask, checkpoint, watch, edges, training, name)
        return job, _finished(fit_model(job), out)

    tests = []
    for fold in range(study.held_out_folds):
        job, fit = trained(
            f"Fold {fold + 1}" if study.evaluation.folds else "Model", Selection(role="train", fold=fold)
        )
        tests.append(_test(job, federation, fit.model))
    if len(tests) == 1:
        sites = tests[0].sites
    else:
        job, fit = trained("Final model", Selection(role="all"))
        sites = combine_figures([test.sites for test in tests], _site_figures(job, federation, fit.model, None))

    summary = RunSummary(
        study=fit.model.study,
        sites=federation.sites,
        flow=flow,
        curves=tuple(_curve(name, descent) for name, descent in fit.curves.items()),
        chosen=fit.chosen,
        notes=fit.notes + _unsupported_horizons(fit.model),
        evaluation=combine([test.evaluation for test in tests]) if tests else None,
        baseline=fit.model.baseline,
        site_figures=sites,
        extra_sections=_about_the_model(job, fit.model) if kind_of(study).mixture else (),
    )
    return _delivered(fit.model, summary, federation, out, watch)


def _delivered(
    model: FittedModel, summary: RunSummary, federation: Federation, out: Path | None, watch: Watcher
) -> Run:
    if model.study.model.kind == "cnn-lstm" and not model.study.scan_channels:
        note = "The study has no scans, so this cnn-lstm model has no CNN: it is an LSTM over the table's visits."
        summary = summary.replace(notes=(note, *summary.notes))
    if out is not None:
        watch("Writing the results", 0, 1)
        with writing_to(out):
            model.save(out / MODEL)
            write_results(out, summary)
    federation.deliver(model)
    return Run(model, summary)


def _finished(fit: Fit, out: Path | None) -> Fit:
    if fit.stopped is None:
        return fit
    kept = ""
    if out is not None:
        fit.model.save(out / MODEL)
        kept = f" The last good model is in {out / MODEL}."
    raise RunError(f"{fit.stopped}{kept} Lower [training] learning_rate, and run again.")


def _test(job: Job, federation: Federation, model: FittedModel) -> _Tested:
    test = job.training.replace(role="test")

    def compute() -> _Tested:
        evaluation = evaluate_held_out(job.ask, job.study, model, test, job.edges)
        return _Tested(evaluation=evaluation, sites=_site_figures(job, federation, model, test))

    job.watch(job.stage("evaluating"), 0, 1)
    return job.checkpoint.remember(job.stage("evaluation"), _Tested, compute)


def _about_the_model(job: Job, model: FittedModel) -> tuple[Section, ...]:
    patients = int(job.likelihood("the training patients", [job.training]).risk_sets[0].exits[-1].sum())
    job.watch(job.stage("attributions"), 0, 1)
    return job.checkpoint.remember(
        job.stage("attributions"),
        _Sections,
        lambda: _Sections(sections=tuple(mixture_sections(job.ask, model, job.training, patients))),
    ).sections


def _site_figures(
    job: Job, federation: Federation, model: FittedModel, test: Selection | None
) -> dict[str, SiteFigures]:
    if len(federation.sites) == 1:
        return {}
    return shown(federation.own_figures(FiguresRequest(model=model, test=test, training=job.training, edges=job.edges)))


def _curve(name: str, descent: Descent) -> TrainingCurve:
    points = [(step, loss, descent.validation_loss.get(step)) for step, loss in enumerate(descent.training_loss)]
    return TrainingCurve(name=name, points=tuple(points))


def _unsupported_horizons(model: FittedModel) -> tuple[str, ...]:
    prediction = model.study.prediction
    return tuple(
        f"At landmark {landmark:g}, follow-up ends after {end - start:g} {model.study.data.time_unit}, "
        "so the model predicts no further."
        for landmark, start, end in zip(prediction.landmarks, prediction.starts, model.baseline.follow_up, strict=True)
        if end < start + prediction.horizons[-1] - 1e-9
    )
