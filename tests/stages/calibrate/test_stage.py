"""Calibration in whole builds of miniatures."""

import json
import re

import pytest
import torch

from stages.calibrate import sampling, stage
from stages.errors import InputError, ValidationError
from stages.lib.ir.interface import WEIGHTS_FILE
from stages.lib.probes import prose

INT4 = "precision=int4", "ctx_len=64"
SELF = *INT4, "quantize.calibration=self", "quantize.tokens=1024"


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("calibration") / "text.txt"
    path.write_text(prose.ESSAY[:600])
    return path


def size(built):
    return sum((step.path / WEIGHTS_FILE).stat().st_size for step in built.stages if step.stage == "export")


def stages_built(built):
    return {step.stage for step in built.stages if step.status == "built"}


def test_calibration_loses_less_in_the_same_size(build):
    plain, calibrated = build("model=llama", *INT4), build("model=llama", *SELF)
    assert "calibrate" not in {step.stage for step in plain.stages}
    assert calibrated.validation["kl"] < 0.9 * plain.validation["kl"]
    assert size(calibrated) <= 1.01 * size(plain)
    assert calibrated.reports["calibration"]["tokens"] == 1024
    assert not stages_built(build("model=llama", *SELF))


def test_a_larger_size_is_kept_to_and_loses_less(build):
    small = build("model=llama", *SELF)
    limit = size(small) * 4 // 3
    large = build("model=llama", *SELF, f"quantize.max_size={limit}")
    assert 0.95 * limit < size(large) <= limit
    assert large.validation["kl"] < small.validation["kl"] / 2


def test_a_size_that_is_too_small_names_the_least_that_will_do(build):
    with pytest.raises(InputError, match="take more even at 4 bits") as error:
        build("model=llama", *SELF, "quantize.max_size=10kB")
    least = re.search(r"Give ([\d.]+)MB", str(error.value))[1]
    built = build("model=llama", *SELF, f"quantize.max_size={least}MB", "until=export")
    assert size(built) <= float(least) * 1e6


@pytest.mark.parametrize("model", ["gpt2", "gpt_oss", "qwen3_5_moe"])
@pytest.mark.slow
def test_every_matrix_is_calibrated_whatever_its_layout(build, text, model):
    small = "model.layers=3", "image_sizes=[[64,96]]", "quantize.tokens=256"
    built = build(f"model={model}", *INT4, f"quantize.calibration={text}", *small)
    assert built.validation["ok"]
    specs = json.loads((built.step("transform", "lang").path / "weight_specs.json").read_text())["weights"]
    matrices = {
        name for spec in specs if spec["role"] not in ("vector", "control") for name in spec["parameters"]
    }
    assert set(built.reports["calibration"]["schemes"]) == matrices


def test_experts_that_saw_too_few_tokens_are_counted(build, tmp_path):
    (few := tmp_path / "few.jsonl").write_text(json.dumps({"text": prose.ESSAY[:130]}))
    report = build("model=mixtral", *INT4, f"quantize.calibration={few}", "until=calibrate").reports[
        "calibration"
    ]
    assert 0 < report["experts_fallen_back"] < report["experts"] == 32
    assert f"{report['experts_fallen_back']} of 32 experts saw too few tokens" in report["summary"]


def test_a_file_counts_by_its_content(build, text, tmp_path):
    def built_on(path):
        return stages_built(build("model=llama", *INT4, f"quantize.calibration={path}", "until=export"))

    built_on(text)
    (copy := tmp_path / "copy.txt").write_text(text.read_text())
    assert not built_on(copy)
    copy.write_text(text.read_text().upper())
    assert built_on(copy) == {"calibrate", "export"}


def test_a_model_samples_the_same_text_with_its_layers_on_disk(build, monkeypatch, tmp_path):
    sampled = []

    def complete(network, passages, *others, own=sampling._complete):
        sampled.append(own(network, passages[:, :12], *others))
        return torch.cat([sampled[-1]] * 3, 1)

    monkeypatch.setattr(sampling, "_complete", complete)
    for limit in (10**9, 0):
        monkeypatch.setattr(sampling, "_RESIDENT_PARAMETERS", limit)
        build(
            "model=qwen3_5",
            "model.layers=3",
            *SELF,
            "quantize.tokens=256",
            "until=calibrate",
            f"cache.dir={tmp_path}",
            force="calibrate",
        )
    assert torch.equal(*sampled)


def test_a_fault_in_what_calibration_wrote_fails_validation(build, text, monkeypatch, tmp_path):
    def swapping_rows(*arguments, own=stage.round_matrices):
        return tuple(part[:, [1, 0, *range(2, part.shape[1])]] for part in own(*arguments))

    monkeypatch.setattr(stage, "round_matrices", swapping_rows)
    with pytest.raises(ValidationError, match="further from the checkpoint's than calibration"):
        build("model=llama", "model.layers=1", *INT4, f"quantize.calibration={text}", f"cache.dir={tmp_path}")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["quantize.calibration=self"], "Add precision=int8 or precision=int4"),
        (["quantize.max_size=9MB", "hw=ai100"], r"not fp16\. Add precision=int4\."),
        ([*INT4, "quantize.max_size=big"], "quantize.max_size: Cannot read the size"),
        ([*INT4, "quantize.tokens=3"], "quantize.tokens is 3"),
        ([*INT4, "quantize.calibration=absent.txt"], "absent.txt"),
    ],
)
def test_a_request_that_cannot_be_met_names_its_remedy(build, overrides, message):
    with pytest.raises(InputError, match=message):
        build("model=llama", *overrides)
