"""The programs of gallery/, in the order of the notebook, and what nbflight must say of each."""

import ast
from dataclasses import dataclass

from nbflight.diagnosis.report import describe
from nbflight.protocol.checks import CHECKS
from tests.support.kernel import REPOSITORY

FOLDER = REPOSITORY / "gallery"


@dataclass(frozen=True)
class Program:
    name: str
    kind: str = ""  # Of its one finding.
    culprits: tuple = ()
    proven: bool = False
    line: str = ""  # Part of a source line that the finding must point at.
    says: tuple = ()  # Parts of the verdict.
    # "abort"; "itself", for a job that goes on; "continue", done to the culprit; or "never".
    ends: str = "abort"
    needs_gpu: bool = False

    @property
    def is_fault(self):
        return self.kind not in ("", "straggler", *CHECKS)

    @property
    def path(self):
        return FOLDER / f"{self.name}.py"

    @property
    def lesson(self):
        return ast.get_docstring(ast.parse(self.path.read_text()))

    @property
    def cells(self):
        body = self.path.read_text().split('"""', 2)[2]
        return [f"%%ranks\n{part.strip()}" for part in body.split("# %%")]


def healthy(name, **expected):
    return Program(name, ends="itself", **expected)


def warned(name, kind, culprits, line, says):
    return Program(name, kind, culprits, True, line, says, "itself")


SCRIPT = Program("never_joins", "missing", (1,), False, "dist.init_process_group(")
SECTIONS = {
    "A rank is missing": [
        Program("skipped_all_reduce", "missing", (2,), True, "dist.all_reduce(loss)"),
        Program("stuck_loader", "missing", (3,), False, "loader.get()"),
        Program("state_dict_on_one_rank", "missing", (1, 2, 3), True, "weights = get_model_state_dict("),
        Program("unused_parameter", "missing", (1,), True, "loss.backward()", ("gradient",)),
        Program("skipped_new_group", "missing", (3,), True, "dist.new_group(", ("new_group",)),
        Program(
            "skipped_replay", "missing", (1,), True, "dist.all_reduce(", ("if requests",), needs_gpu=True
        ),
        SCRIPT,
    ],
    "Ranks disagree": [
        Program("short_loader", "mismatch", (2,), True, "dist.all_reduce(accuracy)"),
        Program("uneven_all_gather", "mismatch", (3,), True, "dist.all_gather("),
        Program("bucket_order", "mismatch", (1,), True, "dist.all_reduce(buckets"),
        Program("fsdp_branch", "mismatch", (3,), True, "head(hidden)", ("FSDP",)),
        Program("wrong_operation", "mismatch", (0,), True, "dist.reduce("),
        Program("wrong_shape", "mismatch", (1,), True, "dist.all_reduce(counts)", ("[8]", "[10]")),
        Program("wrong_dtype", "mismatch", (2,), True, "dist.all_reduce(total)", ("int64", "float32")),
        Program("wrong_reduce_op", "mismatch", (3,), True, "dist.all_reduce(norm", ("max", "sum")),
        Program("wrong_root", "mismatch", (1,), True, "dist.broadcast(", ("root",)),
        Program("wrong_splits", "mismatch", (1, 2), True, "dist.all_to_all_single("),
    ],
    "Ranks wait for each other": [
        Program("both_receive_first", "deadlock", (0, 1), False, "dist.recv("),
        Program("swapped_groups", "deadlock", (1,), False, "dist.all_reduce(", ("gradients", "metrics")),
    ],
    "Healthy": [
        healthy("checkpoint_pause", kind="missing", culprits=(0,), line="time.sleep("),
        healthy("ddp_join"),
        healthy("fsdp_training"),
        healthy("tensor_parallel"),
        healthy("pipeline"),
        healthy("uneven_all_to_all"),
        healthy("open_across_cells"),
        healthy("in_mid_collective"),
    ],
    "Nothing moves": [
        Program("busy_gpu", "stalled", (1,), False, "dist.all_reduce(", ends="itself", needs_gpu=True),
        Program("nothing_completes", "stalled", (), False, "ReduceOp.MAX", ends="itself"),
    ],
    "A rank is in trouble": [
        Program("held_gil", "gil", (2,), False, "re.fullmatch("),
        Program("suspended_rank", "stopped", (1,), False, "dist.barrier()", ends="continue"),
        Program("raised_exception", "raised", (3,), True, "/ len(batch)", ("ZeroDivisionError", "batch")),
    ],
    "Healthy, and worth a look": [
        healthy("straggler", kind="straggler", culprits=(2,), line="dist.all_reduce("),
        healthy("different_lines", says=("different lines: ranks 0, 2, 3",)),
    ],
    "Nothing hangs, and the training is wrong": [
        warned("first_nan", "nonfinite", (1,), ".backward()", ("step 6", "items [41, 45]")),
        warned("scheduler_on_one_rank", "diverged", (0,), "optimizer.step()", ("step 6", "learning rate")),
        warned("no_sampler", "same_data", (0, 1, 2, 3), "for batch in loader", ("DistributedSampler",)),
        warned("crossed_metrics", "crossed", (3,), "dist.all_reduce(", ("`news`", "`code`")),
    ],
    "A rank dies": [Program("killed_rank", "dead", (2,), True, "dist.all_reduce(", ("SIGKILL",), "never")],
}
PROGRAMS = {each.name: each for section in SECTIONS.values() for each in section if each is not SCRIPT}


def status_of(recording):
    diagnosis = recording.diagnose()
    return {"diagnosis": diagnosis.to_dict(), "verdict": describe(diagnosis)}


def differences(program, status):
    """How the monitor's status falls short of what the program should bring about."""
    findings = status["diagnosis"]["findings"]
    # On a busy machine any rank may be late.
    findings = [each for each in findings if (each["kind"] == "straggler") == (program.kind == "straggler")]
    expected = [(program.kind, list(program.culprits), program.proven)] if program.kind else []
    found = [(each["kind"], each["culprits"], each["proven"]) for each in findings]
    lines = [location["source"] for each in findings for location in each["locations"]]
    health = "fault" if program.is_fault else "healthy"
    checks = {
        f"the status is not {health}": status["diagnosis"]["status"] == health,
        f"kind, culprits and proven are {found}, not {expected}": found == expected,
        f"no location is at `{program.line}`": not program.line
        or any(program.line in line for line in lines),
        **{f"the verdict does not say {text!r}": text in status["verdict"] for text in program.says},
    }
    return [problem for problem, holds in checks.items() if not holds]
