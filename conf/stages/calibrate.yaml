run: stages.calibrate.stage:run
tasks: stages.calibrate.tasks:tasks
settings: stages.calibrate.settings:QuantizeSettings
section: quantize
report: calibration
on_request: true
inputs:
  survey: {stage: calibrate_survey}
  graphs: {stage: transform, all_parts: true, files: [weight_specs.json]}
  model: {stage: load, files: [index.json]}
checkpoint: weights
reproducible: false
pinned: true
private: false  # The survey of a user's text is, but these are the weights that the program ships with.
tools: [torch, numpy, ml-dtypes, gguf]
