"""Hanging and aborting the ranks of a notebook."""

from tests.support.waiting import wait_for


def wait_for_finding(monitor, kind, **fields):
    """``fields`` tell it from others, such as that a rank is slow to start."""

    def found():
        findings = monitor.status()["diagnosis"]["findings"]
        return [each for each in findings if each == each | fields | {"kind": kind}]

    try:
        return wait_for(found, f"a finding of kind {kind}", 60)[0]
    except AssertionError as error:
        raise AssertionError(f"{error}: {monitor.status() | {'dumps': ...}}") from None


def hang_and_abort(notebook, code, kind="missing"):
    """Returns the cell's error."""
    cell, monitor = notebook.begin(code), notebook.monitor()
    try:
        wait_for_finding(monitor, kind)
    except AssertionError as error:
        raise AssertionError(f"{error}\n{cell.text}\n{cell.error}") from None
    stuck = monitor.abort()["stuck"]
    assert stuck == [], f"{stuck}\n{cell.text}"
    assert cell.wait(60).error_name == "Aborted", f"{cell.text}\n{cell.error}"
    print(cell.text, cell.error)
    return cell.error
