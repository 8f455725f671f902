"""One cell of a comparison: one variant, trained with one seed, and tested on one set of patients."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from time import perf_counter

import numpy as np
from pydantic import Field

from surlon.core.bundle import Bundle
from surlon.core.errors import RunError, UserError
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import Selection
from surlon.models.fitted import FittedModel
from surlon.study.schema import Study
from surlon.survival.metrics.results import Estimate
from surlon_sim.comparison.forecasters import Forecaster, evaluate_forecaster
from surlon_sim.comparison.latest_scan import train_on_latest_scan
from surlon_sim.comparison.sources import Source, variant_records
from surlon_sim.comparison.variants import Variant
from surlon_sim.partitions import partition
from surlon_sim.subsets import train_on


@dataclass(frozen=True)
class Cell:
    study: Study
    """Before the variant's changes, with this cell's seed."""
    source: Source
    fingerprint: str
    variant: Variant
    held_out: int | str
    """A fold, or a site's name."""
    device: str

    @property
    def key(self) -> str:
        """Names the stored result. It covers all that the result depends on, so a stale one is never reused."""
        variant, fit = self.variant, self.variant.fit
        study = variant.applied_to(self.study).without_paths().model_dump(mode="json", exclude={"name"})
        function = fit.func if isinstance(fit, partial) else fit
        fitter = fit and (variant.name, getattr(function, "__qualname__", ""))
        how = variant.pooled, variant.alone, variant.latest_scan, fitter
        parts = version("surlon"), study, self.fingerprint, how, self.held_out
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class CellResult(Bundle):
    key: str
    estimates: tuple[Estimate, ...] = ()
    chosen: dict[str, str] = Field(default_factory=dict)
    """What validation chose."""
    seconds: float = 0
    """The time that training took."""
    failure: str | None = None
    """Why there is no model, such as a site with too few patients to train alone."""


def run_cell(cell: Cell) -> CellResult:
    """It depends on `cell` alone and writes nothing, so it can run in any process."""
    variant, study = cell.variant, cell.variant.applied_to(cell.study)
    records = variant_records(cell.source, cell.study, study)
    sites = partition(records, study)
    if isinstance(cell.held_out, str):
        tested, selection = np.isin(records.patients, sites.pop(cell.held_out).patients), Selection(role="all")
    else:
        selection = Selection(role="train", fold=cell.held_out)
        tested = ~selection.mask(records, study)
    if variant.alone:
        sites = {variant.alone: sites[variant.alone]}
    members = np.isin(records.patients, np.concatenate([own.patients for own in sites.values()]))
    training = records.take(np.flatnonzero(members & ~tested))
    if variant.pooled:
        sites = {"pooled": records.take(np.flatnonzero(members))}
    chosen: dict[str, str] = {}

    def train(study: Study, sites: Mapping[str, Records]) -> FittedModel:
        fit = train_on(study, sites, selection, device=cell.device)
        if fit.stopped:
            raise RunError(fit.stopped)
        chosen.update(fit.chosen)
        return fit.model

    began = perf_counter()
    forecaster: Forecaster
    try:
        if variant.fit:
            forecaster = variant.fit(study, training)
        else:
            forecaster = train_on_latest_scan(study, sites, train) if variant.latest_scan else train(study, sites)
    except (UserError, RunError) as error:
        return CellResult(key=cell.key, failure=str(error))
    seconds = perf_counter() - began
    try:
        evaluation = evaluate_forecaster(study, forecaster, records.take(np.flatnonzero(tested)), training, cell.device)
    except UserError as error:
        raise UserError(f"variant '{variant.name}': {error}") from error
    return CellResult(key=cell.key, estimates=evaluation.estimates, chosen=chosen, seconds=seconds)
