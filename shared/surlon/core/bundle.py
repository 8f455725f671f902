"""Typed values that hold arrays, and the one way they become bytes: JSON beside a safetensors blob.

Questions, checkpoints and model files are all bundles. Neither half can carry code.
"""

import hashlib
from collections.abc import Hashable, Iterator
from typing import Annotated, Any, Self, TypeVar

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator, SerializationInfo, ValidationInfo
from pydantic.main import IncEx
from safetensors import SafetensorError

Part = TypeVar("Part")
_SCALARS = int, float, str


def _store(array: NDArray[Any], info: SerializationInfo) -> str:
    arrays: dict[str, NDArray[Any]] = info.context  # type: ignore[assignment]
    name = str(len(arrays))
    arrays[name] = np.asarray(array, order="C")
    return name


def _fetch(value: object, info: ValidationInfo) -> NDArray[Any]:
    if isinstance(value, np.ndarray):
        return value
    if not isinstance(value, str) or value not in (info.context or {}):
        raise ValueError("expected an array")
    return info.context[value]  # type: ignore[index]


Array = Annotated[NDArray[Any], PlainValidator(_fetch), PlainSerializer(_store, when_used="json")]


class Bundle(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, ser_json_inf_nan="constants")

    def pack(self, exclude: IncEx | None = None) -> tuple[str, bytes]:
        arrays: dict[str, NDArray[Any]] = {}
        return self.model_dump_json(context=arrays, exclude=exclude), safetensors.numpy.save(arrays)

    @classmethod
    def unpack(cls, description: str | bytes, blob: bytes, *, finite: bool = False) -> Self:
        """The inverse of `pack`. Raises `ValueError` if either half is malformed, or with `finite`, on NaN or ±inf."""
        try:
            arrays = safetensors.numpy.load(blob)
        except (SafetensorError, KeyError) as error:
            raise ValueError(f"unreadable arrays: {error}") from error
        if finite and not all(np.isfinite(array).all() for array in arrays.values()):
            raise ValueError("an array holds a value that is not finite")
        return cls.model_validate_json(description, context=arrays)

    def digest(self, exclude: IncEx | None = None) -> str:
        description, blob = self.pack(exclude)
        return hashlib.sha256(description.encode() + blob).hexdigest()

    def contents(self) -> Hashable:
        """A value that is equal for equal bundles: a cache key, and much cheaper than `digest`."""
        return _frozen(self)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


def _frozen(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    if value is None or isinstance(value, _SCALARS):  # First, because the test for a `Bundle` is slow.
        return value
    if isinstance(value, Bundle):
        return tuple(map(_frozen, value.__dict__.values()))
    if isinstance(value, dict):
        return tuple((name, _frozen(item)) for name, item in value.items())
    return tuple(map(_frozen, value)) if isinstance(value, tuple | list) else value


def form(value: Any) -> Hashable:
    """The shapes and types of the arrays in a value.

    An array of another shape could broadcast along the patients, or fail only at a site that has some.
    """
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype.str
    if isinstance(value, Bundle):
        return tuple(form(item) for _, item in value)
    if isinstance(value, dict):
        return tuple((name, form(item)) for name, item in value.items())
    return tuple(map(form, value)) if isinstance(value, tuple) else value is None


def parts_of(value: Any, kind: type[Part]) -> Iterator[Part]:
    """Every `kind` within a bundle."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, Bundle | tuple):
        for item in value.__dict__.values() if isinstance(value, Bundle) else value:
            yield from parts_of(item, kind)
