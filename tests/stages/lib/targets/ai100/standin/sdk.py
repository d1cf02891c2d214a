"""A stand-in for the Cloud AI SDK, written from its documented behaviour. It proves nothing about a card."""

import json
import platform
import shlex
import shutil
import sys
from pathlib import Path

HERE = Path(__file__).parent


class StandInSdk:
    def __init__(self, root):
        self.root = root
        for module, folder in (("qaicrt", f"dev/lib/{platform.machine()}"), ("QAicApi_pb2", "dev/python")):
            (root / folder).mkdir(parents=True)
            shutil.copy(HERE / f"{module}.py", root / folder)
        self.install()
        self.behave()

    def install(self, version="1.22.2.0", compiler="qaic-compile"):
        shutil.rmtree(self.root / "exec", ignore_errors=True)
        call = shlex.join([sys.executable, str(HERE / "compiler.py"), str(self.root), compiler])
        self._write(f"exec/{compiler}", f'#!/bin/sh\nexec {call} "$@"\n')
        for side in ("apps", "platform"):
            xml = f"<versions><ci_build><base_version>{version}</base_version></ci_build></versions>"
            self._write(f"versions/{side}.xml", xml)

    def plug_in(self, devices=1, cores=16, chip="ai100"):
        about = f"\tStatus:Ready\n\tNsp Total:{cores}\n\tNSP IMAGE_VARIANT:AIC{chip[2:]}\n\tMDP+\n"
        blocks = (f"QID {n}\n{about}" for n in range(devices))
        self._write("tools/qaic-util", f"#!/bin/sh\ncat <<END\n{''.join(blocks)}END\n")
        self._write("cards.json", json.dumps([chip, [cores] * devices]))

    def lock_cards(self):
        """List the cards as a user outside the group qaic sees them."""
        lines = "echo 'Failed to open device: Permission denied' >&2; printf 'QID 0\\n\\tStatus:Error\\n'"
        self._write("tools/qaic-util", f"#!/bin/sh\n{lines}\n")

    def behave(self, how="well"):
        """`well`, `reject`, `no binary`, `empty binary`, `deprecated`, `hang` or `no partial buffers`.

        `reject NAME` refuses only the calls that have this flag, or whose graph has this operator.
        With `prefixed names`, the runtime puts a prefix before each binding's name, as it sometimes does.
        """
        self._write("behaviour", how)

    @property
    def calls(self):
        log = self.root / "calls.jsonl"
        return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []

    def _write(self, name, text):
        path = self.root / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
