from dataclasses import replace

import pytest

from stages.errors import InputError, StageError
from stages.lib.ir.program_spec import ProgramNotes, ProgramSpec
from stages.lib.targets.ai100.graph.contract import check_contract
from stages.lib.targets.ai100.options import Hardware
from tests.stages.lib.targets.ai100.toy import compile_export, write_export

FROM_SHAPE = "length = Shape <start = 1> (input_ids) \n short = Equal (length, one)\n"
FROM_DATA = "length = ReduceMax <axes = [0, 1], keepdims = 0> (input_ids) \n short = Equal (length, one)\n"
IF = """y = If (short) <
    then_branch = a () => (float[] p) { p = Neg (x) },
    else_branch = b () => (float[] q) { q = BRANCH (x) }>"""
LOOP = """y = Loop (length, "", x) <body = each (int64 i, bool go, float[] a) => (bool on, float[] b) {
    on = Identity (go) \n b = Slice (a, i, length) }>"""
LAYER = """<domain: "layers", opset_import: ["": 17]> Layer (a, size) => (b) { b = BODY (a, size) }"""
CUSTOM = LAYER.replace("layers", "com.qualcomm.cloud").replace("Layer", "CtxGatherBlockedKV")
CALL = "y = layers.Layer (x, length)"


@pytest.fixture
def check(tmp_path):
    def check(nodes="", functions="", edit=("", ""), **hw):
        export = write_export(tmp_path / "export", nodes, functions, edit)
        return compile_export(export, {"sdk_root": str(tmp_path), **hw})

    return check


@pytest.mark.parametrize(
    ("nodes", "functions"),
    [
        ("", ""),
        (FROM_SHAPE + IF.replace("BRANCH", "Abs"), ""),
        (FROM_SHAPE + LOOP, ""),
        (FROM_SHAPE + CALL, LAYER.replace("BODY", "Expand")),
        ("y = MatMul (x, weight)", ""),
        ("y = Constant <value = float {-inf}> ()", ""),
        ('y = Einsum <equation = "ab,bc->ac"> (x, weight)', ""),
    ],
)
def test_a_graph_within_the_contract_passes(check, nodes, functions):
    assert (check(nodes, functions) / "compile.sh").is_file()


@pytest.mark.parametrize(
    ("nodes", "fault"),
    [
        ("y = Reciprocal (x)", "does not support"),
        ("y = Neg (nothing)", "which nothing makes"),
        ("y = com.microsoft.Gelu (x)", "no function for it"),
        (FROM_DATA + "y = Reshape (x, length)", "shape from data"),
        (FROM_DATA + "y, z = TopK (x, length)", "k from data"),
        (FROM_DATA + "y = Slice (x, one, length)", "ends from data"),
        (FROM_DATA + IF.replace("BRANCH", "Abs"), "condition from data"),
        (FROM_DATA + LOOP, "trip count from data"),
        (FROM_SHAPE + LOOP.replace("Identity (go)", "IsNaN (a)"), "whether to go on"),
        ("y = NonZero (x)", "input from data"),
        ("y = MatMul (weight, x)", "first operand"),
        ("y = Constant <value = float {-3e38}> ()", "fp16 ends at 65504"),
        ("y = ConstantOfShape <value = float[1] {1e5}> (one)", "fp16 ends at 65504"),
        ("y = Cast <to = 16> (x)", "bfloat16"),
        ('y = Einsum <equation = "ab,bc,cd->ad"> (x, x, x)', "more than two"),
        ('y = Einsum <equation = "...b,bc->...c"> (x, x)', "ellipsis"),
        ('y = Einsum <equation = "aa->a"> (x)', "diagonal"),
        ("y, z = TopK <axis = 0> (input_ids, one)", "only the last"),
        ('y = CumSum ("past_key.0", three)', "axes 0 to 2"),
        ('y = CumSum ("past_key.0", minus)', "axes 0 to 2"),
        ('y = ScatterElements ("past_key.0", input_ids, x)', "only 2 are"),
        ("y = ScatterND (x, one, x)", "only 2 to 4"),
        ('y = Pad <mode = "edge"> (x, one)', "with a constant"),
        ("y = Pad (x, minus)", "negative"),
        ("y = Conv <dilations = [1, 2, 1]> (x, weight)", "dilated"),
    ],
)
def test_a_node_outside_the_contract_is_named(check, nodes, fault):
    with pytest.raises(StageError, match=f"Node 'y' .*{fault}"):
        check(nodes)


def test_branches_are_checked(check):
    with pytest.raises(StageError, match=r"Node 'q' \(Reciprocal\)"):
        check(FROM_SHAPE + IF.replace("BRANCH", "Reciprocal"))


def test_data_is_followed_into_functions(check):
    with pytest.raises(StageError, match=r"Node 'b' \(Reshape\) in function Layer takes its shape from data"):
        check(FROM_DATA + CALL, LAYER.replace("BODY", "Reshape"))


def test_a_function_that_stays_whole_cannot_expand_to_an_argument(check):
    with pytest.raises(StageError, match="sub_functions=false"):
        check(FROM_SHAPE + CALL, LAYER.replace("BODY", "Expand"), sub_functions=True)


def test_a_custom_function_must_have_the_kernels_inputs(check):
    function = LAYER.replace("layers", "com.qualcomm.cloud").replace("Layer", "CtxScatter")
    with pytest.raises(StageError, match="has 2 inputs, and the compiler's kernel takes 3"):
        check("y = com.qualcomm.cloud.CtxScatter (x, x)", function)


@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        (('"": 17', '"": 21'), "opset is 21"),
        (('cloud": 1', 'cloud": 2'), "must be at 1"),
        (("position_ids", "attention_mask"), "no input or output 'position_ids'"),
        (("logits", "scores"), "must be 'logits'"),
        (("ctx_len", "past_len"), "'past_len', which no specialization fixes"),
        (("past_key.0_Retained", "past_key.7_Retained"), "'past_key.0' has no output"),
        (('4, 4] "recurrent_state.1_', '4, 8] "recurrent_state.1_'), "but its input is"),
        (("int64[1] three = {3}", "float big = {1e9}"), "Constant 'big'.*holds 1e\\+09"),
    ],
)
def test_ports_and_constants_outside_the_contract_are_named(check, edit, fault):
    with pytest.raises(StageError, match=fault):
        check(edit=edit)


def test_a_misspelt_fp32_node_gets_the_nearest_name(check):
    with pytest.raises(InputError, match="Did you mean 'largest'"):
        check(fp32_nodes=["larges"])


@pytest.mark.parametrize(
    ("nodes", "functions", "form"),
    [
        (FROM_SHAPE + IF.replace("BRANCH", "Neg"), "", "If"),
        (FROM_SHAPE + LOOP, "", "Loop"),
        (FROM_SHAPE + CALL, LAYER.replace("BODY", "Max"), "Max"),
        ("y = com.qualcomm.cloud.CtxGatherBlockedKV (x, x)", CUSTOM.replace("BODY", "Min"), "Min"),
        ("ids = Neg (input_ids) \n y = Div (ids, three)", "", "Div on integer data"),
        ("y = Transpose <perm = [0, 1, 2, 4, 3]> (x)", "", "a tensor of more than 4 axes"),
    ],
)
def test_a_form_that_is_not_known_is_a_note_or_for_a_known_family_a_fault(check, nodes, functions, form):
    program = check(nodes, functions)
    (note,) = ProgramNotes.read(program).notes
    assert f"needs {form}." in note
    spec = replace(ProgramSpec.read(program), known_forms_only=True)
    with pytest.raises(StageError, match=f"Node .* uses {form}, which is not known to compile"):
        check_contract(program / spec.graph, spec, Hardware())


def test_a_known_family_may_divide_floats_and_shapes_and_have_its_own_activation(check):
    program = check(FROM_SHAPE + "a = Div (length, three) \n b = Div (x, x) \n y = Erf (x)")
    spec = replace(ProgramSpec.read(program), known_forms_only=True)
    (note,) = check_contract(program / spec.graph, spec, Hardware())
    assert "needs Erf." in note
