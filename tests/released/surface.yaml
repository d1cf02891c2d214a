# What commit 90d41ee offered. Nothing here may be changed or removed.
flags:
  build: --cfg --check --config-dir --config-name --config-path --force --help --json --lock-file --locked
    --multirun --package --report --version -c -cd -cn -cp -h -m -p
  generate: --cfg --check --config-dir --config-name --config-path --force --help --ignore-stop --image --json
    --lock-file --locked --max-new-tokens --multirun --no-chat --package --prompt --seed --temperature --token-ids
    --top-p --version -c -cd -cn -cp -h -m -p
  plan: --cfg --config-dir --config-name --config-path --help --json --multirun --package --version -c -cd
    -cn -cp -h -m -p
  pack: --cfg --check --config-dir --config-name --config-path --force --help --json --lock-file --locked --multirun
    --out --package --version -c -cd -cn -cp -h -m -p
  bench: --cfg --check --config-dir --config-name --config-path --force --help --json --lock-file --locked
    --max-new-tokens --multirun --package --repeats --report --version --warmup -c -cd -cn -cp -h -m -p
  lock: --cfg --check --config-dir --config-name --config-path --force --help --json --lock-file --locked --multirun
    --package --version -c -cd -cn -cp -h -m -p
  cache: --cfg --config-dir --config-name --config-path --dry-run --help --json --max-age --max-size --multirun
    --package --version -c -cd -cn -cp -h -m -p
presets:
  model: distilgpt2 gemma2 gemma3_text gpt2 gpt_oss granite granite_moe_1b granitemoe llama mistral mixtral
    olmo2 phi3 qwen2 qwen3 qwen3_30b_a3b qwen3_5 qwen3_5_122b_a10b qwen3_5_35b_a3b qwen3_5_397b_a17b qwen3_5_moe
    qwen3_moe qwen3_next qwen3_vl qwen3_vl_30b_a3b qwen3_vl_moe smollm2_135m
  hw: ai100 ai100_standard ai100_ultra cpu
  seq: batch default long short
config:
  cpu:
    model.source: HuggingFaceTB/SmolLM2-135M-Instruct
    model.revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
    model.miniature: null
    model.seed: 0
    model.real_preset: null
    model.layers: null
    model.vision: null
    hw.target: cpu
    hw.threads: null
    batch_size: 1
    prefill_seq_len: 128
    ctx_len: 4096
    full_batch_size: null
    precision: null
    mode: combined
    image_sizes:
    - - 354
      - 536
    until: null
    validate.max_kl: null
    validate.layerwise: null
    cache.dir: null
    cache.remote: null
    cache.push: true
    cache.timeout_s: 30.0
    executor: local
    jobs: 1
    memory_gib: null
  ai100:
    hw.target: ai100
    hw.cores_per_device: 16
    hw.device_memory_gib: 30.0
    hw.num_cores: 16
    hw.num_devices: 1
    hw.mos: null
    hw.depth_first: false
    hw.sub_functions: false
    hw.mxint8_kv_cache: false
    hw.fp32_nodes: []
    hw.extra_flags: []
    hw.device_ids: []
    hw.sdk: auto
    hw.sdk_root: /opt/qti-aic
    hw.sdk_version: null
    hw.prefill.num_cores: null
    hw.prefill.num_devices: null
    hw.prefill.mos: null
    hw.prefill.depth_first: null
    hw.prefill.sub_functions: null
    hw.prefill.fp32_nodes: null
    hw.prefill.extra_flags: null
    hw.prefill.device_ids: null
    hw.decode.num_cores: null
    hw.decode.num_devices: null
    hw.decode.mos: null
    hw.decode.depth_first: null
    hw.decode.sub_functions: null
    hw.decode.fp32_nodes: null
    hw.decode.extra_flags: null
    hw.decode.device_ids: null
    hw.vision.num_cores: null
    hw.vision.num_devices: null
    hw.vision.mos: null
    hw.vision.depth_first: null
    hw.vision.sub_functions: null
    hw.vision.fp32_nodes: null
    hw.vision.extra_flags: null
    hw.vision.device_ids: null
