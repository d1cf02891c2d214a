"""Generation from built programs, against transformers' own `generate`."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import pipeline
from stages.lib.models.miniatures import write_miniature
from tests.pipeline.server.running import as_command
from tests.support.matrices import matrix

SHAPES = ("prefill_seq_len=16", "ctx_len=256", "image_sizes=[[64,96],[128,64]]")
PROMPTS = [np.random.default_rng(length).integers(0, 500, length).tolist() for length in (37, 1, 16, 50, 5)]
MODES = ["mode=combined", "mode=disaggregated"]
BATCHINGS = ["batch_size=1", "batch_size=3", "full_batch_size=2"]
both_targets = pytest.mark.parametrize("hw", ["hw=cpu", "hw=ai100"])


def program_of(build):
    return pipeline.load_program(build.step("compile").path)


def greedy(model, ids, count, **images):
    ids = torch.tensor([ids])
    if images:
        images["mm_token_type_ids"] = (ids == model.config.image_token_id).int()
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **images, **settings)[0, -count:].tolist()


def tokens(program, prompts, count=12, **options):
    generation = program.generate(prompts, max_new_tokens=count, ignore_stop=True, **options)
    return [output.token_ids for output in generation.outputs]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """By family, transformers' model and tokenizer for the preset's miniature."""
    loaded = {}
    for family in ("qwen3_5_moe", "qwen3_vl_moe"):
        write_miniature(family, folder := tmp_path_factory.mktemp(family))
        model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        loaded[family] = model, AutoTokenizer.from_pretrained(folder)
    return loaded


@pytest.fixture(scope="module")
def alone(originals):
    return [greedy(originals["qwen3_5_moe"][0], prompt, 12) for prompt in PROMPTS]


@both_targets
@pytest.mark.parametrize(
    ("mode", "batching"),
    matrix(
        MODES,
        BATCHINGS,
        always=[(MODES[0], BATCHINGS[1]), (MODES[1], BATCHINGS[0]), (MODES[0], BATCHINGS[2])],
    ),
)
@pytest.mark.slow
def test_five_unequal_prompts_each_give_the_tokens_that_they_give_alone(build, alone, hw, mode, batching):
    with program_of(build("model=qwen3_5_moe", hw, mode, batching, *SHAPES, "until=compile")) as program:
        assert tokens(program, PROMPTS) == alone


@both_targets
@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_vl_moe"])
def test_a_question_about_two_photos_gets_transformers_answer(build, originals, tmp_path, hw, family):
    built = build(f"model={family}", hw, "mode=disaggregated", *SHAPES, "until=compile")
    photos = {tmp_path / "wide.png": (64, 96, 3), tmp_path / "tall.png": (130, 60, 3)}
    for path, shape in photos.items():
        Image.fromarray(np.random.default_rng(0).integers(0, 256, shape, np.uint8)).save(path)
    model, tokenizer = originals[family]
    processor = AutoImageProcessor.from_pretrained(built.step("load").path / "tokenizer")
    images = processor([*map(Image.open, photos)], return_tensors="pt")
    marked = "".join(f"<|vision_start|>{'<|image_pad|>' * count}<|vision_end|>" for count in (6, 8))
    ids = tokenizer.encode(f"<|im_start|>user\n{marked}Which?<|im_end|>\n<|im_start|>assistant\n")

    with program_of(built) as program:
        for prompt in ("Which?", ids):
            assert tokens(program, [prompt], images=list(photos)) == [greedy(model, ids, 12, **images)]


def test_text_is_streamed_and_a_seed_repeats_a_sample(build):
    pieces = []
    with program_of(build("model=qwen3_5_moe", *SHAPES, "until=compile")) as program:
        text = program.generate("Hi", max_new_tokens=30, on_text=lambda _, piece: pieces.append(piece))
        first, again, other = (tokens(program, "Hi", temperature=1.0, seed=seed) for seed in (1, 1, 2))
    assert len(pieces) > 1
    assert "".join(pieces) == text.outputs[0].text
    assert first == again != other
    with pytest.raises(pipeline.InputError, match="closed"):
        program.generate("Hi")


def test_a_photo_of_another_size_is_fitted_and_the_output_says_so(cli, tmp_path):
    Image.new("CMYK", (400, 300)).save(photo := tmp_path / "photo.jpg")
    arguments = ("--image", photo, "--prompt", "What?", "--max-new-tokens", 2)
    ran = cli("generate", "model=qwen3_vl_moe", "hw=ai100", *SHAPES, "until=compile", *arguments)
    assert ran.status == 0
    assert "resized to the nearest compiled size, 64 x 96" in ran.stderr


@pytest.mark.parametrize(
    ("setting", "content", "message"),
    [("model.vision=false", None, "text only"), ("model.vision=true", b"GIF89a", "damaged")],
)
def test_an_image_that_cannot_be_used_is_refused_before_the_export(cli, tmp_path, setting, content, message):
    Image.new("RGB", (96, 64)).save(photo := tmp_path / "photo.png")
    photo.write_bytes(content or photo.read_bytes())
    ran = cli(
        "generate", "model=qwen3_vl_moe", setting, f"cache.dir={tmp_path}", "--image", photo, "--prompt", "?"
    )
    assert (ran.status, message in ran.stderr) == (2, True)
    assert not list(tmp_path.rglob("model.onnx"))


@pytest.mark.parametrize(
    ("preset", "chat"),
    [("smollm2_135m", True), pytest.param("distilgpt2", False, marks=pytest.mark.exhaustive)],
)
@pytest.mark.slow
def test_a_real_model_gives_transformers_greedy_tokens_after_a_long_prompt(build, cli, preset, chat):
    source = cli(f"model={preset}", "--cfg", "job", "--json").json["configs"][0]["model"]
    pinned = {"pretrained_model_name_or_path": source["source"], "revision": source["revision"]}
    tokenizer = AutoTokenizer.from_pretrained(**pinned)
    days = (f"On day {day} the ferry carried {day * 7 % 31} sheep across the river." for day in range(1, 27))
    text = " ".join([*days, "Tell the story of the ferryman at length."])
    turn = [{"role": "user", "content": text}]
    ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True) if chat else tokenizer(text)
    assert len(ids["input_ids"]) > 300
    expected = greedy(
        AutoModelForCausalLM.from_pretrained(**pinned, dtype=torch.float32), ids["input_ids"], 64
    )

    assert build(f"model={preset}").validation["ok"]
    ran = cli(
        "generate", f"model={preset}", "--prompt", text, "--max-new-tokens", 64, "--ignore-stop", "--json"
    )
    (output,) = ran.json["outputs"]
    assert (output["token_ids"], output["text"]) == (expected, tokenizer.decode(expected, True))


TURNS = [
    ["Name a colour.", "Another one."],
    ["What is 2 + 3?", "And twice that?", "Thanks!"],
    ["Say hello in French.", "Now in Japanese."],
    ["Who wrote Hamlet?", "When?"],
    ["Name a fruit.", "Is it sweet?"],
]


@pytest.fixture
def smollm2_pack(cli, cache_root, tmp_path, monkeypatch):
    """A pack whose cache is gone. The cache comes back afterwards, since the other tests share it."""
    assert cli("pack", "model=smollm2_135m", "full_batch_size=2", "--out", tmp_path / "pack").status == 0
    hidden = cache_root.rename(tmp_path / "hidden")
    monkeypatch.setenv("PIPELINE_CACHE", str(tmp_path / "empty"))  # A pack's digests are remembered there.
    yield tmp_path / "pack"
    shutil.rmtree(cache_root, ignore_errors=True)  # The server has remembered the pack's digests there.
    hidden.rename(cache_root)


@pytest.mark.slow
def test_five_clients_of_a_served_pack_get_transformers_text_and_counts(cli, smollm2_pack):
    source = cli("model=smollm2_135m", "--cfg", "job", "--json").json["configs"][0]["model"]

    def converse(number):
        messages, answers = [], []
        for question in TURNS[number]:
            messages.append({"role": "user", "content": question})
            fields = {"model": source["source"], "messages": messages, "temperature": 0, "max_tokens": 12}
            if number % 2:
                answer = server.client.chat.completions.create(**fields)
            else:
                with server.client.chat.completions.stream(
                    **fields, stream_options={"include_usage": True}
                ) as stream:
                    answer = stream.until_done().current_completion_snapshot
            answers.append((list(messages), answer))
            messages.append({"role": "assistant", "content": answer.choices[0].message.content})
        assert answer.usage.prompt_tokens_details.cached_tokens > answers[-2][1].usage.prompt_tokens - 16
        return answers

    with (
        as_command("serve", "--program", smollm2_pack, "hw.threads=1") as server,
        ThreadPoolExecutor(5) as clients,
    ):
        turns = [turn for answers in clients.map(converse, range(5)) for turn in answers]

    pinned = {"pretrained_model_name_or_path": source["source"], "revision": source["revision"]}
    tokenizer = AutoTokenizer.from_pretrained(**pinned, padding_side="left")
    prompts = tokenizer.apply_chat_template(
        [messages for messages, _ in turns], add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(**pinned, dtype=torch.float32)
    rows = model.generate(**prompts, max_new_tokens=12, do_sample=False)[:, -12:].tolist()
    for (_, answer), row, mask in zip(turns, rows, prompts["attention_mask"], strict=True):
        stopped = tokenizer.eos_token_id in row
        new = row[: row.index(tokenizer.eos_token_id) + 1] if stopped else row
        assert answer.choices[0].message.content == tokenizer.decode(new, skip_special_tokens=True)
        assert answer.choices[0].finish_reason == ("stop" if stopped else "length")
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (mask.sum(), len(new))
