"""The scikit-learn estimator."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

import surlon
from surlon.survival.forecast import Forecast
from surlon.survival.grid import snap
from surlon_sim.estimator.columns import Columns
from surlon_sim.estimator.concordance import concordance_index
from surlon_sim.estimator.errors import InputError, as_input_errors
from surlon_sim.estimator.parameters import study_tables
from surlon_sim.estimator.step_function import StepFunction
from surlon_sim.estimator.targets import outcomes, site_numbers
from surlon_sim.simulation import simulate

_JUST_AFTER_ZERO = 1e-9
_CODES: dict[str, Any] = {"censored_values": [0], "event_values": [1], "competing_values": [2]}


class FederatedSurvival(BaseEstimator):
    """A survival model that is trained on a simulated federation, with scikit-survival's interface.

    Each row of `X` is a patient, whose inputs are known at time 0.

    Args:
        kind: The model, as in `[model] kind`.
        horizons: The times that the model must predict for. The shortest sets the default time grid. By default the
            median follow-up; a private fit needs them given.
        time_unit: The unit of every time: "days", "months" or "years".
        event_of_interest: With competing events, the event's code in `y`. There 0 is censoring, and every other
            code competes.
        time_step: The width of the time grid. Times within one step are tied.
        penalizer: The strength of the elastic net on standardised inputs. By default it is chosen on inner folds.
        l1_ratio: The elastic net's share of L1. By default 0.
        strategy: "exact" follows the pooled likelihood; "fedavg", "fedprox" and "fedadam" aggregate local training.
        n_sites: How many sites the patients are shared out among when `fit` has no `groups`.
        min_cell: The fewest patients behind any sum of scores that leaves the sites, and the fewest events.
        epsilon: Switches differential privacy on, with this budget for each call of `fit`, for adding or removing
            one patient.
        delta: The guarantee's δ. By default 1e-5.
        bounds: With `epsilon`, a public (lowest, highest) for each numeric column by name, or one pair for all.
            Any that is left out is found privately.
        expected_patients: With `epsilon`, a public, rough number of patients.
        colluding_sites: With `epsilon`, share the noise, assuming that at most this many sites collude.
        settings: Any other keys of a study, by table: `{"training": {"max_steps": 100}}`.
        device: Where to train: "auto", "cpu" or "cuda".
        random_state: The study's seed, a whole number. It does not fix the noise of a private fit.

    Attributes:
        model_: The trained model, for `surlon.predict` and `.save`.
        notes_: What the run has to say, such as a column that it left out. `fit` also warns of them.
        unique_times_: The times at which the predicted curves step.
        n_features_in_: The number of columns of `X`.
        feature_names_in_: Their names, if all are text.

    Examples:
        >>> import numpy as np, pandas as pd
        >>> from surlon_sim import FederatedSurvival
        >>> rng = np.random.default_rng(0)
        >>> X = pd.DataFrame({"age": rng.normal(70, 8, 300), "sex": rng.choice(["f", "m"], 300)})
        >>> days = rng.exponential(900 * np.exp((70 - X.age) / 8))
        >>> y = np.rec.fromarrays([days < 1500, np.minimum(days, 1500)], names="event,time")
        >>> estimator = FederatedSurvival(horizons=[365]).fit(X, y, groups=rng.choice(["A", "B", "C"], 300))
        >>> estimator.score(X, y) > 0.7
        True
        >>> young, old = estimator.predict_survival_function(pd.DataFrame({"age": [60, 80], "sex": "f"}))
        >>> print(young(365) > 0.8 > 0.5 > old(365))
        True
    """

    # With metadata routing, the sites reach `fit` without a call of `set_fit_request`.
    __metadata_request__fit: ClassVar = {"groups": True}

    def __init__(
        self,
        kind: str = "cox",
        horizons: float | Sequence[float] | None = None,
        time_unit: str = "days",
        *,
        event_of_interest: int | None = None,
        time_step: float | None = None,
        penalizer: float | None = None,
        l1_ratio: float | None = None,
        strategy: str = "exact",
        n_sites: int = 4,
        min_cell: int = 10,
        epsilon: float | None = None,
        delta: float | None = None,
        bounds: Mapping[Any, tuple[float, float]] | tuple[float, float] | None = None,
        expected_patients: int | None = None,
        colluding_sites: int | None = None,
        settings: Mapping[str, Mapping[str, Any]] | None = None,
        device: str = "auto",
        random_state: int | None = 0,
    ) -> None:
        self.kind = kind
        self.horizons = horizons
        self.time_unit = time_unit
        self.event_of_interest = event_of_interest
        self.time_step = time_step
        self.penalizer = penalizer
        self.l1_ratio = l1_ratio
        self.strategy = strategy
        self.n_sites = n_sites
        self.min_cell = min_cell
        self.epsilon = epsilon
        self.delta = delta
        self.bounds = bounds
        self.expected_patients = expected_patients
        self.colluding_sites = colluding_sites
        self.settings = settings
        self.device = device
        self.random_state = random_state

    def fit(self, X: Any, y: NDArray[np.void], groups: ArrayLike | None = None) -> Self:
        """Train on every row.

        Args:
            X: A data frame, an array or a sparse matrix. Text and category columns are categorical; NaN is missing.
            y: A structured array of a boolean event and then the time of the event or of censoring. With
                `event_of_interest`, the first field holds whole-number codes.
            groups: Each row's site. Like `y`, it is matched to `X` by position.

        Returns:
            The estimator.
        """
        private = self.epsilon is not None
        columns = Columns.of(X, private=private)
        table = columns.table(X)
        outcome = outcomes(y, len(table), self.event_of_interest)
        # A study follows only those who outlast the landmark, 0, so it would drop an event at 0.
        time = np.maximum(outcome.time, _JUST_AFTER_ZERO)
        added: dict[str, NDArray[Any]] = {"time": time, "event": outcome.event.astype(np.int8)}
        if outcome.competing is not None:
            added["event"][outcome.competing] = 2
        if groups is not None:
            added["site"] = site_numbers(groups, len(table))
        roles = {role: columns.unused_name(role) for role in added}
        table = table.assign(**{roles[role]: values for role, values in added.items()})

        parameters = self.get_params(deep=False)
        if self.horizons is None:
            if private:
                raise InputError("epsilon needs horizons: the default comes from the data, and is not private.")
            parameters["horizons"] = np.median(time[time > _JUST_AFTER_ZERO]) if time.max() > _JUST_AFTER_ZERO else 1
        codes = {} if outcome.competing is None else _CODES
        with as_input_errors():
            run = simulate(study_tables(parameters, columns, roles | codes), data=table, device=self.device)

        self.model_, self.notes_, self._columns = run.model, run.summary.notes, columns
        self.unique_times_ = self._step_times(time)
        self.n_features_in_ = len(columns.names)
        if columns.labelled and columns.names == tuple(getattr(X, "columns", ())):
            self.feature_names_in_ = np.array(columns.names, object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        for note in self.notes_:
            warnings.warn(note, stacklevel=2)
        return self

    def predict(self, X: Any) -> NDArray[np.float64]:
        """Risk scores.

        Args:
            X: The columns that `fit` had. A data frame's are found by name.

        Returns:
            (rows,) higher is a higher risk. For a Cox model it is the log hazard ratio to the average patient.
            With competing events it is about the event's own hazard.
        """
        return self._forecast(X).score

    def score(self, X: Any, y: NDArray[np.void], sample_weight: None = None) -> float:
        """Harrell's concordance index of `predict`, with ties as in scikit-survival. A competing event censors.

        Args:
            X: As in `predict`.
            y: As in `fit`.
            sample_weight: Only None, which a `Pipeline` passes under metadata routing.

        Returns:
            The index: 0.5 by chance, and 1 at best.
        """
        if sample_weight is not None:
            raise InputError("score weighs every patient alike. Leave sample_weight out.")
        risk = self.predict(X)
        time, event = outcomes(y, len(risk), self.event_of_interest)
        return concordance_index(event, time, risk)

    def predict_survival_function(self, X: Any, return_array: bool = False) -> NDArray[Any]:
        """S(t), the probability of being free of the event, and of any competing one, after t.

        Args:
            X: As in `predict`.
            return_array: Give the values at `unique_times_`, in place of functions.

        Returns:
            (rows,) step functions with `.x`, `.y` and a call, or an array shaped (rows, times).
        """
        survival = self._forecast(X).survival(self.unique_times_)
        return survival if return_array else self._step_functions(survival, initial=1)

    def predict_cumulative_incidence_function(self, X: Any, return_array: bool = False) -> NDArray[Any]:
        """F(t), the probability of the event by t. With competing events it is less than 1 − S(t).

        Args:
            X: As in `predict`.
            return_array: Give the values at `unique_times_`, in place of functions.

        Returns:
            (rows,) step functions with `.x`, `.y` and a call, or an array shaped (rows, times).
        """
        risk = self._forecast(X).risk(self.unique_times_)
        return risk if return_array else self._step_functions(risk, initial=0)

    def predict_cumulative_hazard_function(self, X: Any, return_array: bool = False) -> NDArray[Any]:
        """H(t) = −log S(t).

        Args:
            X: As in `predict`.
            return_array: Give the values at `unique_times_`, in place of functions.

        Returns:
            (rows,) step functions with `.x`, `.y` and a call, or an array shaped (rows, times).
        """
        hazard = self.predict_survival_function(X, return_array=True)
        with np.errstate(divide="ignore"):
            np.abs(np.log(hazard, out=hazard), out=hazard)
        return hazard if return_array else self._step_functions(hazard, initial=0)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        tags.non_deterministic = self.epsilon is not None
        return tags

    def _forecast(self, X: Any) -> Forecast:
        check_is_fitted(self)
        # Without an id column, the records are in the order of the rows.
        with as_input_errors():
            records = surlon.read_records(self.model_.study, self._columns.table(X), outcomes=False)
        return self.model_.forecast(records, 0.0)

    def _step_times(self, time: NDArray[np.float64]) -> NDArray[np.float64]:
        """The training times, rounded up to the grid. The whole grid if they are private or the curves move between."""
        model = self.model_
        edges: NDArray[np.float64] = model.baseline.edges[model.baseline.edges <= model.baseline.follow_up[0]]
        if self.epsilon is not None or not model.proportional or model.calibration is not None:
            return edges
        return edges[np.unique(np.searchsorted(edges, snap(time)).clip(max=len(edges) - 1))]

    def _step_functions(self, values: NDArray[np.float64], initial: float) -> NDArray[np.object_]:
        return np.fromiter((StepFunction(self.unique_times_, row, initial) for row in values), object, len(values))
