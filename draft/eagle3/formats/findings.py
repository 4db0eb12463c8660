from dataclasses import dataclass, field
from enum import Enum, auto

CONVERT = "Run `specroll draft convert`, which repairs this."
OTHER_DRAFT = "Use a draft made for this target, or make one with `specroll draft train`."


class Severity(Enum):
    FATAL = auto()
    REPAIRABLE = auto()
    """Stock SGLang would crash or run it wrongly, but the tensors say what was meant."""
    NOTE = auto()


@dataclass(frozen=True)
class Finding:
    severity: Severity
    problem: str
    fix: str

    def __str__(self) -> str:
        return f"{self.problem}. {self.fix}"


@dataclass
class Findings:
    items: list[Finding] = field(default_factory=list)

    def fatal(self, problem: str, fix: str) -> None:
        self.items.append(Finding(Severity.FATAL, problem, fix))

    def repairable(self, problem: str) -> None:
        self.items.append(Finding(Severity.REPAIRABLE, problem, CONVERT))

    def note(self, problem: str, fix: str) -> None:
        self.items.append(Finding(Severity.NOTE, problem, fix))

    def of(self, *severities: Severity) -> list[Finding]:
        return [finding for finding in self.items if finding.severity in severities]
