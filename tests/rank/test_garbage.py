"""A frame in a reference cycle keeps its callers' tensors alive. A forked worker dies if it frees them."""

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
