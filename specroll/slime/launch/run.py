"""Shows or starts the merged slime command."""

import os
import shutil
import signal
from collections.abc import Mapping
from typing import NoReturn

from specroll.console import note, stage
from specroll.errors import ConfigError
from specroll.slime.hiding import hidden
from specroll.slime.launch.checks import warnings
from specroll.slime.launch.config_files import cache_folder, inline_config, write_config
from specroll.slime.launch.plan import Plan
from specroll.slime.launch.summary import summary


def describe(plan: Plan) -> list[str]:
    return [*summary(plan), *(f"Warning: {warning}" for warning in warnings(plan))]


def show(plan: Plan) -> None:
    """Prints what the run gets, and its command. It writes only to specroll's cache folder."""
    file = write_config(plan.command, cache_folder())
    print(*describe(plan), f"The merged config is in {file}. The command is:", sep="\n")
    print(plan.command)


def start(plan: Plan, environment: Mapping[str, str]) -> NoReturn:
    """Replaces this process with the command, so that it gets the signals and sets the status."""
    program = plan.command.words()[0]
    if not shutil.which(program):
        raise ConfigError(f"The command's program, {hidden(program)}, is not found. Check PATH.")
    for line in describe(plan):
        note(f"specroll: {line}")
    with stage("Writing the engines' files"):
        plan.write_engine_files()
    if plan.has_inline_config:
        inline_config(plan.command)
    else:  # Only slime's driver reads it. A submitted job's driver may be on another host.
        write_config(plan.command, (plan.command.submit and plan.shared_folder) or cache_folder())
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which the command inherits
    words = plan.command.words()
    os.execvpe(words[0], words, environment)
