"""The engine keys, stores, shares and schedules the runs of stages. It knows nothing of what they do.

Each task of a stage is a *node*. Once the artifacts that a node reads are known, it becomes an *action* with
a key. The *survey* follows keys through the local and remote caches as far as they lead, which is all that
`plan` does. A build takes the hits, fetches what it can, runs the rest, and surveys again after each outcome.
So when a stage reruns and writes the same bytes, nothing after it runs.
"""
