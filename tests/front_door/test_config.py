import re
from contextlib import nullcontext
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from specroll import Config, Prompt, Trajectory, load_config
from specroll.cli import QUICKSTART
from specroll.config.settings import evaluation_settings
from specroll.errors import ConfigError
from specroll.task import Task


def load(tmp_path, text, *overrides):
    (tmp_path / "c.yaml").write_text(text)
    return load_config(tmp_path / "c.yaml", overrides)


def test_the_quickstart_loads_and_survives_being_saved_elsewhere(tmp_path):
    config = load_config(QUICKSTART)
    assert load(tmp_path, config.to_yaml()) == config

    task = Task.load(config)
    (calculator,) = task.tools
    assert (calculator("12 * 3"), calculator("7 / 2")) == ("36", "3.5")
    for prompt in task.prompts:
        a, b = re.findall(r"\d+", prompt.content)
        assert prompt.label in {calculator(f"{a} {symbol} {b}") for symbol in "+-*/"}


@pytest.mark.parametrize(
    ("answer", "status", "reward"),
    [
        ("12 * 3 is 36.", "completed", 1),
        ("36 or 360", "completed", 0),
        ("-36", "completed", 0),
        ("No idea.", "completed", 0),
        ("It is 36", "truncated", 0),
    ],
)
def test_the_quickstart_rewards_the_last_number(answer, status, reward):
    episode = Trajectory(Prompt("?", "36"), [], answer=answer, status=status)
    assert Task.load(load_config(QUICKSTART)).reward(episode) == reward


def test_the_longer_config_builds_on_the_quickstart_and_holds_prompts_out():
    config = load_config(Path(__file__).parents[2] / "configs" / "word-problems.yaml")
    quickstart = load_config(QUICKSTART)
    assert (config.rollout, config.task) == (quickstart.rollout, quickstart.task)
    assert Task.load(config).prompts == Task.load(quickstart).prompts[:192]


def test_the_reasoning_config_has_real_problems_and_rewards_their_answers():
    task = Task.load(load_config(Path(__file__).parents[2] / "configs" / "reasoning.yaml"))
    assert len(task.prompts) == 480
    label = task.prompts[0].label
    for answer, reward in ((f"The answer is {label}.", 1.2), (f"So {label}", 1), (f"{label}1", 0)):
        episode = SimpleNamespace(answer=answer, label=label, status="completed")
        assert task.reward(episode) == reward


@pytest.mark.parametrize(
    ("rows", "reason"),
    [("1 / 0", "did not return a list of rows: ZeroDivision"), ("[{}]", "row 1: no 'prompt'")],
)
def test_a_fault_in_a_function_of_prompts_is_named(tmp_path, rows, reason):
    (tmp_path / "rows.py").write_text(f"def rows(): return {rows}")
    config = load(tmp_path, "model: m\ndata: {prompts: 'rows.py:rows'}")
    with pytest.raises(ValueError, match=reason):
        config.data.read(config.data.prompts)


def test_paths_follow_the_file_and_overrides_the_working_directory(tmp_path, monkeypatch):
    for folder in (tmp_path, tmp_path / "here"):
        (folder / "m").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")
    config = load(tmp_path, "model: m\ndraft:\n", "draft.path=m", "train.learning_rate=1e-5")
    assert (config.model, config.draft.path) == (str(tmp_path / "m"), str(tmp_path / "here" / "m"))
    assert config.train.learning_rate == 1e-5


@pytest.mark.parametrize(
    ("text", "override", "reason"),
    [
        ("model: m", "rollout.temprature=1", "no such setting. Choose from .*temperature"),
        ("model: m", "steps=0", "steps: .*greater than 0"),
        ("model: m", "engine.draft_tokens=8", "top-k 1 verify 4 draft tokens, not 8"),
        ("model: m\nengine: {draft_topk: 2}", "engine.draft_tokens=12", "verify 4 to 11 draft"),
        ("model: m\nengine: {draft_topk: 2}", "engine.rejection_sampling=true", "needs a chain"),
        (
            "model: m\nengine: {reproducible: true}",
            "engine.rejection_sampling=true",
            "depends on",
        ),
        ("model: m", "rollout.answer_schema={type: integer, enum: [a]}", "impossible: no value"),
        ("model: m", "eval.rollout.answer_schema={enum: []}", "impossible: no value"),
        ("model: m", "steps", "KEY=VALUE"),
        ("model: m", "model.size=1", "model is not a section"),
        ("model: m", "rollout.reasoning=required", "needs tool_choice: required"),
        ("model: m", "engine.flags=[--api-key=secret]", "--api-key is specroll's to set"),
        ("model: m", "engine.flags=[--tensor-par, 2]", "--tensor-par is specroll's to set"),
        ("model: m\nsteps: 1\nsteps: 2", "seed=1", "steps is set twice"),
        ("base: c.yaml", "seed=1", "its own `base`"),
        ("base: absent.yaml", "seed=1", "Cannot read the config .*absent.yaml"),
        ("model: [", "seed=1", "not valid YAML"),
        ("", "seed=1", "must hold `key: value`"),
        ("steps: 1", "seed=1", "model: Field required"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, text, override, reason):
    with pytest.raises(ConfigError, match=reason):
        load(tmp_path, text, override)


@pytest.mark.parametrize(
    "setting",
    [
        "engine.flags=[--api-key=hunter2]",
        "engine.flags=[--admin-api-key, hunter2]",
        "engine.flags=[--API_KEY, hunter2]",
        "engine.flags=['--api-key hunter2']",
        "engine.flags=[--ssl-keyfile, k, --ssl-keyfile-pa, hunter2]",
        """engine.flags=[--model-loader-extra-config, '{"password": "hunter2"}']""",
        "engine.flags=[--otlp-traces-endpoint, 'https://me:hunter2@127.0.0.1']",
        "engine.flags=[--otlp-traces-endpoint, 'https://127.0.0.1/?token=hunter2']",
        "engine.ray_address=:hunter2@127.0.0.1:6379",
        "task.tools=['mcp+stdio:server --token hunter2']",
        "task.tools=['mcp+stdio:env SEARCH_API_KEY=hunter2 server']",
    ],
)
def test_a_secret_is_refused_and_not_repeated(tmp_path, setting):
    with pytest.raises(ConfigError, match=r"api-key|secret") as refused:
        load(tmp_path, "model: m", setting)
    assert "hunter2" not in str(refused.value)


def test_what_only_resembles_a_secret_is_taken(tmp_path):
    flags = "[--max-total-tokens, 64, --tokenizer-path, org/tok@main, --ssl-keyfile, key.pem]"
    settings = [f"engine.flags={flags}", "task.reward=secret.py:password", "data.label_key=api_key"]
    assert len(load(tmp_path, "model: m", *settings, "data.prompts=a.py:f@[:9]").engine.flags) == 6


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("wandb.name", "2025-02-30", "2025-02-30"),
        ("wandb.name", "1.10", "1.10"),
        ("wandb.name", "null", None),
        ("data.label_key", "no", "no"),
        ("eval.prompts", "{2024: 1.10}", {"2024": "1.10"}),
        ("eval.prompts", "2024", {"eval": "2024"}),
        ("rollout.preamble", "[{role: user, content: 010}]", ({"role": "user", "content": "010"},)),
        (
            "rollout.answer_schema",
            "{enum: [yes, 1, true, 12:30]}",
            {"enum": ["yes", 1, True, "12:30"]},
        ),
        ("rollout.answer_schema", "{type: string, const: 1.0}", {"type": "string", "const": "1.0"}),
        ("rollout.answer_schema", "{minimum: 1e-3}", {"minimum": 0.001}),
        ("rollout.answer_schema", "{enum: ['1e-3']}", {"enum": ["1e-3"]}),
        (
            "rollout.answer_schema",
            "{properties: {on: {type: [boolean, null], default: no}}, required: [on]}",
            {
                "properties": {"on": {"type": ["boolean", "null"], "default": False}},
                "required": ["on"],
            },
        ),
        ("rollout.answer_schema", "{additionalProperties: no}", {"additionalProperties": False}),
        ("rollout.chat_template_kwargs", "{enable_thinking: no}", {"enable_thinking": False}),
        ("rollout.parallel_calls", "off", False),
        ("steps", "1_000", 1000),
    ],
)
def test_yaml_keeps_text_as_text(tmp_path, key, text, value):
    in_file = "model: m\n" + ":\n  ".join(key.split(".")) + f": {text}"
    config = load(tmp_path, in_file)
    assert attrgetter(key)(config) == value
    assert config == load(tmp_path, "model: m", f"{key}={text}") == load(tmp_path, config.to_yaml())


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("answer_schema", "{enum: [yes, no]}"),
        ("answer_schema.enum", "[yes, no]"),
        ("stop", "[no, 1.10]"),
        ("preamble", "[{role: user, content: [{type: text, text: 010}]}]"),
        ("chat_template_kwargs", "{date: 2025-01-31, enable_thinking: no}"),
    ],
)
def test_an_evaluation_reads_its_settings_as_training_does(tmp_path, key, text):
    training = load(tmp_path, f"model: m\nrollout:\n  {key}: {text}").rollout
    for config in (
        load(tmp_path, f"model: m\neval:\n  rollout.{key}: {text}"),
        load(tmp_path, "model: m", f"eval.rollout.{key}={text}"),
    ):
        assert dict(evaluation_settings(config.rollout, config.eval.rollout)) == dict(training)
    assert (training.answer_schema or {"enum": ["yes", "no"]}) == {"enum": ["yes", "no"]}


@pytest.mark.parametrize("tag", ["int", "float", "bool", "timestamp"])
def test_a_value_that_does_not_fit_its_tag_is_not_repeated(tmp_path, tag):
    with pytest.raises(ConfigError, match=f"no valid {tag}\n.*line 2") as refused:
        load(tmp_path, f"model: m\nsteps: !!{tag} hunter2")
    assert "hunter2" not in str(refused.value)


def test_an_unlabelled_task_loads_from_its_saved_config(tmp_path):
    (tmp_path / "p.jsonl").write_text('{"prompt": "Hi"}')
    (tmp_path / "t.py").write_text("def rank(episodes): return [0] * len(episodes)")
    config = load(tmp_path, "model: m\ndata: {prompts: p.jsonl}\ntask: {group_reward: 't.py:rank'}")
    assert Task.load(load(tmp_path, config.to_yaml())).prompts == [Prompt("Hi")]
    with pytest.raises(ValueError, match="no 'answer'"):
        Task.load(load(tmp_path, config.to_yaml(), "data.label_key=answer"))


THRESHOLD = "--speculative-accept-threshold"


@pytest.mark.parametrize(
    ("flags", "variables", "is_lossy"),
    [
        (f"{THRESHOLD}-single, 0.9", {}, True),
        (f"{THRESHOLD}-acc=0", {}, True),
        (f"{THRESHOLD}-s, 1e-1", {}, True),
        ("--config, sglang.yaml", {}, True),
        ("", {"SGLANG_SIMULATE_ACC_LEN": "1"}, True),
        ("", {"SGLANG_SIMULATE_UNIFORM_EXPERTS": "true"}, True),
        (f"--config, sglang.yaml, {THRESHOLD}-acc, 1, {THRESHOLD}-single=1.0", {}, False),
        ("--speculative-num-steps, 2", {"SGLANG_SIMULATE_ACC_LEN": "-1"}, False),
    ],
)
def test_lossy_engines_start_only_under_warn(tmp_path, monkeypatch, flags, variables, is_lossy):
    monkeypatch.chdir(tmp_path)
    Path("sglang.yaml").write_text("speculative-accept-threshold-acc: 0.5")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    text = f"model: m\nengine:\n  flags: [{flags}]"
    config = load(tmp_path, text)
    with pytest.raises(ConfigError, match="changes what is sampled") if is_lossy else nullcontext():
        config.require_exact_sampling()
    load(tmp_path, text, "monitor.on_alarm=warn").require_exact_sampling()


def test_aliases_cannot_fill_the_memory(tmp_path):
    levels = [f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 9)}]" for n in range(1, 12)]
    for text in ("\n".join(["k0: &k0 x", *levels]), "model: &m [*m]"):
        with pytest.raises(ConfigError, match="with its aliases written out"):
            load(tmp_path, text)


def test_the_manual_lists_exactly_the_settings():
    keys = set()
    for name, value in Config(model="m"):
        section = isinstance(value, BaseModel)
        keys |= {f"{name}.{leaf}" for leaf, _ in value} if section else {name}
    page = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
    assert set(re.findall(r"^\| `([a-z_.]+)` \|", page, re.MULTILINE)) == keys
