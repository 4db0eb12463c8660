"""The `specroll` command and its options.

Each command imports what it needs only when it runs, which keeps `--help` quick.
"""

import os
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

import typer

from specroll.cli import draft as draft_commands
from specroll.cli import slime as slime_commands
from specroll.cli.errors import reporting_errors
from specroll.cli.help import FOLDER_OR_HUB_NAME, PlainCommand
from specroll.console import note, stage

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
    config: Annotated[
        Path | None,
        typer.Argument(
            metavar="[CONFIG]",
            help="Read the settings from this YAML file. Without one, the quickstart runs.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Write the run to this folder. The default is a new folder in runs/.",
        ),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Override a setting, such as steps=3. You can repeat this option.",
        ),
    ] = None,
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
        from specroll.cli.resume import resumed_config
        from specroll.config.settings import load_config
        from specroll.storage.run_dir import check_unused
        from specroll.task import Task, unlabelled

        if resume:
            settings = resumed_config(out, config, QUICKSTART, overrides or ())
        else:
            settings = load_config(config or QUICKSTART, overrides or ())
        settings.require_exact_sampling()
        task = Task.load(settings)
        if out and not resume:
            check_unused(out)
        if dry_run:
            task.check(settings)
            print(settings.to_yaml(), end="")
            return
        if problem := unlabelled(task.prompts):
            note(f"Warning: {problem}")

        from specroll import grpo
        from specroll.console import silence_transformers

        silence_transformers()
        grpo.train(settings, task, out, resume=resume)


@app.command(cls=PlainCommand)
def bench(
    config: Annotated[
        Path | None,
        typer.Argument(
            metavar="[CONFIG]",
            help="Read the settings from this YAML file. The default is the quickstart's.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Write results and logs to this folder. The default is a new folder in runs/.",
        ),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Override a setting, such as draft.path=my-draft. You can repeat this option.",
        ),
    ] = None,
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
            min=1, metavar="N", help="Time this many rollouts for each arm and batch size."
        ),
    ] = 3,
    iterations: Annotated[
        int,
        typer.Option(
            min=1, metavar="N", help="Time this many whole iterations, training included."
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

        plan = Plan(sorted(set(batch_sizes or (1, 4, 16, 64))), rounds, iterations)
        folder = out or Path(time.strftime("runs/bench-%Y%m%d-%H%M%S"))
        settings = load_config(config or QUICKSTART, overrides or ())
        settings.require_exact_sampling()
        show(measure(settings, plan, folder))


@app.command(cls=PlainCommand)
def serve(
    model: Annotated[
        str, typer.Option(metavar="MODEL", help=f"Serve this model. {FOLDER_OR_HUB_NAME}")
    ],
    port: Annotated[
        int,
        typer.Option(
            min=0,
            max=65535,
            metavar="N",
            help="Listen on this port of 127.0.0.1. Port 0 picks a free one.",
        ),
    ],
    draft: Annotated[
        str | None,
        typer.Option(
            metavar="DRAFT", help=f"Speculate with this EAGLE3 draft. {FOLDER_OR_HUB_NAME}"
        ),
    ] = None,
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
        from sglang_bridge.launch import spec as specs
        from sglang_bridge.launch.process import EngineProcess
        from sglang_bridge.lossy_flags import lossy_flag, lossy_variable
        from specroll import ConfigError
        from specroll.hub import DRAFT_FILES, local_folder

        flags = tuple(sglang_flags or ())
        if flag := specs.find_flag(flags, specs.LAUNCHER_FLAGS):
            raise ConfigError(f"{flag} is specroll's to set. Remove it from the SGLang flags.")
        if problem := lossy_flag(flags) or lossy_variable(os.environ):
            raise ConfigError(f"{problem}.")
        spec = specs.EngineSpec(
            model=local_folder(model),
            draft=local_folder(draft, DRAFT_FILES) if draft else None,
            device=specs.default_device(),
            tensor_parallel=specs.tensor_parallel_in(flags),
            extra_flags=flags,
        )
        if draft:
            from specroll.model_support import require_kind

            require_kind("eagle3", spec.model)
        # An interrupt is the normal way to stop a server, so it is not a failure.
        with suppress(KeyboardInterrupt), closing(EngineProcess(spec, None, port)) as engine:
            print("ready", engine.wait_until_ready(), flush=True)
            while True:
                time.sleep(0.5)
                engine.check_alive()


@app.command("push", cls=PlainCommand)
def push_command(
    urls: Annotated[
        list[str],
        typer.Argument(metavar="URL...", help="Push to these engines. Do not give a router."),
    ],
    model: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help=f"Push this target model. {FOLDER_OR_HUB_NAME}"),
    ] = None,
    draft: Annotated[
        str | None,
        typer.Option(metavar="DRAFT", help=f"Push this EAGLE3 draft. {FOLDER_OR_HUB_NAME}"),
    ] = None,
) -> None:
    """Load a model or a draft into running engines and verify it.

    Give --model, --draft or both. The exit status is 1 if any engine is wrong or has failed.
    """
    with reporting_errors(), stage("Pushing"):
        from specroll.cli.push import push_checkpoints

        if not push_checkpoints(urls, model, draft):
            raise typer.Exit(1)


@app.command("rollout", cls=PlainCommand)
def rollout_command(
    model: Annotated[
        str,
        typer.Option(
            metavar="MODEL",
            help=f"Use the tokenizer of this model, which the engines serve. {FOLDER_OR_HUB_NAME}",
        ),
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
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Override a setting, such as rollout.tool_choice=required. "
            "You can repeat this option.",
        ),
    ] = None,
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


@app.command("doctor", cls=PlainCommand)
def doctor_command(
    urls: Annotated[
        list[str],
        typer.Argument(metavar="URL...", help="Check these engines, or those behind a router."),
    ],
    model: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            help=f"Compare the engines with this target model. {FOLDER_OR_HUB_NAME}",
        ),
    ] = None,
    draft: Annotated[
        str | None,
        typer.Option(
            metavar="DRAFT",
            help=f"Compare the engines with this EAGLE3 draft. {FOLDER_OR_HUB_NAME}",
        ),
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
        from specroll import ConfigError
        from specroll.monitor.wandb_workspace import workspace as view

        entity, _, name = project.partition("/")
        if not (entity and name):
            raise ConfigError(f"Write {project} as ENTITY/PROJECT, as in the project's URL.")
        try:
            print(view(entity, name).save().url)
        except ImportError:
            raise ConfigError("This needs `pip install wandb-workspaces`.") from None
        except Exception as error:  # the client passes on its HTTP library's errors too
            raise OSError(f"wandb did not save the view ({error}). Check `wandb login`.") from None


def main() -> None:
    app()
