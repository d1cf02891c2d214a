"""Answer OpenAI's and Anthropic's APIs over HTTP.

It builds the model if need be, or opens each `--program`. It needs the `serve` extra.
"""

import argparse
import gc
import os
import re
import signal
import sys
from contextlib import ExitStack
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from pipeline.cli.console import Console
from pipeline.cli.opening import add_program_arguments
from pipeline.config.keys import field_docs
from pipeline.server import logs
from pipeline.server.limits import Limits
from stages.errors import InputError, install_extra

if TYPE_CHECKING:
    from pipeline.server.models import Models

KEY_VARIABLE = "PIPELINE_API_KEY"
EXTRA = ("llguidance", "prometheus_client", "pydantic", "starlette", "uvicorn")


def add_arguments(group: argparse._ActionsContainer) -> None:
    add = group.add_argument
    add(
        "--host",
        default="127.0.0.1",
        help="Listen on this address. Any but a loopback address needs an API key, or `--allow-no-key`.",
    )
    add("--port", type=int, default=8000, metavar="N", help="Listen on this port. 0 takes any free one.")
    add(
        "--api-key",
        action="append",
        metavar="KEY",
        help="Demand this key of clients, in place of those in `$PIPELINE_API_KEY`. Prefer the variable, "
        "since other users of the machine can see a command line.",
    )
    add("--allow-no-key", action="store_true", help="Serve other machines without demanding a key.")
    add(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="Let clients call a server that has no keys by this name, such as a proxy's. `*` allows all.",
    )
    add(
        "--allow-origin",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="Let this site's web pages call the server, such as `https://example.com`. `*` allows all.",
    )
    add(
        "--model-name",
        metavar="NAME",
        help="Clients call the model by this name. Without the flag, it is the checkpoint's.",
    )
    add(
        "--checkpoint-settings",
        action=argparse.BooleanOptionalAction,
        help="Apply the checkpoint's `generation_config.json` under a request's own fields, as by default; "
        "or ignore that file. Where it has no `do_sample`, the first form also makes the temperature 0 in "
        "place of OpenAI's 1.",
    )
    for name, meaning in field_docs(Limits).items():
        flag, default = f"--{name.replace('_', '-')}", getattr(Limits, name)
        add(flag, type=int, default=default, metavar="N", help=meaning)
    add(
        "--log-level",
        type=str.lower,
        choices=logs.LEVELS,
        default="info",
        help="Log this much. `info` logs each request, `warning` only those that are refused or fail, and "
        "`debug` also those for `/health` and `/metrics`.",
    )
    add("--log-format", choices=logs.FORMATS, default="text", help="Write the log's lines in this form.")
    add_program_arguments(group, several=True)


def run(arguments: argparse.Namespace, console: Console) -> int:
    if not all(map(find_spec, EXTRA)):
        raise InputError(f"serve needs further packages. {install_extra('serve')}")
    from pipeline.cli.serving import Deployment
    from pipeline.server.access import Access
    from pipeline.server.listening import Server, bind, is_loopback, url_of

    limits = Limits(**{each.name: getattr(arguments, each.name) for each in fields(Limits)})
    access = Access(_api_keys(arguments), _hosts(arguments), _origins(arguments))
    programs = _programs(arguments)
    # The address is tried first, since a build may take long.
    with bind(arguments.host, arguments.port) as listener, ExitStack() as closing:
        if not (access.keys or arguments.allow_no_key or is_loopback(listener)):
            raise InputError(
                f"With --host {arguments.host} and no API key, whoever can reach this machine could use the "
                f"model. Set {KEY_VARIABLE}, or add --allow-no-key if that is meant."
            )
        # The handler is set now, since the signal would otherwise end a server that is still loading.
        signals: SimpleQueue[bool] = SimpleQueue()
        before = signal.signal(signal.SIGUSR1, lambda *_: signals.put(True))
        closing.callback(signal.signal, signal.SIGUSR1, before)
        deployment = Deployment(programs, arguments, console, limits, closing)
        server = Server(deployment.models, limits, access)
        listener.listen()
        _announce(deployment.models, f"{url_of(listener)}/v1", console)
        closing.enter_context(logs.logging_to(sys.stderr, arguments.log_level, arguments.log_format))
        console.progress = logs.LoggedProgress()
        # The command line collects garbage seldom, to start sooner. A server's would pile up.
        gc.set_threshold(700)
        with deployment.replacing(signals):
            server.run([listener])
    return 0


def _programs(arguments: argparse.Namespace) -> list[tuple[str | None, Path | None]]:
    """Return the name and the path of each program. A build has no path."""
    programs: list[tuple[str | None, Path | None]] = []
    for text in arguments.program:
        name, is_named, path = text.partition("=")
        if not is_named or Path(text).expanduser().exists():  # A folder's own name may have "=".
            programs.append((arguments.model_name, Path(text)))
        elif name and path:
            programs.append((name, Path(path)))
        else:
            raise InputError(f"--program is {text!r}. Give PATH or NAME=PATH.")
    if arguments.model_name and [name for name, _ in programs] not in ([], [arguments.model_name]):
        raise InputError("--model-name names a single program. Leave it out, and give --program NAME=PATH.")
    return programs or [(arguments.model_name, None)]


def _announce(models: "Models", url: str, console: Console) -> None:
    from pipeline.server.generation.model import LanguageModel

    entries: list[dict[str, Any]] = []
    for model in models:
        for note in model.program.notes:
            console.aside(f"Note: {note}")
        entries.append({"model": model.name, "use": model.use, "runner": model.program.runner})
        ending = f"Its use is {model.use}."
        if isinstance(model, LanguageModel):
            slots, tokens = model.program.slots, model.program.token_capacity
            entries[-1] |= {"slots": slots, "token_capacity": tokens}
            ending = f"{tokens:,} tokens fit, in {slots} slot{'s' * (slots > 1)}."
        console.say(f"Serving {model.name} at {url}, on {model.program.runner}. {ending}")
    console.document({"ok": True, "url": url, **entries[0], "models": entries})


def _api_keys(arguments: argparse.Namespace) -> list[str]:
    variable = os.environ.get(KEY_VARIABLE)
    given = arguments.api_key or ([] if variable is None else [variable])
    if not all(text.strip() and text.isascii() for text in given):
        raise InputError(f"The API key is empty, or is not ASCII. Correct --api-key or {KEY_VARIABLE}.")
    return [key for text in given for line in text.split("\n") if (key := line.strip())]


def _hosts(arguments: argparse.Namespace) -> list[str]:
    for name in arguments.allow_host:
        if not re.fullmatch(r"\*|[\w.-]+", name):
            raise InputError(
                f"--allow-host is {name!r}. Give a name with no port, such as models.example.com."
            )
    return [name.lower() for name in (arguments.host, *arguments.allow_host)]


def _origins(arguments: argparse.Namespace) -> list[str]:
    """Return the origins as a browser spells them, which is without the scheme's own port."""
    origins = [origin.lower().removesuffix("/") for origin in arguments.allow_origin]
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
            raise InputError(
                f"--allow-origin is {origin!r}. Give a site with no path, such as https://example.com."
            )
    return [each.removesuffix(":443" if each.startswith("https:") else ":80") for each in origins]
