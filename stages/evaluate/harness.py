"""Runs lm-evaluation-harness's tasks on a program."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager

from stages.errors import BuildError, InputError
from stages.evaluate.figures import Score, TaskScores, finite
from stages.evaluate.harness_model import ProgramLM
from stages.evaluate.options import Suite
from stages.evaluate.task_files import is_file, read_task
from stages.lib.runtime.program import Program
from stages.progress import Progress
from stages.spelling import nearest


def measure_tasks(program: Program, suite: Suite, progress: Progress) -> TaskScores:
    """Return the scores that the harness's command line gives, with its default seeds.

    That calls `simple_evaluate`, which also spends seconds on describing the machine.
    """
    with _seeded():
        with progress.task("Loading the harness's tasks"), _blaming("load"):
            loaded = _manager(suite).load(list(suite.tasks))
        for task in loaded["tasks"].values():
            own = task.get_config("num_fewshot")  # A task that asks for no examples never gets any.
            task.set_config(
                "num_fewshot", (own or 0) if suite.num_fewshot is None or own == 0 else suite.num_fewshot
            )
            task.set_fewshot_seed(DEFAULT_OTHER_SEED)
        model = ProgramLM(program, progress=progress)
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


def _manager(suite: Suite) -> TaskManager:
    """Index the harness's own thousands of task files only if one of them may be needed."""
    manager = TaskManager(include_path=suite.include_path, include_defaults=False)
    if all(
        "group" not in read_task(Path(task)) if is_file(task) else task in manager.all_subtasks
        for task in suite.tasks
    ):
        return manager
    manager = TaskManager(include_path=suite.include_path)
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
