run: stages.evaluate.measuring:run_on_tasks
tasks: stages.evaluate.tasks:harness_tasks
step_of: evaluate
inputs:
  model: {stage: load, files: [config.json, model.json, tokenizer/]}
  programs: {stage: compile, all_parts: true}
reproducible: false
tools: [lm-eval, datasets, transformers, tokenizers, numpy]
