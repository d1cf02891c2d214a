// A layer norm over the last axis.
#include "call.h"

typedef struct {
    const float *x, *weight, *bias;
    int64_t width;
    float epsilon, *result;
} LayerNorm;

static void normalise(const void *work, int64_t first, int64_t end) {
    const LayerNorm *self = work;
    int64_t width = self->width;
    for (int64_t token = first; token < end; token++) {
        const float *x = self->x + token * width;
        float *result = self->result + token * width;
        Floats sum = {0};
        for (int64_t i = 0; i < width; i += LANES) sum += load_some(x + i, width - i);
        float mean = sum_of(sum) / width;
        for (int64_t i = 0; i < width; i += LANES)
            store_some(result + i, load_some(x + i, width - i) - mean, width - i);
        float factor = inverse_rms(result, width, self->epsilon);
        for (int64_t i = 0; i < width; i += LANES) {
            Floats bias = self->bias ? load_some(self->bias + i, width - i) : splat(0),
                   scaled = load_some(result + i, width - i) * factor;
            store_some(result + i, fused(scaled, load_some(self->weight + i, width - i), bias), width - i);
        }
    }
}

void layer_norm(Call *call, const Attributes *attributes, const Tensor *inputs) {
    const Tensor *x = &inputs[0], *weight = &inputs[1], *bias = &inputs[2];
    require(call, x->width > 0 && weight->count == x->width && (!bias->data || bias->count == x->width),
            "The norm's weights do not fit the input.");
    LayerNorm self = {x->data,  weight->data,        bias->data,
                      x->width, attributes->epsilon, output_like(call, x, x->width)};
    in_parallel(&attributes->team, normalise, &self, x->count / x->width, x->count / 4);
}
