"""What the ranks write, as it reads in the cell."""

import re

import pytest

from tests.support.waiting import wait_for

GATE = """
import os, time
def wait_at(name):
    while not os.path.exists(name):
        time.sleep(0.02)
"""


def written_by(cell, rank):
    """The lines whose label includes the rank, however they were folded."""
    lines = []
    for label, text in re.findall(r"^\[ranks? ([-\d, ]+)\] +(.*)$", cell.text, re.MULTILINE):
        spans = [[int(end) for end in span.split("-")] for span in label.split(",")]
        lines += [text] if any(span[0] <= rank <= span[-1] for span in spans) else []
    return lines


def test_variables_last_and_output_is_labelled(ranks):
    ranks.run("%%ranks\nmine = rank * 10")
    cell = ranks.run("%%ranks\nprint('same')\nprint('mine is', mine)\nworld_size")
    for rank in range(3):
        assert written_by(cell, rank) == ["same", f"mine is {rank * 10}", "3"]


def test_a_list_of_ranks_leaves_the_others_out(ranks):
    ranks.run("%%ranks\nchosen = False")
    ranks.run("%%ranks 0, 2  # not rank 1\nchosen = True")
    assert ranks.rank_values("chosen") == [True, False, True]


def test_output_comes_while_the_cell_runs(ranks):
    cell = ranks.begin(f"%%ranks{GATE}print('early')\nwait_at('streamed')\nprint('late')")
    cell.wait_for_text("early")
    assert not cell.done
    (ranks.folder / "streamed").touch()
    assert written_by(cell.wait(), 2) == ["early", "late"]


def test_subprocesses_forks_and_c_code_are_heard(ranks):
    cell = ranks.run("""
        %%ranks 1
        import multiprocessing, os, subprocess, sys
        os.write(2, b"from C\\n")
        subprocess.run(["echo", "from echo"], stdout=sys.stdout)
        fork = multiprocessing.get_context("fork").Process(target=print, args=["from a fork"])
        fork.start(); fork.join()
    """)
    assert {"from C", "from echo", "from a fork"} <= set(written_by(cell, 1))


def test_a_flood_keeps_its_start_and_its_end(ranks):
    cell = ranks.run("%%ranks\nprint('\\n'.join(f'{rank} {line}' for line in range(100_000)))")
    lines = written_by(cell, 1)
    assert (lines[0], lines[-1]) == ("1 0", "1 99999")
    assert len(lines) < 10_000
    assert "lines left out" in cell.text


def test_rich_output_is_passed_on_and_updated(ranks):
    cell = ranks.run("""
        %%ranks 0,1
        from IPython.display import HTML
        handle = display(HTML("<b>before</b>"), display_id="progress")
        handle.update(HTML(f"<b>after {rank}</b>"))
    """)
    shown = [output["data"]["text/html"] for output in cell.outputs if "data" in output]
    assert sorted(shown) == ["<b>after 0</b>", "<b>after 1</b>"]


def test_a_rank_clears_only_its_own_output(ranks):
    cell = ranks.begin(f"""%%ranks{GATE}
from IPython.display import clear_output
print("old", rank)
wait_at("cleared")
if rank == 0:
    clear_output(wait=True)
    print("new")""")
    wait_for(lambda: cell.text.count("old") == 3)
    (ranks.folder / "cleared").touch()
    assert [written_by(cell.wait(), rank) for rank in range(3)] == [["new"], ["old 1"], ["old 2"]]


def test_progress_bars_stay_on_one_line_each(ranks):
    cell = ranks.begin(f"""%%ranks{GATE}
print(f"\\rrank {{rank}}: 10%", end="")
wait_at("progressed")
print(f"\\rrank {{rank}}: 100%")""")
    wait_for(lambda: cell.text.count("10%") == 3)
    (ranks.folder / "progressed").touch()
    assert [written_by(cell.wait(), rank) for rank in range(3)] == [
        [f"rank {rank}: 100%"] for rank in range(3)
    ]


def test_tqdm_leaves_one_finished_bar_for_each_rank(ranks):
    pytest.importorskip("tqdm")
    cell = ranks.run("%%ranks\nfrom tqdm import trange\nfor _ in trange(50, mininterval=0): dist.barrier()")
    for rank in range(3):
        (bar,) = written_by(cell, rank)
        assert "50/50" in bar


def test_a_ranks_widgets_reach_the_front_end(ranks):
    cell = ranks.run(
        "%%ranks 0\nimport ipywidgets\nbar = ipywidgets.IntProgress()\ndisplay(bar)\nbar.value = 7"
    )
    model = cell.outputs[-1]["data"]["application/vnd.jupyter.widget-view+json"]["model_id"]
    about_it = [message for message in cell.messages if message["content"].get("comm_id") == model]
    assert about_it[0]["msg_type"] == "comm_open"
    assert about_it[-1]["content"]["data"]["state"] == {"value": 7}


def test_a_traceback_has_the_cells_number_and_the_editors_line(ranks):
    cell = ranks.fail("%%ranks\n\nfine = 1\nraise ValueError(f'bad {rank}')")
    in_ipython_7 = rf"<cell {cell.number}> in .*-> 4 raise"
    assert re.search(rf"Cell In\[{cell.number}\], line 4|{in_ipython_7}", cell.text + cell.error, re.DOTALL)
    assert all(f"ValueError: bad {rank}" in cell.text + cell.error for rank in range(3))
    assert cell.error_name == "RankError"
    assert "nbflight/" not in cell.error


def test_a_syntax_error_and_an_exit_fail_the_cell_and_not_the_rank(ranks):
    assert (
        "line 3" in ranks.fail("%%ranks 0\nfine = 1\nnot python").error + ranks.fail("%%ranks 0\n\n(").error
    )
    assert "SystemExit" in ranks.fail("%%ranks 0\nraise SystemExit(3)").error


def test_magics_and_await_work_on_a_rank(ranks):
    assert "Wall time" in ranks.run("%%ranks 0\n%%time\ntimed = 1").text
    assert written_by(ranks.run("%%ranks 0\nimport asyncio\nawait asyncio.sleep(0, 'woke')"), 0) == ["'woke'"]


def test_input_is_asked_for_rank_by_rank(ranks):
    ranks.run("%%ranks\nname = None")
    cell = ranks.begin("%%ranks 0,2\nname = input('Name? ')")
    prompts = {cell.answer("first"): "first", cell.answer("second"): "second"}
    cell.wait()
    assert ranks.rank_values("name") == [prompts["[rank 0] Name? "], None, prompts["[rank 2] Name? "]]


def test_a_breakpoint_opens_the_debugger_on_its_rank(ranks):
    cell = ranks.begin("%%ranks 1\ndef step(loss):\n    breakpoint()\n    return loss\nstep(41)")
    assert cell.answer("p loss + 1").startswith("[rank 1] ")
    cell.answer("continue")
    assert {"42", "41"} <= set(written_by(cell.wait(), 1))


def test_input_and_breakpoints_fail_where_nobody_can_answer(ranks):
    for code in ("input()", "breakpoint()\nafter = 1"):
        assert "does not support input" in ranks.fail(f"%%ranks 0\n{code}", stdin=False).error
