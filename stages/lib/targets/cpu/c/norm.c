// An RMS norm over the last axis, times the SiLU of a gate if there is one.
#include "call.h"

typedef struct {
    const float *x, *weight, *gate;
    int64_t width;
    float epsilon, *result;
} Norm;

static void normalise(const void *work, int64_t first, int64_t end) {
    const Norm *self = work;
    int64_t width = self->width;
    for (int64_t at = first * width; at < end * width; at += width) {
        float factor = inverse_rms(self->x + at, width, self->epsilon);
        for (int64_t i = 0; i < width; i += LANES) {
            Floats y =
                load_some(self->x + at + i, width - i) * factor * load_some(self->weight + i, width - i);
            if (self->gate) y *= swish(load_some(self->gate + at + i, width - i), 1);
            store_some(self->result + at + i, y, width - i);
        }
    }
}

void norm(Call *call, const Attributes *attributes, const Tensor *inputs) {
    const Tensor *x = &inputs[0], *weight = &inputs[1], *gate = &inputs[2];
    require(call, x->width > 0 && weight->count == x->width, "The norm's weight does not fit the input.");
    require(call, !gate->data || gate->count == x->count, "The norm's gate does not fit the input.");
    Norm self = {x->data,  weight->data,        gate->data,
                 x->width, attributes->epsilon, output_like(call, x, x->width)};
    in_parallel(&attributes->team, normalise, &self, x->count / x->width, x->count / 4);
}
