"""What a check finds."""

from dataclasses import dataclass, field
from enum import StrEnum

ANY_CHECK = "any"
"""The check of a result which says that a GPU was not checked at all."""


class MismatchError(Exception):
    """Values differ from those that they must equal."""


class Verdict(StrEnum):
    OK = "ok"
    FAILED = "FAILED"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Result:
    library: str
    device: str
    check: str
    verdict: Verdict
    detail: str


@dataclass(frozen=True)
class Speed:
    library: str
    device: str
    contender: str
    work: str
    elements_per_ns: float


@dataclass
class Findings:
    results: list[Result] = field(default_factory=list)
    speeds: list[Speed] = field(default_factory=list)

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.verdict is Verdict.FAILED]

    @property
    def devices_passed(self) -> list[str]:
        """Empty if anything has failed."""
        passed = (each for each in self.results if each.device and each.verdict is Verdict.OK)
        return [] if self.failures else list(dict.fromkeys(each.device for each in passed))
