run: stages.evaluate.windows:run
tasks: stages.evaluate.tasks:text_tasks
step_of: evaluate
inputs:
  model: {stage: load, files: [config.json, model.json, tokenizer/]}
tools: [transformers, tokenizers, jinja2]
