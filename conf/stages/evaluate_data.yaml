run: stages.evaluate.measuring:run_on_text
tasks: stages.evaluate.tasks:data_tasks
step_of: evaluate
inputs:
  model: {stage: load, files: [model.json, index.json]}
  programs: {stage: compile, all_parts: true}
  text: {stage: evaluate_text}
  original: {stage: evaluate_original}
checkpoint: weights  # It reads the output matrix.
reproducible: false
tools: [numpy, gguf]
