"""``nbflight exec``, with the real launchers."""

import json
import os
import pty
import shlex
import shutil
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import nbflight
from tests.launch.slurm import slurm  # noqa: F401 - a fixture.
from tests.launch.support import EXEC, HERE, RUN, free_port, hang_in, job_in, one_host, verdict
from tests.monitor.support import monitors
from tests.support.waiting import wait_for

PLAIN = HERE / "plain.py"
PYTHON = sys.executable
QUICKLY = "--stall-after", 1
full = pytest.mark.full


def rendezvous():
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}


def command_of(launcher):
    if launcher in ("accelerate", "deepspeed") and not find_spec(launcher):
        pytest.skip(f"needs {launcher}")
    if launcher == "mpirun" and not shutil.which(launcher):
        pytest.skip("needs Open MPI")
    port = free_port()
    rank = shlex.join([PYTHON, str(PLAIN), "hang"])
    accelerate = "--multi_gpu", "--num_processes", 2, "--main_process_port", port
    deepspeed = "--world_info", "eyJsb2NhbGhvc3QiOiBbMCwgMV19", "--master_port", port  # Two local ranks.
    return {
        "torchrun": (PYTHON, "-m", "torch.distributed.run", *one_host(), PLAIN, "hang"),
        "spawn": (PYTHON, PLAIN, port, "spawn", "hang"),
        "shell": ("sh", "-c", f"export WORLD_SIZE=2; RANK=0 {rank} & RANK=1 {rank} && wait"),
        "accelerate": (PYTHON, "-m", "accelerate.commands.launch", *accelerate, PLAIN, "hang"),
        "deepspeed": (PYTHON, "-m", "deepspeed.launcher.launch", *deepspeed, PLAIN, "hang"),
        "mpirun": ("mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2, PYTHON, PLAIN, "hang"),
    }[launcher]


def abort_the_hang(root, *runs):
    job = job_in(root)
    assert hang_in(job, seq=3)["culprits"] == [1]
    job.client.abort()
    assert all(run.wait() != 0 for run in runs)
    wait_for(lambda: not monitors(root) and not list(root.iterdir()), "the job to leave nothing")
    assert verdict("nbflight-dumps") == [("missing", [1])]
    output = "".join(run.output for run in runs)
    assert output.count("The job is recorded") == 1
    assert "Rank 1 has not called all_reduce" in output.partition("The job was ended")[2]


@pytest.mark.parametrize(
    "launcher",
    [
        "spawn",
        *(pytest.param(it, marks=full) for it in ("torchrun", "shell", "accelerate", "deepspeed", "mpirun")),
    ],
)
def test_a_hang_is_explained_whatever_starts_the_ranks(launch, backend, root, launcher):
    abort_the_hang(
        root, launch(*EXEC, *QUICKLY, "--", *command_of(launcher), JOB_BACKEND=backend, **rendezvous())
    )


def test_the_verdict_is_printed_though_the_shell_exits_before_a_rank_in_its_background(launch, root):
    rank = shlex.join([PYTHON, str(PLAIN), "hang"])
    script = f"export WORLD_SIZE=2; (trap '' TERM; RANK=0 exec {rank}) & RANK=1 {rank}"
    variables = {"NBFLIGHT_ABORT_WAIT": 2, **rendezvous()}
    abort_the_hang(root, launch(*EXEC, *QUICKLY, "--", "sh", "-c", script, **variables))


def test_a_wrapper_for_each_rank_makes_one_job_and_runs_the_command_once(launch, backend, root):
    options = *QUICKLY, "--on-finding", "cat >> findings"
    variables = {"JOB_BACKEND": backend, "WORLD_SIZE": 2, **rendezvous()}
    runs = [launch(*EXEC, *options, "--", PYTHON, PLAIN, "hang", RANK=rank, **variables) for rank in (0, 1)]
    abort_the_hang(root, *runs)
    findings = [json.loads(line) for line in Path("findings").read_text().splitlines()]
    assert [it["culprits"] for it in findings if it["op"] == "all_reduce"] == [[1]]


@full
@pytest.mark.parametrize("wraps", ["each rank", "srun"])
def test_slurm(launch, root, slurm, wraps):  # noqa: F811
    srun, wrapper = ("srun", "--label", "--ntasks", 2), (*EXEC, *QUICKLY, "--")
    words = (*srun, *wrapper) if wraps == "each rank" else (*wrapper, *srun)
    abort_the_hang(root, launch(*words, PYTHON, PLAIN, "hang", **slurm, **rendezvous()))


@full
@pytest.mark.skipif(not find_spec("lightning"), reason="needs lightning")
def test_lightnings_own_launcher(launch):
    program = HERE / "programs" / "lightning_short_loader.py"
    run = launch(*EXEC, *QUICKLY, "--on-hang", "abort", "--abort-after", 30, "--", PYTHON, program)
    assert run.wait() != 0
    diagnosis = nbflight.load("nbflight-dumps").diagnose()
    assert (diagnosis.status, diagnosis.world_size) == ("fault", 2)


@full
def test_run_takes_a_script_that_spawns_its_ranks(launch, root):
    abort_the_hang(root, launch(*RUN, *QUICKLY, PLAIN, free_port(), "spawn", "hang"))


@pytest.mark.full
def test_each_job_of_a_test_suite_gets_a_verdict(launch, root):
    Path("test_two.py").write_text(f"""
import sys, pytest, torch
sys.path.append({str(HERE)!r})
import plain
def work(rank, port, hangs):
    plain.main(rank, 2, hangs, f"tcp://127.0.0.1:{{port}}")
@pytest.mark.parametrize("hangs", [True, False])
def test_job(hangs):
    torch.multiprocessing.start_processes(work, ({free_port()}, hangs), 2, start_method="fork")
""")
    run = launch(*EXEC, *QUICKLY, "--", PYTHON, "-m", "pytest", "-q", "-p", "no:cacheprovider", "test_two.py")
    job = job_in(root)
    hang_in(job)
    job.client.abort()

    assert run.wait() == 1
    assert "1 failed, 1 passed" in run.output
    hung, healthy = run.output.split("nbflight: Job ")[1:]
    assert "test_job[True]" in hung.splitlines()[0]
    assert "Rank 1 has not called all_reduce" in hung
    assert "test_job[False]" in healthy.splitlines()[0]
    assert "No fault was found in ranks 0, 1." in healthy


@pytest.mark.parametrize(
    ("script", "status"), [("exit 7", 7), ("kill -9 $$", 137), ('test "$(cat)" = typed', 0)]
)
def test_the_input_and_the_exit_status_pass_through(root, script, status):
    done = subprocess.run([*EXEC, "--", "sh", "-c", script], input=b"typed", capture_output=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (status, b"", b"")
    assert list(root.iterdir()) == []


def test_a_command_that_is_not_there_fails_as_in_a_shell(launch):
    run = launch(*EXEC, "--", "no-such-program")
    assert (run.wait(), run.output) == (
        127,
        "nbflight: cannot run no-such-program: No such file or directory\n",
    )


def test_a_process_that_makes_no_group_is_left_alone(launch, root):
    code = """
import os, sys, threading
assert "nbflight" not in sys.modules
import torch
print(threading.active_count(), [name[:5] for name in os.listdir(os.environ["NBFLIGHT_DIR"])])
"""
    run = launch(*EXEC, "--", PYTHON, "-c", code)
    assert (run.wait(), run.output) == (0, "1 ['ended']\n")
    assert not Path("nbflight-dumps").exists()


class Terminal:
    """A command in the foreground of a terminal of its own."""

    def __init__(self, *words, **variables):
        self._keyboard, screen = pty.openpty()
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        words = "setsid", "--ctty", *map(str, words)
        self.process = subprocess.Popen(words, stdin=screen, stdout=screen, stderr=screen, env=environment)
        os.close(screen)
        self._shown = b""

    def type(self, keys):
        os.write(self._keyboard, keys)

    def read_until(self, words):
        while words.encode() not in self._shown:
            self._shown += os.read(self._keyboard, 4096)
        return self._shown.decode()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        print(self._shown.decode())
        os.close(self._keyboard)
        self.process.wait(60)


def test_the_command_has_the_terminal_and_gets_each_signal_once():
    code = """
import signal
wanted = {signal.SIGINT, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("read", input("name? "), flush=True)
for turn in "first", "second":
    print(turn, signal.Signals(signal.sigwait(wanted)).name, flush=True)
"""
    with Terminal(*EXEC, "--", PYTHON, "-c", code) as terminal:
        terminal.read_until("name? ")
        terminal.type(b"me\n")
        terminal.read_until("read me")
        terminal.type(b"\x03")
        terminal.read_until("first SIGINT")
        terminal.process.send_signal(signal.SIGUSR1)  # A second SIGINT would come before it.
        assert "second SIGUSR1" in terminal.read_until("second SIG")
        assert terminal.process.wait(60) == 0


@pytest.mark.full
def test_ctrl_c_keeps_the_verdict_on_the_hang(root):
    with Terminal(*EXEC, *QUICKLY, "--", *command_of("spawn")) as terminal:
        hang_in(job_in(root))
        terminal.type(b"\x03")
        shown = terminal.read_until("nbflight analyze")
    assert "called all_reduce #3" in shown.partition("received SIGINT.\r\n")[2]
    assert verdict("nbflight-dumps") == [("missing", [1])]
