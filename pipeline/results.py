"""A build gives back the typed form of the document that `--json` prints."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from stages.errors import BuildError, InputError

FORMAT = 1
LOCK_FILE = Path("pipeline.lock")
"""Where `lock` writes its result, unless told otherwise."""
EVALUATION = "evaluation"
Status = Literal["built", "cached", "fetched", "failed", "skipped"]


@dataclass(frozen=True)
class Step:
    """Says what became of one run of a stage."""

    stage: str
    part: str | None
    key: str | None
    """The hash of its recipe. It is None if the build failed before that could be known."""
    status: Status
    path: Path | None
    seconds: float = 0.0
    size: int = 0
    reason: str | None = None
    """Why it was not a hit."""
    digest: str | None = None
    """The hash of its artifact's content, with which the folder's name ends."""

    @property
    def label(self) -> str:
        return f"{self.stage} {self.part}" if self.part else self.stage

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "path": _text(self.path), "seconds": round(self.seconds, 3)}


@dataclass(frozen=True)
class Build:
    """The result of one build of a sweep, or of the only one."""

    overrides: list[str]
    model: str | None = None
    stages: list[Step] = field(default_factory=list)
    onnx_path: Path | None = None
    programs: dict[str, Path | None] = field(default_factory=dict)
    """The keys are names such as `lang_qpc_path`. A value is None where no program was compiled."""
    validation: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)
    failure: BuildError | None = None
    reports: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What stages other than validate add to the result, by the name that each declares."""
    provenance: dict[str, Any] | None = None
    """The programs' checkpoint, settings, tools and verdict."""
    companions: dict[str, "Build"] = field(default_factory=dict)
    """The result of each further model that the build's use names, such as a draft."""

    @property
    def ok(self) -> bool:
        return self.failure is None

    @property
    def error(self) -> str | None:
        return _text(self.failure)

    @property
    def evaluation(self) -> dict[str, Any] | None:
        """The figures on `evaluate.data` and `evaluate.tasks`. It is None if none were measured."""
        return self.reports.get(EVALUATION)

    def step(self, stage: str, part: str | None = None) -> Step:
        """Return the stage's run for that part, or else its first."""
        for step in self.stages:
            if step.stage == stage and part in (None, step.part):
                return step
        raise KeyError(f"This build has {', '.join(step.label for step in self.stages) or 'no stages'}.")

    def to_json(self) -> dict[str, Any]:
        return {
            **self.reports,
            "overrides": self.overrides,
            "ok": self.ok,
            "error": self.error,
            "model": self.model,
            "stages": [step.to_json() for step in self.stages],
            "onnx_path": _text(self.onnx_path),
            "programs": {name: _text(path) for name, path in self.programs.items()},
            "validation": self.validation,
            "notes": self.notes,
            "provenance": self.provenance,
            "companions": {name: other.to_json() for name, other in self.companions.items()},
        }


@dataclass(frozen=True)
class Result:
    builds: list[Build]

    @property
    def ok(self) -> bool:
        return all(build.ok for build in self.builds)

    def raise_for_failure(self) -> None:
        """Raise the error of the first build that failed, if any did."""
        for build in self.builds:
            if build.failure:
                raise build.failure

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "ok": self.ok, "builds": [build.to_json() for build in self.builds]}


def exit_status(failures: Iterable[BuildError | None]) -> int:
    """Return 0 without failures, 2 if bad input caused them all, and else 1."""
    return min((2 if isinstance(failure, InputError) else 1 for failure in failures if failure), default=0)


def _text(value: object) -> str | None:
    return None if value is None else str(value)
