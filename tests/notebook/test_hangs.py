"""Verdicts in the cell, and each way out of a hang."""

import nbflight
from tests.support.waiting import wait_for

SKIP = "%%ranks\nx = torch.ones(2, device=device)\nif rank != 1:\n    dist.all_reduce(x)"
DAWDLE = """
    %%ranks
    import os, time
    x = torch.ones(2, device=device)
    while rank == 1 and not os.path.exists("caught up"):
        time.sleep(0.02)
    dist.all_reduce(x)
"""


def epoch(notebook):
    return (notebook.monitor().status()["abort"] or {"epoch": 0})["epoch"]


def test_a_hang_is_explained_dumped_aborted_and_replayed(ranks):
    ranks.run("%%ranks\nkept = rank")
    cell = ranks.begin(SKIP).wait_for_text("A dump was kept")
    assert "Rank 1 never called all_reduce" in cell.text
    assert f"cell {cell.number}, line 4" in cell.text
    assert nbflight.load(ranks.monitor().dump()).diagnose().findings[0].culprits == [1]

    dump = ranks.monitor().abort()["dump"]
    assert cell.wait().error_name == "Aborted"
    assert "Rank 1 never called all_reduce" in cell.error
    assert dump.removeprefix(f"{ranks.folder}/") in cell.error
    assert "Do not trust `x`" in cell.error
    assert "Traceback" not in cell.text + cell.error
    assert ranks.rank_values("kept") == [0, 1, 2]
    assert "Rank 1 never called all_reduce" in ranks.run(f"%flight replay {dump}").text


def test_a_suspicion_is_withdrawn_when_the_rank_catches_up(ranks):
    before = epoch(ranks)
    cell = ranks.begin(DAWDLE).wait_for_text("Rank 1 has not called all_reduce")
    (ranks.folder / "caught up").touch()
    assert cell.wait().reply["status"] == "ok"
    (ranks.folder / "caught up").unlink()
    assert "withdrawn" in cell.text
    assert epoch(ranks) == before


def test_an_interrupt_alone_ends_ranks_that_are_in_step(ranks):
    before = epoch(ranks)
    cell = ranks.begin("%%ranks\nimport time\nprint('asleep', rank)\ntime.sleep(600)")
    wait_for(lambda: cell.text.count("asleep") == 3)
    ranks.interrupt()
    assert cell.wait().error_name == "KeyboardInterrupt"
    assert "time.sleep(600)" in cell.error
    assert epoch(ranks) == before


def test_an_interrupt_reaches_a_subprocess_and_spares_a_loaders_workers(ranks):
    cell = ranks.begin("""
        %%ranks 0
        import os
        loader = torch.utils.data.DataLoader(range(3), num_workers=1, persistent_workers=True)
        list(loader)
        os.system("echo asleep; exec sleep 600")
    """).wait_for_text("asleep")
    ranks.interrupt()
    cell.wait()
    ranks.run("%%ranks 0\nassert len(list(loader)) == 3\ndel loader")


def test_an_interrupt_closes_a_connection_that_it_cut_short(ranks):
    cell = ranks.begin("""
        %%ranks 0
        import threading
        from multiprocessing.connection import Client, Listener
        listener, accepted = Listener(), []
        threading.Thread(target=lambda: print("accepted", accepted.append(listener.accept()))).start()
        Client(listener.address, authkey=b"no challenge comes")
    """).wait_for_text("accepted")
    ranks.interrupt()
    assert cell.wait().error_name == "KeyboardInterrupt"
    ranks.run("%%ranks 0\nassert accepted[0].poll(30), 'its other end is still open'\nlistener.close()")


def test_interrupts_abort_ranks_that_stay_blocked_and_more_do_no_harm(ranks):
    before = epoch(ranks)
    cell = ranks.begin(SKIP).wait_for_text("never called")

    def interrupt_until_aborted():
        ranks.interrupt()
        return ranks.monitor().status()["abort"] or {"epoch": 0}

    wait_for(lambda: interrupt_until_aborted()["epoch"] > before)
    ranks.interrupt()
    assert cell.wait().error_name == "Aborted"
    assert "kernel was interrupted" in cell.error
    assert "could not" not in cell.error
    assert epoch(ranks) == before + 1


def test_an_interrupt_that_leaves_ranks_out_of_step_aborts(ranks):
    cell = ranks.begin("""
        %%ranks
        import time
        if rank == 0:
            work = dist.all_reduce(torch.ones(1, device=device), async_op=True)
        print("asleep", rank)
        time.sleep(600)
    """)
    wait_for(lambda: cell.text.count("asleep") == 3)
    ranks.interrupt()
    assert cell.wait().error_name == "Aborted"
    assert "kernel was interrupted" in cell.error


def test_a_rank_that_handles_the_interrupt_is_aborted_only_on_a_second(ranks):
    cell = ranks.begin("""
        %%ranks 0
        import time
        try:
            print("training")
            time.sleep(600)
        except KeyboardInterrupt:
            time.sleep(600)
    """).wait_for_text("training")
    ranks.interrupt()
    cell.wait_for_text("Rank 0 has not stopped yet")
    assert not cell.done
    ranks.interrupt()
    assert cell.wait().error_name == "Aborted"


def test_a_prompt_does_not_keep_out_an_abort_or_an_interrupt(ranks):
    for stop, name in ((ranks.monitor().abort, "Aborted"), (ranks.interrupt, "KeyboardInterrupt")):
        cell = ranks.begin("%%ranks 0\ninput()")
        wait_for(lambda cell=cell: cell.done or cell.prompts)
        stop()
        assert cell.wait().error_name == name


def test_an_abort_between_cells_is_recovered_from_before_the_next(ranks):
    ranks.monitor().abort("a colleague asked")
    assert (
        "The job was aborted before this cell. A colleague asked."
        in ranks.run("%%ranks\ndist.barrier()").text
    )


def test_a_rank_that_raises_while_others_wait_is_shown_at_once(ranks):
    cell = ranks.begin("%%ranks\nassert rank != 2, 'bad batch'\ndist.barrier()")
    cell.wait_for_text("press Abort or interrupt")
    assert "AssertionError: bad batch" in cell.text
    assert "Rank 2 raised" in cell.text
    assert not cell.done
    ranks.monitor().abort()
    assert cell.wait().error_name == "Aborted"


def test_where_nobody_can_ask_the_cell_fails_and_nothing_is_aborted(ranks):
    before = epoch(ranks)
    cell = ranks.fail("%%ranks\nassert rank != 2, 'bad batch'\ndist.barrier()", stdin=False)
    assert "Rank 2 raised AssertionError" in cell.error
    refusal = ranks.fail("%%ranks\n1", stdin=False).error
    assert f"Ranks 0, 1 are still in cell {cell.number}. `%flight abort`" in refusal
    assert "waiting in barrier" in ranks.run("%flight status").text
    assert "Rank 2 raised" in ranks.run("%flight why").text
    assert epoch(ranks) == before
    assert "Aborted." in ranks.run("%flight abort").text


def test_dump_and_replay_take_a_path_with_spaces(ranks):
    for typed, name in (
        ("my dump.nbflight", "my dump.nbflight"),
        ('"Ann\'s dump.nbflight"', "Ann's dump.nbflight"),
    ):
        assert name in ranks.run(f"%flight dump {typed}").text
        assert nbflight.load(ranks.folder / name).world_size == 3
        assert "Healthy" in ranks.run(f"%flight replay {typed}").text


def test_repair_makes_replicas_equal(ranks):
    assert "nothing was copied" in ranks.fail("%flight repair").error
    ranks.run("""
        %%ranks
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, device=device))
        torch.nn.init.constant_(model.module.bias, rank);
    """)
    assert "%flight repair" in ranks.run("%flight abort").text
    assert "as on rank 2" in ranks.run("%flight repair --from 2").text
    assert ranks.rank_values("model.module.bias.item()") == [2, 2, 2]
    ranks.run("%%ranks\ndel model")
