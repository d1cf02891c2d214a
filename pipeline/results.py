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
    """The stage's name."""
    part: str | None
    """What it ran for: a part such as `lang`, `prefill`, `decode` or `vision`, a prefix's file, or an
    adapter."""
    key: str | None
    """The hash of its recipe. It is None if the build failed before that could be known."""
    status: Status
    """One of `built`, `cached`, `fetched`, `failed` and `skipped`. Work that builds share is `cached` in all
    but the first."""
    path: Path | None
    """Its artifact's folder."""
    seconds: float = 0.0
    """How long it took."""
    size: int = 0
    """Its artifact's size in bytes."""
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
    """The overrides that describe this build."""
    model: str | None = None
    """The checkpoint's name."""
    stages: list[Step] = field(default_factory=list)
    """A step for each run of a stage."""
    onnx_path: Path | None = None
    """The exported ONNX graph."""
    programs: dict[str, Path | None] = field(default_factory=dict)
    """The folder of each program, under a name such as `lang_qpc_path`, `lang_prefill_qpc_path`,
    `lang_decode_qpc_path` or `vision_qpc_path`. It is None where no program was compiled."""
    validation: dict[str, Any] | None = None
    """Validation's report."""
    notes: list[str] = field(default_factory=list)
    """What the user should know of this build."""
    failure: BuildError | None = None
    """The error that made it fail. JSON has only `ok` and `error`."""
    reports: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What other stages add to the result, by name, such as `evaluation` and `calibration`. In JSON, each is
    a field of the build."""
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


def named_notes(builds: Iterable[tuple[str, Build]]) -> list[str]:
    """Return each note of these named builds once. One that only some have starts with their names."""
    own = [(name, build.notes) for name, build in builds if build.ok or build.notes]
    owners = {note: [name for name, notes in own if note in notes] for _, notes in own for note in notes}
    return [
        note if len(names) == len(own) else f"[{'; '.join(names)}] {note}" for note, names in owners.items()
    ]


def _text(value: object) -> str | None:
    return None if value is None else str(value)
