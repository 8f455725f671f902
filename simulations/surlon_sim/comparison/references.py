"""Reference models from other libraries, fitted on the pooled training patients of each landmark.

They see the table as PROMISE-AD does: asinh of standardised values, with changes and slopes unless `[model] changes`
is off. Whatever is tuned is tuned on training patients. With competing events there is one model for each cause, joined
as surlon's are.
"""

import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.core.errors import UserError
from surlon.data.cohort.records import Records
from surlon.features.table import table_views
from surlon.study.schema import Study
from surlon.survival.forecast import Forecast
from surlon.survival.incidence import with_competing
from surlon.survival.outcome import Cause

_FEWEST_EVENTS = 10
_PENALIZERS = (0.01, 0.1, 0.3, 1.0)
_TUNING_FOLDS = 3


class Cohort(NamedTuple):
    inputs: Floats
    time: Floats
    """Since the landmark."""
    event: NDArray[np.bool_]
    seed: int


class Curves(NamedTuple):
    score: Floats
    """(n,) on the scale of a log hazard."""
    times: Floats
    survival: Floats
    """(n, times) a step at each time."""

    def forecast(self) -> Forecast:
        steps = np.pad(self.survival, ((0, 0), (1, 0)), constant_values=1)
        return Forecast(self.score, lambda horizons: steps[:, np.searchsorted(self.times, horizons, side="right")])


Model = Callable[[Floats], Curves]


def _lifelines_cox(cohort: Cohort) -> Model:
    """With the ridge penalty that cross-validation prefers."""
    from lifelines import CoxPHFitter
    from lifelines.exceptions import ConvergenceWarning
    from sklearn.model_selection import StratifiedKFold

    table = pd.DataFrame(cohort.inputs).assign(time=cohort.time, event=cohort.event)
    folds = list(StratifiedKFold(_TUNING_FOLDS, shuffle=True, random_state=cohort.seed).split(table, cohort.event))

    def fitted(penalizer: float, rows: pd.DataFrame) -> Any:
        varied = rows.columns[:-2][rows.iloc[:, :-2].nunique() > 1]
        return CoxPHFitter(penalizer=penalizer).fit(rows[[*varied, "time", "event"]], "time", "event")

    def likelihood(penalizer: float) -> float:
        return sum(fitted(penalizer, table.iloc[rest]).score(table.iloc[fold]) for rest, fold in folds)

    with warnings.catch_warnings():
        # The ridge copes with a column that separates the events, and a penalty too weak to converge loses.
        warnings.filterwarnings("ignore", "Column .* very low variance", ConvergenceWarning)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            best = max(_PENALIZERS, key=likelihood)
        model = fitted(best, table)

    def curves(inputs: Floats) -> Curves:
        rows = pd.DataFrame(inputs)
        return _from_frame(model.predict_log_partial_hazard(rows), model.predict_survival_function(rows))

    return curves


def _forest(cohort: Cohort) -> Model:
    from sksurv.ensemble import RandomSurvivalForest

    return _scikit_survival(RandomSurvivalForest(200, min_samples_leaf=5, random_state=cohort.seed), cohort, np.log1p)


def _boosting(cohort: Cohort) -> Model:
    """Trees are added until a fifth of the training patients say stop."""
    from sksurv.ensemble import GradientBoostingSurvivalAnalysis

    model = GradientBoostingSurvivalAnalysis(
        n_estimators=500,
        learning_rate=0.05,
        max_depth=2,
        min_samples_leaf=5,
        subsample=0.7,
        max_features="sqrt",
        n_iter_no_change=30,
        validation_fraction=0.2,
        random_state=cohort.seed,
    )
    return _scikit_survival(model, cohort, np.asarray)


def _scikit_survival(model: Any, cohort: Cohort, as_score: Callable[[Floats], Floats]) -> Model:
    from sksurv.util import Surv

    model.fit(cohort.inputs, Surv.from_arrays(cohort.event, cohort.time))
    return lambda inputs: Curves(
        as_score(model.predict(inputs)), model.unique_times_, model.predict_survival_function(inputs, return_array=True)
    )


def _deepsurv(cohort: Cohort) -> Model:
    model, target = trained_deepsurv(cohort), _time_and_event(cohort)
    model.compute_baseline_hazards(np.float32(cohort.inputs), target)
    return lambda inputs: _from_frame(
        model.predict(np.float32(inputs))[:, 0], model.predict_surv_df(np.float32(inputs))
    )


def trained_deepsurv(cohort: Cohort, **settings: Any) -> Any:
    """pycox's model, without a baseline hazard. `settings` are those of `_trained`."""
    return _trained(_pycox().CoxPH, 1, cohort, _time_and_event(cohort), **settings)


def _time_and_event(cohort: Cohort) -> tuple[NDArray[np.float32], ...]:
    return cohort.time.astype(np.float32), cohort.event.astype(np.float32)


def _deephit(cohort: Cohort) -> Model:
    """On ten intervals, with curves interpolated between them. The score falls with the mean survival."""
    kind = _pycox().DeepHitSingle
    intervals = kind.label_transform(11)
    target = intervals.fit_transform(cohort.time, cohort.event.astype(np.float32))
    model = _trained(lambda *parts, **keys: kind(*parts, duration_index=intervals.cuts, **keys), 11, cohort, target)

    def curves(inputs: Floats) -> Curves:
        survival = model.interpolate(20).predict_surv_df(np.float32(inputs))
        return _from_frame(-np.log(survival.mean()), survival)

    return curves


def _pycox() -> Any:
    # On import, pycox otherwise makes a folder among its own files, which may be read-only.
    os.environ.setdefault("PYCOX_DATA_DIR", gettempdir())
    from pycox import models

    return models


def _trained(
    kind: Callable[..., Any],
    outputs: int,
    cohort: Cohort,
    target: tuple[NDArray[Any], ...],
    hidden: tuple[int, ...] = (32, 32),
    weight_decay: float = 1e-3,
) -> Any:
    """Hidden layers with dropout, stopped early on a fifth of the training patients."""
    import torchtuples
    from sklearn.model_selection import train_test_split

    inputs = np.float32(cohort.inputs)
    rows = train_test_split(np.arange(len(cohort.time)), test_size=0.2, stratify=cohort.event, random_state=cohort.seed)
    training, validation = ((np.take(inputs, part, axis=0), tuple(t[part] for t in target)) for part in rows)
    with torch.random.fork_rng(devices=[]), TemporaryDirectory() as folder:
        torch.default_generator.manual_seed(cohort.seed)
        network = torchtuples.practical.MLPVanilla(cohort.inputs.shape[1], list(hidden), outputs, False, dropout=0.3)
        model = kind(network, torchtuples.optim.Adam(0.01, weight_decay=weight_decay), device=torch.device("cpu"))
        stopping = torchtuples.callbacks.EarlyStopping(patience=15, file_path=str(Path(folder) / "best.pt"))
        model.fit(*training, batch_size=512, epochs=300, callbacks=[stopping], verbose=False, val_data=validation)
    return model


def _from_frame(score: Any, survival: pd.DataFrame) -> Curves:
    return Curves(np.asarray(score, np.float64), survival.index.to_numpy(np.float64), survival.to_numpy(np.float64).T)


LIBRARY_MODELS: dict[str, Callable[[Cohort], Model]] = {
    "lifelines-cox": _lifelines_cox,
    "forest": _forest,
    "boosting": _boosting,
    "deepsurv": _deepsurv,
    "deephit": _deephit,
}
_PROPORTIONAL = ("lifelines-cox", "boosting", "deepsurv")


@dataclass(frozen=True)
class Reference:
    study: Study
    by_start: Mapping[float, Model]
    """Each takes `_latest_views`."""
    proportional: bool
    competing: Mapping[float, Model] | None = None
    """The same kind of model for the competing event."""

    def forecast(self, records: Records, at: float, device: str = "cpu") -> Forecast:
        views = _latest_views(self.study, records, at)
        own = self.by_start[at](views)
        if self.competing is None:
            return own.forecast()
        other = self.competing[at](views)
        jumps = np.ones(len(records), bool), np.union1d(own.times, other.times)
        return with_competing(own.forecast(), other.forecast(), [jumps])


def fit_reference(name: str, study: Study, training: Records) -> Reference:
    if not study.data.inputs:
        raise UserError(f"--references {name} reads only the table, and [data] has no numeric or categorical inputs.")
    if training.outcome.enters_after(study.prediction.starts[0]).any():
        raise UserError(
            f"--references {name} would count patients as at risk before their [data] entry. Leave it out, or use "
            "landmarks by which everyone has entered."
        )

    def models(cause: Cause) -> dict[float, Model]:
        return {start: _at_landmark(name, study, training, start, cause) for start in study.prediction.starts}

    try:
        own, competing = models("event"), models("competing") if study.data.has_competing else None
    except ModuleNotFoundError as error:
        raise UserError(f"--references {name} needs {error.name}. Run: pip install 'surlon[reference]'") from error
    return Reference(study, own, name in _PROPORTIONAL and not competing, competing)


def _at_landmark(name: str, study: Study, training: Records, start: float, cause: Cause) -> Model:
    records = training.take(np.flatnonzero(training.at_risk(start)))
    time, event = records.outcome.of(cause)
    if min(event.sum(), len(event) // 2) < _FEWEST_EVENTS or (~event).sum() == 1:
        raise UserError(f"{name} has too few training patients or events after {start:g}. Use earlier landmarks.")
    values = pd.DataFrame(_latest_views(study, records, start))
    mean, spread, varied = values.mean(), values.std(), values.nunique().to_numpy() > 1

    def standardised(views: Floats) -> Floats:
        return np.arcsinh(((pd.DataFrame(views) - mean) / spread).fillna(0).to_numpy()[:, varied])

    model = LIBRARY_MODELS[name](Cohort(standardised(values.to_numpy()), time - start, event, study.seed % 2**32))
    return lambda views: model(standardised(views))


def _latest_views(study: Study, records: Records, at: float) -> Floats:
    """(n, views · columns) as known at `at`, NaN where never measured."""
    return table_views(study, records, records.offsets[:-1] + records.visits_by(at) - 1).reshape(len(records), -1)
