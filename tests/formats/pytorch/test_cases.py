"""The real dumps whose causes are known."""

import json
import pickle
import shutil

import pytest

import nbflight
from nbflight.cli import main
from nbflight.formats import nbflight_file
from tests.diagnosis.scene import verdict
from tests.formats.pytorch.dumps import VERSIONS, as_version, save
from tests.support.dumps import case_named, each_case, expected_of, is_right, needs_dumps

pytestmark = needs_dumps


@each_case
def test_analyze_is_right(case, capsys, tmp_path):
    expected = expected_of(case)
    assert main(["analyze", str(case), "--json"]) == (expected["status"] == "fault")
    report = json.loads(capsys.readouterr().out)
    assert is_right(report, expected), report

    nbflight_file.write(nbflight.load(case), tmp_path / "copy.nbflight")
    main(["analyze", str(tmp_path / "copy.nbflight"), "--json"])
    assert json.loads(capsys.readouterr().out) == report


@pytest.mark.parametrize("version", VERSIONS[:4])
@pytest.mark.parametrize(
    "name", ["nccl-healthy_pipeline-4", "nccl-swapped_groups-4", "nccl-wrong_shape-4", "nccl-stage_stops-4"]
)
def test_older_formats_give_the_same_verdict(name, version, tmp_path):
    case = case_named(name)
    dumps = {rank: pickle.loads((case / f"nccl_trace_rank_{rank}").read_bytes()) for rank in range(4)}
    save(tmp_path, {rank: as_version(dump, version) for rank, dump in dumps.items()})
    assert is_right(nbflight.load(tmp_path).diagnose().to_dict(), expected_of(case))


@pytest.mark.parametrize(
    ("name", "lost", "expected"),
    [
        ("nccl-chain-4", 2, ("missing", [3])),
        ("nccl-chain-4", 3, ("missing", [3])),
        ("gloo-chain-4", 3, ("missing", [3])),
        ("gloo-chain-4", 0, ("missing", [3])),
        ("gloo-skipped-4", 3, ("missing", [2])),
        ("nccl-busy_stream-4", 0, ("stalled", [1])),
        ("nccl-swapped_groups-4", 3, ("deadlock", [2])),
        ("gloo-swapped_groups-4", 2, ("missing", [2])),
        ("nccl-wrong_dtype-4", 1, ("mismatch", [3])),
        ("nccl-wrong_op-4", 0, ("mismatch", [1])),
    ],
)
def test_a_lost_dump_is_named_and_blamed_only_if_nothing_else_explains_the_hang(
    name, lost, expected, tmp_path
):
    shutil.copytree(case_named(name), tmp_path / "job", ignore=shutil.ignore_patterns(f"*_{lost}"))
    (tmp_path / "job").chmod(0o700)
    diagnosis = nbflight.load(tmp_path / "job").diagnose()
    assert verdict(diagnosis) == [expected]
    assert f"Rank {lost} left no dump." in diagnosis.notes
