run: stages.prefixes.openings:run
tasks: stages.prefixes.tasks:token_tasks
step_of: prefixes
on_request: true
inputs:
  model: {stage: load, files: [config.json, model.json, tokenizer/]}
folder: _stages/opening
tools: [transformers, tokenizers, jinja2]
