"""A judge, an edit and a model family, each added by one file. test_many.py adds a recipe."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from torch.testing import assert_close

import unmix

MINE = """
import unmix

class First(unmix.Judge):
    name = "first"

    def __call__(self, questions):
        return [unmix.Verdict(1) for _ in questions]

flip = unmix.Apply("resid_post.2", lambda h: -h)
"""


@pytest.fixture
def mine(tmp_path):
    (file := tmp_path / "mine.py").write_text(MINE)
    return file


def test_a_judge_from_a_file(command, folder, pairs_file, mine):
    asking = "eval", folder, "--pairs", pairs_file, "--questions", 20, "--json", "--judge"
    found = json.loads(command(*asking, f"{mine}:First"))
    assert found["judge"] == "first" and found["scores"]["sort_random"]["value"] == 0.5
    assert "local, overlap" in command(*asking, f"{mine}:flip", status=2)


def test_an_edit_from_a_file(command, model_folder, mine):
    writing = "generate", model_folder, "one", "--temperature", 0, "--no-chat", "--json", "--edit"
    (found,) = json.loads(command(*writing, f"{mine}:flip"))["samples"]
    with (model := unmix.Model.load(model_folder)).edit(unmix.Apply("resid_post.2", lambda h: -h)):
        assert found["edited"] == model.generate("one") != found["unedited"]
    assert "must be an edit" in command(*writing, f"{mine}:First", status=2)


def test_a_family_from_one_row(monkeypatch):
    with pytest.raises(unmix.UnmixError, match="no site"):
        tiny.model("olmo", **tiny.CONFIGS["gpt_neox"]).site("mlp_out.1")
    row = unmix.Family("layers", "norm", "self_attn", "mlp", "self_attn.o_proj", "mlp.down_proj")
    monkeypatch.setitem(unmix.FAMILIES, "olmo", row)
    model = tiny.model("olmo", **tiny.CONFIGS["gpt_neox"])
    *parts, whole = model.capture(
        "a text", ["resid_pre.1", "attn_out.1", "mlp_out.1", "resid_post.1"]
    )
    assert_close(sum(parts), whole)
    assert not model.can_branch(8)  # nobody has said that its attention follows any mask


def test_a_new_file_among_the_recipes_is_a_recipe(tmp_path):
    package = shutil.copytree(Path(unmix.__file__).parent, tmp_path / "unmix")
    new = "from .topk import TopK\nclass New(TopK):\n    name = 'new'\n"
    (package / "training/recipes/new.py").write_text(new)
    asking = "from unmix.training.recipes import RECIPES; print(RECIPES['new'].__name__)"
    assert subprocess.check_output([sys.executable, "-c", asking], cwd=tmp_path).strip() == b"New"
