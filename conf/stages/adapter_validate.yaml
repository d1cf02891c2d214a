run: stages.validate.adapters:run
tasks: stages.validate.tasks:adapter_tasks
completes: validate
report: validation
inputs:
  model: {stage: load, files: [config.json, index.json, model.json]}
  reference: {stage: reference}
  validation: {stage: validate}
  adapters: {stage: adapter_reference, all_parts: true}
  factors: {stage: adapter, all_parts: true}
  programs: {stage: attach, all_parts: true}
inside: programs
folder: validation
on_request: true
reproducible: false
tools: [numpy, transformers, torch]  # The last two measure the rounding noise, if that is needed.
