"""Exports a checkpoint to int4 and times OpenVINO GenAI on it, in the environment that holds OpenVINO.

python -m benchmarks.openvino_worker CHECKPOINT FOLDER THREADS NEW_TOKENS

It prints a line when it is ready. Then it answers each line of token ids with its prefill and decode rates.
"""

import json
import sys
from contextlib import redirect_stdout

import numpy as np
import openvino
import openvino_genai
from optimum.intel import OVModelForCausalLM, OVWeightQuantizationConfig


def main(checkpoint: str, folder: str, threads: int, new_tokens: int) -> None:
    with redirect_stdout(sys.stderr):
        int4 = OVWeightQuantizationConfig(bits=4, group_size_fallback="adjust")
        exported = OVModelForCausalLM.from_pretrained(
            checkpoint, export=True, compile=False, quantization_config=int4
        )
        exported.save_pretrained(folder)
        del exported
    model = openvino_genai.LLMPipeline(folder, "CPU", INFERENCE_NUM_THREADS=threads)
    print("ready", flush=True)
    for line in sys.stdin:
        ids = openvino.Tensor(np.array([json.loads(line)]))
        metrics = model.generate(
            ids, max_new_tokens=new_tokens, ignore_eos=True, do_sample=False
        ).perf_metrics
        rates = 1000 * ids.shape[1] / metrics.get_ttft().mean, 1000 / metrics.get_tpot().mean
        print(json.dumps(rates), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
