"""From an estimator's parameters to the tables of a study."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from surlon_sim.estimator.columns import Columns
from surlon_sim.estimator.errors import InputError

_KEYS = {
    "kind": ("model", "kind"),
    "horizons": ("prediction", "horizons"),
    "time_unit": ("data", "time_unit"),
    "time_step": ("prediction", "time_step"),
    "penalizer": ("training", "penalizer"),
    "l1_ratio": ("training", "l1_ratio"),
    "strategy": ("training", "strategy"),
    "n_sites": ("simulation", "sites"),
    "min_cell": ("privacy", "min_cell"),
    "epsilon": ("privacy", "epsilon"),
    "delta": ("privacy", "delta"),
    "bounds": ("privacy", "bounds"),
    "expected_patients": ("privacy", "expected_patients"),
    "colluding_sites": ("privacy", "colluding_sites"),
}
"""Each parameter's table and key."""
_FIXED = {("prediction", "landmarks"): [0], ("prediction", "visit_window"): 0, ("evaluation", "test_fraction"): 0}
_FREE_DATA_KEYS = ("missing", "trusted")


def study_tables(parameters: Mapping[str, Any], columns: Columns, roles: Mapping[str, Any]) -> dict[str, Any]:
    """`roles` names the columns of `time`, `event` and, if the sites are given, `site`, and any codes of `event`."""
    given = {name: _plain(value) for name, value in parameters.items()}
    given["horizons"] = np.atleast_1d(given["horizons"]).tolist()
    given["bounds"] = _bounds(given["bounds"], columns) if given["epsilon"] is not None else None
    if "site" in roles:
        given["n_sites"] = None
    tables = _checked(given["settings"])
    keys = _FIXED | {place: given[name] for name, place in _KEYS.items() if given[name] is not None}
    for (table, key), value in keys.items():
        tables.setdefault(table, {})[key] = value
    tables.setdefault("data", {}).update(roles, numeric=columns.numeric, categorical=columns.levels)
    return tables | {"seed": given["random_state"] or 0}


def _plain(value: Any) -> Any:
    """A grid of parameters often holds NumPy's numbers."""
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def _bounds(bounds: Any, columns: Columns) -> dict[str, Any]:
    if bounds is not None and not isinstance(bounds, Mapping):
        return dict.fromkeys(columns.numeric, bounds)
    return dict.fromkeys(columns.boolean, (0, 1)) | {str(name): _plain(pair) for name, pair in (bounds or {}).items()}


def _checked(settings: Any) -> dict[str, Any]:
    """A copy. A key that has a parameter is refused, since a search over that parameter would change nothing."""
    settings = {} if settings is None else settings
    if not isinstance(settings, Mapping) or not all(isinstance(keys, Mapping) for keys in settings.values()):
        raise InputError(
            'settings holds a study\'s tables, as in {"training": {"max_steps": 100}}. The seed is random_state.'
        )
    parameter_of = {place: name for name, place in _KEYS.items()}
    for table, keys in settings.items():
        for key in keys:
            if name := parameter_of.get((table, key)):
                raise InputError(f"settings: [{table}] {key} is the estimator's parameter `{name}`. Give it there.")
            if (table, key) in _FIXED or (table == "data" and key not in _FREE_DATA_KEYS):
                raise InputError(
                    f"settings: [{table}] {key} cannot be set, because the estimator trains on every row of X and "
                    "predicts from time 0. Remove it, or use surlon_sim.simulate."
                )
    return {table: {key: _plain(value) for key, value in keys.items()} for table, keys in settings.items()}
