"""The layout of `--help`, and the help texts that several commands share."""

from typing import Any

from typer.core import TyperArgument, TyperCommand

FOLDER_OR_HUB_NAME = "Give a folder or a hub name; name@revision also works."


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
