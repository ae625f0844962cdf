"""The one way in which a run fails."""


class BenchmarkError(Exception):
    """A figure could not be taken or could not be trusted. The message says why."""
