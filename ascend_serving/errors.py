"""The base of the errors that a command prints without a traceback."""


class UserError(ValueError):
    """Bad input. The message names the cause and the fix."""
