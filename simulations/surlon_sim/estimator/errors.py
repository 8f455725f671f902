"""The estimator's refusals."""

from collections.abc import Iterator
from contextlib import contextmanager

from surlon.core.errors import UserError


class InputError(UserError, ValueError):
    """A `UserError` that is also the `ValueError` that scikit-learn's users catch."""


@contextmanager
def as_input_errors() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise InputError(str(error)) from None
