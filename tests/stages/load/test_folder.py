import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from stages.errors import InputError, StageError, UnsupportedError
from stages.lib.models.checkpoints.opening import open_checkpoint, open_miniature
from stages.progress import Progress
from tests.support.checkpoints import Memo, assert_same_tensors, read_tensors, remove_weights

INDEX = "model.safetensors.index.json"
SHARD = "model.safetensors-00002-of-00003.safetensors"


def opened(source):
    return open_checkpoint(str(source), None, Memo(), Progress())


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_copy_elsewhere_loads_to_the_same_bytes(miniature, load, tmp_path):
    folder = miniature("qwen3_5_moe")
    copy = shutil.copytree(folder, tmp_path / "a b=c,d")
    (copy / "README.md").write_text("Not part of the model.")
    first, second = load(folder), load(copy)
    assert contents(first.folder) == contents(second.folder)
    assert first.checkpoint.files == second.checkpoint.files
    assert first.checkpoint.weights == second.checkpoint.weights


@pytest.mark.parametrize("name", [SHARD, INDEX, "tokenizer.json"])
def test_a_git_lfs_pointer_is_named_with_the_remedy(name, miniature):
    folder = miniature("qwen3_5_moe")
    (folder / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(InputError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        opened(folder)


def test_an_absent_shard_is_named_with_the_remedy(miniature):
    folder = miniature("qwen3_5_moe")
    (folder / SHARD).unlink()
    with pytest.raises(InputError, match=f"lacks {SHARD}.*Download"):
        opened(folder)


@pytest.mark.parametrize(
    "shard", ["../x.safetensors", "/x.safetensors", "a\\x.bin", "a\0.bin", "x.py", 7, None]
)
def test_an_index_cannot_reach_outside_its_folder(shard, miniature):
    folder = miniature("qwen3_5_moe")
    shutil.copy(folder / SHARD, folder.parent / "x.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": shard}}))
    with pytest.raises(InputError, match="lies beside the index"):
        opened(folder)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model.onnx", r"model\.onnx.*model\.safetensors, pytorch_model\.bin"),
        ("model-00001-of-00002.safetensors", r"with their \.index\.json"),
    ],
)
def test_weights_in_another_format_are_refused_by_name(name, message, miniature):
    folder = miniature("llama")
    remove_weights(folder)
    (folder / name).write_text("{}")
    with pytest.raises(UnsupportedError, match=message):
        opened(folder)


def test_of_two_shards_with_one_tensor_the_index_decides(miniature, load, build):
    folder = miniature("llama")
    tensors, expected = read_tensors(folder), load(folder).parameters()
    remove_weights(folder)
    save_file(tensors, folder / "a.safetensors")
    stale = {"model.norm.weight": -tensors["model.norm.weight"]}
    save_file(stale | {"other": torch.zeros(1)}, folder / "b.safetensors")
    weight_map = dict.fromkeys(tensors, "a.safetensors") | {"other": "b.safetensors"}
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    loaded = load(folder)
    assert_same_tensors(loaded.parameters(), expected)
    assert re.search(
        r"more than one shard, and read from the one that the index names.*model\.norm", loaded.notes
    )
    build(
        f"model={folder}", "model.layers=1", "ctx_len=32"
    )  # transformers would take the last, and disagree.

    del weight_map["model.norm.weight"]
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(
        InputError, match=r"in a\.safetensors and in b\.safetensors, and its index names neither"
    ):
        load(folder)


def test_a_config_alone_loads_but_has_no_parameters(miniature, load):
    folder = miniature("llama")
    remove_weights(folder)
    loaded = load(folder)
    assert loaded.facts.layers == 4
    with pytest.raises(InputError, match="has a config but no weights"):
        loaded.parameters()


def test_what_is_no_checkpoint_gets_a_message(miniature, tmp_path):
    for source, message in {
        tmp_path / "absent": "does not exist",
        tmp_path: "has no config.json",
        miniature("llama") / "config.json": "is a file. Give the folder",
    }.items():
        with pytest.raises(InputError, match=message):
            opened(source)


def test_a_checkpoint_that_changes_during_a_build_fails_it(miniature, load):
    folder = miniature("llama")
    loaded = load(folder)
    loaded.checkpoint.check_unchanged()
    (folder / "model.safetensors").write_bytes(b"cut")
    for step in (loaded.parameters, loaded.checkpoint.check_unchanged):
        with pytest.raises(StageError, match=r"model\.safetensors changed during the build"):
            step()


@pytest.mark.parametrize(
    "settings",
    [
        {"eos_token": "a", "added_tokens_decoder": {"1": None, "x": {}}},
        {"eos_token": {"content": 3}, "added_tokens_decoder": []},
        {"eos_token": ["a"]},
    ],
)
def test_odd_tokenizer_settings_do_not_stop_a_build(settings, miniature, load):
    folder = miniature("llama")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "tokenizer.json").write_text('{"added_tokens": [7]}')
    assert load(folder).facts.stop_token_ids == (505, 507)


def test_a_miniature_is_written_once_and_again_if_damaged(tmp_path):
    def llama(seed=0, generator="one"):
        return open_miniature("llama", seed, None, tmp_path, Memo(), Progress(), generator=generator)

    first = llama()
    assert llama().stamps == first.stamps
    (first.root / "model.safetensors").unlink()
    assert llama().weights == first.weights
    assert llama(seed=1).weights != first.weights
    assert llama(generator="two").root != first.root
    with pytest.raises(InputError, match="not a model type"):
        open_miniature("../llama", 0, None, tmp_path, Memo(), Progress(), generator="one")


def test_reading_parameters_imports_nothing_heavy():
    script = "import sys; from stages.lib.models.checkpoints import opening, parameters; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert not {"torch", "transformers", "huggingface_hub"} & set(modules.split())
