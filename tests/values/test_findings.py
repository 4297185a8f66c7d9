"""What each warning about values says, and what it leaves alone, on a notebook's ranks."""

import json
import textwrap
import zipfile

import pytest

import nbflight
from nbflight.formats.redaction import redact
from nbflight.protocol.checks import CHECKS
from nbflight.recording.rewind import rewind
from tests.support.kernel import Notebook

TRAIN = """
torch.manual_seed(rank)
def train(model, optimizer, steps=6, forward=None, after=lambda step: None):
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        (forward or model)(torch.randn(4, 8, device=device)).square().mean().backward()
        optimizer.step()
        after(step)
def sgd(*modules):
    return torch.optim.SGD([each for module in modules for each in module.parameters()], 0.05)
"""


@pytest.fixture(scope="module", autouse=True)
def _helpers(four_ranks):
    four_ranks.run(f"%%ranks{TRAIN}")


def only(warnings, kind):
    assert [each["kind"] for each in warnings] == [kind], warnings
    return warnings[0], " ".join([warnings[0]["summary"], *warnings[0]["details"], warnings[0]["advice"]])


def test_a_nan_in_the_labels_leads_to_its_batch_though_the_loop_fetches_ahead(checked):
    code = """
        inputs, labels = torch.randn(2, 96, 8, generator=torch.Generator().manual_seed(0))
        labels[42, 3] = torch.nan
        data = TensorDataset(inputs, labels)
        model = DDP(nn.Linear(8, 8, device=device))
        optimizer = sgd(model)
        import gc
        gc.collect()  # A forked worker dies if it frees an earlier test's CUDA objects.
        batches = iter(DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False), num_workers=1))
        x, y = next(batches)
        for following in batches:
            optimizer.zero_grad()
            (model(x.to(device)) - y.to(device)).square().mean().backward()
            optimizer.step()
            x, y = following
    """
    finding, text = only(checked.run(code), "nonfinite")
    assert (finding["culprits"], finding["step"], finding["severity"]) == ([2], 3, "warning")
    assert "in its batch" in text
    assert "batch was number 3 in epoch 1" in text
    assert "items [34, 38, 42, 46]" in text


def test_batch_norm_across_ranks_does_not_hide_where_a_nan_began(checked):
    code = """
        class Gathers(nn.Linear):
            def forward(self, x):
                hidden = super().forward(x) / float((rank, step) != (3, 2)) * float((rank, step) != (3, 2))
                dist.all_gather(parts := [torch.empty_like(hidden) for _ in range(4)], hidden.detach())
                return hidden + sum(parts)
        model = DDP(Gathers(8, 8, device=device))
        optimizer = sgd(model)
        for step in range(1, 4):
            train(model, optimizer, 1)
    """
    finding, text = only(checked.run(code), "nonfinite")
    assert (finding["culprits"], finding["step"]) == ([3], 2)
    assert "the input of all_gather" in text


def test_a_scaler_excuses_overflows_but_not_a_nan_loss(checked):
    code = """
        model = DDP(nn.Linear(8, 8, device=device))
        optimizer, scaler = sgd(model), torch.amp.GradScaler(device.type, init_scale=2.0**40)
        for step in range(8):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.float16):
                loss = model(torch.randn(4, 8, device=device)).float().sum()
            scaler.scale(loss * (torch.nan if (rank, step) == BAD else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2.0**32
    """
    assert checked.run(code.replace("BAD", "()")) == []
    assert only(checked.run(code.replace("BAD", "(1, 5)")), "nonfinite")[0]["culprits"] == [1]


def test_gradients_that_the_program_cleans_are_no_warning_but_an_optimizers_nan_is(checked):
    code = """
        model = DDP(nn.Linear(8, 8, device=device))
        optimizer = sgd(model)
        for _ in range(4):
            optimizer.zero_grad()
            (model(torch.randn(4, 8, device=device)) * 0).sum().sqrt().backward()
            for parameter in model.parameters():
                parameter.grad.nan_to_num_(0, 0, 0)
            optimizer.step()
    """
    assert checked.run(code) == []
    code = "train(model, torch.optim.Adam(model.parameters(), eps=0), 1, lambda x: model(x) * 0)"
    assert "put NaN in the weights of ranks 0-3" in only(checked.run(code), "nonfinite")[1]


@pytest.mark.parametrize(
    ("code", "culprits", "phrases"),
    [
        (
            "model = DDP(Net().to(device))\ntrain(model, sgd(model), forward=lambda x: model.module(x))",
            [0, 1, 2, 3],
            ["`model`", "since step 1", "without the DDP wrapper"],
        ),
        (
            "model = DDP(Net().to(device), init_sync=False)\ntrain(model, sgd(model))",
            [0, 1, 2, 3],
            ["before its first step", "began with different weights"],
        ),
        (
            "model = DDP(Net().to(device))\noptimizer = sgd(model)\n"
            "if rank: optimizer.step = lambda: None\ntrain(model, optimizer)",
            [1, 2, 3],
            ["skipped an optimizer step that the others took: step 1 "],
        ),
        (
            "model = DDP(Net().to(device))\nwith model.no_sync(): train(model, sgd(model))",
            [0, 1, 2, 3],
            ["no_sync"],
        ),
        (
            "model = DDP(Net().to(device))\n"
            "nudge = lambda step: (rank, step) == (2, 9) and model.module.up.weight.data[3, 3].add_(1e-6)\n"
            "train(model, sgd(model), 20, after=nudge)",
            [2],
            ["`up.weight`", "step 9"],
        ),
        (
            "model, head = DDP(Net().to(device)), nn.LayerNorm(8, device=device)\n"
            "train(model, sgd(model, head), forward=lambda x: head(model(x)))",
            [0, 1, 2, 3],
            ["`head.weight`", "Nothing reduces its gradients"],
        ),
        (
            "model = Net().to(device)\n"
            "for each in model.parameters():\n"
            " each.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad))\n"
            "train(model, sgd(model))",
            [0, 1, 2, 3],
            ["began with different weights"],
        ),
        (
            "model = Net().to(device)\noptimizer = sgd(model)\n"
            "for _ in DataLoader(range(48), 2, sampler=DistributedSampler(range(48))):\n"
            " train(model, optimizer, 1)",
            [0, 1, 2, 3],
            ["Nothing reduces its gradients"],
        ),
    ],
    ids=[
        "bypass",
        "unsynchronised",
        "no_step",
        "no_sync",
        "one_element",
        "outside",
        "by_hand",
        "never_wrapped",
    ],
)
def test_replicas_that_differ_are_named_with_the_reason(checked, code, culprits, phrases):
    finding, text = only(checked.run(code), "diverged")
    assert finding["culprits"] == culprits
    assert [phrase for phrase in phrases if phrase not in text] == [], text


def test_a_generator_and_its_critic_are_left_alone(checked):
    code = """
        generator, critic = DDP(Net().to(device)), DDP(Net().to(device))
        optimizers = sgd(generator), sgd(critic)
        for _ in range(6):
            fake = generator(torch.randn(4, 8, device=device))
            train(critic, optimizers[1], 1, lambda x: critic(x + fake.detach()))
            train(generator, optimizers[0], 1, lambda _: critic(fake))
    """
    assert checked.run(code) == []


def test_check_finds_one_bit_and_repair_ends_the_warning(checked):
    notebook = checked.notebook
    notebook.run(
        "%%ranks\n%reset_selective -f ^(model|head|generator|critic|optimizers?|job|parameter|each)$"
    )
    assert checked.run("model = DDP(Net().to(device))\noptimizer = sgd(model)\ntrain(model, optimizer)") == []
    told = notebook.run("%flight check").text
    assert "`model` are equal, bit for bit, on ranks 0-3" in told
    checked.assert_headline("level", "healthy")
    assert (checked.monitor.status()["diagnosis"]["notices"], checked.warnings()) == ([], []), told
    checked.run("if rank == 2: model.module.down.bias.data.view(torch.int32)[0] += 1")
    told = notebook.run("%flight check").text
    assert "differ in `down.bias`: ranks 0, 1, 3 versus rank 2. `%flight repair --from 0`" in told
    assert checked.monitor.status()["headline"]["level"] == "attention"
    notebook.run("%flight repair --from 0")
    assert checked.run("train(model, optimizer)") == []
    notebook.run("%%ranks 1\nmodel.module.up.bias.grad[0] = torch.inf")
    assert (
        "On rank 1, there is NaN or inf in the gradients of `model.module.up.bias`"
        in notebook.run("%flight check").text
    )


def test_a_warning_stands_until_the_replicas_are_repaired(checked):
    only(
        checked.run("model = DDP(Net().to(device), init_sync=False)\ntrain(model, optimizer := sgd(model))"),
        "diverged",
    )
    only(checked.run("train(model, optimizer)"), "diverged")
    assert "[diverged]" not in checked.cell.text
    state = checked.monitor.status()
    assert (state["headline"]["label"], "Healthy" in state["verdict"]) == ("Warning", False)
    checked.notebook.run("%flight repair --from 0")
    assert checked.warnings() == checked.run("train(model, optimizer)") == []


SAME = """
    torch.manual_seed(SEED)
    model = DDP(Net().to(device))
    train(model, sgd(model))
    torch.manual_seed(rank)
"""


def test_only_the_ranks_that_share_a_seed_are_named_and_the_fix_ends_the_warning(checked):
    finding, text = only(checked.run(SAME.replace("SEED", "rank % 3")), "same_data")
    assert (finding["culprits"], "its own seed" in text) == ([0, 3], True)
    assert checked.run(SAME.replace("SEED", "rank")) == []


def test_one_kind_can_be_switched_off(checked):
    checked.notebook.run("%flight check --off same_data")
    try:
        assert checked.run(SAME.replace("SEED", "0")) == []
        assert "Values were not checked for same_data." in checked.monitor.status()["verdict"]
    finally:
        checked.notebook.run("%flight check --on same_data")


@pytest.mark.parametrize(
    ("loop", "is_crossed"),
    [
        ("for name, value in totals.items(): dist.all_reduce(value)", True),
        ("for name in list(totals): dist.all_reduce(totals[name])", True),
        ("for number in by_class: dist.all_reduce(by_class.get(number))", True),
        ("[dist.reduce(value, 0) for name, value in totals.items()]", True),
        ("for name in sorted(totals): dist.all_reduce(totals[name])", False),
        ("for prompt in list(totals): dist.all_reduce(torch.ones(1, device=device))", False),
        ("for name, value in {f'shard{rank}': totals['loss']}.items(): dist.all_reduce(value)", False),
        ("for name, value in totals.items(): dist.all_gather_object([0] * 4, name)", False),
    ],
)
def test_only_the_same_keys_in_another_order_are_crossed(checked, loop, is_crossed):
    warnings = checked.run(
        "order = slice(None, None, -1 if rank == 1 else 1)\n"
        "totals = {name: torch.ones(1, device=device) for name in ['loss', 'val/top5_acc'][order]}\n"
        f"by_class = {{number: torch.ones(1, device=device) for number in [3, 7][order]}}\n{loop}"
    )
    assert [(each["kind"], each["culprits"]) for each in warnings] == [("crossed", [1])] * is_crossed
    if is_crossed:
        assert warnings[0]["cause"]["line"] == 5
        assert ("`7`" if "by_class" in loop else "`val/top5_acc`") in warnings[0]["summary"]


def test_a_dump_has_the_warnings_and_no_secret(checked, tmp_path):
    code = """
        keys = ["".join(["sk-9fJ2", "xQ81LmZ7"]), "loss"][:: -1 if rank == 1 else 1]
        for key, value in dict.fromkeys(keys, torch.ones(1, device=device)).items():
            dist.all_reduce(value)
        private_model = DDP(Net().to(device))
        factor = torch.nan if rank == 2 else 1
        train(private_model, sgd(private_model), forward=lambda x: private_model(x) * factor)
    """
    live = [(each["kind"], each["culprits"]) for each in checked.run(code)]
    assert live == [("nonfinite", [2]), ("crossed", [1])]
    path = checked.monitor.dump(str(tmp_path / "values.nbflight"))
    recording = nbflight.load(path)
    shared = redact(recording)
    for each in (recording, shared):
        assert [(it.kind, it.culprits) for it in each.diagnose().findings if it.kind != "straggler"] == live
    document = json.dumps(json.loads(zipfile.ZipFile(path).read("recording.json"))["ranks"])
    assert "sk-9fJ2xQ81LmZ7" not in document
    assert "private_model" not in repr([rank.values for rank in shared.ranks])
    began_ns = min(it.since_ns for it in recording.diagnose().findings if it.kind == "nonfinite")
    assert "nonfinite" not in [it.kind for it in rewind(recording, began_ns - 1).diagnose().findings]


def test_the_checks_change_no_bit_and_draw_no_random_number(checked):
    code = """
        job = Job(3, device, "ddp")
        job.run()
        state = [*job.model.state_dict().values(), torch.rand(4), torch.rand(4, device=device)]
        outcome = [each.tolist() for each in state]
    """
    checked.run(code)
    with_checks = checked.notebook.rank_values("outcome")
    checked.notebook.run("%flight check --off nonfinite diverged same_data crossed")
    try:
        checked.run(code)
        checked.assert_headline("text", "No rank is stuck. Values were not checked.")
        assert checked.monitor.status()["diagnosis"]["unchecked"] == list(CHECKS)
    finally:
        checked.notebook.run("%flight check --on nonfinite diverged same_data crossed")
    assert checked.notebook.rank_values("outcome") == with_checks


def test_an_abort_in_backward_leaves_no_false_warning(checked):
    checked.run("model = DDP(Net().to(device))\noptimizer = sgd(model)\ntrain(model, optimizer)")
    cell = checked.notebook.begin("%%ranks\ntrain(model, optimizer, 2 if rank == 1 else 5)").wait_for_text(
        "never called"
    )
    checked.monitor.abort()
    assert cell.wait().error_name == "Aborted"
    checked.monitor.dismiss()
    assert checked.run("train(model, optimizer, 18)") == []


@pytest.mark.full
def test_compiling_gets_no_more_graph_breaks(checked):
    code = """
        from torch._dynamo.utils import counters
        torch._dynamo.reset()
        counters.clear()
        model = DDP(Net().to(device))
        optimizer = torch.optim.AdamW(model.parameters())
        compiled = torch.compile(model, backend="aot_eager")
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        train(compiled, optimizer, forward=lambda x: compiled(x) * (torch.nan if rank == 3 else 1))
        breaks = sum(counters["graph_break"].values())
    """
    assert only(checked.run(code), "nonfinite")[0]["culprits"] == [3]
    with Notebook(checked.notebook.folder, NBFLIGHT_CHECK_VALUES="0") as bare:
        bare.start_ranks(2, checked.notebook.rank_values("dist.get_backend()")[0])
        imports = (
            "from torch.nn.parallel import DistributedDataParallel as DDP\nfrom tests.values.jobs import Net"
        )
        bare.run(f"%%ranks\n{imports}{TRAIN}{textwrap.dedent(code)}")
        assert checked.notebook.rank_values("breaks")[0] == bare.rank_values("breaks")[0]


def test_a_step_can_be_captured_in_a_cuda_graph(checked, backend):
    if backend != "nccl":
        pytest.skip("only CUDA has graphs")
    code = """
        torch.manual_seed(0)
        model, side = Net().to(device), torch.cuda.Stream()
        optimizer, x = sgd(model), torch.full((4, 8), rank + 1.0, device=device)
        def step():
            model(x).square().mean().backward()
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad)
            optimizer.step()
            optimizer.zero_grad()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        graph.replay()
        torch.cuda.synchronize()
        del graph
        torch.manual_seed(rank)
    """
    assert checked.run(code) == []


def test_the_checks_never_wait_for_the_gpu(checked, backend):
    if backend != "nccl":
        pytest.skip("only a GPU can be waited for")
    code = """
        model = DDP(Net().to(device))
        train(model, optimizer := sgd(model), 3)
        torch.cuda.set_sync_debug_mode("error")
        try:
            train(model, optimizer, 18, lambda x: model(x) * (torch.nan if rank == 1 else 1))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    """
    assert only(checked.run(code), "nonfinite")[0]["culprits"] == [1]
