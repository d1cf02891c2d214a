"""A use that generates, and also opens the second model that $DRAFT's overrides name."""

import os

from stages.lib.models.facts import ModelFacts
from stages.lib.uses import stored_use
from stages.lib.uses.generate.use import Generate


class Drafting(Generate):
    def companions(self, request):
        return {"draft": os.environ["DRAFT"].split()}

    def open(self, bundle, open_session, options, progress):
        program = super().open(bundle, open_session, options, progress)
        if draft := bundle.companions.get("draft"):
            use = stored_use(ModelFacts.read(draft.model).use)
            program.draft = program.closing.enter_context(use.open(draft, open_session, options, progress))
        return program


USE = Drafting()
