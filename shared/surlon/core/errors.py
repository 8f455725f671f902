"""The errors that are shown to a user as a message, without a traceback."""


class UserError(Exception):
    """A mistake that the user can mend. The message names the file, the row or key, and the remedy."""

    exit_code = 2


class RunError(Exception):
    """A run that could not finish although its input was in order."""

    exit_code = 1
