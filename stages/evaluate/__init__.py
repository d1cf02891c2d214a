"""The evaluate stage measures a program on a user's own text, and on lm-evaluation-harness's tasks."""
