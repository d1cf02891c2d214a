import sys
import textwrap

import pytest

from tests.test_docs import BLOCK, FILE, ROOT


@pytest.fixture(scope="module")
def manual(tmp_path_factory):
    """An importable folder with the files that docs/targets.md tells its reader to write."""
    folder = tmp_path_factory.mktemp("manual")
    for _, _, indented in BLOCK.findall((ROOT / "docs" / "targets.md").read_text()):
        if file := FILE.match(block := textwrap.dedent(indented)):
            (folder / file[1]).parent.mkdir(parents=True, exist_ok=True)
            (folder / file[1]).write_text(block)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        sys.modules.pop("toy_target", None)
        yield folder
        sys.modules.pop("toy_target", None)
