"""`name@revision`, against the real hub client and a cache that holds two commits of each repo."""

import pickle
import shutil
from pathlib import Path

import pytest
import yaml
from huggingface_hub import constants
from typer.testing import CliRunner

from rollout import RolloutManager, TaskError
from specroll import Config, ConfigError, Session, load_config
from specroll.cli import QUICKSTART, app
from specroll.config.settings import config_for
from specroll.hub import local_folder
from specroll.storage.revisions import resolve_revisions
from specroll_core.model_names import is_commit, split_revision
from tests.support import task
from tests.support.runs import write_config

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def move_main(qwen3, tmp_path, monkeypatch):
    """`main` starts at the old commit, and the tag `v1` stays there."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repos = {tmp_path / "hub" / f"models--org--{kind}": kind for kind in ("model", "draft")}
    for repo, kind in repos.items():
        for commit in (OLD, NEW):
            shutil.copytree(getattr(qwen3, kind), repo / "snapshots" / commit)
        (repo / "refs").mkdir()
        (repo / "refs" / "v1").write_text(OLD)

    def move(commit):
        local_folder.cache_clear()
        for repo in repos:
            (repo / "refs" / "main").write_text(commit)

    move(OLD)
    yield move
    local_folder.cache_clear()


def test_a_revision_is_a_commit_a_tag_or_a_branch(move_main):
    move_main(NEW)
    names = ["org/model", "org/model@main", "org/model@v1", f"org/model@{OLD}"]
    assert [local_folder(name).name for name in names] == [NEW, NEW, OLD, OLD]
    for absent in ("org/model@v2", f"org/model@{'c' * 40}"):
        with pytest.raises(ConfigError, match=f"{absent} is neither .* the revision"):
            local_folder(absent)


def test_a_folder_may_have_an_at_sign_in_its_name(qwen3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(qwen3.model, tmp_path / "runs" / "best@step2")
    assert split_revision("runs/best@step2") == ("runs/best@step2", None)
    assert resolve_revisions(config_for("runs/best@step2", []), None) == (str(folder), None)
    assert split_revision("org/model@refs/pr/3") == ("org/model", "refs/pr/3")


def test_commands_and_the_rollout_manager_take_a_revision(move_main, tmp_path):
    model, draft = "org/model@v1", f"org/draft@{NEW}"
    for arguments in (
        ["check", "--model", model, "--draft", draft],
        ["draft", "convert", draft, "--model", model, "--out", str(tmp_path / "converted")],
        ["draft", "init", "--model", model, "--out", str(tmp_path / "new")],
    ):
        result = CliRunner().invoke(app, arguments)
        assert result.exit_code == 0, result.output
    RolloutManager(model)
    with pytest.raises(TaskError, match="Cannot load the tokenizer of org/model@v2"):
        RolloutManager("org/model@v2")


def test_a_config_keeps_the_revision_beside_the_name():
    config = Config(model="org/model@v1")
    assert (config.model, config.revision, config.model_name) == ("org/model", "v1", "org/model@v1")
    for copy in (
        Config.model_validate(yaml.safe_load(config.to_yaml())),
        pickle.loads(pickle.dumps(config)),
        config.model_copy(update={"steps": 1}),
    ):
        assert copy.model_name == "org/model@v1"
    assert config.model_copy(update={"model": "org/other"}).revision is None
    assert config != Config(model="org/model@v2")
    assert load_config(QUICKSTART, ["model=org/other"]).revision is None


def test_the_shipped_small_configs_are_pinned():
    for file in (QUICKSTART, Path(__file__).parents[2] / "configs" / "word-problems.yaml"):
        assert is_commit(load_config(file).revision)


@pytest.mark.essential
def test_a_resumed_run_gets_the_commits_that_it_began_with(move_main, engine, tmp_path):
    file, out = write_config(tmp_path, engine.tiny), tmp_path / "run"

    def recorded_after(model):
        config = load_config(
            file, [f"model={model}", "draft.path=org/draft", "wandb.mode=disabled"]
        )
        parts = {"policy": engine.tiny.load(), "reward": task.reward, "tools": [task.add]}
        with Session(config, **parts, engines=[engine.url], out=out, resume=True) as session:
            assert session.config == load_config(out / "config.yaml")
        return session.config.model_name, session.config.draft.path

    assert recorded_after("org/model") == (f"org/model@{OLD}", f"org/draft@{OLD}")
    move_main(NEW)
    for model in ("org/model", "org/model@main", f"org/model@{OLD}"):
        assert recorded_after(model) == (f"org/model@{OLD}", f"org/draft@{OLD}")
    with pytest.raises(ConfigError, match=f"began with org/model@{OLD}, so it cannot go on"):
        recorded_after(f"org/model@{NEW}")
    assert resolve_revisions(config_for("org/model", []), None)[0] == f"org/model@{NEW}"
