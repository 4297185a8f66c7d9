"""The exceptions that nbflight raises."""

ASK_DOCTOR = "`nbflight doctor` checks this environment"


class FlightError(Exception):
    """Something that the user can put right. The message is one clear line."""


class Aborted(BaseException):
    """Raised in every rank when its job is aborted.

    Like ``KeyboardInterrupt`` it is no ``Exception``: a retry loop that swallowed it would go on
    with the values that an aborted operation left behind.
    """
