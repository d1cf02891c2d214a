import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stages.errors import InputError
from stages.records import Record, RecordError
from tests.pipeline.strategies import documents


@dataclass(frozen=True)
class Leaf:
    size: tuple[int, int]


@dataclass(frozen=True)
class Branch:
    children: "tuple[Leaf | Branch, ...]"


@dataclass(frozen=True)
class Tree(Record):
    FILE = "tree.json"
    FORMAT = 2

    root: Leaf | Branch | None
    season: Literal["summer", "winter"] = "summer"
    heights: dict[str, float | str] = field(default_factory=dict)

    @classmethod
    def upgrade(cls, fields, format):
        return {"root": {"size": [fields["side"]] * 2}}


TREE = Tree(Branch((Leaf((1, 2)), Branch(()))), "winter", {"a": 0.5, "b": "tall"})


def test_a_record_comes_back_as_it_was_written(tmp_path):
    TREE.write(tmp_path)
    assert Tree.read(tmp_path) == TREE


def test_an_earlier_format_is_upgraded_and_a_later_one_refused(tmp_path):
    assert Tree.parse('{"format": 1, "side": 3}') == Tree(Leaf((3, 3)))
    (tmp_path / Tree.FILE).write_text('{"format": 3}')
    with pytest.raises(InputError, match=r"format 3.*Upgrade"):
        Tree.read(tmp_path)


@pytest.mark.parametrize(
    "change",
    [{"root": {"size": [1]}}, {"root": {"size": [1, True]}}, {"season": "fall"}, {"heights": []}, {"age": 1}],
)
def test_a_value_of_another_type_is_refused(change):
    with pytest.raises(RecordError):
        Tree.parse(json.dumps(json.loads(TREE.encode()) | change))


@given(st.sampled_from(["format", "root", "season", "heights"]), documents)
def test_any_field_may_hold_anything_without_a_crash(name, value):
    with suppress(RecordError):
        assert isinstance(Tree.parse(json.dumps(json.loads(TREE.encode()) | {name: value})), Tree)
