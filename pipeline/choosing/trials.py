"""Builds candidates and measures them. Each is an ordinary build, so all of them are cached."""

import platform
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from typing import Self

from pipeline.building.executor import Executor, Policy
from pipeline.building.outcomes import result_of
from pipeline.building.trying import can_be_timed, prompt_length, timed_speed, weights_size
from pipeline.building.workspace import Invocation, SweepBuild, Workspace
from pipeline.choosing.search import Candidate
from pipeline.config.composition import Composer
from pipeline.config.limits import SECTION, ChooseSettings
from pipeline.engine.keys import hash_of
from pipeline.figures import Loss, Speed
from pipeline.programs.provenance import runner_version
from pipeline.results import Build
from stages.calibrate.footprint import Footprint
from stages.calibrate.settings import QuantizeSettings
from stages.errors import BuildError, InputError, UnsupportedError
from stages.evaluate.settings import EvaluateSettings
from stages.evaluate.tasks import data_file
from stages.lib.cores import usable_cores
from stages.lib.ir.weight_source import WeightSource
from stages.lib.ir.weight_spec import WeightSpecs
from stages.lib.models.checkpoints.parameters import Parameters
from stages.lib.quantize.precision import Precision
from stages.lib.request import Request
from stages.progress import Progress
from stages.records import RecordError, decode


@dataclass(frozen=True)
class Trial:
    """The build of one candidate."""

    workspace: Workspace
    result: Build

    @property
    def build(self) -> SweepBuild:
        return self.workspace.builds[0]


class Trials:
    """Nothing that was built can be collected until the `with` block ends."""

    def __init__(self, invocation: Invocation, progress: Progress, *, retime: bool = False) -> None:
        self._invocation, self._progress, self._retime = invocation, progress, retime
        self._composer = Composer(invocation.config_dir, invocation.config_name)
        asked, *others = self._composer.sweep(invocation.overrides, multirun=invocation.multirun)
        if others:
            raise InputError("This command makes its own sweep. Give each key one value.")
        self._given = {each.key: str(each) for each in asked if each.key.partition(".")[0] != SECTION}
        self.request = self._composer.compose(asked)
        """What the user asked for, before any candidate's overrides."""
        self.settings = self.request.section(SECTION, ChooseSettings)
        self.has_speed_limit = bool(self.settings.max_ttft or self.settings.min_tokens_per_s)
        self.done: dict[Candidate, Trial] = {}
        self._commits: dict[str, str] = {}
        self._workspaces = ExitStack()
        if not self.settings.limits:
            raise InputError(
                "There is no limit to choose by. Give at least one, such as choose.max_size=700MB, "
                "choose.max_kl=0.05, choose.max_ttft=300ms or choose.min_tokens_per_s=50."
            )
        if until := self.request.config.until:
            raise InputError(f"This command validates its choice, so remove until={until}.")
        self._text = data_file(self.request.section("evaluate", EvaluateSettings))

    @property
    def warnings(self) -> list[str]:
        file = self.request.section("quantize", QuantizeSettings).file
        if not (file and self._text and file.resolve() == self._text.resolve()):
            return []
        return ["Calibration read the text that the loss is measured on, which flatters it. Give two files."]

    @property
    def prompt_tokens(self) -> int:
        return prompt_length(self.request, self.settings.prompt_tokens)

    def read_model(self) -> Footprint:
        """Run the stages that all candidates share, which tell the shape of every weight."""
        trial = self._build([*self._given.values(), "until=transform"])
        workspace, build = trial.workspace, trial.build
        if build.failure:
            raise build.failure
        assert build.checkpoint is not None
        self.request, self.model = build.request, build.checkpoint.label
        self.request.require_generation("This command")
        for each in (build, *build.companions.values()):
            for checkpoint in filter(None, (each.checkpoint, *each.adapters.values())):
                self._commits |= checkpoint.commits
        traced = {node.task.part: workspace.folder(node) for node in build.nodes_of("transform")}
        parameters = Parameters(workspace.folder(build.nodes[0]), build.checkpoint, self._progress)
        graphs = {graph: WeightSpecs.read(traced[graph.name]) for graph in self.request.graphs}
        return Footprint(graphs, WeightSource(parameters))

    def may_turn_on(self, option: str) -> bool:
        return f"hw.{option}" not in self._given and not self.request.config.hw[option]

    def overrides_for(
        self, precision: Precision, max_size: str | None = None, options: Sequence[str] = ()
    ) -> tuple[str, ...]:
        """Return the user's overrides, and then those that make one candidate."""
        own = {"precision": str(precision)} | {f"hw.{option}": "true" for option in options}
        given = self._given
        if max_size:
            own["quantize.max_size"] = max_size
        else:
            given = {key: text for key, text in given.items() if key.partition(".")[0] != "quantize"}
            quantize = self._composer.request_for(tuple(given.values())).section("quantize", QuantizeSettings)
            # These are left only if a file of the user's sets them.
            own |= {
                f"quantize.{key}": "null" for key in ("calibration", "max_size") if getattr(quantize, key)
            }
        return tuple((given | {key: f"{key}={value}" for key, value in own.items()}).values())

    def request_for(self, overrides: Sequence[str]) -> Request:
        return replace(self._composer.request_for(overrides), known_facts=self.request.facts)

    def measure(self, candidate: Candidate) -> None:
        """Build the candidate and fill in its figures. On the user's own text, that needs no validation."""
        trial = self._build([*candidate.overrides, *["until=evaluate"] * bool(self._text)])
        self.done[candidate], candidate.is_tried = trial, True
        candidate.loss, candidate.error = Loss.of(trial.result), _own_error(trial.result)
        if candidate.error:
            return
        candidate.size = weights_size(trial.workspace, trial.build)
        if candidate.loss is None:
            candidate.error = "Its loss could not be measured. Give evaluate.data=FILE."
        elif can_be_timed(trial.build.request):
            try:
                candidate.speed = self._speed(trial)
            except BuildError as error:
                self._progress.note(message := f"It could not be timed. {error}")
                candidate.error = message if self.has_speed_limit else None

    def validate(self, candidate: Candidate) -> None:
        """Validate a candidate that has been measured, unless that has been done."""
        if (first := self.done[candidate].result).validation is None:
            trial = self._build(candidate.overrides)
            earlier = {step.label: step for step in first.stages}
            steps = [earlier.get(step.label, step) for step in trial.result.stages]
            self.done[candidate] = replace(trial, result=replace(trial.result, stages=steps))
            candidate.error = _own_error(trial.result)

    def _build(self, overrides: Sequence[str]) -> Trial:
        invocation = replace(self._invocation, overrides=tuple(overrides), multirun=False)
        workspace = self._workspaces.enter_context(Workspace(invocation, self._progress))
        Executor(workspace, Policy(runs_programs=True, commits=self._commits)).run()
        return Trial(workspace, result_of(workspace).builds[0])

    def _speed(self, trial: Trial) -> Speed:
        """A timing is remembered. If it were not, noise could lead a second search to other builds."""
        request, index = trial.build.request, trial.workspace.store.index
        programs = [trial.workspace.folder(node).name for node in trial.build.programs]
        runner = request.card, request.run_options, runner_version(request.target, request.run_options)
        key = f"speed:{hash_of([programs, self.prompt_tokens, runner, platform.node(), usable_cores()])}"
        if not self._retime:
            with suppress(RecordError):
                return decode(Speed, index.get(key))
        speed = timed_speed(trial.workspace, trial.build, self.prompt_tokens)
        index.set(key, asdict(speed))
        return speed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._workspaces.close()


def _own_error(result: Build) -> str | None:
    """Return why a build failed. A failure that every candidate would share is raised instead."""
    failure = result.failure
    is_bad_input = isinstance(failure, InputError) and not isinstance(failure, UnsupportedError)
    if failure and (is_bad_input or (result.validation or {}).get("failure") == "chance"):
        raise failure
    return result.error
