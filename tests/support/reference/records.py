"""Writes the pages that list the fields of results, and the interfaces that an extension implements."""

import inspect
from dataclasses import fields, is_dataclass

from pipeline.config.keys import field_docs
from pipeline.config.stages import DeclaredStage
from pipeline.engine.cache.manifest import Manifest
from pipeline.engine.declaration import Input
from pipeline.programs.provenance import Provenance
from pipeline.results import Build, Step
from stages.calibrate.report import CalibrationReport
from stages.evaluate.figures import Score, TextFigures, WorstPassage
from stages.lib.ir.scope import Dialect
from stages.lib.parts import Graph, Part
from stages.lib.probes.report import ValidationReport
from stages.lib.runtime.results import Generation, Measurement, Metrics, Output, TokenLogprobs
from stages.lib.targets.protocol import Target, VendorCompiled
from stages.lib.uses.protocol import Use
from stages.lib.uses.stateless import StatelessUse
from stages.tasks import Code, Task
from tests.support.reference.markdown import blocks, code, table

RESULTS = {
    "Build": (Build, "This is each of a result's `builds`."),
    "Step": (Step, "This is each of a build's `stages`."),
    "Validation": (ValidationReport, "This is a build's `validation`."),
    "Evaluation": (
        TextFigures,
        "This is a build's `evaluation`. It also has `ok`, a `summary`, the `budgets`, the scores of the "
        "`tasks`, and `cut_prompts`.",
    ),
    "Passage": (WorstPassage, "This is each of an evaluation's `worst_passages`."),
    "Score": (Score, "This is each of an evaluation's `tasks`."),
    "Calibration": (CalibrationReport, "This is a build's `calibration`."),
    "Provenance": (Provenance, "This says where a program came from. `cache show` prints it too."),
    "Generation": (Generation, "This is what `generate` gives."),
    "Output": (Output, "This is the answer to one prompt."),
    "Log-probabilities": (TokenLogprobs, "This is each of an output's `logprobs` and `prompt_logprobs`."),
    "Metrics": (Metrics, "Times are in seconds from before tokenizing, and leave out loading the program."),
    "Measurement": (Measurement, "`bench` gives one of these for each length of prompt."),
    "Manifest": (Manifest, "This is the `manifest.json` of an artifact in the cache."),
}
INTERFACES = {
    "Stage": (DeclaredStage, "These are the fields of a stage's YAML file."),
    "Input": (Input, "This is each of a stage's `inputs`."),
    "Task": (Task, "A stage's `tasks` returns one for each run. Import it from `pipeline.graph.tasks`."),
    "Code": (Code, "This names the code that counts in a key."),
    "Use": (Use, "A use subclasses this."),
    "StatelessUse": (
        StatelessUse,
        "This subclass of `Use` provides `record_reference`, `comparison` and `check`.",
    ),
    "Graph": (Graph, "This is a piece of a model that is traced and exported once."),
    "Part": (Part, "This is a graph that is compiled for some shapes."),
    "Target": (Target, "A target subclasses this."),
    "VendorCompiled": (VendorCompiled, "`Target` inherits these. Override them to call a vendor's compiler."),
    "Dialect": (Dialect, "This is what a target makes of kernel ops."),
}


def members(kind):
    """Return the name, as Markdown, and the description of each field, or of each member of a protocol."""
    docs = field_docs(kind)
    if is_dataclass(kind):
        return [(code(field.name), docs.get(field.name, "")) for field in fields(kind)]
    own = vars(kind)
    rows = [(name, name not in own, docs.get(name, "")) for name in inspect.get_annotations(kind)]
    rows += [
        (name, getattr(member, "__isabstractmethod__", False), " ".join(member.__doc__.split()))
        for name, member in own.items()
        if (inspect.isfunction(member) or isinstance(member, property)) and member.__doc__
    ]
    return [(f"**{code(name)}**" if is_required else code(name), text) for name, is_required, text in rows]


def fields_page():
    opening = (
        "# Fields\n\nThese records make up the [JSON that commands print](results.md#json), and the results "
        "of the [Python API](python.md).\nNone is `null` in JSON. A figure is None where it was not "
        "measured, or is not finite."
    )
    sections = (
        blocks(f"## {title}", text, table(("Field", "Meaning"), members(kind)))
        for title, (kind, text) in RESULTS.items()
    )
    return blocks(opening, *sections)


def interfaces_page():
    opening = (
        "# Interfaces\n\nThese are for those who write [a stage or a use](extending.md), or "
        "[a target](targets.md). A subclass must define\nthe members in bold."
    )
    sections = (
        blocks(
            f"## {title}",
            f"{text} Its source is `{kind.__module__}`.",
            table(("Name", "Meaning"), members(kind)),
        )
        for title, (kind, text) in INTERFACES.items()
    )
    return blocks(opening, *sections)
