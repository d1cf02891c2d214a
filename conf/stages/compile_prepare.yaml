run: stages.compile.prepare:run
tasks: stages.compile.tasks:prepare_tasks
step_of: compile
inputs:
  export: {stage: export}
  model: {stage: load, files: [config.json, model.json, tokenizer/]}  # Only tuning reads it.
  adapters: {stage: adapter, all_parts: true, optional: true}
inside: export
folder: prepared
