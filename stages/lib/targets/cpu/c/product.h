// Products of tokens with a matrix that is read where it lies, in the layout of ONNX Runtime's MatMulNBits.
#pragma once

#include "call.h"

// A matrix [rows, width], or a stack of them. With 32 bits it holds floats, and has no scales or zero points.
typedef struct {
    Tensor values, scales, zero_points, bias;
    int64_t bits, block_size, stacked, rows, width;
} Matrix;

// How a matrix's rows pair up, if its product is swish(gate) * up.
typedef enum { UNGATED, GATES_FIRST, INTERLEAVED } Gating;

// Consecutive tokens that meet one matrix of a stack.
typedef struct {
    int64_t matrix, first, end;
} Run;

typedef struct {
    Matrix matrix;
    const Attributes *attributes;
    const float *input;
    const int64_t *sources;  // The row of the input that each token is. NULL takes them in order.
    int64_t source_count;    // The rows of the input, if there are `sources`.
    const float *norm;       // The weight of an RMS norm that comes first, or NULL.
    int64_t tokens;
    const Run *runs;
    int64_t run_count;
    // If not NULL, each token has NULL or a number for each of the matrix's rows, which is added like a bias.
    const float *const *addends;
    Gating gating;
    const float *residual;  // If not NULL, the result is this plus `attributes->scale` times the product.
    float *result;
} Product;

// Checks a matrix's four tensors against each other, and against the width of its input.
Matrix matrix_of(Call *call, const Attributes *attributes, const Tensor parts[4], bool is_stack,
                 int64_t width);

void multiply(Call *call, const Product *product);
