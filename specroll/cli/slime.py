"""The `specroll slime-run` command and its options.

It imports what it needs only when it runs, which keeps `--help` quick.
"""

import os
from pathlib import Path
from typing import Annotated

import typer

from specroll.cli.errors import reporting_errors
from specroll.console import stage


def slime_run(
    config: Annotated[
        Path,
        typer.Argument(
            metavar="CONFIG", help="Read the settings under this YAML file's `specroll` key."
        ),
    ],
    command: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="-- COMMAND...", help="Give slime's command, such as python3 train.py FLAGS..."
        ),
    ] = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Print what the run would get and its command, and stop."),
    ] = False,
    rehearse: Annotated[
        bool,
        typer.Option("--rehearse", help="Run the command on the CPU, with a tiny random model."),
    ] = False,
) -> None:
    """Run a slime command with specroll's flags merged into its own.

    Your rollout function, hooks and custom config keep working. The exit status is the command's.
    A rehearsal's is 1 if it finds a problem.
    """
    environment = dict(os.environ)  # before any import changes it
    with reporting_errors():
        from specroll import ConfigError

        if dry_run and rehearse:
            raise ConfigError("Give either --dry-run or --rehearse.")
        with stage("Checking the run"):
            from specroll.slime.launch import checks, run
            from specroll.slime.launch.planner import make_plan

            plan = make_plan(config, command or ())
            if not checks.check(plan):
                raise typer.Exit(1)
            if not rehearse:  # which costs nothing, and whose verdict shows them
                checks.refuse_pushes_of_zeros(plan)
        if dry_run:
            run.show(plan)
        elif not rehearse:
            run.start(plan, environment)
        else:
            from specroll.rehearsal.run import rehearse as run_rehearsal

            if not run_rehearsal(plan, environment):
                raise typer.Exit(1)
