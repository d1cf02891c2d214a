"""Models as transformers defines them: their configs, checkpoints, families and miniatures."""
