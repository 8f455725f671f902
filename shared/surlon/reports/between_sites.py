"""The report's section on how the model does at each site."""

from collections.abc import Iterator, Mapping

import numpy as np
from scipy.special import expit, logit

from surlon.estimation.site_figures import SHARED_METRICS
from surlon.reports.content import Chart, RunSummary, Section, Series, Table
from surlon.reports.metric_tables import MAIN, NAMES, metric_table
from surlon.survival.metrics.heterogeneity import heterogeneity
from surlon.survival.metrics.intervals import Z
from surlon.survival.metrics.results import Estimate, Evaluation, Metric

_TITLE, _ALL = "Differences between sites", "(all sites)"
_METRICS: tuple[Metric, ...] = tuple(metric for metric in MAIN if metric in SHARED_METRICS)
_FEWEST_TO_COMPARE, _LEVEL, _MATERIAL = 3, 0.01, 1.25
_WITHHELD = (
    "A site withholds a figure that rests on few events, or that its policy does not release. Where only one or "
    "two sites withhold it, it is shown for none, because the total would give theirs away."
)
_SOME_FOLDS = (
    "A site's figures cover only the folds in which it had enough events. Observed/expected is given only if it had "
    "enough in every fold."
)
_HETEROGENEITY = (
    "I² is the share of the spread between the sites that chance does not explain. The range for a new site is a 95% "
    "prediction interval from a random-effects meta-analysis (Paule and Mandel), on the logit of C and the log of "
    "observed/expected. With few sites both are rough, and the range tends to be too narrow."
)


def sites_section(summary: RunSummary, evaluation: Evaluation) -> Section:
    own = {site: figures.evaluation for site, figures in summary.site_figures.items() if figures.evaluation.estimates}
    if not own:
        return Section(title=_TITLE, text=(f"No site's own metrics can be shown. {_WITHHELD}",))
    settings, trained = summary.study.evaluation, summary.tested_on is None
    text, footnotes = "The same model on each site's own test patients.", [_WITHHELD]
    if trained and settings.leave_site_out:
        text, footnotes = "Each site's row is an external validation of a model that the other sites trained.", []
    elif trained and settings.folds:
        footnotes.append(_SOME_FOLDS)
    compared = list(_comparable(own)) if settings.leave_site_out or not trained else []
    spreads = dict(line for rows in compared for line in _spread(list(rows.values())))
    return Section(
        title=_TITLE,
        text=(f"{text} A site whose patients are alike gets a lower AUC, however good the model is.", *spreads),
        charts=tuple(_forest(rows, evaluation) for rows in compared),
        tables=tuple(_tables(own, evaluation)),
        footnotes=(*([_HETEROGENEITY] if spreads else []), *footnotes),
        flags=[
            f"The level of risk differs between the sites, so recalibrate the model at each. {line}"
            for line, misleads in spreads.items()
            if misleads
        ],
    )


def _tables(own: Mapping[str, Evaluation], evaluation: Evaluation) -> Iterator[Table]:
    scopes = {_ALL: evaluation, **own}
    for index, landmark in enumerate(sorted({row.landmark for each in own.values() for row in each.estimates})):
        shared = {row.horizon for each in own.values() for row in each.estimates if row.landmark == landmark}
        here = {
            scope: Evaluation(estimates=[r for r in each.estimates if r.landmark == landmark and r.horizon in shared])
            for scope, each in scopes.items()
        }
        yield metric_table(here, _METRICS, f"Landmark {landmark:g}" if index or len(own) * len(shared) > 24 else "")


def _comparable(own: Mapping[str, Evaluation]) -> Iterator[dict[str, Estimate]]:
    """The sites' C, and their observed/expected, where most sites have it and then where the events are most."""
    for metric in ("harrell_c", "observed_over_expected"):
        found: dict[tuple[float, float | None], dict[str, Estimate]] = {}
        for site, evaluation in own.items():
            for row in evaluation.estimates:
                if row.metric == metric and row.lower is not None:
                    found.setdefault((row.landmark, row.horizon), {})[site] = row
        if found:
            yield max(found.values(), key=lambda rows: (len(rows), sum(row.events for row in rows.values())))


def _named(row: Estimate) -> str:
    return f"{NAMES[row.metric]} at landmark {row.landmark:g}" + (
        f" and horizon {row.horizon:g}" if row.horizon else ""
    )


def _forest(sites: Mapping[str, Estimate], evaluation: Evaluation) -> Chart:
    rows = list(sites.items())
    first = rows[0][1]
    if (total := evaluation.find(first.metric, first.landmark, first.horizon)) and total.lower is not None:
        rows.append((_ALL, total))
    value, lower, upper = zip(*((row.value, row.lower, row.upper) for _, row in rows), strict=True)
    ratio = first.metric == "observed_over_expected"
    return Chart(
        title=f"{_named(first)}, by site",
        name=f"sites-{first.metric}",
        x_label=f"{NAMES[first.metric]}, with its 95% interval",
        y_label="",
        series=(Series(x=value, y=range(len(rows)), bounds=(lower, upper), style="points"),),
        rows=tuple(site for site, _ in rows),
        log="x" if ratio else "",
        reference=1 if ratio else 0.5,
    )


def _spread(rows: list[Estimate]) -> Iterator[tuple[str, bool]]:
    """A sentence, and whether the level of risk differs so much that the mean over the sites misleads."""
    ratio = rows[0].metric == "observed_over_expected"
    scale, back = (np.log, np.exp) if ratio else (logit, expit)
    with np.errstate(divide="ignore", invalid="ignore"):
        value, lower, upper = scale(np.array([(row.value, row.lower, row.upper) for row in rows], float).T)
        usable = np.isfinite(value + lower + upper) & (upper > lower)
    if usable.sum() >= _FEWEST_TO_COMPARE:
        value = value[usable]
        found = heterogeneity(value, (upper[usable] - lower[usable]) / (2 * Z))
        least, most, low, high = back([value.min(), value.max(), *found.new_site])
        sentence = (
            f"{_named(rows[0])} ranges from {least:.2f} to {most:.2f} over {len(value)} sites, and I² is "
            f"{found.share:.0%}. At a new site like them, expect roughly {low:.2f} to {high:.2f}."
        )
        yield sentence, ratio and found.p < _LEVEL and max(most, 1 / least) > _MATERIAL
