"""The base of the errors that a command prints without a traceback."""


class UserError(ValueError):
    """Bad input. The message names the cause and the fix."""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
