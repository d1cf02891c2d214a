// Applies GELU to every element.
#include "gelu.h"

#include "call.h"

enum { PIECE = 1024 };

typedef struct {
    const float *x;
    int64_t count;
    bool is_tanh;
    float *result;
} Gelu;

static void apply(const void *work, int64_t first, int64_t end) {
    Gelu self = *(const Gelu *)work;
    for (int64_t i = first * PIECE, stop = smaller_of(end * PIECE, self.count); i < stop; i += LANES) {
        Floats x = load_some(self.x + i, stop - i);
        store_some(self.result + i, self.is_tanh ? tanh_gelu(x) : exact_gelu(x), stop - i);
    }
}

void gelu(Call *call, const Attributes *attributes, const Tensor *x) {
    Gelu self = {x->data, x->count, attributes->mode, output(call, x->shape, x->rank)};
    in_parallel(&attributes->team, apply, &self, divide_up(x->count, PIECE), x->count / 4);
}
