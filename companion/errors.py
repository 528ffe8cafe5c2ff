"""The exceptions that the package raises on purpose."""


class CompanionError(ValueError):
    """An expected failure. The message names the cause and what to do about it."""


class UsageError(CompanionError):
    """A command was called wrongly. It exits with 2, where other failures exit with 1."""
