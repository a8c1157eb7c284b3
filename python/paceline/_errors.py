"""The package's public exceptions."""


class Error(RuntimeError):
    """The job cannot go on in this worker. The message names the cause and the remedy."""

    __module__ = "paceline"


class Stopped(SystemExit):
    """The worker was preempted, or the job has ended without it.

    The model may not hold the last state, so the rest of the script is not run. The exit status
    is 0.
    """

    __module__ = "paceline"

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.code = 0


class Refusal(Error):
    """The script does something that would train a wrong model, so a restart would not help.

    Unless the script catches it, the whole job fails at once.
    """

    __module__ = "paceline"
