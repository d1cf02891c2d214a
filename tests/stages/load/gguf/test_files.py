"""Which GGUF files are meant, wherever they lie, and what is refused in them."""

import shutil
import struct

import gguf
import numpy as np
import pytest

from stages.errors import InputError, UnsupportedError
from stages.lib.models.checkpoints.opening import open_checkpoint
from stages.load import stage
from stages.load.gguf.header import read_header
from stages.load.options import LoadOptions
from stages.progress import Progress
from tests.support.checkpoints import Memo, assert_same_tensors
from tests.support.hub import NAME, serving


def opened(source, **options):
    return open_checkpoint(str(source), None, Memo(), Progress(), **options)


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)


def test_the_only_model_in_a_folder_needs_no_name_and_nothing_beside_it_counts(tmp_path):
    touch(tmp_path, "My model.Q4_K_M.GGUF", "mmproj-F16.gguf", "imatrix.gguf", "._a.gguf", "config.json")
    checkpoint = opened(tmp_path)
    assert (checkpoint.files, list(checkpoint.weights)) == ({}, ["My model.Q4_K_M.GGUF"])


def test_transformers_weights_come_first_unless_a_file_is_named(tmp_path):
    touch(tmp_path, "a.gguf", "model.safetensors", "config.json")
    assert list(opened(tmp_path).weights) == ["model.safetensors"]
    assert list(opened(tmp_path, gguf_file="a.gguf").weights) == ["a.gguf"]


def test_a_wrong_choice_of_file_is_told_the_right_ones(tmp_path):
    touch(tmp_path, "a.gguf", "Q8/b-00001-of-00003.gguf", "Q8/b-00003-of-00003.gguf")
    choices = r"model\.gguf_file=NAME: Q8/b-00001-of-00003\.gguf, a\.gguf\.$"
    for source, name, message in [
        (tmp_path, None, choices),
        (tmp_path, "c.gguf", f"no GGUF file c.gguf.*{choices}"),
        (tmp_path, "Q8/b-00001-of-00003.gguf", r"lacks b-00002-of-00003\.gguf"),
        (tmp_path / "a.gguf", "a.gguf", "is a file already"),
        ("Owner/Name/a.gguf", None, "does not exist.*model.gguf_file=FILE"),
    ]:
        with pytest.raises(InputError, match=message):
            opened(source, gguf_file=name)


def test_any_file_of_a_split_model_names_the_whole(contents, load, tmp_path):
    whole = load(contents.write(tmp_path / "whole.gguf")).parameters()
    contents.write(tmp_path / "split.gguf", split_max_tensors=5)
    first, second, third = sorted(tmp_path.glob("split*"))
    assert_same_tensors(load(second).parameters(), whole)
    with pytest.raises(InputError, match=r"file 1 of a model's 3.*-00001-of-00003\.gguf"):
        load(shutil.copy(first, tmp_path / "alone.gguf"))
    del contents.tensors["rope_freqs.weight"]
    contents.write(tmp_path / "other.gguf", split_max_tensors=5)
    shutil.copy(tmp_path / third.name.replace("split", "other"), third)
    with pytest.raises(InputError, match="do not belong together"):
        load(first)


def test_a_file_on_the_hub_is_described_before_it_arrives_and_then_opens_offline(
    contents, load, tmp_path, monkeypatch
):
    (folder := tmp_path / "repository" / "Q8_0").mkdir(parents=True)
    touch(folder.parent, "other.gguf")
    local = load(contents.write(folder / "model.gguf", "Q8_0"))
    with serving(folder.parent, tmp_path / "hub", monkeypatch) as hub:
        checkpoint = opened(NAME, gguf_file="Q8_0/model.gguf")
        assert checkpoint.weights == local.checkpoint.weights
        assert stage.describe(checkpoint, LoadOptions()).sizes == local.facts.sizes
        assert checkpoint.download_bytes() == (folder / "model.gguf").stat().st_size
        local.checkpoint, expected = checkpoint, local.parameters()
        assert_same_tensors(local.parameters(), expected)
        hub.refusal = 503, ""
        assert opened(NAME, gguf_file="Q8_0/model.gguf").weights == checkpoint.weights


def test_a_file_that_is_cut_anywhere_says_so(contents, tmp_path):
    data = (path := contents.write(tmp_path / "model.gguf", "Q8_0")).read_bytes()
    for length in (0, 3, 6, 30, *range(100, 14000, 997), len(data) - 1):
        path.write_bytes(data[:length])
        with pytest.raises(InputError, match="is cut short" if length > 3 else "is not a GGUF file"):
            read_header(opened(path), Progress())


def test_damage_to_the_header_never_ends_in_a_traceback(contents, tmp_path):
    contents.metadata = {key: x for key, x in contents.metadata.items() if not key.startswith("tokenizer")}
    data = (path := contents.write(tmp_path / "model.gguf", "Q4_0")).read_bytes()
    refused, places = 0, range(0, gguf.GGUFReader(path).data_offset, 5)
    for place in places:
        path.write_bytes(data[:place] + bytes([data[place] ^ 0x41]) + data[place + 1 :])
        try:
            with stage.with_small_files(opened(path), Progress()):
                pass
        except InputError:
            refused += 1
    assert refused > len(places) * 3 // 4  # The rest is names and numbers that could be meant.


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.type": "adapter"}, "the type 'adapter'"),
        ({"llama.expert_count": 8}, "llama.expert_count"),
        ({"llama.attention.causal": False}, "llama.attention.causal"),
        ({"llama.pooling_type": 3}, "llama.pooling_type"),
        ({"llama.rope.dimension_count": 16}, "llama.rope.dimension_count=16"),
        ({"llama.rope.scaling.type": "longrope"}, "longrope"),
        ({"llama.rope.scaling.yarn_attn_factor": 0.87}, "yarn_attn_factor"),
        ({"llama.rope.freq_base": 10.0}, "other factors in rope_freqs"),
        ({"prism.hadamard.version": 1}, "prism.hadamard"),
        ({"tokenizer.ggml.pre": "deepseek-coder"}, "pre-tokenizer 'deepseek-coder'"),
        ({"tokenizer.ggml.model": "t5"}, "tokenizer of the kind 't5'"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, "normalizer.lowercase"),
    ],
)
def test_a_setting_that_is_not_applied_is_refused_by_name(metadata, message, contents, load, tmp_path):
    contents.metadata |= metadata
    with pytest.raises(UnsupportedError, match=message):
        load(contents.write(tmp_path / "model.gguf"))


def test_other_architectures_tensors_and_types_are_refused_by_name(contents, load, tmp_path):
    path = tmp_path / "model.gguf"
    contents.tensors["blk.0.ffn_up.scale"] = np.ones(1, np.float32)
    with pytest.raises(UnsupportedError, match=r"the tensor 'blk\.0\.ffn_up\.scale'"):
        load(contents.write(path))
    entry = b"ffn_up.scale" + struct.pack("<IQ", 1, 1)
    path.write_bytes(path.read_bytes().replace(entry + b"\0", entry + b"\xc8"))
    with pytest.raises(UnsupportedError, match="of the type number 200"):
        load(path)
    with pytest.raises(UnsupportedError, match="big-endian"):
        load(contents.write(path, endianess=gguf.GGUFEndian.BIG))
    contents.architecture = "gemma3"
    with pytest.raises(UnsupportedError, match=r"the architecture 'gemma3'.*qwen35moe"):
        load(contents.write(path))


def test_metadata_that_does_not_fit_the_tensors_is_an_error(contents, load, tmp_path):
    del contents.tensors["blk.0.attn_v.weight"]
    with pytest.raises(InputError, match=r"lacks 1 tensor.*v_proj.*the GGUF metadata stands for config"):
        load(contents.write(tmp_path / "model.gguf"))
    contents.metadata["llama.attention.head_count"] *= 2
    with pytest.raises(InputError, match=r"attn_q\.weight has the shape"):
        load(contents.write(tmp_path / "model.gguf"))
