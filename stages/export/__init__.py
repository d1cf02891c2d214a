"""Export: a graph is lowered to a target's dialect and its weights are streamed beside it."""
