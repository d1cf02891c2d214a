import shutil
from contextlib import closing
from pathlib import Path

from pipeline.building import checkpoints
from pipeline.engine.cache.store import Store
from pipeline.engine.code import CodeReader
from stages.lib.settings import ModelConfig
from stages.progress import Progress
from tests.pipeline.toy import write_adapter, write_checkpoint

SIZE = 2**17


def test_load_is_imported_beside_the_hashing_only_when_it_will_run(toy, monkeypatch):
    imports = []
    monkeypatch.setattr(checkpoints, "LARGE_FILE", SIZE)
    monkeypatch.setattr(checkpoints, "import_stage", imports.append)

    def imports_after(weights):
        toy.build(f"model={write_checkpoint(toy.folder / 'any', weights * SIZE)}", "until=load")
        return len(imports)

    assert [imports_after(weights) for weights in (b"a", b"a", b"b", b"a")] == [1, 1, 2, 2]
    shutil.rmtree(toy.cache / "_state")
    assert imports_after(b"b") == 2


def test_another_node_opens_an_adapter_and_its_base_from_any_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_checkpoint(Path("base"))
    write_adapter(Path("runs/best"), base_model_name_or_path="base")
    model = ModelConfig(source="runs", subfolder="best")
    with closing(Store(tmp_path / "cache", Progress())) as store:
        given = checkpoints.CheckpointInput(
            checkpoints.open_model(model, store, CodeReader(store.index)), model, True
        )
        monkeypatch.chdir("base")
        assert given.open_again(store).digests == given.digests
    assert given.value.weights.keys() == {"model.safetensors", "adapter_model.safetensors"}
