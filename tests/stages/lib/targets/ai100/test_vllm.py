"""Programs under a client that follows vllm-qaic's contract, on the stand-in card."""

import json

import numpy as np
import pytest

import pipeline
from stages.lib.ir.program_spec import ProgramSpec
from tests.stages.lib.targets.ai100.vllm_client import Client

SHAPES = ("hw=ai100", "prefill_seq_len=16", "ctx_len=128", "image_sizes=[[64,96]]", "until=compile")
REQUESTS = [
    (np.random.default_rng(length).integers(20, 400, length).tolist(), count)
    for length, count in ((5, 14), (37, 3), (1, 6), (60, 8), (20, 4), (16, 2))
]


def settings(program):
    return json.loads((program / "vllm.json").read_text())


@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        ("qwen3_5_moe", ["model.layers=3", "comp_ctx_lengths=[64]", "hw.state_tag=vllmKvCache"]),
        ("gemma2", []),
    ],
)
@pytest.mark.slow
def test_each_prompt_gets_its_own_tokens_beside_idle_rows_and_in_reused_slots(build, sdk, model, overrides):
    overrides = (f"model={model}", *SHAPES, "full_batch_size=3", f"hw.sdk_root={sdk.root}", *overrides)
    path = build(*overrides).step("compile", "lang").path
    sdk.plug_in()
    with pipeline.load_program(path, sdk_root=str(sdk.root)) as program:
        alone = [
            program.generate([prompt], max_new_tokens=count, ignore_stop=True).outputs[0].token_ids
            for prompt, count in REQUESTS
        ]
    assert settings(path)["obstacles"] == []
    client = Client(sdk.root, path / "qpc", mrope=model == "qwen3_5_moe", **settings(path)["engine_args"])
    assert client.serve(REQUESTS) == alone
    assert client.idle_rows

    # Only the last position of a full cache may change. It takes the writes of padding, and is never read.
    before = dict(client.program.memory)
    client.decode([])
    for port in ProgramSpec.read(path).interface.states:
        kept = np.s_[:, :, :-1] if port.state == "full" else ...
        np.testing.assert_array_equal(client.program.memory[port.name][kept], before[port.name][kept])


def test_a_pack_lists_the_settings_that_agree_with_it(cli, tmp_path):
    shapes = ("full_batch_size=2", "prefill_seq_len=16", "ctx_len=64", "hw.mxint8_kv_cache=true")
    ran = cli("pack", "model=llama", "hw=ai100_ultra", *shapes, "--out", tmp_path / "pack")
    assert ran.status == 0, ran.stderr
    assert settings(tmp_path / "pack/language/lang")["engine_args"] == {
        "max_num_seqs": 2,
        "max_model_len": 64,
        "kv_cache_dtype": "mxint8",
        "additional_config": {"device_group": [0, 1, 2, 3], "override_qaic_config": {"prefill_seq_len": 16}},
    }


def test_with_a_tower_vllm_gets_two_engines_the_images_sizes_and_one_chunk_in_a_step(build):
    built = build("model=qwen3_5_moe", "model.layers=3", *SHAPES, "image_sizes=[[60,100],[128,64]]")
    language, tower = (
        settings(built.step("compile", part).path)["engine_args"] for part in ("lang", "vision")
    )
    assert (language["long_prefill_token_threshold"], language["enable_mm_embeds"]) == (16, True)
    assert (tower["runner"], tower["async_scheduling"]) == ("pooling", False)
    for engine in (language, tower):
        overrides = engine["additional_config"]["override_qaic_config"]
        assert (overrides["height"], overrides["width"]) == ([64, 128], [96, 64])


@pytest.mark.parametrize(
    ("overrides", "remedy"),
    [
        ("model=llama batch_size=2", "full_batch_size=2"),
        ("model=llama mode=disaggregated", "hw.state_tag=vllmKvCache"),
        ("model=qwen3_5_moe model.layers=3 model.vision=false", "Remove model.vision=false"),
    ],
)
def test_the_settings_say_why_vllm_cannot_serve_a_program(build, overrides, remedy):
    program = next(step for step in build(*SHAPES, *overrides.split()).stages if step.stage == "compile")
    (obstacle,) = settings(program.path)["obstacles"]
    assert remedy in obstacle


def test_a_tag_renames_both_ends_of_every_state_in_the_graph_and_for_the_compiler(build):
    built = build(
        "model=qwen3_5_moe", "model.layers=3", "model.vision=false", *SHAPES, "hw.state_tag=vllmKvCache"
    )
    path = built.step("compile").path
    interface, custom_io = ProgramSpec.read(path).interface, (path / "custom_io.yaml").read_text()
    assert "conv_state.0_vllmKvCache" in interface.names
    for port in interface.states:
        for name in (port.name, f"{port.name}_RetainedState"):
            assert "_vllmKvCache" in name and name in interface.names and f"IOName: {name}\n" in custom_io
