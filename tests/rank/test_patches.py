import faulthandler
import json
import re
import sys
from types import ModuleType

import pytest

from nbflight.rank.patch_registry import Patch
from nbflight.rank.patches import Patches
from tests.support.scripts import REPOSITORY, Scripts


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


def test_a_release_that_lacks_one_name_gets_none_of_the_patches(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy.cuda.nccl", ModuleType("cupy.cuda.nccl"))
    before = faulthandler.dump_traceback_later
    with pytest.raises(AttributeError, match=r"this release has no cupy\.cuda\.nccl\.groupEnd"):
        Patches().install({Patch.START_TRACEBACK_TIMER: tagging("a"), Patch.CUPY_GROUP_END: tagging("b")})
    assert faulthandler.dump_traceback_later is before


def test_the_docs_list_exactly_the_registry():
    def short(owner):
        owner = owner.removeprefix("torch._C._distributed_c10d.")
        return owner.replace("torch.distributed.distributed_c10d", "c10d")

    rows = re.findall(r"^\| (`.*?) \| (`.*?) \|", (REPOSITORY / "docs/patches.md").read_text(), re.MULTILINE)
    documented = {
        (owner, name, "if present" in names)
        for owners, names in rows
        for owner in re.findall("`(.*?)`", owners)
        for name in re.findall("`(.*?)`", names)
    }
    targets = [patch.value for patch in Patch]
    assert documented == {
        (short(owner), name, each.optional)
        for each in targets
        for owner in each.owners
        for name in each.names
    }


REPLACED_IN_A_RANK = """
%%ranks
import gc, json, torch.distributed.fsdp
from nbflight.rank import patches
from nbflight.rank.patch_registry import Patch
from nbflight.rank.pytorch.tap import fast_path, kernels
kernels.forward_undispatched()
installed = {(id(each.owner), each.name) for each in gc.get_objects() if type(each) is patches._Replacement}
installed.remove((id(None), ""))
listed = [each for each in Patch if "CUPY" not in each.name]
probed = {each.name: {(id(owner), name) for owner, name in each.value.probe()} for each in listed}
if kernels.native:  # It takes the fast path's place.
    probed = {name: places for name, places in probed.items() if Patch[name] not in fast_path.WRAPPERS}
unlisted = [name for _, name in installed.difference(*probed.values())]
unused = [name for name, places in probed.items() if places - installed]
absent = [name for name, places in probed.items() if not places]
if rank == 0: print(json.dumps([unlisted, unused, absent]))
"""


def test_a_rank_replaces_exactly_what_the_registry_lists(ranks):
    unlisted, unused, absent = json.loads(re.search(r"\[\[.*\]\]", ranks.run(REPLACED_IN_A_RANK).text)[0])
    assert unlisted == []
    assert unused == ["SPLIT_SOURCE"]  # It is replaced only during one call.
    assert set(absent) <= {"REGISTER_HOOK", "RAW_COMMUNICATOR"}  # These need torch 2.14, and NCCL.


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
