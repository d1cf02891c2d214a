"""Weights that a stage has packed, with zero points, go through a whole build."""

from pathlib import Path

import pytest
import yaml

from stages.lib.ir.interface import WEIGHTS_FILE
from stages.lib.ir.weight_table import WeightTable
from stages.lib.quantize.blocks import Blocks
from tests.stages.export import packing_stage

BLOCKS = Blocks(4, 32, zero_points=True)
STAGES = Path(__file__).parents[3] / "conf" / "stages"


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
