"""What the ``nbflight`` command tells someone who is new to it."""

import shutil

import pytest

from nbflight.cli import main
from tests.support.kernel import REPOSITORY


def test_alone_it_lists_its_commands(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "open the tour" in capsys.readouterr().err


def test_export_says_which_recording_of_a_folder_it_took(tmp_path, capsys):
    folder = shutil.copytree(REPOSITORY / "notebooks" / "dumps", tmp_path / "dumps")
    assert main(["export", str(folder), "--format", "nbflight", "-o", str(tmp_path / "one.nbflight")]) == 0
    assert "Name another" in capsys.readouterr().err
