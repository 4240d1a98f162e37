"""Errors that a user can act on."""


class LgmfError(Exception):
    """A one-line message with the cause and the fix. Commands print it without a traceback."""


class RefusedError(LgmfError):
    """A site's refusal. The text goes to the coordinator, so it holds no value from the data."""
