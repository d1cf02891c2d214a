"""The source files in a key, against what the real stages really import."""

import pickle
import subprocess
import sys

import pytest

from pipeline.building.executor import Executor, Policy
from pipeline.building.workspace import Invocation, Workspace
from pipeline.engine.execution.calls import call_for
from stages.progress import Progress
from tests.pipeline.toy import REPOSITORY

EACH_IN_A_FORK = """
import os, pathlib, pickle, pkgutil, sys
import onnx_ir, onnxruntime, transformers.models.qwen3_5_moe.modeling_qwen3_5_moe

for path in map(pathlib.Path, sys.argv[1:]):
    if os.fork() == 0:
        run, arguments, inputs = pickle.loads(path.read_bytes())
        pkgutil.resolve_name(run)(*arguments, **inputs)
        files = [module.__file__ for name, module in sys.modules.items() if name.split(".")[0] == "stages"]
        path.write_text("\\n".join(map(os.path.relpath, files)))
        os._exit(0)
    assert os.wait()[1] == 0
"""


@pytest.mark.slow
def test_a_key_has_every_file_that_its_stage_imports(tmp_path):
    small = "model.layers=3", "prefill_seq_len=16", "ctx_len=32", "image_sizes=[[64,96]]"
    sweep = Invocation(("model=qwen3_5_moe", "hw=cpu,ai100", *small), multirun=True)
    with Workspace(sweep, Progress()) as workspace:
        Executor(workspace, Policy()).run()
    assert len(workspace.alive) == 2
    kinds = {(each.node.stage.name, *each.recipe["sources"]): each for each in reversed(workspace.outcomes)}
    listings = {tmp_path / f"{action.key}.call": action for action in kinds.values()}
    for path, action in listings.items():
        call = call_for(action, workspace.store.root, path.with_suffix(""))
        call.out.mkdir()
        path.write_bytes(pickle.dumps((call.run, (call.out, call.options, Progress()), call.inputs)))
    subprocess.run([sys.executable, "-c", EACH_IN_A_FORK, *listings], cwd=REPOSITORY, check=True)
    for path, action in listings.items():
        imported, stage = set(path.read_text().split()), action.node.stage
        assert stage.run.partition(":")[0].replace(".", "/") + ".py" in imported
        assert imported - set(action.recipe["sources"]) == set(), f"add them to conf/stages/{stage.name}.yaml"
