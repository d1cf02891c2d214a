"""A companion is a further model that a build's use names, such as a draft. It is an ordinary build."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from pipeline.building.workspace import SweepBuild, Workspace
from pipeline.config.composition import Composer
from pipeline.config.stages import COMPILE
from stages.errors import BuildError, InputError, StageError
from stages.lib.request import Request
from stages.lib.settings import MACHINE_KEYS

_SHARED_KEYS = ("hw", "until", *MACHINE_KEYS)
"""A companion is built and run where its owner is, so its overrides cannot set these."""


def add_companions(workspace: Workspace, build: SweepBuild) -> None:
    """Compose the companions' configs, once the build's own model is known.

    Each takes its owner's precision and shapes unless its overrides say otherwise. The user's primary config
    describes the owner, so it does not apply.
    """
    request = build.request
    inherited = {"precision": request.precision, "mode": request.config.mode, **vars(request.shapes)}
    for name, overrides in request.use.companions(request).items() if COMPILE in build.stages else ():
        with blaming(name):
            composer = Composer(workspace.invocation.config_dir, has_primary=False)
            (settings,) = composer.sweep(overrides, multirun=False)
            given = {setting.key.partition(".")[0] for setting in settings}
            if not name.isidentifier() or "model" not in given or given & {*_SHARED_KEYS, "seq"}:
                raise InputError(
                    "Its name must be one word. Its overrides must name a model, and cannot set seq, "
                    f"{', '.join(_SHARED_KEYS)}."
                )
            taken = {key: value for key, value in inherited.items() if key not in given}
            taken |= {key: getattr(request.config, key) for key in _SHARED_KEYS}
            other = SweepBuild(settings, build.stages)
            other.request = Request(replace(composer.compose(settings).config, **taken), frozenset())
            other.request.check()
            build.companions[name] = other


def check_companion(request: Request) -> None:
    if request.use.companions(request):
        raise InputError("It names companions of its own, which is not supported.")


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """An error in the block says which companion it is about."""
    try:
        yield
    except BuildError as error:
        kind = InputError if isinstance(error, InputError) else StageError
        raise kind(f"The companion model {name!r} cannot be built. {error}") from error
