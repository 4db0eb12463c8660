"""What the manual names exists. test_manual_snippets.py runs its Python."""

import ast
import dataclasses
import inspect
import json
import re
import shlex
from importlib import import_module
from pkgutil import resolve_name

import pytest
import typer
import yaml
from pydantic import BaseModel

from rollout import CallFormat
from sglang_bridge.adaptive_steps import adaptive_config
from specroll import Config, load_config
from specroll.cli import app
from specroll.config.settings import config_for
from specroll.slime.settings import KEY, SlimeSettings, parse_settings
from tests.support import task
from tests.support.episodes import PROMPTS
from tests.support.manual import BLOCKS, PAGES, ROOT, inline_code, prose, table_rows
from tests.support.runs import metric_keys

PACKAGES = ("specroll", "specroll.slime", "rollout", "weight_sync", "draft")
OURS = {*PACKAGES, "sglang_bridge", "specroll_core"}
CLI = typer.main.get_command(app)


def blocks(language):
    found = [block for block in BLOCKS if block.language == language]
    return pytest.mark.parametrize("block", found, ids=str)


def test_every_block_is_in_a_language_that_a_test_reads():
    assert {block.language for block in BLOCKS} <= {"python", "sh", "yaml", "json", ""}
    fences = sum(page.read_text().count("```") for page in PAGES)
    assert fences == 2 * len(BLOCKS)


@blocks("yaml")
def test_a_yaml_block_is_a_config(block, tmp_path):
    if KEY in yaml.safe_load(block.text):
        assert parse_settings(yaml.safe_load(block.text)[KEY]).model_fields_set
        return
    (file := tmp_path / "config.yaml").write_text(block.text)
    assert load_config(file, ["model=any"]) != Config(model="any")


@blocks("json")
def test_a_json_block_is_prompts_or_the_adaptive_config(block):
    for value in map(json.loads, block.text.splitlines()):
        assert value.keys() == {"prompt", "label"} or value == adaptive_config(3)


def command_of(words):
    """The command that the words after `specroll` name, and its own words."""
    command = CLI
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        command, words = command.commands[words[0]], words[1:]
    return command, words


def parse(words):
    """Returns the command and its arguments, or raises the CLI's usage error. Nothing runs."""
    command, words = command_of(words)
    try:
        return command, command.make_context("specroll", words).params
    except typer.Exit:  # after --help or --version
        return command, {}


def test_every_command_line_parses():
    scripts = [block.text.replace("\\\n", " ") for block in BLOCKS if block.language in ("sh", "")]
    lines = re.findall(r"(?m)^[^#\n]*?(?<!\S)specroll (.*)", "".join(scripts))
    assert len(lines) > 10
    for line in lines:
        _, given = parse(shlex.split(line, comments=True))
        config_for("any", given.get("overrides") or ())
        for file in re.findall(r"(?<!\S)configs/\S+", line):
            assert (ROOT / file).is_file()


def test_the_table_of_commands_has_each_command_and_only_real_options():
    shown = set()
    for row in table_rows("configuration.md", "Command"):
        synopsis = re.sub(r"\.\.\.|[][]", "", inline_code(row[0])[0])
        synopsis = re.sub(r"\bN\b", "1", synopsis).replace(" \\| --", " --")
        for choice in (r"\1", r"\2"):  # of `init | train`
            words = re.sub(r"(\w+) \\\| (\w+)", choice, synopsis).split()[1:]
            shown.add(parse(words)[0])
    commands = {*CLI.commands.values(), *CLI.commands["draft"].commands.values()}
    assert [c.name for c in commands - shown if not hasattr(c, "commands")] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_and_options_in_the_text_exist(page):
    for code in inline_code(prose(page.name)):
        if code.startswith("specroll "):
            command, words = command_of(code.partition(" -- ")[0].split()[1:])
            if command is not CLI.commands["draft"]:
                options = {"--help", *(flag for one in command.params for flag in one.opts)}
                assert set(re.findall(r"--[a-z][\w-]*", " ".join(words))) <= options, code


def defaults(model, prefix=""):
    """Each setting's default, by its dotted key."""
    found = {}
    for name, field in model.model_fields.items():
        if isinstance(field.default, BaseModel):
            found |= defaults(type(field.default), f"{prefix}{name}.")
        else:
            found[prefix + name] = field.get_default(call_default_factory=True)
    return found


def keys_in(page, *headings):
    return [key for row in table_rows(page, *headings) for key in inline_code(row[0])]


def test_the_tables_of_settings_have_every_setting_and_no_other():
    assert set(keys_in("configuration.md", "Key")) == defaults(Config).keys() - {"revision"}


def test_the_tables_of_settings_have_the_true_defaults():
    for keys, default, _ in table_rows("configuration.md", "Key"):
        overrides = [f"{key}={default.strip('`')}" for key in inline_code(keys) if default]
        given = config_for("any", overrides)
        assert given.model_dump() == Config(model="any").model_dump(), keys


def test_the_settings_for_slime_and_for_a_call_format_exist():
    known = defaults(SlimeSettings).keys()
    sections = {f"{key.partition('.')[0]}.*" for key in known}
    assert set(keys_in("slime.md", "Key")) - known - sections == set()
    assert set(keys_in("tool-calls.md", "Key")) == CallFormat.model_fields.keys()


def strings_in(files):
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    return {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}


def test_every_metric_is_logged(engine, join):
    """A key that only slime or a fault brings must at least be in the code that would log it."""
    with join(engine, reward=lambda e: {"reward": task.reward(e), "own": 1}) as session:
        session.evaluate(PROMPTS[:1], samples_per_prompt=1)
        session.rollout(PROMPTS[:1])
        logged = {*session.sync(), *metric_keys(1)}  # test_cli.py finds the latter in a whole run
    sources = {*ROOT.glob("specroll/**/*.py"), *ROOT.glob("rollout/*.py")}
    readers = {*ROOT.glob("specroll/**/report/*.py"), *ROOT.glob("specroll/**/wandb_workspace.py")}
    known = "\n".join(logged | strings_in(sources - readers))
    keys = keys_in("monitoring.md", "Key") + keys_in("slime.md", "Metric")
    patterns = {key: re.sub(r"\b[A-Z]+\b", r"\\S+", key) for key in keys}
    assert [key for key in keys if not re.search(f"(?m)^{patterns[key]}$", known)] == []


@pytest.mark.parametrize("package", PACKAGES)
def test_the_api_reference_has_every_public_name(package):
    page = (ROOT / "docs" / "api.md").read_text()
    names = import_module(package).__all__
    assert [name for name in names if not re.search(rf"`[\w.]*\b{name}\b", page)] == []


def names_in(value):
    """Those of a function's parameters and of its result's fields, or those in a class."""
    if inspect.isfunction(value):
        names = set(inspect.signature(value).parameters)
        result = value.__annotations__.get("return")
        if dataclasses.is_dataclass(result):
            names |= {*vars(result), *inspect.get_annotations(result)}
        return names
    if not inspect.isclass(value) or value.__module__.partition(".")[0] not in OURS:
        return set()
    names = set(re.findall(r"self\.(\w+)", inspect.getsource(value)))
    for base in value.__mro__:
        if base.__module__.partition(".")[0] in OURS:
            names |= {*vars(base), *inspect.get_annotations(base)}
            for member in vars(base).values():
                names |= names_in(inspect.unwrap(member))
    return names


def test_every_name_in_the_api_reference_exists():
    modules = map(import_module, PACKAGES)
    public = {name: getattr(module, name) for module in modules for name in module.__all__}
    codes = (code.removeprefix("await ") for code in inline_code(prose("api.md")))
    paths = [found[0] for code in codes if (found := re.match(r"\w+(\.\w+)*", code))]
    for path in paths:
        if path.startswith(("specroll.", "sglang_bridge.")):
            while not inspect.ismodule(module := resolve_name(path)):
                path = path.rpartition(".")[0]
            public = vars(module) | public
    known = {"with", "GPTModel", *public}.union(*map(names_in, public.values()))
    missing = [path for path in paths if "." not in path and path not in known]
    for owner, _, member in (path.partition(".") for path in paths):
        if member and owner[0].isupper() and member not in names_in(public[owner]):
            missing.append(f"{owner}.{member}")
    assert missing == []


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\(([^):]+)\)", page.read_text())
    ]
    assert len(links) > len(PAGES)
    for page, link in links:
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), (page.name, link)
        assert not anchor or anchor in anchors(target), (page.name, link)
