import pytest

from nbflight.rank.patches import Patches
from tests.support.scripts import Scripts


def tagging(tag):
    return lambda original: lambda *arguments: [tag, *original(*arguments)]


@pytest.fixture
def library():
    class Library:
        def call(self):
            return ["original"]

    return Library


def test_undoing_restores_the_very_attribute(library):
    before, patches = vars(library)["call"], Patches()
    patches.wrap(library, "call", tagging("ours"))
    assert library().call() == ["ours", "original"]
    patches.undo()
    assert vars(library)["call"] is before


def test_another_librarys_patch_on_top_survives_and_ours_stops_acting(library):
    patches = Patches()
    patches.wrap(library, "call", tagging("ours"))
    library.call = tagging("theirs")(library.call)
    patches.undo()
    assert library().call() == ["theirs", "original"]
    patches.wrap(library, "call", tagging("again"))
    assert library().call() == ["again", "theirs", "original"]


def test_an_inherited_attribute_is_inherited_again(library):
    class Child(library):
        pass

    patches = Patches()
    patches.wrap(Child, "call", tagging("ours"))
    patches.undo()
    assert "call" not in vars(Child)


def test_a_tap_that_fails_half_way_leaves_nothing_behind(tmp_path):
    code = """
        import os, nbflight, torch, torch.distributed as dist
        from torch._C._distributed_c10d import Work
        nbflight.record()
        wait, backward = vars(Work)["wait"], torch.autograd._engine_run_backward
        del torch.autograd._engine_run_backward  # As a release of PyTorch might.
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=0, world_size=1)
        torch.autograd._engine_run_backward = backward
        assert vars(Work)["wait"] is wait
        assert not torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "BackendSelect")
        dist.all_reduce(torch.ones(1))
        print("worked", flush=True)
        __import__("time").sleep(600)
    """
    with Scripts(tmp_path, code) as job:
        verdict = job.wait_for_verdict("is not recorded")
        job.wait_for_output("worked")
    assert verdict.startswith("Inconclusive")
