import fcntl
import os
import subprocess
import sys

import psutil
import pytest

from nbflight.errors import FlightError
from nbflight.rank import builds
from tests.support.scripts import START, Scripts
from tests.support.waiting import wait_for

STAY = "print('done', flush=True); time.sleep(600)"


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "my cache"))
    monkeypatch.setattr(builds, "_NEEDED_BYTES", 0)
    (path := tmp_path / "part.cpp").write_text("int answer = 42;")
    return path


def endless_compiler(folder):
    """Its child has this folder in its command line."""
    (path := folder / "compiler").write_text(f"#!/bin/sh\ntail -f /dev/null '{folder}/compiler'\n")
    path.chmod(0o755)
    return str(path)


def compilers(folder):
    return [
        it for it in psutil.process_iter(["cmdline"]) if f"{folder}/compiler" in (it.info["cmdline"] or ())
    ]


def test_the_first_use_builds_in_the_background_for_the_next(source):
    build = builds.Build("part", source, [])
    assert "being built" in build.why_missing()
    wait_for(lambda: not build.why_missing(), "the build")
    build.stop()
    assert sorted(path.name for path in build.path.parent.iterdir()) == ["lock", "part.so"]
    assert build.path.parent.stat().st_mode & 0o077 == 0


def test_another_source_header_flag_or_identity_is_another_build(source):
    paths = {builds.Build("part", source, *rest).path for rest in ([[]], [["-g"]], [[], "torch 3"])}
    source.write_text("int answer = 43;")
    paths.add(builds.Build("part", source, []).path)
    source.with_suffix(".h").write_text("int other;")
    assert len({*paths, builds.Build("part", source, []).path}) == 5


def test_a_failed_build_is_tried_again_only_on_request(source, monkeypatch):
    build = builds.Build("part", source, ["-include", str(header := source.with_name("late.h"))])
    with pytest.raises(FlightError, match=r"late\.h"):
        build.run()
    assert "its build has failed" in build.why_missing()
    header.touch()
    build.run()
    assert build.why_missing() == ""


def test_nobody_waits_for_a_lock_and_what_a_killed_build_left_is_no_obstacle(source):
    build = builds.Build("part", source, [])
    (build.path.parent / "building").mkdir(parents=True)
    with build.path.with_name("lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "being built" in build.why_missing()
        assert build._background.wait(60) != 0
    build.run()
    assert not build.path.with_name("building").exists()


def test_no_build_starts_where_memory_is_short(source, monkeypatch):
    monkeypatch.setattr(builds, "_NEEDED_BYTES", 1 << 60)
    build = builds.Build("part", source, [])
    assert "too little memory" in build.why_missing()
    assert not build.path.parent.exists()


@pytest.mark.parametrize("end", ["exit", "kill"])
def test_a_job_runs_while_it_builds_and_its_end_ends_the_build(tmp_path, end):
    code = "from nbflight.rank import builds; builds._NEEDED_BYTES = 0" + START
    code += "while not os.path.exists('end'): time.sleep(0.05)"
    variables = {"CXX": endless_compiler(tmp_path), "XDG_CACHE_HOME": str(tmp_path), "NBFLIGHT_COMPILED": "1"}
    with Scripts(tmp_path, code, 2, **variables) as job:
        wait_for(lambda: compilers(tmp_path), "the compiler")
        wait_for(lambda: "being built" in str(job.monitor().status()["ranks"]), "the status to say so")
        (tmp_path / "end").touch() if end == "exit" else [process.kill() for process in job.processes]
        job.wait()
        wait_for(lambda: not compilers(tmp_path) and not [*tmp_path.glob("nbflight/*/building")], "its end")
    assert {path.name for path in tmp_path.glob("nbflight/*/*")} == {"lock"}


def test_without_a_compiler_the_python_tap_records_and_status_says_so(tmp_path):
    variables = {"CXX": "no-such-compiler", "XDG_CACHE_HOME": str(tmp_path), "NBFLIGHT_COMPILED": "1"}

    def command(name):
        return subprocess.run(
            [sys.executable, "-m", "nbflight", name],
            env=os.environ | variables,
            capture_output=True,
            check=False,
            text=True,
        )

    with Scripts(tmp_path, START + STAY, 2, **variables) as job:
        wait_for(lambda: [it["operations"] for it in job.monitor().status()["ranks"]] == [2, 2], "both ranks")
        assert "Tap: Python, because there is no C++ compiler." in command("status").stdout
    built = command("build")
    assert (built.returncode, "there is no C++ compiler" in built.stderr) == (2, True)
