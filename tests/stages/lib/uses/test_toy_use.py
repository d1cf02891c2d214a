"""The manual's use is built, validated, packed and run from its own folder."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from transformers import BertModel

import pipeline
from stages.lib import uses
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.probes.statistics import relative_error
from stages.lib.targets import find_target
from tests.stages.lib.uses.conftest import forget
from tests.support.checkpoints import edit_config

TEXTS = [[5, 6, 7], list(range(3, 53)), [8]]


@pytest.fixture
def toy(manual, bert):
    return f"model={bert}", "model.use=pooling.use", "batch_size=2", "ctx_len=64"


@pytest.fixture
def variant(manual, tmp_path, monkeypatch):
    """`variant(file, old, new)` copies the manual's use with one edit, and gives its name."""

    def copy(file, old, new):
        folder = shutil.copytree(
            manual / "pooling", tmp_path / "edited", ignore=shutil.ignore_patterns("__*")
        )
        text = (folder / file).read_text()
        assert old in text
        (folder / file).write_text(text.replace(old, new))
        (folder / "__init__.py").touch()
        monkeypatch.syspath_prepend(tmp_path)
        return "edited.use"

    yield copy
    forget("edited")


def pooled(folder, texts):
    model = BertModel.from_pretrained(folder)
    with torch.no_grad():
        return np.stack([model(torch.tensor([ids])).last_hidden_state[0].mean(0) for ids in texts])


@pytest.mark.parametrize(
    ("hw", "precision", "tolerance"), [("cpu", "fp32", 1e-5), ("cpu", "int8", 0.05), ("ai100", "fp16", 5e-3)]
)
def test_its_pack_gives_transformers_vectors(cli, toy, bert, tmp_path, hw, precision, tolerance):
    ran = cli("pack", *toy, f"hw={hw}", f"precision={precision}", "--out", tmp_path / "pack", "--json")
    assert ran.status == 0, ran.stderr
    (built,) = ran.json["builds"]
    assert list(built["programs"]) == ["encoder_qpc_path"]
    assert "BertModel/BertModelPoolingWrapper-" in built["onnx_path"]
    report = built["validation"]
    assert report["ok"] and report["weights_checked"] and "the probe '40 tokens'" in report["covered"]
    assert report["figures"]["error"] < tolerance
    assert (report["peak_activation"] is not None) == (hw == "ai100")
    spec = ProgramSpec.read(tmp_path / "pack/encoder/encoder")
    assert [symbols["seq_len"] for symbols in spec.specializations] == [16, 64]
    assert not spec.interface.states and not spec.part.graph.keeps_state
    with pipeline.load_program(tmp_path / "pack") as program:
        assert relative_error(program.embed(TEXTS), pooled(bert, TEXTS)).max() < tolerance


def test_it_runs_on_the_stand_in_card(build, toy, bert, sdk):
    sdk.plug_in()
    built = build(*toy, "hw=ai100", f"hw.sdk_root={sdk.root}")
    assert built.validation["runner"].startswith("Cloud AI 100")
    with pipeline.load_program(built.programs["encoder_qpc_path"], sdk_root=str(sdk.root)) as program:
        assert relative_error(program.embed(TEXTS), pooled(bert, TEXTS)).max() < 5e-3


def test_a_shipped_program_that_strays_fails_validation(build, toy, monkeypatch):
    cpu = type(find_target("cpu"))
    open_session = cpu.open_session

    def open_faulty(*given):
        run = (session := open_session(*given)).run
        session.run = lambda feeds: {"output": run(feeds)["output"] * 1.01}
        return session

    monkeypatch.setattr(cpu, "open_session", open_faulty)
    with pytest.raises(
        pipeline.ValidationError, match=r"graph is right, but running in fp32 puts its output 0\.01"
    ):
        build(*toy, "ctx_len=40")


def test_it_is_planned_and_reported(cli, toy, tmp_path):
    assert cli("plan", *toy, "hw=ai100").status == cli("plan", *toy).status == 0
    reports = [word for suffix in ("md", "html", "csv") for word in ("--report", tmp_path / f"r.{suffix}")]
    assert cli(*toy, *reports).status == 0
    assert "encoder" in (tmp_path / "r.csv").read_text()


def test_a_wrapper_that_attends_to_padding_fails_validation(build, toy, variant):
    use = variant("wrapper.py", "self.model(ids, mask,", "self.model(ids, mask * 0 + 1,")
    with pytest.raises(pipeline.ValidationError, match=r"The program is wrong\. Its output for the probe"):
        build(*toy, f"model.use={use}")


def test_a_wrapper_must_give_the_declared_ports(build, toy, variant):
    with pytest.raises(pipeline.UnsupportedError, match=r"gives the ports .*'vector'"):
        build(*toy, "model.use=" + variant("wrapper.py", '{"output"', '{"vector"'))


def test_a_graph_without_state_can_attend_causally(build, toy, bert, variant, tmp_path):
    use = variant("wrapper.py", "token_type_ids=", "use_cache=False, token_type_ids=")
    folder = edit_config(shutil.copytree(bert, tmp_path / "decoder"), is_decoder=True)
    assert build(*toy, f"model={folder}", f"model.use={use}").validation["ok"]


def test_it_cannot_be_resized_when_it_is_opened(build, toy):
    with pytest.raises(pipeline.InputError, match="keeps no state"):
        pipeline.load_program(build(*toy).programs["encoder_qpc_path"], ctx_len=32)


def test_its_short_probe_is_run_on_other_kernels(build, toy, tmp_path, monkeypatch):
    path = build(*toy, "hw.kernels=stock", "ctx_len=48").programs["encoder_qpc_path"]
    monkeypatch.setattr("pipeline.programs.opening.runner_version", lambda *_: "another version")
    monkeypatch.setattr(sys.modules["pooling.program"].Encoder, "run", lambda _, batch: np.ones((1, 64)))
    with pytest.raises(pipeline.ValidationError, match="Its output on a short probe"):
        pipeline.load_program(path)
    monkeypatch.undo()
    monkeypatch.setattr("pipeline.programs.opening.runner_version", lambda *_: "a third version")
    pipeline.load_program(path).close()


def test_a_stored_name_imports_nothing(build, toy):
    path = build(*toy).programs["encoder_qpc_path"]
    forget("pooling")
    with pytest.raises(pipeline.InputError, match=r"the use 'pooling\.use', which is not built in"):
        pipeline.load_program(path)
    assert "pooling.use" not in sys.modules


@pytest.mark.parametrize(
    "words",
    [
        ["generate", "--prompt", "Hello"],
        ["chat"],
        ["bench"],
        ["evaluate", f"evaluate.data={__file__}"],
    ],
    ids=lambda words: words[0],
)
def test_a_command_that_generates_refuses_it_by_name(cli, build, toy, words):
    path = build(*toy).programs["encoder_qpc_path"]
    for ran in (cli(*words, *toy), cli(*words, "--program", path)):
        assert ran.status == 2 and "this one's use is 'pooling.use'" in ran.stderr


@pytest.mark.parametrize(
    "overrides",
    [["mode=disaggregated"], ["validate.max_kl=0.1"], ["precision=int8", "quantize.calibration=self"]],
    ids=str,
)
def test_settings_of_generation_are_refused(build, toy, overrides):
    with pytest.raises(pipeline.InputError, match=r"'pooling\.use'"):
        build(*toy, *overrides)


@pytest.mark.parametrize(
    ("use", "message"),
    [("generat", "Did you mean generate"), ("json", "its USE must be"), ("null", "is an encoder")],
)
def test_a_use_that_will_not_do_is_refused(build, bert, use, message):
    with pytest.raises(pipeline.BuildError, match=message):
        build(f"model={bert}", f"model.use={use}")


RECOGNISES = """
    def recognises(self, checkpoint, progress):
        return self.describe(checkpoint, progress)["kind"] == "bert"

    def describe(self, checkpoint, progress):
        import json

        return {"kind": json.loads(checkpoint.path("config.json", progress).read_text())["model_type"]}


USE ="""


def test_a_built_in_use_is_inferred_from_the_checkpoint(build, bert, variant, tmp_path, monkeypatch):
    variant("use.py", "\n\nUSE =", RECOGNISES)
    monkeypatch.setattr(uses, "__path__", [*uses.__path__, str(tmp_path)])
    cache = f"cache.dir={tmp_path / 'cache'}"
    for model, use, kind in ((bert, "edited", {"kind": "bert"}), ("llama", "generate", {})):
        loaded = build(f"model={model}", "until=transform", cache).step("load").path
        facts = json.loads((loaded / "model.json").read_text())
        assert (facts["use"], facts["use_settings"]) == (use, kind)
