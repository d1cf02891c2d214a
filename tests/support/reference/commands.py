"""Writes the page of commands, with their flags, their environment and what the server answers."""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from inspect import getdoc

from pipeline.cli.arguments import Parser, common_parser, describe, parser_of
from pipeline.cli.catalogue import command_names, find_command, summary
from pipeline.cli.help import ENVIRONMENT, EXIT_STATUSES
from pipeline.server.access import Access
from pipeline.server.app import create_app
from pipeline.server.endpoint import Core, Endpoint
from pipeline.server.limits import Limits
from pipeline.server.metrics import ServerMetrics
from tests.support.reference.markdown import blocks, code, table

SHARED = 4
"""A flag that this many commands have is described once, for them all."""
INTRODUCTION = """\
# Commands

```text
qpc-pipeline [COMMAND] [key=value ...] [options]
```

`python -m pipeline` is the same command. `build` runs where no other is named. Each command takes
[keys](keys.md) and the [common options](#common-options), and has a `--help` of its own."""

Flag = tuple[str, str]
"""How a flag is written, and what it means."""


def page() -> str:
    common = flags(common_parser())
    own = {name: [each for each in flags(parser_of(name)) if each not in common] for name in command_names()}
    users = defaultdict(list)
    for name, found in own.items():
        for flag in found:
            users[flag].append(name)
    shared = [flag for flag, names in users.items() if len(names) >= SHARED]
    return blocks(
        INTRODUCTION,
        table(["Command", "What it does"], ([f"[`{name}`](#{name})", summary(name)] for name in own)),
        "## Common options",
        "Every command takes these.",
        table(["Option", "Meaning"], common),
        "Several commands take these, and each of them says so.",
        table(["Option", "Meaning"], shared),
        *(_command(name, found, shared) for name, found in own.items()),
        "## Environment variables",
        table(["Variable", "Meaning"], ([code(name), text] for name, text in ENVIRONMENT.items())),
        "## Exit status",
        table(["Status", "Meaning"], ([str(status), text] for status, text in EXIT_STATUSES.items())),
        "## Paths",
        "[`serve`](#serve) answers these.",
        table(["Path", "Meaning"], paths()),
        "## Metrics",
        "`GET /metrics` gives these, and Prometheus's usual ones for the process. All but "
        "`pipeline_body_bytes` have the label `model`, which is empty for a request that has not named one "
        "of the server's.",
        table(["Metric", "Type", "Meaning"], _metrics()),
    )


def flags(parser: Parser) -> list[Flag]:
    actions = {id(each): each for each in parser.actions().values() if each.help != argparse.SUPPRESS}
    return [(_spelling(action), describe(action)) for action in actions.values()]


def paths() -> Iterator[list[str]]:
    """A path's description is the docstring of what answers it."""
    for route in create_app(_core(), Access([], [], [])).routes:
        answer = route.endpoint.prepare if isinstance(route.endpoint, Endpoint) else route.endpoint
        (method,) = route.methods - {"HEAD"}
        yield [code(f"{method} {route.path_format}"), " ".join((answer.__doc__ or "").split())]


def _command(name: str, found: list[Flag], shared: list[Flag]) -> str:
    command = find_command(name)
    words = [[code(f"{name} {word}"), text] for word, text in getattr(command, "WORDS", {}).items()]
    own = [flag for flag in found if flag not in shared]
    others = ", ".join(code(flag[0].split("`")[1].split()[0]) for flag in found if flag in shared)
    return blocks(
        f"## {name}",
        getdoc(command),
        table(["Command", "Meaning"], words) if words else "",
        table(["Option", "Meaning"], own) if own else "",
        f"Of the [common options](#common-options), it also takes {others}." if others else "",
        f"```text\n{command.EPILOG}\n```" if hasattr(command, "EPILOG") else "",
    )


def _spelling(action: argparse.Action) -> str:
    choices = "|".join(map(str, action.choices or ()))
    value = "" if action.nargs == 0 else action.metavar or choices or action.dest.upper()
    first, *others = action.option_strings
    return code(f"{first} {f'[{value}]' if action.nargs == '?' else value}".strip(), *others)


def _metrics() -> Iterator[list[str]]:
    for metric in ServerMetrics(_core()).registry.collect():
        if metric.name.startswith("pipeline_"):
            yield [
                code(metric.name + "_total" * (metric.type == "counter")),
                metric.type,
                metric.documentation,
            ]


def _core() -> Core:
    """Return a server's core that has no model, which is enough to list its routes and its metrics."""
    return Core([], Limits())
