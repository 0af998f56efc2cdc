"""The error that is shown without a traceback."""


class UserError(Exception):
    """A mistake in a job, its data or its installation. The message names the place and the remedy."""
