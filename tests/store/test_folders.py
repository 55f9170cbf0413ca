"""One command at a time, whole results or none, and never over another's file."""

import os
from pathlib import Path

import pytest

from trl_zvp import InputError
from trl_zvp.store.folders import drafting, owning


def names(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def test_the_lock_holds_and_leaves_nothing_behind(tmp_path):
    with owning(tmp_path / "new"), pytest.raises(InputError, match="Another command"), owning(tmp_path / "new"):
        pass
    assert list(tmp_path.iterdir()) == []


def test_a_file_is_replaced_only_where_the_command_has_been(tmp_path):
    (tmp_path / "recipe.yaml").write_text("mine")
    with owning(tmp_path, ["*.json"], mark="tuning.json"):
        pass
    with pytest.raises(InputError, match=r"already holds recipe\.yaml"), owning(tmp_path, ["*.yaml"], "tuning.json"):
        pass
    (tmp_path / "tuning.json").touch()
    with owning(tmp_path, ["*.yaml"], mark="tuning.json"):
        pass
    assert names(tmp_path) == ["recipe.yaml", "tuning.json"]


def test_a_draft_that_fails_changes_nothing(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(OSError, match="the disk is full"), drafting(tmp_path) as draft:
        (draft / "a").write_text("new")
        raise RuntimeError("Error while serializing: No space left on device")
    assert (names(tmp_path), (tmp_path / "a").read_text()) == (["a"], "old")


def test_a_move_that_was_cut_short_is_no_model_and_is_finished_by_the_next_command(tmp_path, monkeypatch):
    files, replace = ["adapter_model.safetensors", "config.json", "more/tokenizer.json"], Path.replace

    def move_one(path, target):
        replace(path, target)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt), drafting(tmp_path) as draft:
        (draft / "more").mkdir()
        for name in files:
            (draft / name).touch(0o600)
        patch.setattr(Path, "replace", move_one)
    assert not (tmp_path / "config.json").exists()
    with owning(tmp_path):
        pass
    assert names(tmp_path) == files
    (tmp_path / "plain").touch()
    assert {os.stat(tmp_path / name).st_mode for name in files} == {os.stat(tmp_path / "plain").st_mode}
