"""The options that several commands share, and the layout of `--help`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperCommand

FOLDER_OR_HUB_NAME = "Give a folder or a hub name; name@revision also works."

ConfigFile = Annotated[
    Path | None,
    typer.Argument(
        metavar="[CONFIG]",
        help="Read the settings from this YAML file. The default is the quickstart's.",
    ),
]
RunFolder = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", help="Write the run to this folder. The default is a new folder in runs/."
    ),
]


def model_option(use: str) -> Any:
    return typer.Option(metavar="MODEL", help=f"{use} {FOLDER_OR_HUB_NAME}")


def draft_option(use: str) -> Any:
    return typer.Option(metavar="DRAFT", help=f"{use} {FOLDER_OR_HUB_NAME}")


def set_option(example: str) -> Any:
    text = f"Override a setting, such as {example}. You can repeat this option."
    return typer.Option("--set", metavar="KEY=VALUE", help=text)


class PlainCommand(TyperCommand):
    """A command whose help shows each argument exactly as its `metavar` is written.

    Typer would add brackets and a Python type, and cut the summary short in the command list.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.short_help = (self.help or "").partition("\n\n")[0]

    def _arguments(self) -> list[tuple[str, str]]:
        arguments = (param for param in self.params if isinstance(param, TyperArgument))
        return [(argument.metavar or "", argument.help or "") for argument in arguments]

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(metavar for metavar, _ in self._arguments())]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        options = [
            record
            for param in self.get_params(ctx)
            if not isinstance(param, TyperArgument) and (record := param.get_help_record(ctx))
        ]
        for title, rows in (("Arguments", self._arguments()), ("Options", options)):
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)
