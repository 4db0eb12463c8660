"""A slime command with specroll merged into it, and what was decided on the way."""

import json
from argparse import Namespace
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from draft.base import DraftShape, TrainedKind
from draft.kinds import DEFAULT
from sglang_bridge.adaptive_steps import adaptive_config
from specroll.hub import CONFIG_ONLY, local_folder
from specroll.slime.draft_store import resume_folder
from specroll.slime.launch.command import SlimeCommand
from specroll.slime.launch.config_files import cache_folder
from specroll.slime.settings import KEY, SlimeSettings, parse_settings
from specroll.trainer.distill import untrained_for
from specroll_core.atomic import atomic_folder
from specroll_core.target_folder import TargetFolder

ALGORITHM, DRAFT = "sglang_speculative_algorithm", "sglang_speculative_draft_model_path"
STEPS, TOKENS = "sglang_speculative_num_steps", "sglang_speculative_num_draft_tokens"
ADAPTIVE, ADAPTIVE_CONFIG = "sglang_speculative_adaptive", "sglang_speculative_adaptive_config"
TOPK = "sglang_speculative_eagle_topk"


@dataclass
class Plan:
    """A slime command with specroll merged into it. Making one writes no file."""

    command: SlimeCommand
    is_miles: bool = False
    kind: TrainedKind = DEFAULT
    """The kind of the draft with weights of its own, if the run has one."""
    notes: list[str] = field(default_factory=list)
    """What became of the user's own flags, each as a sentence."""
    frozen_because: str | None = None
    """Why such a draft is not trained, if it is not."""
    without_draft_because: str = f"{KEY}.draft.kind is none"
    """Why the engines do not speculate, if they do not."""
    new_draft: Path | None = None
    """The folder for the untrained draft that the run starts from, if it does."""
    steps_file: Path | None = None
    """The file for the engines' choice of draft steps, if specroll is to write it."""
    fixed_steps_because: str | None = None
    """Why engines with such a draft always draft the same number of tokens, if they do."""
    default_out: Path | None = None
    """The folder that specroll chose for metrics and events, if the run names none."""
    has_inline_config: bool = False
    """Whether miles gets the merged config in the flag itself, as the user gave it theirs."""

    @property
    def settings(self) -> SlimeSettings:
        return parse_settings(self.command.config[KEY])

    def section(self, name: str) -> dict[str, Any]:
        """Returns a section of the settings that the hooks will read, for editing."""
        section: dict[str, Any] = self.command.config[KEY].setdefault(name, {})
        return section

    @property
    def shared_folder(self) -> Path | None:
        """The folder for files that every node must see, or None if the run names none."""
        if save := self.command.get("save"):
            return Path(save, "specroll").resolve()
        if self.settings.out and not self.default_out:
            return Path(self.settings.out)
        return None

    def files_folder(self) -> Path:
        """Returns the folder for the engines' files, with a note if other nodes may not see it."""
        if self.shared_folder is None:
            self.notes.append(
                f"The engines read files from {cache_folder()}. With several nodes, give --save or "
                f"{KEY}.out a folder that all of them see."
            )
        return self.shared_folder or cache_folder()

    def target(self) -> TargetFolder:
        return TargetFolder(local_folder(self.command.get("hf_checkpoint"), CONFIG_ONLY))

    def resumed_draft(self) -> Path | None:
        """Returns the folder of the draft that the trainer will resume, if it will."""
        return resume_folder(Namespace(**{"load": None} | vars(self.command.namespace())))

    def untrained_config(self) -> DraftShape:
        """Returns the config of the untrained draft. A resumed draft must fit in its place."""
        saved = self.resumed_draft()
        if saved and (config := self.kind.draft.shape_in(saved)):
            return config
        return self.kind.shape.for_target(self.target().config, self.settings.draft.vocab_size)

    def write_engine_files(self) -> None:
        """Writes the files that the engines start from. A resumed run finds its draft there."""
        if self.new_draft and not self.new_draft.exists():
            target = TargetFolder(local_folder(self.command.get("hf_checkpoint")))
            with atomic_folder(self.new_draft) as partial:
                untrained_for(self.kind, [], self.untrained_config(), target.head, 0).save(partial)
        if self.steps_file:
            self.steps_file.parent.mkdir(parents=True, exist_ok=True)
            self.steps_file.write_text(json.dumps(adaptive_config(self.command.get(STEPS))))
