run: stages.calibrate.survey:run
tasks: stages.calibrate.tasks:survey_tasks
step_of: calibrate
on_request: true
inputs:
  graph: {stage: transform, files: [weight_specs.json]}
  model: {stage: load, files: [config.json, index.json, model.json, tokenizer/]}
checkpoint: weights
folder: _stages/survey
reproducible: false  # floating-point sums depend on the processor and its threads
pinned: true  # Other bytes would give calibrate another key, which no lock file holds to anything.
tools: [transformers, torch, tokenizers, numpy, ml-dtypes, gguf]
