"""How many real cases nbflight and torchfrtrace get right.

    python -m benchmarks.accuracy FOLDER

FOLDER holds one folder of PyTorch dumps for each case, with an expected.json. nbflight must give the right
status, kind and culprits. torchfrtrace has no kinds, so it only has to blame the right ranks, or none.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.dumps import expected_of, is_right


def run(*command):
    return subprocess.run(
        [sys.executable, "-m", *map(str, command)], capture_output=True, text=True, check=False
    )


def ranks_blamed_by_torchfrtrace(case):
    """None if it crashed. It gets a folder with the dumps alone, since other files confuse it."""
    with tempfile.TemporaryDirectory() as folder:
        for dump in case.glob("*[0-9]*"):
            Path(folder, dump.stem).symlink_to(dump.resolve())
        ended = run("torch.distributed.flight_recorder.fr_trace", folder, "--allow-incomplete-ranks")
    blamed = re.findall(r"missing ranks: \{([\d, ]*)\}|Culprit rank (\d+)", ended.stderr)
    ranks = {int(rank) for match in blamed for rank in re.findall(r"\d+", " ".join(match))}
    return None if ended.returncode else sorted(ranks)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    cases = sorted(path.parent for path in parser.parse_args().folder.glob("*/expected.json"))
    ours = theirs = 0
    print(f"{'case':40}{'nbflight':10}torchfrtrace")
    for case in cases:
        expected, blamed = expected_of(case), ranks_blamed_by_torchfrtrace(case)
        we_are = is_right(json.loads(run("nbflight", "analyze", case, "--json").stdout), expected)
        they_are = blamed in expected["culprits_any_of"]
        ours, theirs = ours + we_are, theirs + they_are
        outcome = "right" if they_are else "crashed" if blamed is None else f"blamed {blamed or 'nobody'}"
        print(f"{case.name:40}{'right' if we_are else 'wrong':10}{outcome}", flush=True)
    print(f"nbflight: {ours} of {len(cases)}. torchfrtrace: {theirs} of {len(cases)}.")


if __name__ == "__main__":
    main()
