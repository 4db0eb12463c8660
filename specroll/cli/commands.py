"""The `specroll` command and its options.

Each command imports what it needs only when it runs, which keeps `--help` quick.
"""

import time
from pathlib import Path
from typing import Annotated

import typer

from specroll.cli import draft as draft_commands
from specroll.cli import slime as slime_commands
from specroll.cli.errors import reporting_errors
from specroll.cli.options import (
    ConfigFile,
    PlainCommand,
    RunFolder,
    draft_option,
    model_option,
    set_option,
)
from specroll.console import stage

QUICKSTART = Path(__file__).parents[1] / "quickstart" / "config.yaml"

# Plain help, because rich would take the brackets of FILE@[a:b] for markup.
app = typer.Typer(
    rich_markup_mode=None,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(draft_commands.app, name="draft", short_help=draft_commands.SUMMARY)
app.command(cls=PlainCommand)(draft_commands.check)
app.command(cls=PlainCommand)(slime_commands.slime_run)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print("specroll", version("specroll"))
        raise typer.Exit


@app.callback()
def _describe(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, help="Print the version and exit."),
    ] = False,
) -> None:
    """Run speculative RL rollouts on SGLang, with a verified EAGLE3 draft."""


@app.command(cls=PlainCommand)
def train(
    config: ConfigFile = None,
    out: RunFolder = None,
    overrides: Annotated[list[str] | None, set_option("steps=3")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Resume the run in --out, if there is one.")
    ] = False,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Check the config and the task, print the config and stop."),
    ] = False,
) -> None:
    """Run GRPO with speculative rollouts and online draft training.

    In the settings model and draft.path, give a folder or a hub name; name@revision also works.
    """
    with reporting_errors(), stage("Training"):
        from specroll.cli.train import resumed_config, run_training
        from specroll.config.settings import load_config

        if resume:
            settings = resumed_config(out, config, QUICKSTART, overrides or ())
        else:
            settings = load_config(config or QUICKSTART, overrides or ())
        run_training(settings, out, resume=resume, dry_run=dry_run)


@app.command(cls=PlainCommand)
def bench(
    config: ConfigFile = None,
    out: RunFolder = None,
    overrides: Annotated[list[str] | None, set_option("draft.path=my-draft")] = None,
    batch_sizes: Annotated[
        list[int] | None,
        typer.Option(
            "--batch",
            min=1,
            metavar="N",
            help="Measure with this many episodes at once. You can repeat this option. "
            "The default is 1, 4, 16 and 64.",
        ),
    ] = None,
    rounds: Annotated[
        int,
        typer.Option(
            min=0, metavar="N", help="Time this many rollouts for each arm and batch size."
        ),
    ] = 3,
    iterations: Annotated[
        int,
        typer.Option(
            min=0, metavar="N", help="Time this many whole iterations, training included."
        ),
    ] = 3,
) -> None:
    """Measure the speed-up of speculation on your task and hardware.

    This compares three arms: no speculation, a frozen draft and a draft that is trained online. In
    the settings model and draft.path, give a folder or a hub name; name@revision also works.
    """
    with reporting_errors(), stage("Benchmarking"):
        from specroll.bench.results import show
        from specroll.bench.run import Plan, measure
        from specroll.config.settings import load_config
        from specroll.errors import ConfigError

        if not (rounds or iterations):
            raise ConfigError("There is nothing to measure. Raise --rounds or --iterations.")
        sizes = sorted(set(batch_sizes or (1, 4, 16, 64)))
        plan = Plan(sizes if rounds else [], rounds, iterations)
        folder = out or Path(time.strftime("runs/bench-%Y%m%d-%H%M%S"))
        settings = load_config(config or QUICKSTART, overrides or ())
        settings.require_exact_sampling()
        show(measure(settings, plan, folder))


@app.command(cls=PlainCommand)
def serve(
    model: Annotated[str, model_option("Serve this model.")],
    port: Annotated[
        int,
        typer.Option(
            min=0,
            max=65535,
            metavar="N",
            help="Listen on this port of 127.0.0.1. Port 0 picks a free one.",
        ),
    ],
    draft: Annotated[str | None, draft_option("Speculate with this EAGLE3 draft.")] = None,
    reproducible: Annotated[
        bool,
        typer.Option("--reproducible", help="Have a request's seed decide its tokens."),
    ] = False,
    overrides: Annotated[list[str] | None, set_option("draft.lookup=false")] = None,
    sglang_flags: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[-- SGLANG_FLAGS]", help="Everything after -- is passed to SGLang."
        ),
    ] = None,
) -> None:
    """Start one SGLang engine and print `ready URL`.

    The engine uses a GPU if there is one, and runs until Ctrl-C or SIGTERM.
    """
    with reporting_errors():
        from specroll.cli.serve import serve_engine

        settings = [*(overrides or []), *["engine.reproducible=true"] * reproducible]
        serve_engine(model, draft, port, settings, tuple(sglang_flags or ()))


@app.command(cls=PlainCommand)
def push(
    urls: Annotated[
        list[str],
        typer.Argument(metavar="URL...", help="Push to these engines. Do not give a router."),
    ],
    model: Annotated[str | None, model_option("Push this target model.")] = None,
    draft: Annotated[str | None, draft_option("Push this EAGLE3 draft.")] = None,
) -> None:
    """Load a model or a draft into running engines and verify it.

    Give --model, --draft or both. The exit status is 1 if any engine is wrong or has failed.
    """
    with reporting_errors(), stage("Pushing"):
        from specroll.cli.push import push_checkpoints

        if not push_checkpoints(urls, model, draft):
            raise typer.Exit(1)


@app.command(cls=PlainCommand)
def rollout(
    model: Annotated[
        str, model_option("Use the tokenizer of this model, which the engines serve.")
    ],
    prompts: Annotated[
        str,
        typer.Option(
            metavar="FILE",
            help="Read prompts from this JSONL, JSON or parquet file. FILE@[a:b] selects a slice.",
        ),
    ],
    urls: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[URL...]",
            help="Sample from these engines or routers. Only --dry-run needs none.",
        ),
    ] = None,
    tools: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.py",
            help="Use this file's public functions as tools. One named `reward` scores episodes.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE.jsonl", help="Write one line per episode to this new file."),
    ] = None,
    overrides: Annotated[list[str] | None, set_option("rollout.tool_choice=required")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the prompts as they were read, and stop.")
    ] = False,
) -> None:
    """Run episodes on running engines, without training.

    The exit status is 1 if any episode failed.
    """
    with reporting_errors(), stage("Rolling out"):
        from specroll.cli.rollout import roll_out
        from specroll.config.settings import config_for

        config = config_for(model, overrides or ())
        if not roll_out(config, urls or (), prompts, tools, out, dry_run):
            raise typer.Exit(1)


@app.command(cls=PlainCommand)
def doctor(
    urls: Annotated[
        list[str],
        typer.Argument(metavar="URL...", help="Check these engines, or those behind a router."),
    ],
    model: Annotated[
        str | None, model_option("Compare the engines with this target model.")
    ] = None,
    draft: Annotated[
        str | None, draft_option("Compare the engines with this EAGLE3 draft.")
    ] = None,
    repair: Annotated[
        bool, typer.Option("--repair", help="Push --model and --draft to the engines that differ.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Diagnose running engines.

    The exit status is 1 if a problem was found and not repaired.
    """
    with reporting_errors(), stage("Checking the engines"):
        from specroll.cli.doctor import run_doctor

        if not run_doctor(urls, model, draft, repair=repair, as_json=as_json):
            raise typer.Exit(1)


@app.command(cls=PlainCommand)
def report(
    run: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="Read the run in this folder.")],
) -> None:
    """Write an HTML report of a run.

    RUN_DIR/report.html holds the plots, the alarms and some episodes in one file. For a slime run,
    give its --save folder or specroll.out, and all its resumes are joined.
    """
    with reporting_errors(), stage("Writing the report"):
        from specroll.monitor.report.page import write_report

        print(write_report(run))


@app.command(cls=PlainCommand)
def workspace(
    project: Annotated[
        str, typer.Argument(metavar="ENTITY/PROJECT", help="Save the view to this wandb project.")
    ],
) -> None:
    """Save a view of specroll's metrics to a wandb project."""
    with reporting_errors():
        from specroll.monitor.wandb_workspace import save_workspace

        print(save_workspace(project))


def main() -> None:
    app()
