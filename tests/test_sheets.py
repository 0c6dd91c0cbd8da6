"""What the one-step studies have stored in format 1 opens in every release."""

import json
import shutil
from pathlib import Path

import pytest

import unmix
from unmix.core import store
from unmix.studies.folder import RunFolder
from unmix.studies.report import SHEETS, load_sheet

STORED = Path(__file__).with_name("format-1-sheets")


@pytest.mark.parametrize("kind", SHEETS)
def test_a_stored_result_opens_whole_and_is_drawn(kind, tmp_path):
    shutil.copy(STORED / "unmix.json", tmp_path)
    stored = json.loads(
        shutil.copy(STORED / f"{kind}.json", tmp_path / "result.json").read_text("utf-8")
    )
    assert {"format": 1, "kind": kind} | store.plain(load_sheet(RunFolder(tmp_path))) == stored
    assert "<svg" in unmix.report(tmp_path).read_text("utf-8")


def test_a_stored_direction_erasure_and_patch_open():
    assert unmix.Direction.load(STORED).write.tolist() == [[3, 4]]
    erase, patch = unmix.Edit.load(STORED).edits
    assert erase.direction.origin == "LEACE" and patch.source.tolist() == [[[1, 2]]]
