run: stages.evaluate.agreement:run_original
tasks: stages.evaluate.tasks:expected_tasks
step_of: evaluate
inputs:
  model: {stage: load, files: [config.json, index.json, model.json, tokenizer/]}
checkpoint: weights
reproducible: false
tools: [transformers, torch, tokenizers, jinja2, gguf]
