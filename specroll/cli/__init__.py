"""The `specroll` command. Each command imports what it needs, which keeps `--help` quick."""

import shlex
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

import typer

from specroll.cli import draft as draft_commands
from specroll.cli.errors import reporting_errors
from specroll.console import stage

QUICKSTART = Path(__file__).parents[1] / "quickstart" / "config.yaml"

# Plain help, because rich would take the brackets of FILE@[a:b] for markup.
app = typer.Typer(
    rich_markup_mode=None,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(draft_commands.app, name="draft")
app.command()(draft_commands.check)


@app.callback()
def _describe() -> None:
    """Speculative RL rollouts on SGLang, with an EAGLE3 draft that is proved to be live."""


@app.command()
def train(
    config: Annotated[
        Path | None,
        typer.Argument(metavar="[CONFIG]", help="A YAML config. Without one, the quickstart runs."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run folder; by default runs/<time>.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, such as steps=3."),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the run in --out, if there is one.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check config and task, print the config and stop.")
    ] = False,
) -> None:
    """Run GRPO with speculative rollouts and a draft that is trained online."""
    with reporting_errors(), stage("Training"):
        from specroll.cli.resume import resumed_config
        from specroll.config import load_config
        from specroll.storage.run_dir import check_unused
        from specroll.task import Task

        if resume:
            settings = resumed_config(out, config, QUICKSTART, overrides or ())
        else:
            settings = load_config(config or QUICKSTART, overrides or ())
        task = Task.load(settings)
        if out and not resume:
            check_unused(out)
        if dry_run:
            print(settings.to_yaml(), end="")
            return

        from specroll import grpo
        from specroll.console import silence_transformers

        silence_transformers()
        grpo.train(settings, task, out, resume=resume)


@app.command()
def bench(
    config: Annotated[
        Path | None,
        typer.Argument(metavar="[CONFIG]", help="As for `train`. Without one, the quickstart's."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For results and logs; by default in runs/.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Such as draft.path=my-draft."),
    ] = None,
    batch_sizes: Annotated[
        list[int] | None,
        typer.Option(
            "--batch",
            min=1,
            metavar="N",
            help="Episodes at once; repeat it. Default: 1, 4, 16, 64.",
        ),
    ] = None,
    rounds: Annotated[
        int, typer.Option(min=1, metavar="N", help="Of each arm, at each batch size.")
    ] = 3,
    iterations: Annotated[
        int, typer.Option(min=1, metavar="N", help="Whole ones, with training.")
    ] = 3,
) -> None:
    """Compare no speculation, a frozen draft and the online draft, on your task and hardware."""
    with reporting_errors(), stage("Benchmarking"):
        from specroll.bench.results import show
        from specroll.bench.run import Plan, measure
        from specroll.config import load_config

        plan = Plan(sorted(set(batch_sizes or (1, 4, 16, 64))), rounds, iterations)
        folder = out or Path(time.strftime("runs/bench-%Y%m%d-%H%M%S"))
        show(measure(load_config(config or QUICKSTART, overrides or ()), plan, folder))


@app.command()
def serve(
    model: Annotated[
        str, typer.Option(metavar="MODEL", help="A checkpoint folder or hub name[@revision].")
    ],
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="On 127.0.0.1; 0 picks one.")
    ],
    draft: Annotated[
        str | None,
        typer.Option(metavar="DRAFT", help="An EAGLE3 draft: folder or hub name[@revision]."),
    ] = None,
    sglang_flags: Annotated[
        list[str] | None, typer.Argument(metavar="[-- SGLANG_FLAGS]", help="Passed to SGLang.")
    ] = None,
) -> None:
    """Run one engine, on a GPU if there is one, and print `ready URL`."""
    with reporting_errors():
        from sglang_bridge.launch import spec as specs
        from sglang_bridge.launch.process import EngineProcess
        from specroll import ConfigError
        from specroll.hub import DRAFT_FILES, local_folder

        flags = tuple(sglang_flags or ())
        if flag := specs.find_flag(flags, specs.LAUNCHER_FLAGS):
            raise ConfigError(f"{flag} is specroll's to set. Remove it from the SGLang flags.")
        spec = specs.EngineSpec(
            model=local_folder(model),
            draft=local_folder(draft, DRAFT_FILES) if draft else None,
            device=specs.default_device(),
            tensor_parallel=specs.tensor_parallel_in(flags),
            extra_flags=flags,
        )
        # An interrupt is the way to stop a server, and no failure.
        with suppress(KeyboardInterrupt), closing(EngineProcess(spec, None, port)) as engine:
            print("ready", engine.wait_until_ready(), flush=True)
            while True:
                time.sleep(0.5)
                engine.check_alive()


@app.command("push")
def push_command(
    urls: Annotated[list[str], typer.Argument(metavar="URL...", help="The engines, not a router.")],
    model: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="A checkpoint folder or hub name[@revision]."),
    ] = None,
    draft: Annotated[
        str | None,
        typer.Option(metavar="DRAFT", help="An EAGLE3 draft: folder or hub name[@revision]."),
    ] = None,
) -> None:
    """Load a target, a draft or both into running engines, and prove that they arrived."""
    with reporting_errors(), stage("Pushing"):
        from specroll.cli.push import push_checkpoints

        if not push_checkpoints(urls, model, draft):
            raise typer.Exit(1)


@app.command("rollout")
def rollout_command(
    model: Annotated[
        str, typer.Option(metavar="MODEL", help="The engines' model, for its tokenizer.")
    ],
    prompts: Annotated[
        str, typer.Option(metavar="FILE", help="JSONL, JSON or parquet. FILE@[a:b] is a slice.")
    ],
    urls: Annotated[
        list[str] | None, typer.Argument(metavar="URL...", help="Engines or routers.")
    ] = None,
    tools: Annotated[
        Path | None,
        typer.Option(metavar="FILE.py", help="Its public functions; `reward` scores episodes."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.jsonl", help="Gets a line per episode.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Such as rollout.tool_choice=required."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the prompts as read, and stop.")
    ] = False,
) -> None:
    """Play episodes on running engines, without training."""
    with reporting_errors(), stage("Rolling out"):
        from specroll.cli.rollout import roll_out
        from specroll.config import config_for

        config = config_for(model, overrides or ())
        if not roll_out(config, urls or (), prompts, tools, out, dry_run):
            raise typer.Exit(1)


@app.command("doctor")
def doctor_command(
    urls: Annotated[list[str], typer.Argument(metavar="URL...", help="Engines or routers.")],
    model: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="What they should hold: folder or hub name[@revision]."),
    ] = None,
    draft: Annotated[
        str | None, typer.Option(metavar="DRAFT", help="The EAGLE3 draft that they should hold.")
    ] = None,
    repair: Annotated[
        bool, typer.Option("--repair", help="Push those to the engines that differ.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")] = False,
) -> None:
    """Diagnose running engines, and exit with 1 if a finding is left."""
    with reporting_errors(), stage("Checking the engines"):
        from specroll.cli.doctor import run_doctor

        if not run_doctor(urls, model, draft, repair=repair, as_json=as_json):
            raise typer.Exit(1)


@app.command()
def report(run: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A run folder.")]) -> None:
    """Write RUN_DIR/report.html: plots, alarms and episodes, in one file."""
    with reporting_errors(), stage("Writing the report"):
        from specroll.monitor.report.page import write_report

        print(write_report(run))


@app.command()
def workspace(project: Annotated[str, typer.Argument(metavar="ENTITY/PROJECT")]) -> None:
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


@app.command()
def slime_args(
    config: Annotated[
        Path, typer.Argument(metavar="CONFIG", help="A YAML file with a `specroll` key.")
    ],
) -> None:
    """Check model and draft, and print the flags to add to slime's train.py."""
    with reporting_errors():
        from specroll.slime.flags import slime_flags

        if (flags := slime_flags(config)) is None:
            raise typer.Exit(1)
        print("\n".join(f"{name} {shlex.quote(str(value))}" for name, value in flags.items()))


def main() -> None:
    app()
