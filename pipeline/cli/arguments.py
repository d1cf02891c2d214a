"""This module chooses the command, and parses the flags that commands share. It imports little."""

import argparse
import importlib
import pkgutil
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import NoReturn

import pipeline.commands
from pipeline.cli.console import Console
from pipeline.results import LOCK_FILE
from stages.errors import InputError
from stages.spelling import hint, nearest

DEFAULT_COMMAND = "build"
Run = Callable[[argparse.Namespace, Console], int]


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def flags(self) -> dict[str, bool]:
        """Return each flag, and whether a value follows it."""
        return {flag: action.nargs != 0 for action in self._actions for flag in action.option_strings}


def commands() -> dict[str, ModuleType]:
    return {name: _command(name) for name in _names()}


def parse(argv: Sequence[str]) -> tuple[Run, argparse.Namespace]:
    name, rest = _split_command(list(argv))
    command = _command(name or DEFAULT_COMMAND)
    parser = _common_parser(f"python -m pipeline {name or ''}".strip(), getattr(command, "SWEEPS", False))
    parser.description = command.__doc__
    command.add_arguments(parser.add_argument_group(f"options of {name or DEFAULT_COMMAND}"))
    if {"-h", "--help"} & set(rest):
        from pipeline.cli.information import show_help

        return show_help, _for_help(parser, rest, {} if name else commands())
    arguments, unknown = parser.parse_known_intermixed_args(rest)
    for flag in unknown:
        match = nearest(flag.partition("=")[0], parser.flags())
        remedy = f"Did you mean {match}?" if match else f"See `{parser.prog} --help`."
        raise InputError(f"Unknown option {flag}. {remedy}")
    if not arguments.version and not arguments.cfg:
        return command.run, arguments
    from pipeline.cli.information import show_config, show_version

    return show_version if arguments.version else show_config, arguments


def add_build_arguments(group: argparse._ActionsContainer) -> None:
    """Add the flags of every command that builds."""
    group.add_argument(
        "--force",
        metavar="STAGE",
        action="append",
        default=[],
        help="run a stage again, though it is cached; repeatable",
    )
    group.add_argument("--check", action="store_true", help="build a second time, and name files that differ")
    add_lock_arguments(group)


def add_lock_arguments(group: argparse._ActionsContainer) -> None:
    group.add_argument("--locked", action="store_true", help="take what the lock file has, or fail")
    group.add_argument(
        "--lock-file", type=Path, default=LOCK_FILE, metavar="FILE", help="default: %(default)s"
    )


def _common_parser(program: str, sweeps: bool = False) -> Parser:
    parser = Parser(program, usage="%(prog)s [key=value ...] [options]", add_help=False, allow_abbrev=False)
    add = parser.add_argument
    add("overrides", nargs="*", help=argparse.SUPPRESS)
    sweeping = "sweep over values given as key=a,b,c" if sweeps else argparse.SUPPRESS
    add("-m", "--multirun", action="store_true", help=sweeping)
    add("--json", action="store_true", help="print one JSON document, and nothing else, to stdout")
    add("--config-dir", "-cd", "--config-path", "-cp", type=Path, metavar="DIR", help="your own presets")
    add("--config-name", "-cn", metavar="NAME", help="your own primary config, in that folder or this one")
    add("--cfg", "-c", nargs="?", const="job", metavar="job", help="print the config, and do nothing else")
    add("--package", "-p", metavar="KEY", help="with --cfg: only this part of it")
    add("--resolve", action="store_true", help=argparse.SUPPRESS)  # Hydra's; --cfg always resolves
    add("--version", action="store_true", help="print the version")
    add("-h", "--help", action="store_true", help="print this help")
    return parser


def _for_help(parser: Parser, argv: list[str], listed: dict[str, ModuleType]) -> argparse.Namespace:
    arguments, _ = _common_parser(parser.prog).parse_known_intermixed_args(argv)
    return argparse.Namespace(parser=parser, commands=listed, config_dir=arguments.config_dir)


def _split_command(argv: list[str]) -> tuple[str | None, list[str]]:
    """The command is the first word that is neither an override, a common flag, nor such a flag's value."""
    takes_value = _common_parser("").flags()
    for at, word in enumerate(argv):
        if (
            "=" in word
            or word.startswith("~")
            or word in takes_value
            or (at and takes_value.get(argv[at - 1]))
        ):
            continue
        if word in _names():
            return word, argv[:at] + argv[at + 1 :]
        if word.isalpha() and not any("=" in later[:1] for later in argv[at + 1 : at + 2]):
            raise InputError(
                f"There is no command {word!r}. {hint(word, _names())} An override is key=value."
            )
        break
    return None, argv


def _names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(pipeline.commands.__path__)]


def _command(name: str) -> ModuleType:
    return importlib.import_module(f"pipeline.commands.{name}")
