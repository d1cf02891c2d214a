"""Build if need be, or open --program, then answer OpenAI's API over HTTP."""

import argparse
import gc
import os
import re
from importlib.util import find_spec

from pipeline.cli.console import Console
from pipeline.cli.opening import add_program_arguments, found_program, generating, open_stored
from pipeline.server.limits import Limits
from stages.errors import InputError

KEY_VARIABLE = "PIPELINE_API_KEY"
DEFAULT_SLOTS = 16
"""A slot costs no memory until it has tokens, and past this many each answer only gets slower."""
EXTRA = ("llguidance", "prometheus_client", "pydantic", "starlette", "uvicorn")
LIMITS = {
    "max_body_mb": "the size of a request",
    "max_images": "the images in a request",
    "max_image_megapixels": "the size of an image",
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
    add_program_arguments(group)


def run(arguments: argparse.Namespace, console: Console) -> int:
    if not all(map(find_spec, EXTRA)):
        raise InputError("serve needs its extra. In a clone, run: pip install '.[serve]'")
    from pipeline.server.access import Access
    from pipeline.server.listening import Server, bind, is_loopback, url_of
    from pipeline.server.served import ServedModel

    limits = Limits(**{name: getattr(arguments, name) for name in LIMITS})
    access = Access(_api_keys(arguments), _hosts(arguments), _origins(arguments))
    # The address is tried first, since a build may take long.
    with bind(arguments.host, arguments.port) as listener:
        if not (access.keys or arguments.allow_no_key or is_loopback(listener)):
            raise InputError(
                f"With --host {arguments.host} and no API key, whoever can reach this machine could use the "
                f"model. Set {KEY_VARIABLE}, or add --allow-no-key if that is meant."
            )
        with (
            found_program(arguments, console, generating(None)) as found,
            open_stored(found.stored, found.options_with(DEFAULT_SLOTS), arguments, console) as program,
        ):
            name, url = arguments.model_name or found.name, f"{url_of(listener)}/v1"
            model = ServedModel(program, name, limits, arguments.checkpoint_settings)
            program.preload()
            model.sampling()  # Settings that cannot be applied are refused now, and not with every request.
            server = Server(model, access)
            for note in program.notes:
                console.aside(f"Note: {note}")
            listener.listen()
            room = {"slots": program.slots, "token_capacity": program.token_capacity}
            console.say(
                f"Serving {name} at {url}, on {program.runner}. "
                f"{program.token_capacity:,} tokens fit, in {program.slots} slot{'s' * (program.slots > 1)}."
            )
            console.document({"ok": True, "url": url, "model": name, "runner": program.runner, **room})
            # The command line collects garbage seldom, to start sooner. A server's would pile up.
            gc.set_threshold(700)
            server.run([listener])
    return 0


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
