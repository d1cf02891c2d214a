"""Build if need be, or open --program, then answer OpenAI's API over HTTP."""

import argparse
import os
from importlib.util import find_spec

from pipeline.cli.console import Console
from pipeline.cli.opening import add_program_arguments, opened_program
from pipeline.server.limits import Limits
from stages.errors import InputError

KEY_VARIABLE = "PIPELINE_API_KEY"
EXTRA = ("llguidance", "prometheus_client", "pydantic", "starlette", "uvicorn")
LIMITS = {
    "max_body_mb": "the size of a request",
    "max_images": "the images in a request",
    "max_image_megapixels": "the size of an image",
    "max_queue": "the answers that may wait for a slot",
}


def add_arguments(group: argparse._ActionsContainer) -> None:
    add = group.add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s, which only this machine can reach")
    add("--port", type=int, default=8000, metavar="N", help="default: %(default)s; 0 takes any free one")
    add("--api-key", metavar="KEY", help=f"demand this of clients; default: ${KEY_VARIABLE}")
    add("--model-name", metavar="NAME", help="what clients call the model; default: the checkpoint's name")
    add("--checkpoint-settings", action="store_true", help="sample by generation_config.json by default")
    for name, meaning in LIMITS.items():
        flag, default = f"--{name.replace('_', '-')}", getattr(Limits, name)
        add(flag, type=int, default=default, metavar="N", help=f"limits {meaning}; default: %(default)s")
    add_program_arguments(group)


def run(arguments: argparse.Namespace, console: Console) -> int:
    if not all(map(find_spec, EXTRA)):
        raise InputError("serve needs its extra. In a clone, run: pip install '.[serve]'")
    from pipeline.server.app import create_app
    from pipeline.server.listening import Server, bind, is_loopback, url_of
    from pipeline.server.served import ServedModel

    limits, key = Limits(**{name: getattr(arguments, name) for name in LIMITS}), _api_key(arguments)
    # The address is tried first, since a build may take long.
    with bind(arguments.host, arguments.port) as listener, opened_program(arguments, console) as opened:
        program, url = opened.program, f"{url_of(listener)}/v1"
        model = ServedModel(
            program, arguments.model_name or opened.name, limits, arguments.checkpoint_settings
        )
        program.codec.load()
        server = Server(create_app(model, key))
        for note in program.notes:
            console.aside(f"Note: {note}")
        if key is None and not is_loopback(listener):
            console.aside(f"Warning: whoever can reach {url} can use it. Set {KEY_VARIABLE} to demand a key.")
        listener.listen()
        console.say(f"Serving {model.name} at {url}, on {program.runner}")
        console.document({"ok": True, "url": url, "model": model.name, "runner": program.runner})
        server.run([listener])
    return 0


def _api_key(arguments: argparse.Namespace) -> str | None:
    key = os.environ.get(KEY_VARIABLE) if arguments.api_key is None else arguments.api_key
    if key is not None and not (key.strip() and key.isascii()):
        raise InputError(f"The API key is empty, or is not ASCII. Correct --api-key or {KEY_VARIABLE}.")
    return key and key.strip()
