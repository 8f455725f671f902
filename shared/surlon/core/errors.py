"""The errors that are shown to a user as a message, without a traceback."""


class UserError(Exception):
    """A mistake that the user can mend. The message names the file, the row or key, and the remedy.

    Examples:
        >>> try:
        ...     surlon.load_study("absent.toml")
        ... except surlon.UserError as error:
        ...     print(error)
        absent.toml: No such file or directory.
    """

    exit_code = 2


class RunError(Exception):
    """A run that could not finish although its input was in order."""

    exit_code = 1


class NonFiniteError(RunError):
    """An answer that is not finite, or too large for fixed point, as a diverging model's is. The run may go on."""
