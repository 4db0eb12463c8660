"""`specroll check` and `specroll draft`. Each imports what it needs, which keeps `--help` quick."""

from pathlib import Path
from typing import Annotated

import typer

from specroll.cli.errors import reporting_errors
from specroll.console import stage

app = typer.Typer(
    rich_markup_mode=None, no_args_is_help=True, help="Make, distil or convert an EAGLE3 draft."
)

Model = Annotated[
    str,
    typer.Option(metavar="MODEL", help="The target: a checkpoint folder or hub name[@revision]."),
]
Out = Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder for the draft.")]
Prompts = Annotated[
    Path | None, typer.Option(metavar="FILE", help="JSONL prompts, which an engine answers.")
]
Trajectories = Annotated[
    Path | None,
    typer.Option(metavar="PATH", help="Saved episodes: JSONL, a folder of it, or a run."),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="A setting, such as draft.vocab_size=8192."),
]


def check(
    model: Model,
    draft: Annotated[
        str, typer.Option(metavar="DRAFT", help="An EAGLE3 draft: folder or hub name[@revision].")
    ],
    algorithm: Annotated[
        str, typer.Option(metavar="NAME", help="SGLang's --speculative-algorithm.")
    ] = "EAGLE3",
    max_length: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The longest prompt plus response.")
    ] = None,
) -> None:
    """Say, with no engine, whether this target and draft will work in SGLang."""
    with reporting_errors(), stage("Checking"):
        from specroll.draft_tools.check import check_pair

        if not check_pair(model, draft, algorithm, max_length):
            raise typer.Exit(1)


@app.command()
def convert(
    source: Annotated[
        str, typer.Argument(metavar="SRC", help="A published draft: folder or hub name[@revision].")
    ],
    model: Model,
    out: Out,
) -> None:
    """Write a published draft in the form that stock SGLang loads."""
    with reporting_errors(), stage("Converting"):
        from specroll.draft_tools.check import convert_draft

        if not convert_draft(source, model, out):
            raise typer.Exit(1)


@app.command()
def init(
    model: Model,
    out: Out,
    prompts: Prompts = None,
    trajectories: Trajectories = None,
    overrides: Overrides = None,
) -> None:
    """Write an untrained draft, with a vocabulary chosen from the episodes if there are any."""
    with reporting_errors(), stage("Making a draft"):
        from specroll.config import config_for
        from specroll.draft_tools.train import init_draft

        init_draft(config_for(model, overrides or ()), out, prompts, trajectories)


@app.command()
def train(
    model: Model,
    out: Out,
    prompts: Prompts = None,
    trajectories: Trajectories = None,
    draft: Annotated[
        str | None,
        typer.Option(metavar="DRAFT", help="A draft to go on from, in place of a new one."),
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Distil a draft from the target's answers to prompts, or from saved episodes."""
    with reporting_errors(), stage("Training"):
        from specroll.config import config_for
        from specroll.draft_tools.train import train_draft

        train_draft(config_for(model, overrides or ()), out, prompts, trajectories, draft)
