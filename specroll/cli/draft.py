"""The `specroll check` and `specroll draft` commands and their options.

Each command imports what it needs only when it runs, which keeps `--help` quick.
"""

from pathlib import Path
from typing import Annotated

import typer

from specroll.cli.errors import reporting_errors
from specroll.cli.options import (
    FOLDER_OR_HUB_NAME,
    PlainCommand,
    draft_option,
    model_option,
    set_option,
)
from specroll.console import stage

SUMMARY = "Create, distil or convert an EAGLE3 draft."
app = typer.Typer(rich_markup_mode=None, no_args_is_help=True, help=SUMMARY)

Model = Annotated[str, model_option("Use this model as the target.")]
Out = Annotated[
    Path, typer.Option(metavar="DIR", help="Write the draft to this new or empty folder.")
]
Prompts = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Sample episodes from the prompts in this file.")
]
Trajectories = Annotated[
    Path | None,
    typer.Option(
        metavar="PATH",
        help="Read saved episodes from a JSONL file, a folder of such files, or a run folder.",
    ),
]
Overrides = Annotated[list[str] | None, set_option("draft.vocab_size=8192")]


def check(
    model: Model,
    draft: Annotated[str | None, draft_option("Check this EAGLE3 draft.")] = None,
    algorithm: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="Check for this value of SGLang's --speculative-algorithm."
        ),
    ] = "EAGLE3",
    max_length: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Check that a prompt and response of N tokens in all will fit."
        ),
    ] = None,
) -> None:
    """Check whether a model and a draft will work in SGLang.

    No engine is started. The exit status is 1 if they will not work as they are. Without
    --draft, this lists the drafts, the call format and the verification that the model gets.
    """
    with reporting_errors(), stage("Checking"):
        from specroll.draft_tools.check import check_model, check_pair

        if draft is None:
            check_model(model)
        elif not check_pair(model, draft, algorithm, max_length):
            raise typer.Exit(1)


@app.command(cls=PlainCommand)
def convert(
    source: Annotated[
        str, typer.Argument(metavar="SRC", help=f"Convert this draft. {FOLDER_OR_HUB_NAME}")
    ],
    model: Model,
    out: Out,
) -> None:
    """Convert a published draft to the format that SGLang loads."""
    with reporting_errors(), stage("Converting"):
        from specroll.draft_tools.check import convert_draft

        if not convert_draft(source, model, out):
            raise typer.Exit(1)


@app.command(cls=PlainCommand)
def init(
    model: Model,
    out: Out,
    prompts: Prompts = None,
    trajectories: Trajectories = None,
    overrides: Overrides = None,
) -> None:
    """Write an untrained draft.

    With --prompts or --trajectories, its vocabulary is chosen from those episodes.
    """
    with reporting_errors(), stage("Making a draft"):
        from specroll.config.settings import config_for
        from specroll.draft_tools.train import init_draft

        init_draft(config_for(model, overrides or ()), out, prompts, trajectories)


@app.command(cls=PlainCommand)
def train(
    model: Model,
    out: Out,
    prompts: Prompts = None,
    trajectories: Trajectories = None,
    draft: Annotated[
        str | None, draft_option("Continue training this draft instead of a new one.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Distil a draft from the target model.

    The draft learns from the target's answers to --prompts, from the saved episodes in
    --trajectories, or from both.
    """
    with reporting_errors(), stage("Training"):
        from specroll.config.settings import config_for
        from specroll.draft_tools.train import train_draft
        from specroll.session.engines import policy_device
        from specroll.trainer.fsdp import torchrun_group

        config = config_for(model, overrides or ())
        with torchrun_group(policy_device(config)):
            train_draft(config, out, prompts, trajectories, draft)
