run: stages.load.adapter:run
tasks: stages.load.tasks:adapter_tasks
inputs:
  model: {stage: load, files: [config.json, index.json, model.json, tokenizer/]}
  graphs: {stage: transform, all_parts: true, files: [weight_specs.json]}
checkpoint: adapter
on_request: true
imports: [stages.lib.models.families.*]
tools: [transformers, torch, tokenizers, numpy, ml-dtypes, gguf]
