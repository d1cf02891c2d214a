"""Runs lm-evaluation-harness's tasks on a program."""

import hashlib
import itertools
import json
import random
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from stages.errors import BuildError, InputError, StageError, UnsupportedError
from stages.evaluate.figures import Score, TaskScores, finite
from stages.evaluate.harness_model import ProgramLM, end_of_reasoning
from stages.evaluate.options import SAMPLES, Suite
from stages.evaluate.task_files import is_file, local_data, read_task
from stages.lib.runtime.program import Program
from stages.lib.runtime.text.codec import TextCodec
from stages.progress import Progress
from stages.spelling import nearest

_FILE_LOADERS = ("arrow", "csv", "json", "parquet", "text")
"""As a `dataset_path`, these name a format, and no data set."""


def measure_tasks(
    program: Program, suite: Suite, progress: Progress, revisions: Mapping[str, str] | None = None
) -> TaskScores:
    """Return the scores that the harness's command line gives, with its default seeds.

    That calls `simple_evaluate`, which also spends seconds on describing the machine.
    The tasks' data must have the `revisions`, under which the scores will be stored.
    """
    with _seeded():
        loaded = _load(suite, program.codec, progress)
        _check_revisions(loaded["tasks"].values(), revisions or {})
        may_reason = suite.apply_chat_template and suite.enable_thinking is not False
        end = suite.think_end_token or (end_of_reasoning(program.codec) if may_reason else None)
        model = ProgramLM(
            program, enable_thinking=suite.enable_thinking, think_end_token=end, progress=progress
        )
        with _blaming("run"):
            results = evaluate(
                lm=model,
                task_dict=loaded,
                limit=suite.limit,
                log_samples=False,
                apply_chat_template=suite.apply_chat_template,
                fewshot_as_multiturn=True,
            )
    return TaskScores(program.runner, tuple(_scores(results)), model.cut_prompts)


def hub_references(suite: Suite, files: Collection[Path]) -> list[str] | None:
    """Return the suite's data sets on the Hub, each as `Owner/Name@revision`.

    Return None if it has any other data that is not among `files`, such as a URL or what a function makes.
    """
    references = set()
    with _blaming("load"):
        index = _manager(suite).task_index
        members = [load_yaml(task, resolve_func=False) if is_file(task) else task for task in suite.tasks]
        for member in members:
            for config in _configs(member if isinstance(member, dict) else {"task": [member]}, index):
                path, arguments = config.get("dataset_path"), config.get("dataset_kwargs")
                if not path or config.keys() & {"class", "custom_dataset"} or "://" in f"{path} {arguments}":
                    return None
                if path not in _FILE_LOADERS and not Path(path).is_dir():
                    references.add(_reference(path, arguments))
                elif not (local := set(local_data(config))) or not local.issubset(files):
                    return None
    return sorted(references)


def digest_of_samples(suite: Suite, model: Path, progress: Progress) -> str:
    """Load the suite's tasks, and return a digest of all that they would ask the model."""
    with _seeded():
        return _digest(_load(suite, TextCodec(model), progress)["tasks"].values())


def _configs(config: dict[str, Any], index: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the config of each task in a task or a group. A group's keys override its members'."""
    if not isinstance(members := config.get("task"), list):
        yield config
        return
    overrides = {key: value for key, value in config.items() if key not in ("group", "task")}
    for member in members:
        given = overrides | (member if isinstance(member, dict) else {"task": member})
        if (entry := index.get(given.get("group") or given["task"])) is None:
            yield from _configs(given, index)
        elif entry.cfg is None:  # It is a tag.
            yield from _configs(given | {"task": sorted(entry.tags)}, index)
        else:
            yield from _configs(entry.cfg | given | {"task": entry.cfg.get("task")}, index)


def _reference(path: str, arguments: Mapping[str, Any] | None) -> str:
    return f"{path}@{(arguments or {}).get('revision') or 'main'}"


def _load(suite: Suite, codec: TextCodec, progress: Progress) -> Any:
    with progress.task("Loading the harness's tasks"), _tokenizer(codec) as folder, _blaming("load"):
        loaded = _manager(suite, {"pretrained": folder}).load(list(suite.tasks))
    for task in loaded["tasks"].values():
        own = task.get_config("num_fewshot")  # A task that asks for no examples never gets any.
        task.set_config(
            "num_fewshot", (own or 0) if suite.num_fewshot is None or own == 0 else suite.num_fewshot
        )
        task.set_fewshot_seed(DEFAULT_OTHER_SEED)
        if task.get_config("output_type") == "generate_until":
            task.set_config("generation_kwargs", suite.gen_kwargs, update=True)
    return loaded


@contextmanager
def _tokenizer(codec: TextCodec) -> Iterator[str]:
    """Yield a folder with the tokenizer, for tasks that measure their samples in tokens, as RULER's do.

    They open it with `trust_remote_code`, so it has none of the checkpoint's files, which could name code.
    """
    with TemporaryDirectory() as folder:
        with suppress(UnsupportedError):  # A tokenizer in Python has no such form, and few tasks need one.
            Path(folder, "tokenizer.json").write_text(codec.vocabulary_json(), "utf-8")
        Path(folder, "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
        yield folder


def _digest(tasks: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    with _seeded(), _blaming("load"):
        for task in tasks:
            examples = task.fewshot_docs() if task.get_config("num_fewshot") else None
            for sample in itertools.chain(task.eval_docs, examples or ()):
                digest.update(json.dumps(sample, default=_without_address).encode())
    return digest.hexdigest()[:16]


def _without_address(value: object) -> str:
    return str(value).partition(" at 0x")[0]


def _check_revisions(tasks: Collection[Any], revisions: Mapping[str, str]) -> None:
    """The harness fetches its data itself. Offline, it takes whichever copy was downloaded last."""
    if SAMPLES in revisions:
        if _digest(tasks) != revisions[SAMPLES]:
            raise StageError(
                "The tasks' samples differ each time that they are loaded. Seed what makes them."
            )
        return
    for task in tasks if revisions else ():
        if commit := revisions.get(_reference(task.DATASET_PATH, task.config.dataset_kwargs)):
            # `datasets` keeps a data set in a folder that is named after its commit.
            files = [file["filename"] for split in task.dataset.values() for file in split.cache_files]
            if not all(commit in Path(file).parts for file in files):
                raise StageError(
                    f"The harness's copy of {task.DATASET_PATH} is not of the commit {commit[:12]}, "
                    "which the Hub last named. Build again where the Hub can be reached."
                )


def _manager(suite: Suite, metadata: dict[str, Any] | None = None) -> TaskManager:
    """Index the harness's own thousands of task files only if one of them may be needed."""
    manager = TaskManager(include_path=suite.include_path, include_defaults=False, metadata=metadata)
    if all(
        "group" not in read_task(Path(task)) if is_file(task) else task in manager.all_subtasks
        for task in suite.tasks
    ):
        return manager
    manager = TaskManager(include_path=suite.include_path, metadata=metadata)
    for task in suite.tasks:
        if not is_file(task) and task not in manager.all_tasks:
            guess = f" Did you mean {match}?" if (match := nearest(task, manager.all_tasks)) else ""
            raise InputError(
                f"The harness has no task {task!r}.{guess} Give one of your own by the path of its .yaml "
                "file, or name its folder with evaluate.include_path."
            )
    return manager


def _scores(results: Any) -> Iterator[Score]:
    for task, figures in results["results"].items():
        for key, value in figures.items():
            metric, _, extraction = key.partition(",")
            if extraction and not metric.endswith("_stderr"):
                yield Score(
                    task,
                    metric,
                    None if extraction == "none" else extraction,
                    finite(value.item() if isinstance(value, np.generic) else value),
                    finite(figures.get(f"{metric}_stderr,{extraction}")),
                    results["higher_is_better"].get(task, {}).get(metric) is not False,
                    results["n-samples"].get(task, {}).get("effective"),
                )


@contextmanager
def _seeded() -> Iterator[None]:
    """Tasks shuffle with the global generators, which belong to whoever called the build."""
    states = random.getstate(), np.random.get_state()
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@contextmanager
def _blaming(verb: str) -> Iterator[None]:
    try:
        yield
    except BuildError:
        raise
    except Exception as error:  # A task raises whatever its templates, functions and data set do.
        cause = f"{type(error).__name__}: {error}" + (f" {error.__cause__}" if error.__cause__ else "")
        raise InputError(
            f"The harness cannot {verb} evaluate.tasks ({' '.join(cause.split())}). Check the task, and that "
            "its data can be reached."
        ) from error
