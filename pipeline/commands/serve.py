"""Build if need be, or open each --program, then answer OpenAI's and Anthropic's APIs over HTTP."""

import argparse
import gc
import os
import re
import signal
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from pipeline.cli.console import Console
from pipeline.cli.opening import add_program_arguments
from pipeline.server import logs
from pipeline.server.limits import Limits
from stages.errors import InputError

if TYPE_CHECKING:
    from pipeline.server.models import Models

KEY_VARIABLE = "PIPELINE_API_KEY"
EXTRA = ("llguidance", "prometheus_client", "pydantic", "starlette", "uvicorn")
LIMITS = {
    "max_body_mb": "the size of a request",
    "max_images": "the images in a request",
    "max_image_megapixels": "the size of an image",
    "max_videos": "the videos in a request",
    "max_video_megapixels": "the size of all a video's frames together",
    "max_queue": "the answers that may wait for a slot",
    "client_timeout_s": "how long a client may keep the server waiting",
}


def add_arguments(group: argparse._ActionsContainer) -> None:
    add = group.add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s, which only this machine can reach")
    add("--port", type=int, default=8000, metavar="N", help="default: %(default)s; 0 takes any free one")
    text = f"demand this of clients; repeat it for several; default: each line of ${KEY_VARIABLE}"
    add("--api-key", action="append", metavar="KEY", help=text)
    add("--allow-no-key", action="store_true", help="serve other machines without demanding a key")
    text = "a name that clients may call a server without keys by, or *; repeat it for several"
    add("--allow-host", action="append", default=[], metavar="NAME", help=text)
    text = (
        "let this site's web pages call the server, such as https://example.com, or *; repeat it for several"
    )
    add("--allow-origin", action="append", default=[], metavar="ORIGIN", help=text)
    add("--model-name", metavar="NAME", help="what clients call the model; default: the checkpoint's name")
    text = "apply generation_config.json under a request's own fields, as by default, or ignore the file"
    add("--checkpoint-settings", action=argparse.BooleanOptionalAction, help=text)
    for name, meaning in LIMITS.items():
        flag, default = f"--{name.replace('_', '-')}", getattr(Limits, name)
        add(flag, type=int, default=default, metavar="N", help=f"limits {meaning}; default: %(default)s")
    text = "info logs each request, and warning only those that fail; default: %(default)s"
    add("--log-level", type=str.lower, choices=logs.LEVELS, default="info", help=text)
    add("--log-format", choices=logs.FORMATS, default="text", help="default: %(default)s")
    add_program_arguments(group, several=True)


def run(arguments: argparse.Namespace, console: Console) -> int:
    if not all(map(find_spec, EXTRA)):
        raise InputError("serve needs its extra. In a clone, run: pip install '.[serve]'")
    from pipeline.cli.serving import Deployment
    from pipeline.server.access import Access
    from pipeline.server.listening import Server, bind, is_loopback, url_of

    limits = Limits(**{name: getattr(arguments, name) for name in LIMITS})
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
