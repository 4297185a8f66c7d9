"""Who can read a recording, and whether git sees it."""

import os
import subprocess
from pathlib import Path

import pytest

import nbflight
from nbflight.cli import main


@pytest.fixture(autouse=True)
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def test_dumps_and_exports_are_private_even_where_they_replace_a_public_file(start_job):
    job = start_job()
    for rank in job.ranks:
        rank.do("all_reduce()")
    Path("html").write_text("public")
    dump = job.client.dump()
    formats = ["html", "perfetto", "torch", "nbflight"]
    for name in formats:
        assert main(["export", dump, "--format", name, "-o", name]) == 0

    files = [Path(dump), *Path("torch").iterdir(), *filter(Path.is_file, map(Path, formats))]
    assert [file.stat().st_mode & 0o777 for file in files] == [0o600] * 6


def test_only_the_default_folder_keeps_itself_out_of_git(start_job):
    subprocess.run(["git", "init", "--quiet"], check=True)
    job = start_job(1)
    job.client.dump()
    job.client.dump("chosen/kept.nbflight")

    seen = subprocess.check_output(["git", "status", "--porcelain", "--untracked-files=all"], text=True)
    assert seen == "?? chosen/kept.nbflight\n"
    assert nbflight.load("nbflight-dumps").job.notes == []
