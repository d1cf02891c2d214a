"""The runtime loads programs, and turns prompts into tokens with them.

A program keeps one sequence of tokens in each of its slots, and three objects share the work. The scheduler
(`scheduling`) decides how many tokens of which requests run next. An allocator (`state`) knows where each
slot's state lies. A runner (`runners`) builds the inputs and calls the target's `Session`. Only the runner
touches tensors, so the other two are tested without a model.

There are two pairs of allocator and runner. With *pages*, on our CPU kernels, the runtime owns the memory,
and one run takes any sequences' tokens end to end. With *slots*, the session holds a row of fixed size for
each sequence. A card moves that state only whole and only in a run, so the thresholds for copying it are
high. They are estimates, which no card has tried.

Validation and evaluation bypass the scheduler, and drive the slots through `Sequences`.
"""
