run: stages.reference.stage:run
tasks: stages.reference.tasks:tasks
inputs:
  model: {stage: load, files: [config.json, index.json, model.json, tokenizer/]}
  exports: {stage: export, all_parts: true, files: [weight_table.json, model.onnx.data*]}
  overrides: {stage: calibrate, optional: true, files: [overrides.json, overrides.data]}
checkpoint: weights
reproducible: false  # floating-point sums depend on the processor and its threads
tools: [transformers, torch, tokenizers, numpy, ml-dtypes, pillow, gguf]
