"""Writes a program's graph in the forms that the compiler takes, and checks it against its rules.

Nothing here has met the real compiler. So the graph keeps to the forms in QEfficient's exports of Llama and
Qwen, which we call *known* to compile:

- Only the operators in `operators.KNOWN`, with no `If` or `Loop`, and no tensor of more than four axes. In
  another family's graph, any other operator gets a note. Towers are exempt, since we have no such list for
  them.
- Recurrences in blocks that are unrolled for the chunk's length. A program that also decodes holds the single
  step too, and a `Where` on `seq_len` picks one.
- State that only the `Ctx` functions read and write.
- Rotary angles from one `Gather`, in a table that the compiler folds from constants.
- A product of its own for each of gate, up, query, key and value, and one form of experts in each program. So
  each weight has one use. It is the second operand of a MatMul: an fp16 constant behind a `Cast`, which the
  compiler must fold for MXFP6 to apply.

Packed experts are made of known steps, but not as in QEfficient. Its form reserves a whole chunk's rows for
every expert, and marks the unused ones with an index that ONNX Runtime refuses, so we could not validate it.

Our simulation of the card rounds only between nodes, while Qualcomm's compiler for Hexagon also goes wrong
inside norms, `Div`, `Exp` and `Softplus`. In case this one does too, the graph uses the safe forms of
shared/kernels/arithmetic.py.
"""
