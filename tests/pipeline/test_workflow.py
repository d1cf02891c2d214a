import re
import subprocess

from tests.pipeline.servers import program
from tests.pipeline.toy import REPOSITORY


def test_the_manuals_workflow_passes_actionlint():
    (workflow,) = re.findall(r"```yaml\n(name:.*?)```", (REPOSITORY / "docs/ci.md").read_text(), re.DOTALL)
    ran = subprocess.run(
        [program("actionlint"), "-"], input=workflow, capture_output=True, text=True, check=False
    )
    assert ran.returncode == 0, ran.stdout
