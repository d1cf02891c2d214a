"""The SDK's runtime. It runs the compiled graph on ONNX Runtime, and refuses what a card would."""

import enum
import json
import sys
import tempfile
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnxruntime

ROOT = Path(__file__).parents[3]
SUFFIX = "_RetainedState"
TYPES = {"float32": (0, "float32"), "float16": (1, "float16"), "int64": (7, "int64"), "mxint8": (8, "int8")}
TYPES |= {"int32": (6, "int32"), "bool": (8, "int8"), "bfloat16": (11, ml_dtypes.bfloat16)}
BLOCK = 32

active = []
transfers = []
"""For each run, the device ids and the names of the buffers that crossed the bus."""
in_flight = []
"""For each run, how many were on the devices once it had been enqueued."""


class QStatus(enum.Enum):
    QS_SUCCESS = 0
    QS_ERROR = 500


class QIDList(list): ...


class BufferDimensionsVecRef(list): ...


class QBuffer:
    def __init__(self, data):
        assert isinstance(data, bytes)
        self._data = data

    def __bytes__(self):
        return self._data


class QAicProgramProperties:
    __slots__ = ("dataPathTimeoutMs", "devMapping")

    def __init__(self):
        self.dataPathTimeoutMs = 0


class QAicQueueProperties:
    __slots__ = ("numThreadsPerQueue",)


class Context:
    def __init__(self, ids):
        assert isinstance(ids, QIDList)
        self.chip, self.cores = json.loads((ROOT / "cards.json").read_text())
        if not set(ids) <= set(range(len(self.cores))):
            raise RuntimeError("Invalid device")
        self.ids = list(ids)


class Queue:
    def __init__(self, context, device):
        assert device in context.ids
        self.threads = 4

    def initProperties(self, properties):
        self.threads = properties.numThreadsPerQueue

    def enqueue(self, execution):
        """Runs are computed only when one is waited for. Several threads would let a later one overtake."""
        assert not execution.enqueued
        execution.enqueued, waiting = True, execution.program.waiting
        waiting.insert(len(waiting) if self.threads == 1 else 0, execution)
        in_flight.append(len(waiting))
        return QStatus.QS_SUCCESS


def host_shape(port, shape):
    return [*shape[:-1], shape[-1] + -(-shape[-1] // BLOCK)] if port["dtype"] == "mxint8" else list(shape)


def host_bytes(port):
    itemsize = np.dtype(TYPES[port["dtype"]][1]).itemsize
    return itemsize * int(np.prod(host_shape(port, port["shapes"][0])))


def encode(port, values):
    """As the bus carries them. MXINT8 has a byte of exponent for each block, after the values."""
    if port["dtype"] != "mxint8":
        return values.astype(port["dtype"])
    width = values.shape[-1]
    largest = np.maximum.reduceat(np.abs(np.nan_to_num(values, nan=1e4)), range(0, width, BLOCK), -1)
    exponents = np.ceil(np.log2(np.maximum(largest, 1e-20) / 127))
    scaled = np.nan_to_num(values, nan=1e4) / 2 ** exponents.repeat(BLOCK, -1)[..., :width]
    return np.concatenate([scaled.round(), exponents], -1).astype(np.int8)


def decode(port, values):
    if port["dtype"] != "mxint8":
        return values.astype(np.float32 if "float" in port["dtype"] else port["dtype"])
    width = port["shapes"][0][-1]
    return values[..., :width] * 2 ** values[..., width:].astype(np.float32).repeat(BLOCK, -1)[..., :width]


class Qpc:
    def __init__(self, folder):
        assert isinstance(folder, str)
        self.path = Path(folder, "programqpc.bin")
        with zipfile.ZipFile(self.path) as archive:
            self.program = json.loads(archive.read("program.json"))
        # Not in the graph's order, which nothing promises.
        self.ports = dict(sorted(self.program["ports"].items(), reverse=True))

    def getIoDescriptor(self):
        variants = [
            [
                {"type": TYPES[p["dtype"]][0], "dims": host_shape(p, p["shapes"][n])}
                for p in self.ports.values()
            ]
            for n in range(len(next(iter(self.ports.values()))["shapes"]))
        ]
        prefix = "network/" if (ROOT / "behaviour").read_text() == "prefixed names" else ""
        bindings = [
            {
                "name": prefix + name,
                "size": host_bytes(port),
                "index": index,
                "dir": int(port["dir"] == "output"),
                "is_partial_buf_allowed": self.is_partial(name),
                **variants[0][index],
            }
            for index, (name, port) in enumerate(self.ports.items())
        ]
        allowed = [{"shapes": shapes} for shapes in variants] if len(variants) > 1 else []
        description = {"selected_set": {"bindings": bindings}, "allowed_shapes": allowed}
        return QStatus.QS_SUCCESS, bytearray(json.dumps(description).encode())

    def is_partial(self, name):
        return self.program["partial"] and "retained" in self.ports[name]


class Program:
    def __init__(self, context, device, qpc, properties):
        self.ids = [device] if device is not None else list(map(int, properties.devMapping.split(":")))
        assert (device is None) == (len(self.ids) > 1) and set(self.ids) <= set(context.ids)
        assert properties.dataPathTimeoutMs > 0
        self.context, self.qpc, self.graph, self.waiting = context, qpc, None, []

    def load(self):
        if len(self.ids) != self.qpc.program["devices"] or self.context.chip != self.qpc.program["chip"]:
            return QStatus.QS_ERROR
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(self.qpc.path) as archive:
            archive.extractall(folder)
            self.graph = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)
        return QStatus.QS_SUCCESS

    def activate(self):
        for device in self.ids:
            cores = sum(each.qpc.program["cores"] for each in [self, *active] if device in each.ids)
            if self.graph is None or self in active or cores > self.context.cores[device]:
                return QStatus.QS_ERROR
        active.append(self)
        # Device memory starts as whatever was there.
        self.memory = {
            name: encode(port, np.full(port["shapes"][0], np.nan, np.float32))
            for name, port in self.qpc.ports.items()
            if port["dir"] == "input" and "retained" in port
        }
        return QStatus.QS_SUCCESS

    def deactivate(self):
        assert not self.waiting
        active.remove(self)
        return QStatus.QS_SUCCESS


class ExecObj:
    def __init__(self, context, program):
        assert program in active
        self.program, self.enqueued = program, False

    def setData(self, buffers, dims):
        assert isinstance(dims, BufferDimensionsVecRef) and not self.enqueued
        self.given = {}
        ports = self.program.qpc.ports.items()
        for (name, port), buffer, (itemsize, shape) in zip(ports, buffers, dims, strict=True):
            dtype = np.dtype(TYPES[port["dtype"]][1])
            if list(shape) == [0] and self.program.qpc.is_partial(name):
                continue
            if itemsize != dtype.itemsize or len(bytes(buffer)) != itemsize * np.prod(shape):
                return QStatus.QS_ERROR
            self.given[name] = np.frombuffer(bytes(buffer), dtype).reshape(shape)
        return QStatus.QS_SUCCESS

    def waitForCompletion(self):
        assert self.enqueued and self.program in active
        while self in self.program.waiting:
            first = self.program.waiting.pop(0)
            first.status = first.compute()
        self.enqueued = False
        return self.status

    def compute(self):
        program, ports = self.program, self.program.qpc.ports
        variants = zip(
            *([host_shape(ports[n], s) for s in ports[n]["shapes"]] for n in self.given), strict=True
        )
        if tuple(list(value.shape) for value in self.given.values()) not in variants:
            print("No matching dimension found", file=sys.stderr)
            return QStatus.QS_ERROR
        transfers.append((program.ids, set(self.given)))
        values = program.memory | self.given
        feeds = {name: decode(port, values[name]) for name, port in ports.items() if port["dir"] == "input"}
        names = [name for name, port in ports.items() if port["dir"] == "output"]
        results = zip(names, program.graph.run(names, feeds), strict=True)
        self.results = {name: encode(ports[name], value) for name, value in results}
        program.memory = {name: self.results[name + SUFFIX] for name in program.memory}
        return QStatus.QS_SUCCESS

    def getData(self):
        sent = {name: value.tobytes() for name, value in self.results.items() if name in self.given}
        return QStatus.QS_SUCCESS, [QBuffer(sent.get(name, b"")) for name in self.program.qpc.ports]
