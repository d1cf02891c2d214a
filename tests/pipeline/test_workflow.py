import subprocess

from tests.pipeline.servers import program
from tests.support.manual import ROOT, blocks


def test_the_manuals_workflow_passes_actionlint():
    workflow = dict(blocks(ROOT / "docs/guides/ci.md"))["yaml"]
    ran = subprocess.run(
        [program("actionlint"), "-"], input=workflow, capture_output=True, text=True, check=False
    )
    assert ran.returncode == 0, ran.stdout
