"""The rounding noise is measured with the exports' weights, so that validation needs no checkpoint."""

from functools import partial

import numpy as np
import pytest

from stages.lib.models.facts import ModelFacts
from stages.lib.probes.arrays import ORIGINAL, ROUNDED, load_arrays
from stages.lib.probes.statistics import relative_error
from stages.lib.runtime.bundle import Bundle, PartFiles
from stages.lib.uses.generate.noise import measure_noise, shipped_model
from stages.lib.uses.generate.outputs import ReferenceIndex
from stages.lib.uses.generate.passes import image_inputs
from stages.progress import Progress

IMAGES = ("image_sizes=[[96,160]]", "prefill_seq_len=16", "ctx_len=512", "model.layers=3")
OTHERS = ("gpt2", "gpt_oss", "gemma3_text", "llama4_text", "nemotron_h", "qwen4_moe")


@pytest.mark.parametrize(
    "overrides",
    [
        ("model=qwen3_5_moe", "model.layers=3", "model.vision=false", "ctx_len=128", "precision=int4"),
        ("model=qwen3_vl_moe", "hw=ai100", *IMAGES),
        *(
            pytest.param((f"model={name}", how, "ctx_len=512"), marks=pytest.mark.exhaustive)
            for name in OTHERS
            for how in ("precision=int4", "hw=ai100")
        ),
    ],
    ids=" ".join,
)
@pytest.mark.slow
def test_the_exports_alone_give_the_references_model_and_its_noise(build, overrides):
    built = build(*overrides)
    programs = {step.part: PartFiles.at(step.path) for step in built.stages if step.stage == "compile"}
    bundle, reference = Bundle(built.step("load").path, programs), built.step("reference").path
    expected = load_arrays(reference, ROUNDED) or load_arrays(reference, ORIGINAL)
    model, probes = shipped_model(bundle), ReferenceIndex.read(reference).probes
    probe = probes[-2]
    inputs = image_inputs(probe, ModelFacts.read(bundle.model).vision)
    ((logits,),) = model.run([partial(model.logits, [probe.token_ids], probe.kept, **inputs)], lambda _: None)
    assert np.max(relative_error(logits, expected[probe.name])) < 1e-5
    assert 1e-8 < measure_noise(bundle, [probes[1], probe], None, Progress()) < 1e-4
