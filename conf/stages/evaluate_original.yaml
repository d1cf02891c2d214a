run: stages.evaluate.original:run
tasks: stages.evaluate.tasks:original_tasks
step_of: evaluate
inputs:
  model: {stage: load, files: [config.json, index.json]}
  text: {stage: evaluate_text}
checkpoint: weights
reproducible: false
tools: [transformers, torch, gguf]
