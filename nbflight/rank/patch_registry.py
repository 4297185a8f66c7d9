"""Every attribute of PyTorch, CuPy and the standard library that nbflight replaces.

docs/patches.md says why and when, and a test keeps the two in step. This module imports no library.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from enum import Enum

_BINDINGS = "torch._C._distributed_c10d"
_C10D = ("torch.distributed.distributed_c10d",)
_GROUP = (f"{_BINDINGS}.ProcessGroup",)
_NCCL = tuple(f"{_BINDINGS}.ProcessGroupNCCL{suffix}" for suffix in ("", "2", "Lazy"))
_BACKENDS = (f"{_BINDINGS}.Backend", f"{_BINDINGS}.ProcessGroupGloo", *_NCCL)
_GRAPH = ("torch.cuda.CUDAGraph",)
_SCHEDULERS = ("LRScheduler", "SequentialLR", "ChainedScheduler")
_DDP = ("torch.nn.parallel.DistributedDataParallel",)
_FSDP = (
    "torch.distributed.fsdp.fully_sharded_data_parallel",
    "torch.distributed.fsdp._fully_shard._fsdp_state.FSDPState",
)
_LOADER_ITERATOR = ("torch.utils.data.dataloader._BaseDataLoaderIter",)
_CUPY = ("cupy.cuda.nccl",)


@dataclass(frozen=True, eq=False)
class Target:
    """Each of ``names`` on each of ``owners``, which are the dotted names of modules or classes."""

    owners: tuple[str, ...]
    names: tuple[str, ...]
    optional: bool = False  # True if some supported releases or builds lack some of them.

    def probe(self) -> list[tuple[object, str]]:
        """The attributes that the running release has. Raises if it lacks one that is not optional."""
        found: dict[tuple[int, str], tuple[object, str]] = {}
        for path in self.owners:
            owner = _loaded(path)
            for name in self.names:
                # An optional name that is only inherited is patched on the class that defines it.
                if owner is not None and (name in vars(owner) if self.optional else hasattr(owner, name)):
                    found[id(owner), name] = (owner, name)
                elif not self.optional:
                    raise AttributeError(f"this release has no {path}.{name}")
        return list(found.values())


def _loaded(path: str) -> object | None:
    """The module or class with this dotted name, if it has been imported."""
    if (module := sys.modules.get(path)) is not None:
        return module
    parent, _, name = path.rpartition(".")
    return getattr(_loaded(parent), name, None) if parent else None


class Patch(Enum):
    # Making groups. The public functions look these up on each call, so the patches also reach
    # programs that have already imported the public functions by name.
    RENDEZVOUS = Target(_C10D, ("rendezvous",))
    MAKE_GROUP = Target(_C10D, ("_new_process_group_helper",))
    SET_WORLD = Target(_C10D, ("_update_default_pg",))
    NEW_GROUP = Target(_C10D, ("_new_group_with_tag",))
    SPLIT_SOURCE = Target(_C10D, ("_get_split_source",))
    INIT_WORLD = Target((*_C10D, "torch.distributed"), ("init_process_group",))  # In a notebook's ranks.

    # Recording operations.
    WAIT = Target((f"{_BINDINGS}.Work",), ("wait",))
    BEGIN_CAPTURE = Target(_GRAPH, ("capture_begin",))
    END_CAPTURE = Target(_GRAPH, ("capture_end",))
    REPLAY_GRAPH = Target(_GRAPH, ("replay",))
    BATCH_MANAGER = Target((*_C10D, "torch.distributed"), ("_coalescing_manager",))
    START_BATCH = Target(_GROUP, ("_start_coalescing",))
    END_BATCH = Target(_GROUP, ("_end_coalescing",))
    RUN_BACKWARD = Target(("torch.autograd",), ("_engine_run_backward",))
    SYMMETRIC_MEMORY = Target((f"{_BINDINGS}._SymmetricMemory",), ("rendezvous",), optional=True)
    SPLIT_GROUP = Target(_GROUP, ("split_group",), optional=True)
    SHUT_DOWN = Target(_GROUP, ("shutdown",), optional=True)
    ABORT = Target(_GROUP, ("abort",), optional=True)
    SET_TIMEOUT = Target((*_GROUP, *_BACKENDS), ("set_timeout", "_set_default_timeout"), optional=True)

    LOADER_WORKER = Target(("torch.utils.data._utils.worker",), ("_worker_loop",), optional=True)

    # The fast path. PyTorch 2.13 added the second name of each pair.
    ALL_REDUCE = Target(_GROUP, ("allreduce",), optional=True)
    ALL_GATHER = Target(_GROUP, ("_allgather_base", "all_gather_single"), optional=True)
    REDUCE_SCATTER = Target(_GROUP, ("_reduce_scatter_base", "reduce_scatter_single"), optional=True)
    REGISTER_HOOK = Target(_GROUP, ("register_pre_hook", "register_post_hook"), optional=True)

    # Going on after an abort.
    UNDISPATCHED = Target(
        _GROUP,
        (
            *("_get_backend", "get_backend", "set_timeout", "_add_ephemeral_timeout"),
            *("_wait_for_pending_works", "new_window", "_get_sequence_number_for_group"),
        ),
        optional=True,
    )
    RAW_COMMUNICATOR = Target(_NCCL, ("_comm_ptr", "comm_ptr"), optional=True)
    NEW_OPTIMIZER = Target(("torch.optim.Optimizer",), ("__init__",))
    NEW_SCHEDULER = Target(tuple(f"torch.optim.lr_scheduler.{name}" for name in _SCHEDULERS), ("__init__",))
    NEW_DDP = Target(_DDP, ("__init__",))
    DDP_FORWARD = Target(_DDP, ("_pre_forward",))
    FSDP_FORWARD = Target(_FSDP, ("_root_pre_forward",), optional=True)

    # Checking values. These checks also wrap backward passes, optimizers, DDP and FSDP, as above.
    SCALE_LOSS = Target(("torch.amp.GradScaler",), ("scale",))
    SET_EPOCH = Target(("torch.utils.data.DistributedSampler",), ("set_epoch",))
    RESET_LOADER = Target(_LOADER_ITERATOR, ("_reset",))
    NEXT_INDICES = Target(_LOADER_ITERATOR, ("_next_index",))
    NEXT_BATCH = Target(_LOADER_ITERATOR, ("__next__",))

    # CuPy.
    CUPY_COMMUNICATOR = Target(_CUPY, ("NcclCommunicator",))
    CUPY_GROUP_START = Target(_CUPY, ("groupStart",))
    CUPY_GROUP_END = Target(_CUPY, ("groupEnd",))

    # The standard library.
    START_THREAD = Target(("threading.Thread",), ("start",))
    START_TRACEBACK_TIMER = Target(("faulthandler",), ("dump_traceback_later",))
    CANCEL_TRACEBACK_TIMER = Target(("faulthandler",), ("cancel_dump_traceback_later",))
