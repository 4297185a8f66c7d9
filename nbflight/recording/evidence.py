"""What each source of a recording can and cannot tell. Code asks this, and never tests a source's name."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Evidence:
    """The defaults describe a source of which nothing is known, and so claim nothing."""

    # It says how long each open operation has been open. If not, whatever is open counts as stuck.
    shows_ages: bool = False
    # Starts and ends are timed as they happen, and not when a watchdog next looks.
    has_exact_times: bool = False
    # The times of all hosts are on one clock.
    has_one_clock: bool = False
    # An operation reads as open only while it is open, and as completed only if it succeeded.
    has_exact_states: bool = False
    # It tells an asynchronous call that nobody waits for from a blocking one, as an irecv from a recv.
    shows_detached: bool = False
    # It holds roots, reduce ops and splits.
    shows_arguments: bool = False
    # It follows each rank's process, so it can prove that a rank has finished or has timed out.
    follows_ranks: bool = False
    # Every rank should appear in it, so one that does not may be blamed. Not so in a log's excerpt.
    expects_every_rank: bool = False
    # It holds every recent operation, so a job in which no fault is found is healthy.
    can_show_health: bool = False
    # It holds only what ranks said as they failed: the operation that they were in, and counters.
    shows_only_failures: bool = False
    # It holds only where each rank was for a few seconds. An operation has neither group nor number.
    is_sampled: bool = False


_SOURCES = {
    "nbflight": Evidence(
        shows_ages=True,
        has_exact_times=True,
        has_one_clock=True,
        has_exact_states=True,
        shows_detached=True,
        shows_arguments=True,
        follows_ranks=True,
        expects_every_rank=True,
        can_show_health=True,
    ),
    "pytorch": Evidence(shows_ages=True, expects_every_rank=True, can_show_health=True),
    "log": Evidence(shows_only_failures=True),
    "scan": Evidence(shows_ages=True, is_sampled=True),
}


def evidence_of(source: str, taken_ns: int) -> Evidence:
    """An age needs the time of the recording. PyTorch's dumps have one only when they are rewound."""
    evidence = _SOURCES.get(source, Evidence())
    return evidence if taken_ns else replace(evidence, shows_ages=False)
