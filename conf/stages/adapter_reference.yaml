run: stages.reference.adapter:run
tasks: stages.reference.tasks:adapter_tasks
inputs:
  model: {stage: load, files: [config.json, index.json, model.json, tokenizer/]}
  adapter: {stage: adapter}
  exports: {stage: export, all_parts: true, files: [weight_table.json, model.onnx.data*]}
  overrides: {stage: calibrate, optional: true, files: [overrides.json, overrides.data]}
checkpoint: weights
on_request: true
reproducible: false
tools: [transformers, torch, tokenizers, numpy, ml-dtypes, gguf]
