"""Exports a checkpoint to int4 and times OpenVINO GenAI on it, in the environment that holds OpenVINO.

python -m benchmarks.peers.openvino_worker CHECKPOINT FOLDER THREADS NEW_TOKENS

It prints a line when it is ready. Then it answers each line of token ids with its prefill and decode rates.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
import openvino
import openvino_genai
from optimum.intel import OVModelForCausalLM, OVWeightQuantizationConfig


def main(checkpoint: str, folder: str, threads: int, new_tokens: int) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # The exporter logs to stdout.
    int4 = OVWeightQuantizationConfig(bits=4, group_size_fallback="adjust")
    exporting = {"export": True, "compile": False, "quantization_config": int4}
    if not Path(folder).is_dir():
        OVModelForCausalLM.from_pretrained(checkpoint, **exporting).save_pretrained(folder)
    model = openvino_genai.LLMPipeline(folder, "CPU", INFERENCE_NUM_THREADS=threads)
    print("ready", file=answers)
    for line in sys.stdin:
        ids = openvino.Tensor(np.array([json.loads(line)]))
        metrics = model.generate(
            ids, max_new_tokens=new_tokens, ignore_eos=True, do_sample=False
        ).perf_metrics
        rates = 1000 * ids.shape[1] / metrics.get_ttft().mean, 1000 / metrics.get_tpot().mean
        print(json.dumps(rates), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
