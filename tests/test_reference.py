"""The generated reference is current, and leaves nothing that a user can type without a description."""

import argparse
import re
from dataclasses import dataclass, field
from typing import Literal

import pytest

from pipeline.cli.arguments import parser_of
from pipeline.cli.catalogue import command_names, find_command
from pipeline.cli.help import ENVIRONMENT
from pipeline.config.composition import GROUPS, Composer
from pipeline.config.conversion import leaves
from pipeline.config.keys import describe_preset, field_docs, hardware_section, sections
from stages.lib.targets import find_target, target_names
from tests.pipeline.toy import REPOSITORY
from tests.support import reference
from tests.support.manual import WRITTEN

SECTIONS = [*sections(Composer()), *map(hardware_section, target_names())]
KEYS = [key for section in SECTIONS for key in section.keys]


def unfit(descriptions):
    """Return the names of the things that are not described in full sentences."""
    return [name for name, text in descriptions if not re.fullmatch(r"(?s)[A-Z0-9`].*\.", text or "")]


@pytest.mark.parametrize("name", reference.PAGES)
def test_a_page_is_current(name):
    assert (reference.FOLDER / name).read_text("utf-8") == reference.render(name), "Run `make reference`."


def test_every_key_has_a_docstring_under_its_field():
    settings = (find_target(name).settings for name in target_names())
    accepted = {
        *dict(leaves(Composer().schema)),
        *(key for each in settings for key, _ in leaves(each, "hw.")),
    }
    assert accepted - {key.name for key in KEYS} == {"hw"}
    assert unfit((key.name, key.description) for key in KEYS) == []
    assert unfit((section.name, section.description) for section in SECTIONS if section.name) == []


@pytest.mark.parametrize("command", command_names())
def test_a_command_and_its_flags_are_described(command):
    module, actions = find_command(command), parser_of(command).actions()
    assert unfit([(command, module.__doc__.splitlines()[0]), *getattr(module, "WORDS", {}).items()]) == []
    assert unfit((flag, each.help) for flag, each in actions.items() if each.help != argparse.SUPPRESS) == []


def test_every_preset_and_path_is_described():
    composer = Composer()
    presets = [(group, name) for group in GROUPS for name in composer.presets(group)]
    assert [each for each in presets if not describe_preset(composer.folders, *each)] == []
    assert unfit(reference.commands.paths()) == []


def test_every_field_of_a_result_and_member_of_an_interface_is_described():
    kinds = [kind for kind, _ in (reference.records.RESULTS | reference.records.INTERFACES).values()]
    assert unfit(member for kind in kinds for member in reference.records.members(kind)) == []


def test_our_own_environment_variables_are_all_described():
    sources = (path for package in ("pipeline", "stages") for path in (REPOSITORY / package).rglob("*.py"))
    read = {name for path in sources for name in re.findall(r'"(PIPELINE_[A-Z_]+)"', path.read_text("utf-8"))}
    assert read == {name for name in ENVIRONMENT if name.startswith("PIPELINE_")}


def test_the_manual_names_only_keys_that_exist():
    starts = "|".join(section.name for section in SECTIONS if section.name)
    pages = "".join([*map(reference.render, reference.PAGES), *(page.read_text() for page in WRITTEN)])
    named = set(re.findall(rf"`((?:{starts})\.[a-z_0-9.]+)[`=]", pages))
    known = {key.name for key in KEYS} | {key.name.rpartition(".")[0] for key in KEYS}
    files, entries = {"model.onnx", "model.safetensors"}, {"evaluate.gen_kwargs.max_gen_toks"}
    assert len(named) > 50 and named - known - files - entries == set()


@dataclass
class Base:
    size: int | Literal["auto"] = 1
    """It is inherited.

    Its lines are joined.
    """


@dataclass
class Notice(Base):
    """These keys word a notice."""

    bare: bool = False
    lines: list[str] = field(default_factory=lambda: ["All rights", "reserved"])
    """These are its lines."""


def test_a_field_has_the_docstring_under_it():
    assert field_docs(Notice) == {
        "size": "It is inherited. Its lines are joined.",
        "lines": "These are its lines.",
    }


def test_help_describes_the_keys_of_a_stage_of_the_users(cli, tmp_path):
    (tmp_path / "stages").mkdir()
    declared = f"run: a:b\ntasks: a:c\nsettings: {__name__}:Notice\n"
    (tmp_path / "stages/notice.yaml").write_text(declared)
    printed = " ".join(cli("--config-dir", tmp_path, "--help", "notice").stdout.split())
    assert printed.startswith("These keys word a notice. keys: notice.size It is inherited.")
    assert "It takes a number or `auto`. The default is `1`. notice.bare The default is `false`." in printed
    assert printed.endswith('The default is `["All rights","reserved"]`.')


@pytest.mark.parametrize(
    ("words", "shown", "left_out"),
    [
        ("--help precision", "It takes `fp32`, `int8`", "ctx_len"),
        ("-h hw.decode.mos", "Null follows `hw.mos`.", "hw=cpu"),
        ("hw=ai100 --help hw", "ai100_ultra", "cache.remote"),
        ("--help evaluate", "evaluate.max_perplexity", "cache.remote"),
        ("cache --help gc", "--max-age", "evaluate.limit"),
        ("generate --prompt ctx_len --help", "It may be repeated.", "the most tokens of a prompt"),
        ("chat --help", "/save FILE", "examples:"),
    ],
)
def test_help_says_what_is_asked(cli, words, shown, left_out):
    ran = cli(*words.split())
    printed = " ".join(ran.stdout.split())
    assert ran.status == 0 and shown in printed and left_out not in printed


@pytest.mark.parametrize(("topic", "meant"), [("ctx_length", "ctx_len"), ("genrate", "generate")])
def test_help_on_an_unknown_name_suggests_the_nearest(cli, topic, meant):
    ran = cli("--help", topic)
    assert ran.status == 2 and f"Did you mean {meant}?" in ran.stderr
