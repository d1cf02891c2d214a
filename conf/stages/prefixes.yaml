run: stages.prefixes.stage:run
tasks: stages.prefixes.tasks:tasks
on_request: true
inputs:
  opening: {stage: prefixes_tokens}
  model: {stage: load, files: [model.json]}
  programs: {stage: compile, all_parts: true}
folder: _stages/prefix
reproducible: false  # floating-point sums depend on the processor
tools: [numpy]
