import time


def wait_for(condition, what="the condition", timeout=90):
    """Poll until ``condition()`` is truthy, and return that. The limit only ends a test that has failed."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value
