// A linear layer, with the RMS norm before it and the gate or the residual sum after it.
#include "adapters.h"

enum { LONGEST_RUN = 192 };

void linear(Call *call, const Attributes *attributes, const Tensor *inputs) {
    const Tensor *x = &inputs[0], *norm = &inputs[5], *residual = &inputs[6];
    Matrix matrix = matrix_of(call, attributes, &inputs[1], false, x->width);
    int64_t tokens = x->count / x->width, outputs = attributes->gated ? matrix.rows / 2 : matrix.rows;
    require(call, !norm->data || norm->count == x->width, "The norm's weight does not fit the input.");
    require(call, !residual->data || residual->count == tokens * outputs,
            "The residual does not fit the product.");
    // A run's activations stay in a core's own cache while the whole matrix passes by.
    int64_t run_count = divide_up(tokens, LONGEST_RUN);
    Run *runs = scratch(call, run_count * sizeof *runs);
    for (int64_t run = 0; run < run_count; run++)
        runs[run] = (Run){0, tokens * run / run_count, tokens * (run + 1) / run_count};
    Product product = {
        matrix,
        attributes,
        .input = x->data,
        .norm = norm->data,
        .tokens = tokens,
        .runs = runs,
        .run_count = run_count,
        .gating = attributes->gated ? GATES_FIRST : UNGATED,
        .residual = residual->data,
        .result = output_like(call, x, outputs),
    };
    product.addends = adapter_addends(call, &product, &inputs[7]);
    multiply(call, &product);
}
