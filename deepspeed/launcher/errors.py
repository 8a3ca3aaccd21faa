"""The one error of the launcher."""


class LaunchError(Exception):
    """The job cannot start, for a reason that the user can mend. It is shown without a traceback."""
