"""Change each field of the schema in turn: exactly the right stages run again."""

import json

import pytest
import yaml

from pipeline.config.composition import Composer
from pipeline.config.conversion import leaves
from pipeline.engine import code
from stages.lib.targets import find_target, target_names
from tests.pipeline.toy import STAGES, having, write_adapter, write_checkpoint, write_snapshot

NONE = set()
VALIDATE = {"validate"}
COMPILE = {"compile"} | VALIDATE
EXPORT = {"export"} | COMPILE
WEIGHTS = STAGES - {"transform"}
AI100 = ["hw=ai100", "mode=disaggregated"]
HEXAGON = ["hw=hexagon"]
CALIBRATE = {"calibrate", "reference"} | EXPORT
CALIBRATED = ["precision=int4", "quantize.calibration=self"]
MINIATURE = ["model=llama"]

PER_PROGRAM = {
    "num_cores": ("8", COMPILE),
    "num_devices": ("2", COMPILE),
    "mos": ("1", COMPILE),
    "depth_first": ("true", COMPILE),
    "sub_functions": ("true", COMPILE),
    "experts": ("dense", COMPILE),
    "fp32_nodes": ("[a]", COMPILE),
    "extra_flags": ("['-ols=2']", COMPILE),
    "device_ids": ("[1]", NONE),
}
PARTITIONS = {"partitions": ("2", COMPILE), "partition_file": ("{folder}/slices.json", COMPILE)}
CARD = {
    **PER_PROGRAM,
    # The toy has no draft head, and no other program reads the head's settings.
    **{f"head.{key}": (value, NONE) for key, (value, _) in PER_PROGRAM.items()},
    "sampler": ("device", COMPILE),
    "max_top_k": ("64", COMPILE),
    "vision_size": ("64", COMPILE),
    "head_block_size": ("1", COMPILE),
    "device_gb_per_s": ("200", NONE),
    "devices_per_card": ("4", NONE),
    **{f"{part}.{key}": row for part in ("prefill", "decode", "vision") for key, row in PER_PROGRAM.items()},
    "decode.depth_first": ("false", COMPILE),
    "vision.depth_first": ("false", COMPILE),
    "mxint8_kv_cache": ("true", COMPILE),
    "attention_block_size": ("64", COMPILE),
    "retain_full_kv": ("true", COMPILE),
    "replicate_kv_heads": ("false", NONE),  # On one device there is nothing to replicate.
    "state_tag": ("mine", COMPILE),
    "sdk_version": ("1.20", COMPILE),
    "sdk_root": ("{folder}", NONE),
    "cores_per_device": ("32", NONE),
    "device_memory_gib": ("15", NONE),
    "core_tflops": ("4.5", NONE),
}
CHANGES = {
    # key: (the overrides of both builds, the new value, the stages that run again)
    "model.source": ([], "{folder}/tuned", WEIGHTS),
    "model.revision": (["model.source=Owner/Toy"], "a" * 40, WEIGHTS),
    "model.subfolder": (["model.source={folder}", "model.subfolder=tuned"], "tuned/inner", WEIGHTS),
    "model.gguf_file": (["model.source={folder}", "model.gguf_file=one.gguf"], "other.gguf", WEIGHTS),
    "model.adapter": ([], "{folder}/lora", WEIGHTS),
    "model.adapter_revision": (["model.adapter=Owner/Lora"], "a" * 40, WEIGHTS),
    "model.adapter_subfolder": (["model.adapter={folder}/lora"], "inner", WEIGHTS),
    "model.miniature": (MINIATURE, "qwen2", STAGES),
    "model.seed": (MINIATURE, "1", WEIGHTS),
    "model.real_preset": (MINIATURE, "other", {"load"}),
    "model.layers": ([], "1", STAGES),
    "model.vision": ([], "false", STAGES),
    "model.split_images": ([], "false", {"load"}),
    "model.chat_template": ([], "{folder}/own.jinja", {"load"}),
    "model.use": ([], "generate", {"load"}),
    "batch_size": ([], "2", COMPILE),
    "prefill_seq_len": ([], "64", COMPILE),
    "ctx_len": ([], "512", COMPILE),
    "full_batch_size": (AI100, "2", EXPORT),
    "kv_cache_batch_size": ([*AI100, "full_batch_size=2"], "4", COMPILE),
    "comp_ctx_lengths": (AI100, "[64]", COMPILE | {"reference"}),
    "precision": ([], "int8", EXPORT | {"reference"}),
    "mode": ([], "disaggregated", COMPILE),
    "image_sizes": ([], "[[64,64]]", COMPILE | {"reference"}),
    "until": ([], "compile", NONE),
    "speculation.method": ([], "lookup", COMPILE),
    "speculation.guesses": (["speculation.method=lookup"], "2", COMPILE),
    "speculation.model": ([], "{folder}/tuned", COMPILE),
    "speculation.precision": (["speculation.model={folder}/tuned"], "int8", COMPILE),
    "quantize.calibration": (["precision=int4"], "self", CALIBRATE),
    "quantize.max_size": (CALIBRATED, "1MB", CALIBRATE),
    "quantize.tokens": (CALIBRATED, "512", CALIBRATE),
    "validate.max_kl": ([], "0.3", VALIDATE),
    "validate.max_boundary": (["hw=ai100", "ctx_len=8192"], "0", VALIDATE | {"reference"}),
    "validate.random_weights": ([], "true", VALIDATE),
    "validate.layerwise": ([], "true", VALIDATE | {"reference"}),
    "cache.dir": ([], "{folder}/another", STAGES),
    "cache.remote": ([], "{folder}/remote", NONE),
    "cache.push": ([], "false", NONE),
    "cache.push_private": ([], "true", NONE),
    "cache.timeout_s": ([], "5", NONE),
    "executor": (["cache.remote={folder}/remote"], "ray", NONE),
    "jobs": ([], "2", NONE),
    "memory_gib": ([], "2", NONE),
    "hw.target": ([], "ai100", EXPORT | {"reference"}),
    "hw.provider": (["hw=gpu", "until=compile"], "webgpu", NONE),
    "hw.allow_software": (["hw=gpu", "until=compile"], "true", NONE),
    "hw.state_memory": ([], "2GB", NONE),
    "hw.chip": (HEXAGON, "qcs9075", COMPILE),
    "hw.binary_size": (HEXAGON, "2GiB", COMPILE),
    "hw.host_binaries": (HEXAGON, "false", COMPILE),
    "hw.threads": ([], "1", NONE),
    "hw.kernels": ([], "stock", {"validate"}),
    "hw.fp16_kv_cache": ([], "true", COMPILE),
    "hw.sdk": ([*AI100, "hw.sdk_version=1.19"], "required", NONE),
    **{f"hw.{key}": (AI100, *row) for key, row in CARD.items()},
    **{
        f"hw.{part}{key}": ([*AI100, "hw.num_devices=2"], *row)
        for part in ("", "prefill.", "decode.")
        for key, row in PARTITIONS.items()
    },
}
REFUSED = {f"hw.{part}.{key}" for part in ("vision", "head") for key in PARTITIONS}
"""Only a model that generates has partitions."""


def schema_keys():
    settings = [find_target(target).settings for target in target_names()]
    keys = {*dict(leaves(Composer().schema)), *(key for each in settings for key, _ in leaves(each, "hw."))}
    # The toy runs no program. The tests of evaluation, prefixes and adapters say what their keys rerun.
    # No build takes the keys of `choose`.
    return sorted(
        key
        for key in keys - {"hw", "prefixes", "model.adapters"} - REFUSED
        if not key.startswith(("evaluate.", "choose."))
    )


@pytest.mark.parametrize("key", schema_keys())
def test_a_changed_field_reruns_exactly_its_stages(toy, hub, monkeypatch, key):
    assert key in CHANGES, f"Say in CHANGES which stages {key} reruns."
    write_checkpoint(toy.checkpoint, tower=True)
    write_checkpoint(toy.folder / "tuned", b"tuned", tower=True)
    write_checkpoint(toy.folder / "tuned/inner", b"inner", tower=True)
    write_adapter(write_adapter(toy.folder / "lora") / "inner", b"inner")
    for name in ("one", "other"):
        (toy.folder / f"{name}.gguf").write_text(json.dumps({"architectures": ["Toy"], "name": name}))
    (toy.folder / "own.jinja").write_text("{{ messages }}")
    devices = [{"deviceId": number, "numCores": 16} for number in range(2)]
    (toy.folder / "slices.json").write_text(json.dumps({"partitions": [{"name": "all", "devices": devices}]}))
    for commit, weights in (("a" * 40, b"old"), ("b" * 40, b"new")):
        write_snapshot(hub, commit, weights)
        write_snapshot(hub, commit, weights, "Lora", write_adapter)
    both, value, expected = CHANGES[key]
    change = f"hw={value}" if key == "hw.target" else f"{key}={value}"
    *both, change = (override.format(folder=toy.folder) for override in (*both, change))
    toy.build(*both)
    build = toy.build(*both, change)
    assert having("built", build) == expected
    assert having("cached", build) | expected == {step.stage for step in build.stages}


def test_an_upgraded_tool_reruns_the_stages_that_use_it(toy, monkeypatch):
    toy.build()
    version = code.tool_version
    monkeypatch.setattr(code, "tool_version", lambda name: "9.9" if name == "onnxruntime" else version(name))
    build = toy.build()
    assert having("built", build) == VALIDATE
    assert build.step("validate").reason == f"onnxruntime {version('onnxruntime')} -> 9.9"


def test_a_miss_is_explained_by_the_nearest_earlier_artifact(toy):
    toy.build("ctx_len=2048")
    toy.build("ctx_len=1024", "batch_size=2")
    assert toy.build().step("compile").reason == "ctx_len 2048 -> 4096"


def test_another_target_is_the_reason_and_not_the_options_that_come_with_it(toy):
    toy.build()
    reason = toy.build("hw=ai100").step("compile").reason
    assert "target cpu -> ai100" in reason and "null" not in reason and "source" not in reason


def test_an_edit_to_what_a_stage_imports_reruns_it(toy, monkeypatch):
    package = toy.folder / "legal"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "words.py").write_text("TEXT = 'one'")
    (package / "unused.py").write_text("")
    (package / "stage.py").write_text(
        "from pipeline.graph.tasks import Task\n"
        "def tasks(request): return [Task(None)]\n"
        "def run(out, options, progress):\n"
        "    from .words import TEXT\n"
        "    (out / 'NOTICE').write_text(TEXT)\n"
    )
    declared = {"run": "legal.stage:run", "tasks": "legal.stage:tasks"}
    (toy.conf / "stages/legal.yaml").write_text(yaml.safe_dump(declared))
    monkeypatch.syspath_prepend(toy.folder)
    toy.build()
    (package / "unused.py").write_text("EDITED = True")
    (package / "words.py").write_text('"""A docstring."""\n\nTEXT = "one"  # A comment.')
    assert having("built", toy.build()) == NONE
    (package / "words.py").write_text("TEXT = 'two'")
    build = toy.build()
    assert having("built", build) == {"legal"}
    assert build.step("legal").reason == "legal/words.py changed"
