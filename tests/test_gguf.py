"""GGUF files go through whole builds."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from transformers import AutoTokenizer

import pipeline
from stages.lib.ir.interface import WEIGHTS_FILE
from stages.lib.ir.weight_table import WeightTable
from stages.lib.models.text_facts import VOCABULARY_FILE
from stages.lib.quantize.blocks import Blocks
from tests.support.adapters import PROMPTS, logits, write_adapter
from tests.support.checkpoints import one_pass, resized, short_hybrid
from tests.support.gguf_files import VARIED_TEXTS, converted, transformers_reading
from tests.support.matrices import matrix

SHAPES = "ctx_len=64", "prefill_seq_len=16"
pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "hw"),
    matrix(["Q4_0", "Q8_0"], ["cpu", "ai100"], always=[("Q8_0", "cpu"), ("Q4_0", "ai100")]),
)
def test_blocks_pass_through_and_validate(kind, hw, build, tmp_path):
    path = converted(short_hybrid(tmp_path, kinds=("linear", "full"))).write(tmp_path / "model.gguf", kind)
    precision = "int8" if (kind, hw) == ("Q8_0", "cpu") else "int4"
    built = build(
        f"model={path}",
        f"hw={hw}",
        f"precision={precision}",
        "validate.random_weights=true",
        "speculation.method=off",
        *SHAPES,
    )
    if (kind, hw) == ("Q8_0", "ai100"):
        assert any("were rounded again" in note for note in built.notes)
        return
    assert not any("rounded again" in note for note in built.notes), built.notes
    expected, export, roles = (
        transformers_reading(path).state_dict(),
        built.step("export", "lang").path,
        set(),
    )
    for stored in WeightTable.read(export).weights:
        if isinstance(blocks := (weight := stored.weight).scheme, Blocks):
            values = np.concatenate([expected[name].numpy() for name in weight.spec.parameters])
            runs = values.reshape(len(values), weight.spec.shuffle, -1, values.shape[-1]).swapaxes(1, 2)
            values = runs.reshape(values.shape)[slice(*weight.span or (None,))]
            assert np.array_equal(blocks.decode(stored.parts(export / WEIGHTS_FILE)), values)
            roles.add(weight.spec.role)
    assert roles >= {"matrix", "experts"}


def test_a_renamed_file_hits_and_takes_an_adapter(build, tmp_path):
    base = resized("llama", tmp_path, num_hidden_layers=1)
    path, adapted = converted(base).write(tmp_path / "first.gguf"), write_adapter(base, tmp_path / "lora")
    overrides = f"model.adapter={tmp_path / 'lora'}", "until=compile", *SHAPES
    build(f"model={path}", *overrides)
    shutil.move(path, tmp_path / "second.gguf")
    built = build(f"model={tmp_path}", "model.gguf_file=second.gguf", *overrides)
    assert {step.status for step in built.stages} == {"cached"}
    with pipeline.load_program(built.step("compile", "lang").path) as program:
        np.testing.assert_allclose(program.logits(PROMPTS), logits(adapted), atol=2e-5, rtol=0)


def test_smollm2_builds_from_one_file_and_gives_the_logits_of_its_dequantised_weights(build, cli, tmp_path):
    model = cli("model=smollm2_135m", "--cfg", "job", "--json").json["configs"][0]["model"]
    patterns = ["*.json", "*.txt", "model.safetensors"]
    original = Path(snapshot_download(model["source"], revision=model["revision"], allow_patterns=patterns))
    path = converted(original, "smollm").write(tmp_path / "smollm2.gguf", "Q8_0")
    built = build(f"model={path}", "until=compile", *SHAPES)

    ours = Tokenizer.from_file(str(built.step("load").path / "tokenizer" / VOCABULARY_FILE))
    theirs = Tokenizer.from_file(str(original / "tokenizer.json"))
    assert [ours.encode(text).ids for text in VARIED_TEXTS] == [
        theirs.encode(text).ids for text in VARIED_TEXTS
    ]
    question = "What is the capital of France?"
    prompt = AutoTokenizer.from_pretrained(original).apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True
    )["input_ids"]
    with pipeline.load_program(built.step("compile", "lang").path) as program:
        expected = one_pass(transformers_reading(path), prompt)[-1:]
        np.testing.assert_allclose(program.logits([prompt]), expected, atol=2e-4, rtol=0)
        (answer,) = program.generate(question, max_new_tokens=16).outputs
    assert answer.text.startswith("The capital of France is Paris.")
    assert answer.prompt_tokens == len(prompt)
