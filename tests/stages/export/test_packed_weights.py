"""Packed weights with zero points go through a whole build, from a checkpoint and from a stage."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import yaml

from stages.lib.ir.interface import WEIGHTS_FILE
from stages.lib.ir.weight_table import WeightTable
from stages.lib.models.checkpoints.pieces import Packed
from stages.lib.quantize.blocks import Blocks
from stages.load import stage as load
from tests.checkpoints import miniature, read_tensors, write_tensors
from tests.stages.export import packing_stage

BLOCKS = Blocks(4, 32, zero_points=True)
SUFFIXES = tuple(BLOCKS.layout((1, 32)))
STAGES = Path(__file__).parents[3] / "conf" / "stages"


@pytest.fixture(scope="module")
def packed_checkpoint(tmp_path_factory):
    """A mixture of experts whose matrices are random bytes, which no quantiser would give back."""
    folder, random = miniature("mixtral", tmp_path_factory.mktemp("packed")), np.random.default_rng(0)
    tensors = read_tensors(folder)
    for name in [name for name in tensors if tensors[name].ndim == 2 and ".gate." not in name]:
        dense = tensors.pop(name)
        (_, values), (_, scales), (_, zeros) = BLOCKS.layout(tuple(dense.shape)).values()
        parts = (
            random.integers(0, 256, values, np.uint8),
            random.uniform(0.1, 0.3, scales).astype(np.float32) * float(dense.float().std()),
            random.choice(np.array([0x77, 0x78, 0x87, 0x96, 0x69], np.uint8), zeros),
        )
        tensors |= {name + suffix: torch.from_numpy(x) for suffix, x in zip(SUFFIXES, parts, strict=True)}
    write_tensors(folder, tensors)
    return folder


@pytest.fixture
def reader(monkeypatch):
    """Teach the load stage this layout, as a reader of a published format would."""

    def gather(tensors, block):
        names = [name.removesuffix(SUFFIXES[0]) for name in tensors if name.endswith(SUFFIXES[0])]
        packed = {name: Packed(BLOCKS, *(tensors[name + suffix] for suffix in SUFFIXES)) for name in names}
        return packed | {name: piece for name, piece in tensors.items() if not name.endswith(SUFFIXES)}

    monkeypatch.setattr(load, "apply_scales", gather)


def test_a_packed_checkpoint_passes_through_bit_for_bit(build, packed_checkpoint, reader):
    built = build(f"model={packed_checkpoint}", "precision=int4", "ctx_len=64")
    assert built.validation["ok"]
    given = {
        name: x.numpy() for name, x in read_tensors(packed_checkpoint).items() if name.endswith(SUFFIXES)
    }
    graph = onnx.load(built.step("export", "lang").path / "model.onnx").graph
    shipped = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    layer = "model.layers.1."
    for suffix in SUFFIXES:
        for name in ("model.embed_tokens.weight", "lm_head.weight", f"{layer}self_attn.v_proj.weight"):
            assert shipped[name + suffix].tobytes() == given[name + suffix].tobytes()
        joined = b"".join(given[f"{layer}self_attn.{x}_proj.weight{suffix}"].tobytes() for x in "qk")
        assert shipped[f"{layer}self_attn.q_proj.weight+k_proj.weight{suffix}"].tobytes() == joined
        gate, up = (given[f"{layer}block_sparse_moe.experts.5.{x}.weight{suffix}"] for x in ("w1", "w3"))
        both = shipped[f"{layer}mlp.experts.gate_up_proj{suffix}"][5]
        assert (both[0::2].tobytes(), both[1::2].tobytes()) == (gate.tobytes(), up.tobytes())


@pytest.mark.slow
def test_a_target_that_holds_no_blocks_gets_the_values_that_they_stand_for(build, packed_checkpoint, reader):
    assert build(f"model={packed_checkpoint}", "hw=ai100", "ctx_len=64").validation["ok"]


@pytest.fixture(scope="module")
def with_packing_stage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conf")
    (folder / "stages").mkdir()
    stages = {name: yaml.safe_load((STAGES / f"{name}.yaml").read_text()) for name in ("export", "reference")}
    for stage in stages.values():
        stage["inputs"]["overrides"] = {"stage": "packing", "otherwise": ["lang"]}
    stages["packing"] = {
        "run": f"{packing_stage.__name__}:run",
        "tasks": f"{packing_stage.__name__}:tasks",
        "inputs": {"graph": {"stage": "transform"}, "model": {"stage": "load"}},
        "checkpoint": "weights",
    }
    for name, stage in stages.items():
        (folder / "stages" / f"{name}.yaml").write_text(yaml.safe_dump(stage))
    return folder


@pytest.mark.parametrize("model", ["mixtral", "gpt2"])
@pytest.mark.slow
def test_a_stage_chooses_each_layers_scheme_and_packs_weights_itself(build, with_packing_stage, model):
    overrides = f"model={model}", "precision=int4", "ctx_len=64", "validate.max_kl=10"
    built = build(*overrides, config_dir=with_packing_stage)
    assert built.validation["ok"]
    export = built.step("export", "lang").path
    packed = (built.step("packing", "lang").path / packing_stage.OVERRIDES_DATA).read_bytes()
    schemes = set()
    for stored in WeightTable.read(export).weights:
        spec = stored.weight.spec
        if spec.role in ("matrix", "experts"):
            layer = spec.parameters[0].split(".")[2]
            schemes.add((layer, stored.weight.scheme))
            if layer == "0" and len(spec.parameters) == spec.shuffle == 1:
                assert all(part.tobytes() in packed for part in stored.parts(export / WEIGHTS_FILE))
    assert {pair for pair in schemes if pair[0] != "3"} == {("0", BLOCKS), *packing_stage.BY_LAYER.items()}
    assert {scheme.zero_points for layer, scheme in schemes if layer == "3"} == {False}
