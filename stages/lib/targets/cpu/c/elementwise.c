// The functions whose stock operators round an element differently according to where in its tensor it lies.
// Their tensors are small, so the C library's own are fast enough.
#include "call.h"

static void apply(Call *call, const Tensor *x, float (*function)(float)) {
    float *result = output(call, x->shape, x->rank);
    for (int64_t i = 0; i < x->count; i++) result[i] = function(((const float *)x->data)[i]);
}

static float smooth_ramp(float x) { return (x > 0 ? x : 0) + log1pf(expf(-fabsf(x))); }

void cosine(Call *call, const Attributes *attributes, const Tensor *x) { apply(call, x, cosf); }
void sine(Call *call, const Attributes *attributes, const Tensor *x) { apply(call, x, sinf); }
void logarithm(Call *call, const Attributes *attributes, const Tensor *x) { apply(call, x, logf); }
void softplus(Call *call, const Attributes *attributes, const Tensor *x) { apply(call, x, smooth_ramp); }
