import json
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.engine.keys import hash_of, plain
from tests.pipeline.strategies import documents


@dataclass(frozen=True)
class Options:
    zebra: object
    apple: object = None
    threads: int = field(default=1, compare=False)


def respelt(value):
    if isinstance(value, dict):
        return {name: respelt(value[name]) for name in reversed(value)}
    if isinstance(value, list):
        return tuple(map(respelt, value))
    return float(value) if type(value) is int and abs(value) < 2**53 else value


@given(documents)
def test_order_and_spelling_do_not_count(value):
    assert hash_of({"options": value}) == hash_of({"options": respelt(value)})


@given(documents, documents)
def test_different_values_have_different_keys(one, other):
    assert one == other or hash_of({"options": one}) != hash_of({"options": other})


@given(documents, documents, st.integers())
def test_options_have_the_hash_of_their_stored_form(zebra, apple, threads):
    stored = json.loads(json.dumps(plain(Options(zebra, apple)), sort_keys=True))
    assert hash_of({"options": Options(zebra, apple, threads)}) == hash_of({"options": stored})


def test_a_path_cannot_get_into_a_key():
    with pytest.raises(TypeError, match="cannot be part of a key"):
        hash_of({"options": Options(Path("/home"))})
