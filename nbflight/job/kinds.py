"""What each kind of job does, and each kind of rank. Other code asks these objects, and tests no name."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class JobKind:
    name: str  # As `nbflight jobs` shows it.

    # Its ranks find the job by their rendezvous address. Nobody owns it, and it ends with its last rank.
    ranks_join: bool = False
    # It ends when the process that made it does. Ranks that are left then count as a crash, and are ended.
    ends_with_owner: bool = False
    # A launcher starts the ranks, perhaps on several hosts, and ends the others when one fails.
    has_launcher: bool = False
    # nbflight runs that launcher, so the job's folder serves all attempts, also while no rank lives.
    spans_attempts: bool = False
    # Each rank leads a process group, and a signal goes to the whole group.
    signals_groups: bool = False
    # It leaves a recording also when nothing went wrong.
    always_dumps: bool = False
    # An abort frees the ranks. Otherwise it ends them.
    survives_abort: bool = False
    # Its owner rebuilds the groups after an abort, and can replace ranks that have ended.
    owner_recovers: bool = False
    # Nothing else gives the job an exit status or catches PyTorch's timeouts, so the ranks see to both.
    is_unsupervised: bool = False


NOTEBOOK = JobKind("notebook", ends_with_owner=True, survives_abort=True, owner_recovers=True)
LAUNCHED = JobKind("run", has_launcher=True, spans_attempts=True, signals_groups=True, always_dumps=True)
SELF_RECORDED = JobKind(
    "script", ranks_join=True, has_launcher=True, survives_abort=True, is_unsupervised=True
)
WRAPPED = JobKind("exec", ranks_join=True, has_launcher=True, signals_groups=True, always_dumps=True)
KINDS = {kind.name: kind for kind in (NOTEBOOK, LAUNCHED, WRAPPED, SELF_RECORDED)}


@dataclass(frozen=True)
class RankRole:
    """What a rank's process does. Ranks of one job can differ, as a kernel and its forks do."""

    # It is an IPython kernel: its variables are the cells', and it lives on after an exception.
    runs_cells: bool = False
    # A notebook sends it the same cells as its peers, and tells them all when to go on after an abort.
    follows_notebook: bool = False
    # PyTorch's error handling is off, and an abort can end a wait on the store.
    handles_errors: bool = False

    def handling_errors(self, wanted: bool) -> RankRole:
        return replace(self, handles_errors=wanted)


NOTEBOOK_RANK = RankRole(runs_cells=True, follows_notebook=True, handles_errors=True)  # Of `%flight start`.
KERNEL = RankRole(runs_cells=True, handles_errors=True)  # A kernel that makes a group itself.
SCRIPT = RankRole()
