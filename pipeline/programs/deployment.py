"""Makes a pack's deploy/ folder, from which a machine that has only Python can serve it.

This project is not on PyPI, where its name may be a stranger's. So no requirement names it, and the folder
holds a wheel of the very code that wrote the pack.
"""

import base64
import hashlib
import io
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from importlib import metadata
from pathlib import Path, PurePosixPath
from zipfile import ZipFile, ZipInfo

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import stages
from pipeline.engine.code import tool_version
from pipeline.version import COMMIT_FILE, DISTRIBUTION, VERSION, installed_commit, wheel_tag
from stages.errors import InputError
from stages.lib.models.facts import TOKENIZER_FOLDER, ModelFacts
from stages.lib.models.text_facts import VOCABULARY_FILE, TextFacts
from stages.lib.runtime.bundle import Bundle

DEPLOY = PurePosixPath("deploy")
_FOR_TRANSFORMERS = ("sentencepiece", "tiktoken", "torch", "transformers")

_REQUIREMENTS = """\
# What this pack needs to be served, in the versions that packed it, for Python {python}. In this folder:
#   pip install -r requirements.txt ./{wheel}
{pins}
"""
_CONTAINERFILE = """\
# In the pack's folder:
#   docker build -f deploy/Containerfile -t my-model .
#   docker run -p 8000:8000 -e PIPELINE_API_KEY my-model
FROM python:{python}-slim
COPY deploy /deploy
RUN pip install --no-cache-dir -r /deploy/requirements.txt /deploy/{wheel}
COPY --chown=65534:65534 . /pack
USER 65534:65534
ENV PIPELINE_CACHE=/tmp/pipeline
EXPOSE 8000
ENTRYPOINT ["python", "-m", "pipeline", "serve", "--program", "{program}", "--host", "0.0.0.0"]
"""
_UNIT = """\
# With the pack at /opt/pipeline/NAME/pack, and in its folder:
#   python{python} -m venv ../venv
#   ../venv/bin/pip install -r deploy/requirements.txt deploy/{wheel}
#   cp deploy/pipeline@.service /etc/systemd/system/pipeline@NAME.service
#   systemctl enable --now pipeline@NAME
# /etc/pipeline/NAME.env may set PIPELINE_API_KEY, and OPTIONS such as "--host 0.0.0.0 --port 8001".

[Unit]
Description=Language model server %i
After=network.target

[Service]
Type=exec
Environment=PIPELINE_CACHE=%C/pipeline-%i OPTIONS=
EnvironmentFile=-/etc/pipeline/%i.env
ExecStart=/opt/pipeline/%i/venv/bin/python -m pipeline serve --program /opt/pipeline/%i{program} $OPTIONS
# After a new pack has been renamed into place, `systemctl reload` serves it and drops no request.
ExecReload=/bin/sh -c 'kill -USR1 $MAINPID'
DynamicUser=yes
CacheDirectory=pipeline-%i
Restart=on-failure
RestartSec=5
# Status 2 is bad input, such as a damaged pack, which a restart would not mend.
RestartPreventExitStatus=2

[Install]
WantedBy=multi-user.target
"""


def deployment_files(
    bundles: Sequence[Bundle], served: PurePosixPath, presets: Path
) -> dict[PurePosixPath, bytes]:
    """Return the files by their names in the pack. `served` is the folder of the build that they start."""
    try:
        own = metadata.distribution(DISTRIBUTION)
    except metadata.PackageNotFoundError as error:
        raise InputError(
            "pack needs this package to be installed. In its clone, run: pip install ."
        ) from error
    needed = _requirements(own, {extra for bundle in bundles for extra in _extras(bundle)})
    if not any(map(_needs_transformers, bundles)):
        needed = [each for each in needed if each.name not in _FOR_TRANSFORMERS]
    name, wheel = _wheel(own, needed, presets)
    fields = {
        "python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "wheel": name,
        "pins": "\n".join(_pins(needed)),
        "program": "/pack" / served,
    }
    texts = {"requirements.txt": _REQUIREMENTS, "Containerfile": _CONTAINERFILE, "pipeline@.service": _UNIT}
    files = {DEPLOY / file: text.format(**fields).encode() for file, text in texts.items()}
    return files | {DEPLOY / name: wheel}


def _extras(bundle: Bundle) -> list[str]:
    """Return this package's extras that serving it needs. A target's libraries are in that of its name."""
    vision = ModelFacts.read(bundle.model).vision
    return ["serve", bundle.main_spec.target, *(["video"] if vision and vision.video_token_id else [])]


def _needs_transformers(bundle: Bundle) -> bool:
    """Say whether the model takes images, or has one of the few tokenizers that run Python code."""
    folder = bundle.model / TOKENIZER_FOLDER
    text = TextFacts.read(folder)
    runs_python = text.fill_token is not None or not (text.problem or (folder / VOCABULARY_FILE).is_file())
    return runs_python or bundle.tower_spec is not None


def _requirements(distribution: metadata.Distribution, extras: Collection[str]) -> list[Requirement]:
    """Return what a distribution requires on this platform, with these of its extras."""
    return [
        each
        for each in map(Requirement, distribution.requires or ())
        if each.marker is None or any(each.marker.evaluate({"extra": extra}) for extra in ("", *extras))
    ]


def _pins(needed: Iterable[Requirement]) -> list[str]:
    """Return the installed version of all that these lead to. One that is not installed keeps its range."""
    pins, seen, pending = {}, set(), list(needed)
    while pending:
        each = pending.pop()
        if (key := (name := canonicalize_name(each.name), frozenset(each.extras))) not in seen:
            seen.add(key)
            version = tool_version(name)
            pins[name] = f"{name}=={version}" if version else f"{name}{each.specifier}"
            pending += _requirements(metadata.distribution(name), each.extras) if version else ()
    return sorted(pins.values())


def _wheel(own: metadata.Distribution, needed: Sequence[Requirement], presets: Path) -> tuple[str, bytes]:
    """Return the name and the bytes of a wheel of the running package, which requires only what is needed."""
    folders = {"pipeline": Path(__file__).parents[1], "stages": Path(stages.__path__[0])}
    files = {
        f"{top}/{name}": path.read_bytes()
        for top, folder in (folders | {"pipeline/conf": presets}).items()
        for path in sorted(folder.rglob("*"))
        if not re.search(r"(^|/)(\.|__pycache__)", name := path.relative_to(folder).as_posix())
        and path.is_file()
    }
    stem = f"{DISTRIBUTION.replace('-', '_')}-{VERSION}"
    info, tag = f"{stem}.dist-info", wheel_tag()
    fields = ["Metadata-Version: 2.1", f"Name: {DISTRIBUTION}", f"Version: {VERSION}"]
    fields += [f"Requires-Python: {own.metadata['Requires-Python']}"]
    fields += [f"Requires-Dist: {each.name}{each.specifier}" for each in needed]
    texts = {
        "METADATA": "".join(f"{field}\n" for field in fields),
        "WHEEL": f"Wheel-Version: 1.0\nGenerator: {DISTRIBUTION}\nRoot-Is-Purelib: false\nTag: {tag}\n",
        "entry_points.txt": own.read_text("entry_points.txt"),
        "licenses/LICENSE": own.read_text("licenses/LICENSE"),
        f"extra_metadata/{COMMIT_FILE}": installed_commit(),
    }
    files |= {f"{info}/{name}": text.encode() for name, text in texts.items() if text}
    record = "".join(f'"{name}",sha256={_digest(data)},{len(data)}\n' for name, data in files.items())
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()
    with ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(ZipInfo(name), data)  # It has a fixed date, so equal code gives equal bytes.
    return f"{stem}-{tag}.whl", buffer.getvalue()


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
