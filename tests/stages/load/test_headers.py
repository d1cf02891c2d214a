"""The two file formats, against the libraries that write them, whole and damaged."""

import json
import os

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stages.errors import InputError, UnsupportedError
from stages.lib.models.checkpoints.headers import stored_tensors
from stages.lib.models.checkpoints.opening import open_checkpoint
from stages.lib.models.checkpoints.parameters import WeightFiles
from stages.progress import Progress
from tests.support.checkpoints import Memo, assert_same_tensors, remove_weights

WRITERS = {
    "safetensors": lambda tensors, folder: safetensors.torch.save_file(tensors, folder / "model.safetensors"),
    "zip": lambda tensors, folder: torch.save(tensors, folder / "pytorch_model.bin"),
    "legacy": lambda tensors, folder: torch.save(
        tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False
    ),
}
TENSORS = st.builds(
    lambda shape, dtype: torch.linspace(-3, 3, int(np.prod(shape))).reshape(shape).to(dtype),
    st.lists(st.integers(0, 4), max_size=3),
    st.sampled_from([torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.bool]),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    (folder / "config.json").write_text("{}")
    return folder


def write(kind, tensors, folder):
    remove_weights(folder)
    WRITERS[kind](tensors, folder)
    return next(folder.glob("*model.*"))


def read(folder):
    checkpoint = open_checkpoint(str(folder), None, Memo(), Progress())
    files = WeightFiles(checkpoint, Progress())
    pieces = stored_tensors(checkpoint, Progress()).pieces
    return {name: torch.from_numpy(piece.read(files.read_into)) for name, piece in pieces.items()}


@given(st.sampled_from(list(WRITERS)), st.dictionaries(st.text("ab.é", min_size=1), TENSORS, max_size=4))
def test_what_was_saved_is_read(folder, kind, tensors):
    write(kind, tensors, folder)
    assert_same_tensors(read(folder), tensors)


@settings(max_examples=400)
@given(st.sampled_from(list(WRITERS)), st.floats(0, 1, exclude_max=True), st.integers(0, 255), st.booleans())
def test_a_damaged_file_is_read_or_refused_with_its_name(folder, kind, place, byte, cut):
    path = write(kind, {"a": torch.ones(2, 3), "b": torch.ones(4, dtype=torch.bfloat16)}, folder)
    data = path.read_bytes()
    at = int(place * len(data))
    path.write_bytes(data[:at] if cut else data[:at] + bytes([byte]) + data[at + 1 :])
    try:
        read(folder)
    except InputError as error:
        assert path.name in str(error)
    else:
        assert not cut


@pytest.mark.parametrize("kind", ["zip", "legacy"])
def test_views_of_one_storage_and_a_module_s_state_dict_are_read(kind, folder):
    whole = torch.arange(24.0).reshape(6, 4)
    state = torch.nn.Linear(2, 3).state_dict()
    state |= {"rows": whole[2:5], "turned": whole.T, "parameter": torch.nn.Parameter(whole)}
    write(kind, state, folder)
    assert_same_tensors(read(folder), state)


@pytest.mark.parametrize("kind", ["zip", "legacy"])
def test_pickled_code_is_never_run(kind, folder):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "made"),)

    write(kind, {"weight": MakesFolder()}, folder)
    with pytest.raises(UnsupportedError, match=r"a call of \w+\.mkdir.*never run"):
        read(folder)
    assert not (folder / "made").exists()


def entry(begin, end, dtype="F32"):
    return {"dtype": dtype, "shape": [2], "data_offsets": [begin, end]}


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"a": entry(0, 8), "b": entry(4, 12)}, "overlaps"),
        ({"a": entry(0, 4)}, "is damaged"),
        ({"a": entry(-8, 0)}, "is damaged"),
        ({"a": entry(16, 24)}, "cut short"),
        ({"a": entry(0, 1, "F4")}, "has the dtype F4"),
    ],
)
def test_a_header_that_lies_is_refused(header, message, folder):
    text = json.dumps(header).encode()
    write("safetensors", {}, folder).write_bytes(len(text).to_bytes(8, "little") + text + bytes(16))
    with pytest.raises(InputError, match=message):
        read(folder)


def test_a_header_past_the_limit_is_refused_unread(folder):
    write("safetensors", {}, folder).write_bytes((1 << 40).to_bytes(8, "little"))
    with pytest.raises(InputError, match=r"the limit is 104\.9 MB"):
        read(folder)
