// What an operator is given: its attributes, tensors and memory.
#pragma once

#include "threads.h"
#include "vector.h"

// The attributes of all operators. One that a node lacks is 0. own/operators.py explains them.
// clang-format off
#define INTEGER_ATTRIBUTES(X) \
    X(terms) X(bits) X(block_size) X(gated) X(silu) X(heads) X(kv_heads) X(key_width) X(value_width) \
    X(window) X(chunked) X(turned) X(query_offset) X(key_offset) X(value_offset) X(causal) X(mode) \
    X(axis) X(allowzero)
// clang-format on
#define FLOAT_ATTRIBUTES(X) X(epsilon) X(scale) X(softcap) X(alpha) X(beta) X(limit)

typedef struct {
    Team team;
#define INTEGER_FIELD(name) int64_t name;
#define FLOAT_FIELD(name) float name;
    INTEGER_ATTRIBUTES(INTEGER_FIELD)
    FLOAT_ATTRIBUTES(FLOAT_FIELD)
} Attributes;

// ONNX's numbers for the types of elements.
typedef enum { ANY_TYPE = 0, FLOAT32 = 1, UINT8 = 2, INT64 = 7, FLOAT16 = 10 } ElementType;

enum { MOST_AXES = 8, MOST_INPUTS = 14 };

// An optional input that is left out has no data, and a count of 0.
typedef struct {
    const void *data;
    ElementType type;
    size_t rank;
    const int64_t *shape;
    int64_t count, width;  // The number of all elements, and of those along the last axis.
} Tensor;

typedef struct Call Call;  // One run of a plan.
typedef void Compute(Call *call, const Attributes *attributes, const Tensor *inputs);

Compute linear, experts, attention, convolution, recurrence, norm, cosine, sine, logarithm, softplus;
Compute text_attention, pool, layer_norm, gelu, pick_adapters;

Compute add, subtract, multiply_elements, divide, sigmoid, softmax, top_k, running_sum, shape_of, reshape,
    split, gather_along;

#define TOO_MANY_AXES "A tensor has too many axes for our kernels. Set hw.kernels=stock."

// Ends the call with an error unless the condition holds. Tasks may not use it.
void require(Call *call, bool condition, const char *message);

// Each of these returns the operator's next output, of float32 or of int64.
void *output(Call *call, const int64_t *shape, size_t rank);
int64_t *output_integers(Call *call, const int64_t *shape, size_t rank);

// Gives an input in another shape as the next output, if possible without a copy.
void output_view(Call *call, const Tensor *x, const int64_t *shape, size_t rank);

// Returns an output that is shaped like a tensor, but for the length of its last axis.
void *output_like(Call *call, const Tensor *like, int64_t width);

// Returns aligned memory that lasts until the operator returns.
void *scratch(Call *call, int64_t bytes);
