"""The errors that a user can act on. Commands show them without a traceback."""


class InputError(Exception):
    """A file or folder cannot be used. The message names it, the cause and the fix."""


class UsageError(InputError):
    """An argument or a setting is wrong."""


class RunError(Exception):
    """A federation could not go on. Its last whole round is kept."""
