"""Real jobs that hold credentials in every way, and all that nbflight prints or writes of them."""

import base64
import gzip
import pickle
import re
import zipfile

import nbflight
from nbflight.cli import main
from tests.support.hangs import wait_for_finding
from tests.support.scripts import START, Scripts
from tests.support.waiting import wait_for

SECRETS = {
    "variable": "hf_ZqXvKpLmNbVcXzAsDfGh",
    "listed": "swordfish",
    "url": "Tr0ub4dor",
    "literal": "sk-live-9fJ2kQ",
    "comment": "opensesame",
    "environment": "wJalrXUtnFEMI",
}
PROGRAM = """
sys.excepthook = lambda *_: None  # Python's own traceback is the program's output.
def connect(a, b, c, shard, step):
    raise ConnectionError(f"shard refused at step {{step}}: {{a}} {{b}} {{c}} " + os.environ["ANY"])
def log(_):
    return rank == 0 or connect("{variable}", ["{listed}"], "https://me:{url}@host/", f"part-{{rank}}", 7)
log(dist.barrier() or "{literal}") and dist.barrier()  # {comment}
"""


def leaks(*contents):
    return [name for name, secret in SECRETS.items() if any(secret[:8].encode() in it for it in contents)]


def contents_of(folder):
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                yield from map(archive.read, archive.namelist())
        else:
            yield path.read_bytes()


def test_a_script(tmp_path, job_root, capsys):
    # The ranks stay, so that their rings can be searched.
    code = START + "import threading; threading.Thread(target=time.sleep, args=(600,)).start()"
    settings = {"ANY": SECRETS["environment"], "HOME": str(tmp_path), "NBFLIGHT_ABORT_WAIT": "600"}
    out = tmp_path / "out"
    with Scripts(tmp_path, code + PROGRAM.format(**SECRETS), 3, **settings) as job:
        monitor = job.monitor()
        wait_for(lambda: [rank["state"] for rank in monitor.status()["ranks"]][1:] == ["raised"] * 2, "both")
        wait_for_finding(monitor, "raised")
        wait_for(lambda: any("Locals:" in job.output(rank) for rank in range(3)), "the verdict in the log")
        dump = monitor.dump(out / "all.nbflight")
        live = pickle.dumps([monitor.status(), monitor.desync(), *map(job.output, range(3))])
        assert leaks(live, *contents_of(job_root)) == []
    for form in ("html", "perfetto", "torch"):
        assert main(["export", dump, "--format", form, "-o", str(out / form)]) == 0
    recording = nbflight.load(dump)
    recording.to_pandas().to_csv(out / "table.csv")
    main(["analyze", dump])
    verdict = capsys.readouterr().out
    (packed,) = re.findall(r"H4sI[\w+/=]{100,}", (out / "html").read_text())
    assert leaks(verdict.encode(), gzip.decompress(base64.b64decode(packed)), *contents_of(out)) == []

    assert "ConnectionError: shard refused at step 7: *** ['***'] ***" in verdict
    assert 'log(dist.barrier() or "***") and dist.barrier()' in set(recording.to_pandas().source)
    assert recording.ranks[1].locals == {
        "step": "7",
        "a": "str of 23, the same on 2 ranks",
        "b": "list of 1",
        "c": "str of 26, the same on 2 ranks",
        "shard": "str of 6, differs among 2 ranks",
    }


def test_a_notebook(ranks, job_root, tmp_path):
    ranks.run(
        "%%ranks\n%env ANY={environment}\nimport os\na, b = '{variable}', ['{listed}']\n"
        "dist.barrier() or '{literal}'  # {comment}".format(**SECRETS)
    )
    cell = ranks.begin("%%ranks\nc = os.environ['ANY']\nif rank == 1: len(a + c) / 0, b\ndist.barrier()")
    wait_for_finding(ranks.monitor(), "raised")
    wait_for(lambda: "a = str of 23" in cell.text, "the verdict in the cell")
    ranks.monitor().dump(tmp_path)
    ranks.monitor().abort()
    shown = cell.wait().text + cell.error
    assert leaks(shown.encode(), *contents_of(tmp_path), *contents_of(job_root)) == []
