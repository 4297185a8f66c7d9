"""inspect, background cells, completion, breakpoints and %debug, on ranks that are blocked."""

import json
import re
import subprocess
import sys

import pytest

from nbflight import load
from tests.support.hangs import wait_for_finding
from tests.support.kernel import plain
from tests.support.waiting import wait_for

HANG = """%%ranks --background
import time
def evaluate(batches):
    weights = torch.arange(100.0, device=device) + (rank == 2) * 0.5
    weights[0] = float("nan")
    token = f"hunter{rank}"
    for index in range(batches):
        total = torch.ones(1, device=device)
        dist.all_reduce(total)
        total.item()
    while rank == 2:
        time.sleep(0.05)
epoch = 7
print("begun")
evaluate(2 if rank == 2 else 3)
"""


@pytest.fixture(scope="module")
def stall_after():
    return 1


def test_blocked_ranks_are_inspected_while_their_cell_runs_in_the_background(ranks):
    assert "in the background" in ranks.run(HANG).text
    monitor = ranks.monitor()
    assert wait_for_finding(monitor, "missing")["culprits"] == [2]

    assert ranks.run("%flight inspect batches * 2").text.startswith("ranks 0, 1   6\nrank 2       4\n")
    assert ranks.run("%flight inspect token + ' x' --ranks 1").text == "rank 1   'hunter1 x'\n"
    listing = ranks.run("%flight inspect").text
    assert re.search(r"batches  \(in evaluate\)\n  ranks 0, 1 +3\n  rank 2 +2\n", listing)
    assert "token" in listing
    assert "hunter" not in listing
    assert "epoch" not in listing

    def values(expression, **options):
        def answered():
            inspected = monitor.inspect(expression, **options)
            return not inspected["unanswered"] and [(it["ranks"], it["text"]) for it in inspected["values"]]

        return wait_for(answered, "every rank to answer")

    usual, odd = values("weights")
    assert (usual[0], odd[0]) == ([0, 1], [2])
    assert re.fullmatch(r"Tensor \[100\] float32 on \S+: 1 to 99, 1 NaN", usual[1])
    assert "differs from ranks 0, 1 by 0.5" in odd[1]
    assert values("float(weights[1:3].sum())") == [([0, 1], "3.0"), ([2], "4.0")]
    assert values("batches", frame=1) == [([0, 1, 2], "NameError: name 'batches' is not defined")]
    issued = [rank["operations"] for rank in monitor.status()["ranks"]]
    assert values("dist.all_reduce(weights)") == [
        ([0, 1, 2], "PermissionError: inspect never issues a collective")
    ]
    assert [rank["operations"] for rank in monitor.status()["ranks"]] == issued

    command = [sys.executable, "-m", "nbflight", "inspect", "epoch", "--job", monitor.folder.id, "--json"]
    assert json.loads(subprocess.check_output(command))["values"] == [{"ranks": [0, 1, 2], "text": "7"}]
    assert load(monitor.dump()).ranks[2].scopes[0].values["batches"] == "2"
    assert "%flight wait" in ranks.fail("%%ranks\npass").error

    waiting = ranks.begin("%flight wait").wait_for_text("begun")
    monitor.abort()
    assert waiting.wait().error_name == "Aborted"
    assert "Rank 2 has not called" in ranks.run("%flight why").text

    debugger = ranks.begin("%debug")
    assert debugger.answer("p (rank, batches)").startswith("[rank 2]")
    debugger.answer("q")
    assert "(2, 2)" in debugger.wait().text


def test_the_error_of_a_background_cell_is_not_lost(ranks):
    ranks.run("%%ranks --background\nassert rank != 1, 'mine'")
    wait_for(lambda: ranks.monitor().status()["ranks"][1]["state"] == "raised")
    assert "mine" in ranks.fail("%%ranks\nprint('later')").error
    assert "No cell" in ranks.run("%flight wait").text


def test_completion_and_help_know_the_ranks_variables(ranks):
    ranks.run("%%ranks\ndef only_on_ranks():\n    'What it does.'")

    def ask(kind, code):
        sent = getattr(ranks.client, kind)(code)
        while (reply := ranks.client.get_shell_msg(timeout=60))["parent_header"]["msg_id"] != sent:
            pass
        return reply["content"]

    code = "%%ranks 0\nonly_on"
    # A rank's first completion loads Jedi. If that takes long, the user presses Tab again.
    reply = wait_for(lambda: (it := ask("complete", code))["matches"] and it)
    assert (reply["matches"], code[reply["cursor_start"] :]) == (["only_on_ranks"], "only_on")
    assert "What it does." in plain(ask("inspect", "%%ranks\nonly_on_ranks")["data"]["text/plain"])
    assert "What it does." in ranks.run("%%ranks\nonly_on_ranks?").reply["payload"][0]["data"]["text/plain"]
    assert ask("complete", "%flight d")["matches"] == ["dump", "dismiss"]
    assert ask("complete", "only_on")["matches"] == []


def test_a_rank_at_a_breakpoint_is_paused_and_not_blamed(ranks):
    monitor = ranks.monitor()
    dumps = monitor.status()["dumps"]
    cell = ranks.begin("%%ranks\nif rank == 1:\n    breakpoint()\ndist.barrier()")
    state = wait_for(lambda: ((it := monitor.status())["ranks"][0]["waiting_s"] or 0) > 3 and it)
    assert "rank 1, which is paused in the debugger at cell" in state["verdict"]
    assert (state["diagnosis"]["findings"], state["dumps"]) == ([], dumps)
    cell.answer("c")
    assert cell.wait().reply["status"] == "ok"


def test_an_interrupt_keeps_the_verdict_on_where_the_culprit_was(ranks):
    cell = ranks.begin("%%ranks\nimport time\nif rank == 2:\n    time.sleep(600)\ndist.barrier()")
    cell.wait_for_text("line 4")
    ranks.interrupt()
    for text in (
        cell.wait().error,
        load(ranks.monitor().status()["abort"]["dump"]).diagnose().findings[0].summary,
    ):
        assert f"was at cell {cell.number}, line 4 until the interrupt" in text
    assert "line 4" in ranks.run("%flight why").text


def test_a_warning_is_repeated_in_each_cell_until_it_is_dismissed(ranks):
    ranks.monitor().recovered({"report": None, "differences": ["The replicas differ."], "losses": []})
    assert "The replicas differ." in ranks.run("%%ranks\npass").text
    assert "Healthy" in ranks.run("%flight dismiss").text
    assert ranks.run("%%ranks\npass").text == ""


def test_the_start_cell_can_be_run_again(ranks, backend):
    again = ranks.start_ranks(3, backend, "--stall-after 1")
    assert "application/vnd.jupyter.widget-view+json" in again.outputs[0]["data"]
