"""Serves prompts from a prebuilt QPC as vllm-qaic does. It uses the SDK's runtime, and none of our code.

It knows the program only by its bindings and by the engine's settings.
"""

import importlib
import platform
import sys
from collections import deque

import numpy as np


class Client:
    def __init__(self, sdk_root, qpc, *, mrope, max_num_seqs, max_model_len, additional_config, **others):
        self.guesses = others.get("speculative_config", {}).get("num_speculative_tokens", 0)
        sys.path += [f"{sdk_root}/dev/lib/{platform.machine()}", f"{sdk_root}/dev/python"]
        self.rt, api = map(importlib.import_module, ("qaicrt", "QAicApi_pb2"))
        self.rows, self.max_length, self.mrope = max_num_seqs, max_model_len, mrope
        self.chunk = additional_config["override_qaic_config"]["prefill_seq_len"]
        devices = additional_config["device_group"]
        context, package = self.rt.Context(self.rt.QIDList(devices)), self.rt.Qpc(str(qpc))
        description = api.IoDesc()
        description.ParseFromString(bytes(package.getIoDescriptor()[1]))
        self.bindings = {binding.name: binding for binding in description.selected_set.bindings}
        self.allowed = [
            {name: allowed.shapes[binding.index].dims for name, binding in self.bindings.items()}
            for allowed in description.allowed_shapes
        ]
        self.dtypes = {api.FLOAT_TYPE: "f4", api.FLOAT_16_TYPE: "f2", api.INT64_I_TYPE: "i8"}
        for binding in self.bindings.values():
            assert binding.size == np.prod(binding.dims) * np.dtype(self.dtypes[binding.type]).itemsize
        properties = self.rt.QAicProgramProperties()
        properties.dataPathTimeoutMs, properties.devMapping = 60000, ":".join(map(str, devices))
        self.program = self.rt.Program(context, None if devices[1:] else devices[0], package, properties)
        assert self.program.load() == self.program.activate() == self.rt.QStatus.QS_SUCCESS
        self.queue, self.execution = (
            self.rt.Queue(context, devices[0]),
            self.rt.ExecObj(context, self.program),
        )
        self.idle_rows = 0

    def serve(self, requests):
        """Return the tokens of each request, a prompt and a count. One chunk and one decode step alternate.

        Free slots are taken from the top, since the slot that -1 stands for in ONNX is the last.
        """
        waiting, free = deque(enumerate(requests)), list(range(self.rows))
        answers, decoding, prefilling = [[] for _ in requests], {}, None
        while waiting or decoding or prefilling:
            if prefilling is None and waiting and free:
                prefilling = (free.pop(), waiting.popleft()[0], 0)
            if prefilling:
                slot, number, start = prefilling
                prompt = requests[number][0]
                token = self.prefill(slot, prompt[start : start + self.chunk], start)
                prefilling = (slot, number, start + self.chunk)
                if start + self.chunk >= len(prompt):
                    answers[number].append(token)
                    decoding[slot], prefilling = number, None
            steps = [
                (s, answers[n][-1], len(requests[n][0]) + len(answers[n]) - 1) for s, n in decoding.items()
            ]
            for (slot, _, _), token in zip(steps, self.decode(steps) if steps else (), strict=True):
                answers[number := decoding[slot]].append(token)
                if len(answers[number]) == requests[number][1]:
                    del decoding[slot]
                    free.append(slot)
        return answers

    def prefill(self, slot, tokens, start):
        ids, positions = np.full((2, 1, self.chunk), -1)
        ids[0, : len(tokens)], positions[0, : len(tokens)] = tokens, range(start, start + len(tokens))
        return self.run(ids, positions, np.array([[slot]]))[0][0]

    def decode(self, steps):
        """Run each slot, token and position as a row. The rows after them are idle, with -1 for all three."""
        table = np.full((self.rows, 3, 1), -1)
        table[: len(steps), :, 0] = np.reshape(steps, (-1, 3))
        self.idle_rows += self.rows - len(steps)
        return [token for (token,) in self.run(table[:, 1], table[:, 2], table[:, 0])[: len(steps)]]

    def check(self, slot, tokens, start):
        """Return the likeliest token after each of a token and its guesses."""
        ids, positions = np.full((2, self.rows, self.guesses + 1), -1)
        ids[0, : len(tokens)], positions[0, : len(tokens)] = tokens, range(start, start + len(tokens))
        return self.run(ids, positions, [[slot], *[[-1]] * (self.rows - 1)])[0][: len(tokens)]

    def run(self, ids, positions, slots):
        assert positions.max() < self.max_length - 1
        given = {"input_ids": ids, "position_ids": [positions] * 4 if self.mrope else positions}
        given |= {"batch_index": slots, "image_idx": [[0]], "image_idx_output": [[0]]}
        kept = 1 if ids.shape[1] == self.chunk else ids.shape[1]
        given["num_logits_to_keep"] = np.zeros((kept, 1))
        given["logits"] = np.zeros((len(ids), kept, self.bindings["logits"].dims[-1]))
        if "comp_ctx_lengths" in self.bindings:
            own = (each["comp_ctx_lengths"][0] for each in self.allowed if each["input_ids"] == [*ids.shape])
            given["comp_ctx_lengths"] = np.zeros(min(length for length in own if length > positions.max()))
        arrays = [np.array(given.get(name, []), self.dtypes[b.type]) for name, b in self.bindings.items()]
        dims = self.rt.BufferDimensionsVecRef((array.itemsize, list(array.shape)) for array in arrays)
        statuses = (
            self.execution.setData([self.rt.QBuffer(array.tobytes()) for array in arrays], dims),
            self.queue.enqueue(self.execution),
            self.execution.waitForCompletion(),
        )
        assert set(statuses) == {self.rt.QStatus.QS_SUCCESS}
        logits = self.bindings["logits"]
        result = np.frombuffer(bytes(self.execution.getData()[1][logits.index]), self.dtypes[logits.type])
        return result.reshape(len(ids), kept, -1).argmax(-1).tolist()
