"""This module chooses the command, and parses the flags that commands share. It imports little."""

import argparse
from collections.abc import Callable, Sequence
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import NoReturn

from pipeline.cli.catalogue import command_names, find_command
from pipeline.cli.console import Console
from pipeline.command_name import command_name
from pipeline.results import LOCK_FILE
from stages.errors import InputError
from stages.spelling import hint, nearest

DEFAULT_COMMAND = "build"
_HELP = {"-h", "--help"}
Run = Callable[[argparse.Namespace, Console], int]


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def actions(self) -> dict[str, argparse.Action]:
        """Return what each flag does."""
        return {flag: action for action in self._actions for flag in action.option_strings}

    def flags(self) -> dict[str, bool]:
        """Return each flag, and whether a value follows it."""
        return {flag: action.nargs != 0 for flag, action in self.actions().items()}


class _Formatter(argparse.HelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        return describe(action).replace("%", "%%")


def describe(action: argparse.Action) -> str:
    """Return a flag's help, followed by what its declaration says."""
    has_default = action.nargs != 0 and action.default not in (None, [])
    sentences = (
        (action.help or "") % vars(action),
        "It is required." * action.required,
        "It may be repeated." * isinstance(action, argparse._AppendAction),
        f"The default is `{action.default}`." * has_default,
    )
    return " ".join(filter(None, sentences))


def parser_of(name: str | None) -> Parser:
    """Return the parser of a command, or of the default one where none is named."""
    command = find_command(name or DEFAULT_COMMAND)
    parser = common_parser(f"{command_name()} {name or ''}".strip(), getattr(command, "SWEEPS", False))
    parser.description = command.__doc__
    if words := getattr(command, "WORDS", None):
        parser.usage = f"%(prog)s {{{','.join(words)}}} ..."
    command.add_arguments(parser.add_argument_group(f"options of {name or DEFAULT_COMMAND}"))
    return parser


def parse(argv: Sequence[str]) -> tuple[Run, argparse.Namespace]:
    topics = _help_topics(argv)
    name, rest = split_command([word for word in argv if word not in topics])
    parser = parser_of(name)
    if _HELP & set(rest):
        from pipeline.cli.help import show_help

        config_dir = common_parser().parse_known_intermixed_args(rest)[0].config_dir
        return show_help, argparse.Namespace(
            parser=parser, command=name, topics=[] if name else topics, config_dir=config_dir
        )
    arguments, unknown = parser.parse_known_intermixed_args(rest)
    for flag in unknown:
        match = nearest(flag.partition("=")[0], parser.flags())
        remedy = f"Did you mean {match}?" if match else f"See `{parser.prog} --help`."
        raise InputError(f"Unknown option {flag}. {remedy}")
    if not arguments.version and not arguments.cfg:
        return find_command(name or DEFAULT_COMMAND).run, arguments
    from pipeline.cli.information import show_config, show_version

    return show_version if arguments.version else show_config, arguments


def add_build_arguments(group: argparse._ActionsContainer) -> None:
    """Add the flags of every command that builds."""
    group.add_argument(
        "--force",
        metavar="STAGE",
        action="append",
        default=[],
        help="Run this stage again, although it is cached. If it writes other bytes, later builds take "
        "those.",
    )
    group.add_argument(
        "--check",
        action="store_true",
        help="Build a second time, apart from the cache, and name the files that differ.",
    )
    add_lock_arguments(group)


def add_lock_arguments(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--locked",
        action="store_true",
        help="Build what the lock file has, with any overrides on top, and fail if a stage would differ.",
    )
    add_lock_file_argument(group)


def add_lock_file_argument(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--lock-file",
        type=Path,
        default=LOCK_FILE,
        metavar="FILE",
        help="This is the lock file, which `lock` writes and `--locked` reads.",
    )


def common_parser(program: str = "", sweeps: bool = False) -> Parser:
    """Return a parser of the flags that every command has."""
    usage = "%(prog)s [key=value ...] [options]"
    parser = Parser(
        program or command_name(), usage, formatter_class=_Formatter, add_help=False, allow_abbrev=False
    )
    add = parser.add_argument
    add("overrides", nargs="*", help=argparse.SUPPRESS)
    sweeping = (
        "Sweep: build every combination of the values given as `key=a,b,c`." if sweeps else argparse.SUPPRESS
    )
    add("-m", "--multirun", action="store_true", help=sweeping)
    add(
        "--json",
        action="store_true",
        help="Print one JSON document to stdout and nothing else, also after an error.",
    )
    add(
        "--config-dir",
        "-cd",
        "--config-path",
        "-cp",
        type=Path,
        metavar="DIR",
        help="Take your own presets, stages and primary config from this folder.",
    )
    add(
        "--config-name",
        "-cn",
        metavar="NAME",
        help="Take this file as your primary config, from `--config-dir` or else from this folder.",
    )
    add(
        "--cfg",
        "-c",
        nargs="?",
        const="job",
        metavar="job",
        help="Print every key with its value, and do nothing else.",
    )
    add("--package", "-p", metavar="KEY", help="With `--cfg`, print only this key or section.")
    add("--resolve", action="store_true", help=argparse.SUPPRESS)  # Hydra's; --cfg always resolves
    add("--version", action="store_true", help="Print the version, and the commit where it is known.")
    add(
        "-h",
        "--help",
        action="store_true",
        help="Print the help of the command, or of the keys that are named, as in `--help ctx_len`.",
    )
    return parser


def _help_topics(argv: Sequence[str]) -> list[str]:
    """Return the names of keys that follow `--help`."""
    after = list(dropwhile(lambda word: word not in _HELP, argv))[1:]
    names = takewhile(lambda word: word.replace(".", "_").isidentifier(), after)
    return [name for name in names if name not in command_names()]


def split_command(argv: list[str]) -> tuple[str | None, list[str]]:
    """The command is the first word that is neither an override, a common flag, nor such a flag's value."""
    takes_value = common_parser().flags()
    for at, word in enumerate(argv):
        if (
            "=" in word
            or word.startswith("~")
            or word in takes_value
            or (at and takes_value.get(argv[at - 1]))
        ):
            continue
        if word in command_names():
            return word, argv[:at] + argv[at + 1 :]
        if word.isalpha() and not any("=" in later[:1] for later in argv[at + 1 : at + 2]):
            raise InputError(
                f"There is no command {word!r}. {hint(word, command_names())} An override is key=value."
            )
        break
    return None, argv
