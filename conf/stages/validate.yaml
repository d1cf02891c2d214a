run: stages.validate.stage:run
tasks: stages.validate.tasks:tasks
settings: stages.validate.settings:ValidateSettings
report: validation
inputs:
  model: {stage: load, files: [model.json]}
  reference: {stage: reference}
  programs: {stage: compile, all_parts: true}
inside: programs
folder: validation
reproducible: false
tools: [numpy]
