"""What the kernel pushes to a widget that has no server to ask. Without a browser, it runs on NCCL too."""

from tests.support.hangs import wait_for_finding
from tests.support.waiting import wait_for


def pushed(notebook, cell):
    """The sections as a view would have them now."""
    notebook.receive()
    sections = {}
    for update in notebook.updates.get(model_of(cell), []):
        sections = update["sections"] if update["reset"] else sections | update["sections"]
    return sections


def model_of(cell):
    views = [out.get("data", {}).get("application/vnd.jupyter.widget-view+json") for out in cell.outputs]
    return next(filter(None, views))["model_id"]


def test_the_widget_follows_the_monitor_through_a_hang_an_abort_and_on(ranks):
    shown, monitor = ranks.run("%flight"), ranks.monitor()

    def agreed(level):
        def agrees():
            sections, state = pushed(ranks, shown), monitor.status()
            overview = sections.get("overview") or {}
            is_alike = all(overview.get(key) == state[key] for key in ("headline", "epoch", "abort_report"))
            return is_alike and state["headline"]["level"] == level and sections

        return wait_for(agrees, f"the widget and the monitor to agree on {level}")

    before = agreed("healthy")["overview"]["epoch"]
    cell = ranks.begin(
        "%%ranks\nx = torch.ones(3, device=device)\nif rank != 1: dist.all_reduce(x); x.sum().item()"
    )
    wait_for_finding(monitor, "missing", proven=True)
    (finding,) = agreed("fault")["diagnosis"]["findings"]
    assert (finding["kind"], finding["culprits"]) == ("missing", [1])

    monitor.abort()
    assert cell.wait().error_name == "Aborted"
    ranks.run("%flight dismiss")
    ranks.run("%%ranks\ndist.all_reduce(x.fill_(1)); assert x.sum() == 9")
    after = agreed("healthy")
    assert (after["overview"]["epoch"], after["diagnosis"]["findings"]) == (before + 1, [])
    assert "Rank 1 never called all_reduce" in after["overview"]["last_fault"]["summary"]
