"""PyTorch dumps made from the description of each version of their format."""

import json
import pickle

VERSIONS = ("list", "1.1", "1.4", "2.1", "2.4", "2.9", "2.10")
BEGINNING_NS = 1_750_000_000 * 10**9
FRAMES = [
    {"name": "all_reduce", "filename": "/env/site-packages/torch/distributed/distributed_c10d.py", "line": 9},
    {"name": "step", "filename": "/job/train.py", "line": 41},
]


def entry(index, seq, op="all_reduce", state="completed", backend="nccl", group=("0", "default_pg"), **more):
    return {
        "record_id": index,
        "pg_id": int(group[0]),
        "process_group": group,
        "collective_seq_id": seq,
        "p2p_seq_id": 0,
        "op_id": seq,
        "profiling_name": f"{backend}:{op}",
        "time_created_ns": BEGINNING_NS + index * 10**6,
        "time_discovered_started_ns": None,
        "time_discovered_completed_ns": None,
        "input_sizes": [[64]],
        "output_sizes": [[64]],
        "input_dtypes": ["Float"],
        "output_dtypes": ["Float"],
        "state": "scheduled" if backend == "gloo" else state,
        "retired": state == "completed",
        "timeout_ms": 600_000,
        "is_p2p": op.startswith(("send", "recv")),
        "frames": FRAMES,
    } | more


def dump(entries, size=4, **more):
    config = {"0": {"name": "0", "desc": "default_pg", "ranks": str(list(range(size)))}}
    return {"version": "2.10", "pg_config": config, "pg_status": {}, "entries": entries} | more


def skipped(size=4, culprit=2):
    """All ranks but one wait in all_reduce #3."""
    entries = [entry(0, 1), entry(1, 2), entry(2, 3, state="scheduled")]
    return {rank: dump(entries[: 2 if rank == culprit else 3], size) for rank in range(size)}


def as_version(document, version):
    age, entries = VERSIONS.index(version), [dict(each) for each in document["entries"]]
    old = {"version": version, "entries": entries}
    for each in entries:
        for key in [key for key, since in _SINCE.items() if age < VERSIONS.index(since)]:
            del each[key]
        if age < VERSIONS.index("2.1"):
            each["seq_id"] = each.pop("collective_seq_id") + each.pop("p2p_seq_id")
            each["input_sizes"] = tuple(map(tuple, each["input_sizes"]))
        if version == "list":
            each["time_created_us"] = each.pop("time_created_ns") // 1000
    if version == "1.4":
        old["pg_config"] = {int(name): json.loads(it["ranks"]) for name, it in document["pg_config"].items()}
    elif age > VERSIONS.index("1.4"):
        old["pg_config"] = document["pg_config"]
    return entries if version == "list" else old


_SINCE = {
    **dict.fromkeys(["time_discovered_started_ns", "time_discovered_completed_ns"], "1.1"),
    **dict.fromkeys(["record_id", "op_id"], "1.4"),
    **dict.fromkeys(["is_p2p", "process_group", "input_dtypes", "output_dtypes"], "2.1"),
    "timeout_ms": "2.4",
}


def save(folder, dumps, name="nccl_trace_rank_{}", encode=pickle.dumps):
    for rank, document in dumps.items():
        path = folder / name.format(rank, host=rank // 2)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(document))
    return folder
