"""Defines the problems that an inspection finds in a draft checkpoint, and their severities."""

from dataclasses import dataclass, field
from enum import Enum, auto

CONVERT = "Run `specroll draft convert`, which repairs this."
OTHER_DRAFT = "Use a draft made for this target, or make one with `specroll draft train`."


class Severity(Enum):
    """How serious a problem in a draft checkpoint is."""

    FATAL = auto()
    """The draft cannot be used, and conversion cannot repair it."""
    REPAIRABLE = auto()
    """Stock SGLang would crash or run the draft wrongly, but its tensors determine the fix."""
    NOTE = auto()
    """The draft can be used, but the user should check something."""


@dataclass(frozen=True)
class Finding:
    """One problem in a draft checkpoint, with the fix to suggest."""

    severity: Severity
    problem: str
    fix: str

    def __str__(self) -> str:
        return f"{self.problem}. {self.fix}"


@dataclass
class Findings:
    """Collects the findings of one inspection."""

    items: list[Finding] = field(default_factory=list)

    def fatal(self, problem: str, fix: str) -> None:
        self.items.append(Finding(Severity.FATAL, problem, fix))

    def repairable(self, problem: str) -> None:
        self.items.append(Finding(Severity.REPAIRABLE, problem, CONVERT))

    def note(self, problem: str, fix: str) -> None:
        self.items.append(Finding(Severity.NOTE, problem, fix))

    def of(self, *severities: Severity) -> list[Finding]:
        """Returns the findings that have any of `severities`."""
        return [finding for finding in self.items if finding.severity in severities]
