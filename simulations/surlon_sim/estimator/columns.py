"""From any `X` that scikit-learn passes to the input columns of a study."""

import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import infer_dtype
from scipy.sparse import issparse

from surlon.core.spelling import column_key, listed, quoted, tidy, value_key
from surlon_sim.estimator.errors import InputError

_NUMERIC = ("floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty")
_MOST_LEVELS = 50


@dataclass(frozen=True)
class Columns:
    """What `fit` saw in `X`."""

    names: tuple[str, ...]
    labelled: bool
    """Whether `X` had the names. An array's columns are x0, x1 and so on."""
    levels: dict[str, tuple[str, ...]]
    """Of each categorical column."""
    boolean: tuple[str, ...]

    @classmethod
    def of(cls, X: Any, *, private: bool) -> Self:
        frame, labelled = _as_frame(X)
        levels, boolean = {}, []
        for name, values in frame.items():
            kind = infer_dtype(values)
            if kind == "categorical":
                levels[name] = tuple(filter(tidy, map(str, values.cat.categories)))
            elif kind == "string":
                levels[name] = _text_levels(name, values, private)
            elif kind == "boolean":
                boolean.append(name)
            elif kind not in _NUMERIC:
                raise InputError(
                    f"X: column {quoted(name)} holds {kind} values. Turn it into numbers, text or a category."
                )
        return cls(tuple(frame.columns), labelled, levels, tuple(boolean))

    @property
    def numeric(self) -> list[str]:
        return [name for name in self.names if name not in self.levels]

    def unused_name(self, name: str) -> str:
        """`name`, lengthened until no input can be taken for it."""
        taken = set(map(column_key, self.names))
        while column_key(name) in taken:
            name += "_"
        return name

    def table(self, X: Any) -> pd.DataFrame:
        """`X` as floats and listed levels, in its own order of rows and without its index."""
        frame = self._matched(X)
        columns = {
            name: _labels(name, frame[name], self.levels[name]) if name in self.levels else _numbers(name, frame[name])
            for name in self.names
        }
        # The reader skips empty rows, but here a row of missing values is a patient.
        return pd.DataFrame({**columns, self.unused_name("row"): np.arange(len(frame))}, copy=False)

    def _matched(self, X: Any) -> pd.DataFrame:
        frame, labelled = _as_frame(X)
        if labelled and self.labelled:
            if absent := [name for name in self.names if name not in frame.columns]:
                raise InputError(f"X has no column {listed(absent)}. Give every column that fit had.")
            return frame
        if frame.shape[1] != len(self.names):
            raise InputError(
                f"X has {frame.shape[1]} features, but FederatedSurvival is expecting {len(self.names)} features as "
                "input. Give the columns that fit had, in their order."
            )
        if labelled != self.labelled:
            warnings.warn(
                f"X has {'' if labelled else 'no '}column names, unlike in fit, so columns are matched by position.",
                stacklevel=2,
            )
        return frame.set_axis(self.names, axis=1)


def _as_frame(X: Any) -> tuple[pd.DataFrame, bool]:
    """With text for column names, and whether they are `X`'s own."""
    if hasattr(X, "to_pandas"):
        X = X.to_pandas()
    labelled = isinstance(X, pd.DataFrame)
    if not labelled:
        # Given a list that mixes numbers and text, NumPy would make text of all.
        X = X.toarray() if issparse(X) else np.asarray(X, object if isinstance(X, list | tuple) else None)
    if X.ndim != 2 or 0 in X.shape:
        raise InputError(f"X has shape {X.shape}. Give a row for each patient and a column for each input.")
    names = list(map(str, X.columns)) if labelled else [f"x{number}" for number in range(X.shape[1])]
    if unclear := [name for name, count in Counter(map(tidy, names)).items() if count > 1 or not name]:
        raise InputError(f"X has blank or repeated column names: {listed(unclear)}. Give each column its own.")
    return pd.DataFrame(X).set_axis(names, axis=1), labelled


def _text_levels(name: str, values: pd.Series, private: bool) -> tuple[str, ...]:
    if private:
        raise InputError(
            f"X: column {quoted(name)} is text, and levels that are read from the data are not private. "
            "Declare them with pd.Categorical(column, categories=[...])."
        )
    levels = tuple(sorted(filter(tidy, map(str, values.dropna().unique()))))
    if len(levels) > min(_MOST_LEVELS, max(len(values) // 2, 2)):
        raise InputError(
            f"X: column {quoted(name)} is text with {len(levels):,} different values ({listed(levels, 3)}). Drop it "
            'if they are ids, convert it if they are numbers, or confirm them as levels with astype("category").'
        )
    return levels


def _numbers(name: str, values: pd.Series) -> NDArray[np.float64]:
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = values.astype(object)
    if (kind := infer_dtype(values)) not in _NUMERIC and values.notna().any():
        raise InputError(f"X: column {quoted(name)} holds {kind} values, but in fit it held numbers. Convert it.")
    numbers: NDArray[np.float64] = values.to_numpy(np.float64, na_value=np.nan)
    if (infinite := np.isinf(numbers)).any():
        raise InputError(f"X, row {infinite.argmax()}: {quoted(name)} is infinite. Correct it, or make it NaN.")
    return numbers


def _labels(name: str, values: pd.Series, levels: tuple[str, ...]) -> Any:
    codes, found = pd.factorize(values)
    known = {"": ""} | {value_key(level): level for level in levels}
    labels = [known.get(value_key(str(value))) for value in found]
    if None in labels:
        unseen = labels.index(None)
        raise InputError(
            f"X, row {(codes == unseen).argmax()}: {quoted(name)} is {quoted(str(found[unseen]))}, a level that fit "
            f"did not see ({listed(levels)}). Correct it, make it NaN, or declare every level before fit with "
            'astype("category").'
        )
    return pd.array(labels, "string[pyarrow]").take(codes, allow_fill=True)
