import shutil

from pipeline import checkpoints
from tests.pipeline.toy import write_checkpoint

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
