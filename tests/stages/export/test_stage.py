import json

import numpy as np
import onnx
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from stages.lib.ir import data_file, weights
from stages.lib.ir.interface import WEIGHTS_FILE, Interface
from stages.lib.ir.weight_table import WeightTable
from stages.lib.targets.shared.host import ort
from stages.lib.targets.shared.kernels import linear

HYBRID = ("model=qwen3_5_moe", "until=export")
EXPORTS = [("hw=ai100",), ("hw=ai100", "full_batch_size=2"), ("hw=cpu",), ("hw=cpu", "precision=int4")]


def folder(build, *overrides, part="lang"):
    return build(*overrides).step("export", part).path


@pytest.mark.parametrize("overrides", EXPORTS, ids=" ".join)
@pytest.mark.parametrize("part", ["lang", "vision"])
def test_an_export_opens_in_plain_onnx_and_onnx_runtime(build, overrides, part):
    graph = folder(build, *HYBRID, *overrides, part=part) / "model.onnx"
    onnx.checker.check_model(graph)
    required = [port.name for port in ort.InferenceSession(graph).get_inputs()]
    assert required == [
        port.name for port in Interface.read(graph.parent).inputs if port.name != "num_logits"
    ]


def test_the_ports_are_the_contracts_in_its_order(build):
    interface = Interface.read(
        folder(build, "model=qwen3_vl_moe", "hw=ai100", "full_batch_size=2", "until=export")
    )
    inputs, outputs = ([port.name for port in ports] for ports in (interface.inputs, interface.outputs))
    features = ["vision_embeds", "deepstack_features"]
    assert inputs[:7] == ["input_ids", *features, "position_ids", "image_idx", "past_key.0", "past_value.0"]
    assert inputs[-1] == "batch_index"
    retained = [f"{name}_RetainedState" for name in features + inputs[5:-1]]
    assert outputs == ["logits", *retained[:2], "image_idx_output", *retained[2:]]
    assert interface.inputs[3].shape == (4, "batch_size", "seq_len")
    assert interface.states[0].shape[::2] == ("full_batch_size", "ctx_len")


def test_each_kind_of_layer_is_one_function(build):
    model = onnx.load(folder(build, *HYBRID, "hw=ai100") / "model.onnx", load_external_data=False)
    calls = [node.op_type for node in model.graph.node if node.domain == "pipeline.layers"]
    assert len(calls) > 2
    assert sorted(f.name for f in model.functions if f.domain == "pipeline.layers") == sorted(set(calls))
    assert len(set(calls)) == 2


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_a_tied_embedding_is_stored_once(build, precision):
    built = build("model=gemma2", f"precision={precision}", "until=export")
    sizes = json.loads((built.step("load").path / "model.json").read_bytes())["sizes"]
    assert sizes["tied"]
    assert Interface.read(built.step("export", "lang").path).weights == sizes["parameters"]


@pytest.mark.parametrize("overrides", EXPORTS[::3], ids=" ".join)
@pytest.mark.parametrize("model", ["qwen3_5_moe", "gpt2", "gpt_oss"])
@pytest.mark.slow
def test_the_bytes_do_not_depend_on_how_the_work_is_cut_up(build, monkeypatch, tmp_path, model, overrides):
    overrides = (f"model={model}", "model.layers=3", "until=export", *overrides)
    whole = folder(build, *overrides) / WEIGHTS_FILE
    monkeypatch.setattr(weights, "_BATCH_ELEMENTS", 1000)
    monkeypatch.setattr(weights, "_BAND_ROWS", 7)
    monkeypatch.setattr(data_file, "_SPOOL_BYTES", 64)
    monkeypatch.setattr(data_file, "_MAX_THREADS", 1)
    pieces = folder(build, *overrides, f"cache.dir={tmp_path}") / WEIGHTS_FILE
    assert pieces.read_bytes() == whole.read_bytes()


@pytest.mark.parametrize("model", ["llama", "gpt2"])
def test_a_matrix_too_large_to_transpose_at_once_is_stored_in_pieces(build, monkeypatch, tmp_path, model):
    monkeypatch.setattr(linear, "MAX_MATRIX_ELEMENTS", 20000)
    built = build(f"model={model}", "model.layers=1", "hw=ai100", "ctx_len=128", f"cache.dir={tmp_path}")
    tensors = onnx.load(built.onnx_path, load_external_data=False).graph.initializer
    assert any(".0_" in tensor.name for tensor in tensors)
    assert max(tensor.dims[1] for tensor in tensors if tensor.name.endswith(".T")) <= 256
    assert built.validation["ok"]


def test_jobs_run_only_a_bounded_way_ahead_of_the_writer(monkeypatch):
    monkeypatch.setattr(data_file, "_ELEMENTS_IN_FLIGHT", 20)
    started = []
    jobs = (weights.Batch(10, lambda n=n: (started.append(n), np.array(n))[1:]) for n in range(50))
    for written, (result,) in enumerate(data_file._in_order(jobs)):
        assert result == written
        assert len(started) <= written + 2


def llama_of_widths(folder, hidden, inner):
    torch.manual_seed(0)
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "vocab_size": 256, "num_hidden_layers": 1}
    LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=3)).save_pretrained(folder)
    return f"model={folder}", "precision=int4", "ctx_len=64"


def test_rows_that_only_the_smallest_block_divides_are_quantised(build, tmp_path):
    built = build(*llama_of_widths(tmp_path, 144, 400))
    assert built.validation["ok"]
    stored = [each.weight for each in WeightTable.read(built.step("export", "lang").path).weights]
    assert {weight.scheme.size for weight in stored if weight.spec.role != "vector"} == {16}


def test_rows_that_no_block_divides_are_named(cli, tmp_path):
    ran = cli(*llama_of_widths(tmp_path, 96, 200), "until=export")
    assert "stay in float32" in ran.stderr
    assert "down_proj.weight, with rows of 200" in ran.stderr
