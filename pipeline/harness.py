"""`ProgramLM` gives lm-evaluation-harness a program as its model. It needs the `eval` extra."""

from stages.evaluate.harness_model import ProgramLM

__all__ = ["ProgramLM"]
