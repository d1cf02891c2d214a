"""Checkpoints to test with: read, edit and load them without the engine."""

import hashlib
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from stages.lib.models.architecture import decoder_class
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.models.checkpoints.opening import open_checkpoint
from stages.lib.models.checkpoints.parameters import Parameters
from stages.lib.models.facts import ModelFacts
from stages.lib.models.miniatures import write_miniature
from stages.lib.models.miniatures.writer import write_checkpoint
from stages.load import stage
from stages.load.names import bare
from stages.load.options import LoadOptions
from stages.progress import Progress

CONFIGS = Path(__file__).parents[3] / "shared" / "configs"
needs_configs = pytest.mark.skipif(not CONFIGS.is_dir(), reason="../shared/configs is absent")


class Memo(dict):
    set = dict.__setitem__

    def file_digest(self, path, progress):
        return hashlib.sha256(path.read_bytes()).hexdigest()


@dataclass
class Loaded:
    folder: Path
    checkpoint: Checkpoint

    @property
    def facts(self):
        return ModelFacts.read(self.folder)

    @property
    def config(self):
        return json.loads((self.folder / "config.json").read_bytes())

    @property
    def notes(self):
        return " ".join(self.facts.notes)

    def parameters(self):
        """By their names without a prefix, which differs between the classes of one family."""
        parameters = Parameters(self.folder, self.checkpoint, Progress())
        return {bare(name): torch.from_numpy(parameters.read(name)) for name in parameters.names}


def load(source, scratch, **options):
    checkpoint = open_checkpoint(str(source), None, Memo(), Progress())
    out = Path(mkdtemp(dir=scratch))
    stage.run(out, LoadOptions(**options), Progress(), checkpoint=checkpoint)
    return Loaded(out, checkpoint)


@cache
def _miniature_files(model_type):
    with TemporaryDirectory() as folder:
        write_miniature(model_type, Path(folder))
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def miniature(model_type, parent):
    """A new copy of a model type's miniature, to edit."""
    folder = Path(mkdtemp(prefix=f"{model_type}-", dir=parent))
    for name, content in _miniature_files(model_type).items():
        (folder / name).write_bytes(content)
    return folder


def resized(model_type, parent, **fields):
    """A miniature whose config has these fields, with seeded weights to match."""
    folder = miniature(model_type, parent)
    remove_weights(folder)
    write_checkpoint(read_config(folder) | fields, folder)
    return folder


def short_hybrid(parent, model_type="qwen3_5_moe", kinds=("linear", "full", "linear")):
    """Qwen3.5's miniature at half its depth, where each kind of layer still feeds the other."""
    layers = {"num_hidden_layers": len(kinds), "layer_types": [f"{kind}_attention" for kind in kinds]}
    text = json.loads(_miniature_files(model_type)["config.json"])["text_config"]
    return resized(model_type, parent, text_config=text | layers)


def overflowing(parent):
    """A mixture of experts whose second layer has activations beyond fp16."""
    folder = miniature("qwen3_moe", parent)
    tensors = read_tensors(folder)
    for name in tensors:
        if "layers.1.mlp.experts." in name and "down_proj" not in name:
            tensors[name] *= 1000
    write_tensors(folder, tensors)
    return folder


def pretrained(folder):
    """Return transformers' own model. Only its eager attention has every feature, such as a soft cap."""
    kind = decoder_class(AutoConfig.from_pretrained(folder))
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def one_pass(model, ids):
    """Return transformers' logits after each of the tokens, computed without a cache."""
    with torch.no_grad():
        return model(torch.tensor(ids)[None], use_cache=False).logits[0].numpy()


def read_tensors(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def remove_weights(folder):
    for file in [*folder.glob("*.safetensors*"), *folder.glob("*.bin*")]:
        file.unlink()


def write_tensors(folder, tensors):
    remove_weights(folder)
    save_file({name: x.contiguous().clone() for name, x in tensors.items()}, folder / "model.safetensors")


def read_config(folder):
    return json.loads((folder / "config.json").read_bytes())


def write_config(folder, fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


def edit_json(path, /, **fields):
    path.write_text(json.dumps((json.loads(path.read_bytes()) if path.exists() else {}) | fields))


def edit_config(folder, **fields):
    edit_json(folder / "config.json", **fields)
    return folder


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(actual[name], expected[name].float())] == []
