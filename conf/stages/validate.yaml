run: stages.validate.stage:run
tasks: stages.validate.tasks:tasks
settings: stages.validate.settings:ValidateSettings
report: validation
inputs:
  model: {stage: load, files: [config.json, index.json, model.json]}
  reference: {stage: reference}
  programs: {stage: compile, all_parts: true}
inside: programs
folder: validation
reproducible: false
tools: [numpy, transformers, torch]  # The last two measure the rounding noise, if that is needed.
