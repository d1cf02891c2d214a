"""Each command is a module, which is found by its name. Its docstring is its help.

Each has `add_arguments(group)` for its own flags, and `run(arguments, console)`, which returns the exit
status. `--help` imports them all, so they import anything heavy inside `run`. One that takes several
builds sets `SWEEPS`, and only then does its help list `-m`. One that takes a word, as `cache gc` does,
describes each in `WORDS`. An `EPILOG` ends its help, as it is written.
"""
