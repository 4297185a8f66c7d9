"""What a notebook asks of each rank kernel that it starts. All of it runs in the kernel's main thread."""

from __future__ import annotations

import gc
import inspect
import os
import time
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from itertools import filterfalse
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from nbflight.errors import ASK_DOCTOR, FlightError
from nbflight.job.folder import JobFolder
from nbflight.job.kinds import NOTEBOOK_RANK
from nbflight.masking.source import mask_cell
from nbflight.protocol.checks import CHECKS, Check, Checked, Switch
from nbflight.protocol.recovery import Counts, GroupId, RankReport, Survey
from nbflight.protocol.replicas import RepairDone, no_models
from nbflight.protocol.requests import CellId, Join, JoinError, UnusableGpuError
from nbflight.protocol.states import RankState
from nbflight.rank import autostart
from nbflight.rank import session as sessions
from nbflight.rank.abort.counters import all_counters
from nbflight.rank.cuda import driver
from nbflight.rank.definitions import COLLECTIVES
from nbflight.rank.environment import environment
from nbflight.rank.patch_registry import Patch
from nbflight.rank.patches import Patches
from nbflight.rank.pytorch import gpu_trial
from nbflight.rank.pytorch.private import backends, c10d, models
from nbflight.rank.pytorch.recovery.inventory import Inventory
from nbflight.rank.pytorch.recovery.repair import Repair, gather_states
from nbflight.rank.pytorch.tap import kernels
from nbflight.rank.pytorch.values import exact
from nbflight.rank.pytorch.world import World
from nbflight.rank.session import Session
from nbflight.rank.stacks import MAX_TEXT
from nbflight.rank.stop.stopper import Stopper


def join(request: Join, namespace: dict[str, Any]) -> None:
    """Make this kernel a recorded rank, and define ``rank``, ``device`` and the like in ``namespace``."""
    rank = request["rank"]
    world_size = request["world_size"]
    backend = request["backend"]
    gpu = request["gpu"]
    timeout = request["timeout"]
    folder = JobFolder(request["job_path"])
    try:
        session = Session(folder, rank, world_size, NOTEBOOK_RANK)
    except OSError as error:
        raise JoinError(
            f"rank {rank} cannot keep its ring in {folder.path} ({error.strerror}); set NBFLIGHT_DIR. "
            f"{ASK_DOCTOR}"
        ) from None
    session.namespace = namespace
    session.epoch = request["epoch"]
    session.stopper = Stopper(session, finish_cell)
    sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world_size))
    os.environ.update(sizes, RANK=str(rank), LOCAL_RANK=str(rank if gpu is None else gpu))
    autostart.record()
    device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
    try:
        if gpu is not None and (why := gpu_trial.why_unusable(gpu)):
            raise UnusableGpuError(f"torch {torch.__version__} cannot use the GPU ({why}). {ASK_DOCTOR}")
        _make_world(session, backend, device, None if timeout is None else timedelta(seconds=timeout))
    except JoinError:
        raise
    except Exception as error:
        why = str(error).strip().splitlines()[0].rstrip(".")
        raise JoinError(f"rank {rank} could not join the {backend} group: {why}. {ASK_DOCTOR}") from None
    Patches().install({Patch.INIT_WORLD: partial(_as_in_script, session)})
    namespace.update(torch=torch, dist=dist, rank=rank, world_size=world_size, device=device)
    session.end_cell(None)


def _as_in_script(session: Session, init_process_group: Callable[..., None]) -> Callable[..., None]:
    """A script's own call leaves the rendezvous to its launcher. Here the world stands, or is made again."""
    parameters = inspect.signature(init_process_group)

    def init(*arguments: Any, **options: Any) -> None:
        call = parameters.bind(*arguments, **options)
        given = call.arguments
        if given.get("store") is not None or given.get("init_method") not in (None, "env://"):
            init_process_group(*arguments, **options)
        elif not dist.is_initialized():
            if "MASTER_PORT" not in os.environ:
                store = dist.PrefixStore(f"again {session.generation}", _store(session))
                given.update(store=store, init_method=None, rank=session.rank, world_size=session.world_size)
            init_process_group(*call.args, **call.kwargs)
        elif given.get("backend") and dist.get_backend() not in str(given["backend"]).lower():
            raise FlightError(
                f"these ranks are already joined by {dist.get_backend()}, and not by {given['backend']}. "
                "Leave out init_process_group, or choose with `%flight start --backend`"
            )

    return init


def _store(session: Session) -> dist.Store:
    """A file, so that the store opens no port and outlives any one rank."""
    return dist.FileStore(str(session.folder.path / "store"), -1)


def _make_world(session: Session, backend: str, device: torch.device, timeout: timedelta | None) -> None:
    bound = device if backend == "nccl" else None
    if device.type == "cuda":
        session.use_gpu(driver.gpu(device.index))
    store = _store(session)
    store.set_timeout(timeout or backends.default_timeout(backend))
    options: dict[str, Any] = {
        "store": store,
        "rank": session.rank,
        "world_size": session.world_size,
        "timeout": timeout,
    }
    if not session.epoch:
        dist.init_process_group(backend, device_id=bound, **options)
        total = torch.ones(1, device=device)
        dist.all_reduce(total)
        if total.item() != session.world_size:
            raise RuntimeError(f"a trial all_reduce gave {total.item()} instead of {session.world_size}")
        return
    # This world never connects: it stands in for the one that the others have aborted.
    with environment({"TORCH_GLOO_LAZY_INIT": "1"}):
        dist.init_process_group(backend, pg_options=backends.lazy_options(backend), **options)
    c10d.groups()[0].bound_device_id = bound
    for library in session.libraries:
        library.cut()


def _session() -> Session:
    if not sessions.active:
        raise FlightError("this kernel is not a rank")
    return sessions.active[0]


def _stopper() -> Stopper:
    stopper = _session().stopper
    assert stopper is not None
    return stopper


def begin_cell(number: int, cell_id: str = "", source: str = "") -> None:
    session = _session()
    file = f"<cell {number}>"
    lines = mask_cell(source.rstrip())
    session.status.end_of_cell = [(file, len(lines), "<end of the cell>", lines[-1].strip()[:MAX_TEXT])]
    session.begin_cell(number, file, source, cell_id)
    _stopper().begin_cell()


@c10d.untraced
def interrupt(frame: FrameType | None) -> None:
    _stopper().interrupt(frame)


def finish_cell(meanwhile: Callable[[], None] = lambda: None) -> None:
    """NCCL only queues operations. Wait as Gloo does, so that a hang shows in the cell that made it."""
    gpu = _session().gpu
    if gpu is not None:
        done = gpu.record(c10d.current_stream(gpu.index))
        pause = 0.0002
        try:
            while not gpu.has_fired(done):
                meanwhile()
                time.sleep(pause)
                pause = min(pause * 2, 0.01)
        finally:
            gpu.release(done)


def end_cell(error: BaseException | None) -> None:
    _stopper().end_cell()
    _session().end_cell(error)


def sit_out(cell: CellId) -> None:
    """Note that this rank has no part in a cell which runs on others."""
    begin_cell(cell["number"], cell["id"])
    end_cell(None)


def counts() -> Counts:
    session = _session()
    world = kernels.world
    groups = world.all_groups() if world else []
    session.poll()
    collectives = {}
    sent = Counter[str]()
    received = Counter[str]()
    for counted in session.status.groups:
        group = counted.group
        name = f"{group.name} {group.backend} {group.ranks}"
        for (sender, receiver, tag), seq in counted.seqs.items():
            if (sender, receiver, tag) == COLLECTIVES:
                collectives[name] = seq
            else:  # Not by sender, which a recv may leave open.
                (sent if sender == session.rank else received)[f"{name} {receiver} {tag}"] += seq
    broken = any(group.broken or group.aborted for group in groups)
    return {
        "open": len(session.recorder.all_open()),
        "broken": broken or bool(world and world.works.has_failed),
        "collectives": collectives | {"groups made": c10d.group_count()},
        "sent": dict(sent),
        "received": dict(received),
        "training": world.recovery.training.events_in_cell if world else [0, 0, 0],
        "is_mid_pass": bool(world and world.recovery.training.is_mid_pass),
        "has_stopped": _stopper().has_stopped,
    }


def survey() -> Survey:
    session = _session()
    world = kernels.world
    session.aborter.restore()
    gpu_error = _gpu_error(session)
    unsettled = filterfalse(world.recovery.is_settled, world.recovery.inventory().replicas) if world else ()
    training = world.recovery.training if world else None
    start = training.start if training else None
    return {
        "rank": session.rank,
        "groups": [
            GroupId(name=group.name, ranks=list(group.ranks))
            for group in (world.all_groups() if world else [])
        ],
        "world": "none" if world is None else "own" if session.generation else "first",
        "groups_made": c10d.group_count(),
        "gpu_error": gpu_error,
        "unsettled": list(map(models.structure_key, unsettled)),
        "models": world.recovery.state() if world and not gpu_error else no_models(),
        "is_mid_step": start is not None and start.has_begun,
        "changed_counters": training.counters.changed_in_cell(session.namespace) if training else [],
    }


def _gpu_error(session: Session) -> str:
    """The error that has made CUDA unusable in this process, such as a device-side assert, if any."""
    try:
        if session.gpu is not None:
            session.gpu.synchronize()
    except driver.CudaError as error:
        return str(error)
    return ""


def recover(surveys: list[Survey]) -> RankReport:
    """Rebuild the groups, and reset and repair the models. Every rank calls it, with every rank's survey."""
    session = _session()
    world = kernels.world
    session.aborter.resume()
    if session.status.state is RankState.RAISED:
        session.status.enter(RankState.IDLE)
    arrays = session.arrays.take_report() or RankReport(rank=session.rank)
    if world is None:
        return arrays
    is_one_world = len({each["world"] for each in surveys}) == 1
    dropped = _rebuild_groups(world, surveys) if is_one_world else []
    errors = [group.broken for group in world.all_groups() if group.broken]
    report = _recover_models(world, surveys, can_copy=is_one_world and not errors)
    report["written"] += arrays.get("written", [])
    report["computed"] += arrays.get("computed", [])
    report["unsaved"] = report.get("unsaved", []) + arrays.get("unsaved", [])
    report["dropped_groups"] = dropped
    report["group_errors"] = errors
    if not is_one_world:
        report["destroyed_world"] = [each["rank"] for each in surveys if each["world"] != "first"]
    if world.checks is not None:
        world.checks.restart()
    gc.collect()  # Old tracebacks hold aborted groups, with their threads and sockets.
    return report


def _recover_models(world: World, surveys: list[Survey], can_copy: bool) -> RankReport:
    recovery = world.recovery
    rank = world.session.rank
    try:
        states = [each["models"] for each in surveys] if can_copy else []
        repair = Repair(recovery.inventory(), recovery.steps, states, dist.group.WORLD)
        behind = repair.ranks_behind()
        repair.catch_up()
        drops_step = any(each["is_mid_step"] for each in surveys if each["rank"] not in behind)
        unsettled = {kind for each in surveys for kind in each["unsettled"]}
        report = recovery.reset(unsettled, rewinds=drops_step and rank not in behind)
        repair.fix_explained_differences()
        recovery.damage.rule_out(repair.sound)
        report["models"] = recovery.state() if repair.done else surveys[rank]["models"]
    finally:
        recovery.forget_inventory()
    report["repairs"] = repair.done
    report["was_given_model"] = rank in repair.receivers
    changed = {name for each in surveys for name in each["changed_counters"]}
    counters = all_counters(world.session.namespace)
    report["counters"] = {name: counters[name] for name in changed.intersection(counters)}
    return report


def _rebuild_groups(world: World, surveys: list[Survey]) -> list[str]:
    """Returns the groups that were dropped instead, because one of their ranks lacks them."""
    # Names come from this count, which drifts when only some ranks reach a new_group.
    c10d.set_group_count(max(each["groups_made"] for each in surveys))
    held = {each["rank"]: each["groups"] for each in surveys}
    dropped = []
    for group in world.all_groups():
        if not all(GroupId(name=group.name, ranks=list(group.ranks)) in held[rank] for rank in group.ranks):
            dropped.append(f"{group.description or group.name} {list(group.ranks)}")
            group.drop()
            models.forget_meshes()
        elif group.aborted:
            group.rebuild()
    return dropped


def repair(source: int) -> list[RepairDone]:
    """Copy the DDP models that have a name, and what belongs to them, from one rank. Every rank calls it."""
    if kernels.world is None:
        return []
    recovery = kernels.world.recovery
    try:
        states = gather_states(recovery.state(), dist.group.WORLD)
        copying = Repair(recovery.inventory(), recovery.steps, states, dist.group.WORLD)
        copying.copy_all_from(source)
    finally:
        recovery.forget_inventory()
    if kernels.world.checks is not None and copying.done:
        kernels.world.checks.restart()
    return copying.done


def check() -> Checked:
    return exact.check(Inventory(_session()), _session().rank)


def switch_checks(switch: Switch) -> list[Check]:
    """Returns the checks that are then on."""
    session = _session()
    wanted = set(session.value_checks).union(switch["on"]).difference(switch["off"])
    session.value_checks = tuple(each for each in CHECKS if each in wanted)
    if kernels.world is not None:
        kernels.world.switch_checks(session.value_checks)
    return list(session.value_checks)
