"""A frame in a reference cycle keeps its callers' tensors alive. A forked worker dies if it frees them."""

import textwrap

from tests.support.scripts import START, Scripts

TRAIN = """
%%ranks
import gc, types
from torch.distributed.fsdp import fully_shard
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader
layers = lambda: torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).to(device)
models = [torch.nn.parallel.DistributedDataParallel(layers()), layers()]
fully_shard(models[1], mesh=init_device_mesh(device.type, (world_size,)))
optimizers = [torch.optim.Adam(model.parameters()) for model in models]
def train():
    for model, optimizer in zip(models, optimizers):
        for batch in DataLoader(torch.rand(40, 4) + rank, 2):
            loss = model(batch.to(device)).sum()
            loss.backward()
            optimizer.step(), optimizer.zero_grad()
            dist.all_reduce(loss.detach(), async_op=True).wait()
def own_frames():
    gc.set_debug(gc.DEBUG_SAVEALL), gc.collect(), gc.set_debug(0)
    codes = {each.f_code for each in gc.garbage if type(each) is types.FrameType}
    gc.garbage.clear(), gc.collect()
    return sorted(code.co_name for code in codes if "/nbflight/rank/" in code.co_filename)
gc.collect(), gc.disable();
"""


def test_recording_leaves_no_frame_to_the_garbage_collector(ranks):
    ranks.run(TRAIN)
    ranks.run("%%ranks\ntrain()")
    assert ranks.rank_values("own_frames()") == [[]] * 3
    ranks.run("%%ranks\ngc.enable()")


def test_a_deleted_model_is_freed_at_once(ranks):
    code = """
        %%ranks
        import gc, weakref
        model = torch.nn.Linear(4, 4).to(device)
        optimizer = torch.optim.Adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        for _ in range(3):
            model(torch.ones(4, device=device)).sum().backward()
            dist.all_reduce(model.bias.grad)
            optimizer.step(), scheduler.step()
        alive = weakref.ref(model.weight), weakref.ref(optimizer)
        del model, optimizer, scheduler
        gc.collect()
        assert [each() for each in alive] == [None, None]
    """
    ranks.run(code)


def test_a_side_thread_reaches_a_blocked_functions_variables_and_keeps_none_alive(tmp_path):
    code = """
        import threading, weakref
        from nbflight.rank import session
        from nbflight.rank.abort.reach import variables_of
        from nbflight.rank.pytorch.recovery.reach import TensorReach
        def batches():
            while True:
                batch = torch.ones(1)
                yield weakref.ref(batch)
        def search():
            while sys._current_frames()[threading.main_thread().ident].f_code is not main.__code__: pass
            found = TensorReach(variables_of(session.active[0]))
            print(sorted({path.holder() for _, path in found.tensors()}))
            searched.release()
        def main():
            average, feed = torch.ones(1), batches()
            alive = weakref.ref(average), next(feed)
            threading.Thread(target=search).start()
            searched.acquire()
            del average
            next(feed)
            print([each() for each in alive])
        (searched := threading.Lock()).acquire()
        main()
    """
    with Scripts(tmp_path, START + textwrap.dedent(code), NBFLIGHT_WATCHDOG_INTERVAL="1000") as job:
        assert job.wait() == [0]
        assert job.output().splitlines()[-2:] == ["['average', 'feed']", "[None, None]"]
