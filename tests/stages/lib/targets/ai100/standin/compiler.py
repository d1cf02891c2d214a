"""qaic-compile and qaic-exec, as strict as their documents. The "QPC" is a zip of the graph and its ports."""

import json
import os
import re
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import onnx
import onnx.inliner
import yaml

SWITCHES = """aic-hw convert-to-fp16 mxfp6-matmul aic-enable-depth-first retained-state allow-mxint8-mdp-io
    sub-functions split-model-io always-expand-onnx-functions"""
VALUED = """m model aic-hw-version aic-num-cores mos mdts-mos ols aic-depth-first-mem compile-threads
    network-specialization-config custom-IO-list-file mdp-load-partition-config node-precision-info
    aic-binary-dir"""
BF16 = onnx.TensorProto.BFLOAT16
TYPES = {onnx.TensorProto.FLOAT: "float32", onnx.TensorProto.INT64: "int64"}
TYPES |= {onnx.TensorProto.INT32: "int32", onnx.TensorProto.BOOL: "bool", BF16: "bfloat16"}


def require(condition, message):
    if not condition:
        print(f"QAIC_ERROR: {message}", file=sys.stderr)
        sys.exit(255)


def parse(name, arguments):
    switches = SWITCHES.split() + ["compile-only"] * (name == "qaic-exec")
    options = {}
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        require(flag[1:] in (VALUED.split() if equals else switches), f"Invalid option {flag}.")
        require(flag[0] == "-" and flag[1:] not in options, f"Invalid option {flag}.")
        options[flag[1:]] = value
    chips = ["2.0"] if name == "qaic-exec" else ["ai100", "ai200"]
    require(options["aic-hw-version"] in chips, "Invalid hw version.")
    require(name != "qaic-exec" or "compile-only" in options, "No device to run on.")
    require(1 <= int(options.get("mos", 1)) <= int(options["aic-num-cores"]) <= 16, "Invalid core count.")
    require(not Path(options["aic-binary-dir"]).exists(), "The binary directory exists.")
    return options


def read_specializations(path):
    variants = json.loads(Path(path).read_text())["specializations"]
    require(all(isinstance(v, str) for each in variants for v in each.values()), "type must be string")
    require(all(variants.count(each) == 1 for each in variants), "Duplicate specialization.")
    return [{symbol: int(value) for symbol, value in each.items()} for each in variants]


def count_devices(options, model):
    if "mdp-load-partition-config" not in options:
        return 1
    partitions = json.loads(Path(options["mdp-load-partition-config"]).read_bytes())["partitions"]
    devices = [device for partition in partitions for device in partition["devices"]]
    expected = [{"deviceId": n, "numCores": int(options["aic-num-cores"])} for n in range(len(devices))]
    require(devices == expected and len(devices) > 1, "Invalid partition.")
    require(all(1 <= len(partition["devices"]) <= 16 for partition in partitions), "Invalid partition.")
    if len(partitions) > 1:
        check_node_lists([partition["nodeList"] for partition in partitions], model, options)
    return len(devices)


def loaded_nodes(nodes, functions, prefix="", outer=None):
    """Yield each node's name, operator, inputs and outputs, with these functions inlined."""
    outer = outer or {}
    for node in nodes:
        ins, outs = ([outer.get(v, prefix + v) for v in values if v] for values in (node.input, node.output))
        if function := functions.get(node.op_type):
            names = dict(zip([*function.input, *function.output], ins + outs, strict=True))
            yield from loaded_nodes(function.node, functions, f"{prefix}{node.name}/", names)
        else:
            yield prefix + node.name, node.op_type, ins, outs


def check_node_lists(lists, model, options):
    """Names that the loader does not have are ignored, and constants need no place."""
    places = {}
    for number, names in enumerate(lists):
        for name in names:
            require(name not in places, f"Node {name} is named twice.")
            places[name] = (number, len(places))
    inlined = {
        each.name: each
        for each in model.functions
        if each.name != "CustomRMSNorm" and ("sub-functions" not in options or len(each.node) < 100)
    }
    constants, made, first_read = {tensor.name for tensor in model.graph.initializer}, {}, {}
    for name, operator, ins, outs in loaded_nodes(model.graph.node, inlined):
        if operator != "Identity" and constants.issuperset(ins):
            constants.update(outs)
            continue
        require(name in places, f"Node {name} is in no partition.")
        require(all(made.get(each, ()) < places[name] for each in ins), f"Node {name} is out of order.")
        made |= dict.fromkeys(outs, places[name])
        for each in ins if operator != "Shape" else ():
            first_read.setdefault(each, places[name][0])
    for name in (port.name for port in model.graph.output if port.name.endswith("_RetainedState")):
        require(made[name][0] == first_read[name.removesuffix("_RetainedState")], f"{name} changes devices.")


def describe_ports(graph, options, variants):
    path = options.get("custom-IO-list-file")
    listed = yaml.safe_load(Path(path).read_text()) if path else []
    precisions = {item["IOName"]: item["Precision"] for item in listed}
    ports = {}
    for direction, values in (("input", graph.input), ("output", graph.output)):
        for value in values:
            tensor = value.type.tensor_type
            dims = [dim.dim_param or dim.dim_value for dim in tensor.shape.dim]
            for dim in dims:
                require(
                    isinstance(dim, int) or all(dim in each for each in variants), f"Undefined symbol {dim}"
                )
            dtype = precisions.pop(value.name, None)
            require(dtype in (None, "float16", "mxint8"), f"Invalid precision {dtype}")
            require(dtype is None or "float" in TYPES[tensor.elem_type], f"{value.name} is no float")
            shapes = [[each.get(dim, dim) for dim in dims] for each in variants]
            ports[value.name] = {
                "dir": direction,
                "dtype": dtype or TYPES[tensor.elem_type],
                "shapes": shapes,
            }
    require(not precisions, f"Custom IO names that are not in the graph: {list(precisions)}")
    for name, port in ports.items():
        if name.endswith("_RetainedState") and "retained-state" in options:
            twin = ports[name.removesuffix("_RetainedState")]
            require((port["dtype"], port["shapes"]) == (twin["dtype"], twin["shapes"]), f"{name} differs")
            port["retained"] = twin["retained"] = True
    return ports


def widened(model):
    """Return a graph of bf16 as one that ONNX Runtime runs: in float32, with each bf16 result rounded."""
    model = onnx.inliner.inline_local_functions(model)
    graph = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph
    typed = (*graph.input, *graph.value_info, *graph.output)
    narrow = {value.name for value in typed if value.type.tensor_type.elem_type == BF16}
    cast = partial(onnx.helper.make_node, "Cast")
    weights = [tensor for tensor in model.graph.initializer if tensor.data_type == BF16]
    nodes = [cast([f"{tensor.name}'"], [tensor.name], to=onnx.TensorProto.FLOAT) for tensor in weights]
    for tensor in weights:
        tensor.name += "'"
    for node in graph.node:
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in narrow:
                node.output[index] = f"{name}'"
                nodes.append(cast([f"{name}'"], [f"{name}''"], to=BF16))
                nodes.append(cast([f"{name}''"], [name], to=onnx.TensorProto.FLOAT))
    for port in (port for port in (*model.graph.input, *model.graph.output) if port.name in narrow):
        port.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    del model.graph.node[:], model.graph.value_info[:]
    model.graph.node.extend(nodes)
    return model.SerializeToString()


def main(root, name, *arguments):
    behaviour = Path(root, "behaviour").read_text()
    with Path(root, "calls.jsonl").open("a") as log:
        print(json.dumps([name, *arguments]), file=log)
    options = parse(name, arguments)
    print("Reading ONNX Model", flush=True)
    require(behaviour != "reject", "[Operator-'/layer/Trilu'] is not supported")
    if behaviour == "hang":
        child = subprocess.Popen(["sleep", "60"])
        Path(root, "child.tmp").write_text(str(child.pid))
        Path(root, "child.tmp").rename(Path(root, "child"))
        child.wait()

    path = Path(options["m"])
    model = onnx.load(path, load_external_data=False)
    used = {node.op_type for each in (model.graph, *model.functions) for node in each.node}
    refused = behaviour.removeprefix("reject ")
    require(
        refused not in used | options.keys(), f"{refused} is not supported. Licence {os.getenv('QAIC_KEY')}"
    )
    if "node-precision-info" in options:
        outputs = {node.output[0] for each in (model.graph, *model.functions) for node in each.node}
        names = yaml.safe_load(Path(options["node-precision-info"]).read_text())["FP32NodeInstanceNames"]
        require(set(names) <= outputs, "Unknown node in the precision file.")
    is_bf16 = any(tensor.data_type == BF16 for tensor in model.graph.initializer)
    require(not is_bf16 or options["aic-hw-version"] == "ai200", "This chip has no bfloat16.")
    require(is_bf16 != ("convert-to-fp16" in options), "The graph must be bfloat16, or be converted to fp16.")
    variants = read_specializations(options["network-specialization-config"])
    program = {
        "ports": describe_ports(model.graph, options, variants),
        "devices": count_devices(options, model),
        "chip": options["aic-hw-version"].replace("2.0", "ai100"),
        "cores": int(options["aic-num-cores"]),
        "partial": behaviour != "no partial buffers",
    }
    weights = {
        each.value for t in model.graph.initializer for each in t.external_data if each.key == "location"
    }
    require(all(re.fullmatch(r"\w[\w.]*", each) for each in weights), "Weights must lie beside the model.")

    binary = Path(options["aic-binary-dir"], "programqpc.bin")
    binary.parent.mkdir()
    Path("leftover.txt").touch()
    if behaviour == "empty binary":
        binary.touch()
    elif behaviour != "no binary":
        with zipfile.ZipFile(binary, "w") as archive:
            archive.writestr(zipfile.ZipInfo("program.json"), json.dumps(program))
            archive.writestr(zipfile.ZipInfo("model.onnx"), widened(model) if is_bf16 else path.read_bytes())
            for each in sorted(weights):
                archive.writestr(zipfile.ZipInfo(each), (path.parent / each).read_bytes())
        print(f"Generated binary is present at {binary.parent}")
    return int(behaviour == "deprecated")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
