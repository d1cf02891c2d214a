import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.engine.cache.manifest import File, Manifest
from pipeline.engine.cache.recipes import RecipeRecord
from pipeline.engine.keys import hash_of
from stages.records import RecordError
from tests.pipeline.strategies import documents

FILE = File(3, "a" * 64)
MANIFEST = Manifest({"a": FILE}, (), "export", "lang", "Toy/Wrapper")
RECIPE = {"stage": "export", "part": "lang", "folder": "Toy/Wrapper", "needs": []}


def test_the_digest_covers_the_files_and_what_they_are_used_with_but_no_log():
    others = [
        replace(MANIFEST, files={"a": File(3, "b" * 64)}),
        replace(MANIFEST, files={"b": FILE}),
        replace(MANIFEST, folder="Other/Wrapper"),
        replace(MANIFEST, needs=("_stages/load-1",)),
    ]
    assert len({each.digest for each in (MANIFEST, *others)}) == 5
    assert replace(MANIFEST, logs=("compile.log",)).digest == MANIFEST.digest


@given(st.text("ab./\\\0-", max_size=8))
def test_a_name_is_refused_or_stays_inside_its_entry(name):
    with suppress(RecordError):
        manifest = replace(MANIFEST, files={name: FILE})
        assert Manifest.parse(manifest.encode()) == manifest
        assert Path("/entry") in Path("/entry", name).resolve().parents


@pytest.mark.parametrize("name", ["../a", "/a", "manifest.json", f"qpc-{'0' * 16}/program.json"])
def test_names_that_belong_to_others_are_refused(name):
    with pytest.raises(RecordError, match="outside the entry"):
        replace(MANIFEST, files={name: FILE})


@given(st.sampled_from(["files", "logs", "stage", "part", "folder", "needs"]), documents)
def test_a_record_is_refused_or_has_the_manifest_that_its_recipe_calls_for(field, value):
    fields = json.loads(RecipeRecord(hash_of(RECIPE), RECIPE, MANIFEST).encode())
    fields["manifest"][field] = value
    with suppress(RecordError):
        manifest = RecipeRecord.parse(json.dumps(fields)).manifest
        assert replace(manifest, files=MANIFEST.files) == MANIFEST
