// Makes one vector of each text's hidden states. Only tokens whose weight is above 0 count.
#include "texts.h"

enum { FIRST, LAST, MAXIMUM, MEAN, ROOT };  // stages/lib/ir/kernel_ops.py explains them.

typedef struct {
    Texts texts;
    const float *hidden;
    const int64_t *weights;
    int64_t width, mode;
    float *result;
} Pool;

static void pool_texts(const void *work, int64_t first, int64_t end) {
    const Pool *self = work;
    int64_t width = self->width, mode = self->mode;
    for (int64_t text = first; text < end; text++) {
        float *result = memset(self->result + text * width, 0, width * sizeof *result);
        int64_t total = 0;
        for (int64_t token = self->texts.starts[text]; token < self->texts.starts[text + 1]; token++) {
            int64_t weight = self->weights[token];
            if (weight <= 0 || (mode == FIRST && total)) continue;
            for (int64_t i = 0; i < width; i += LANES) {
                Floats x = load_some(self->hidden + token * width + i, width - i),
                       so_far = load_some(result + i, width - i);
                if (mode >= MEAN) x = fused(x, splat(weight), so_far);
                else if (mode == MAXIMUM && total) x = at_least(x, so_far);
                store_some(result + i, x, width - i);
            }
            total += weight;
        }
        float divisor = mode < MEAN || !total ? 1 : mode == MEAN ? total : sqrtf(total);
        for (int64_t i = 0; i < width; i += LANES)
            store_some(result + i, load_some(result + i, width - i) / divisor, width - i);
    }
}

void pool(Call *call, const Attributes *attributes, const Tensor *inputs) {
    const Tensor *hidden = &inputs[0], *weights = &inputs[1];
    Pool self = {texts_of(call, &inputs[2], hidden), hidden->data, weights->data, hidden->width,
                 attributes->mode};
    require(call, weights->count == self.texts.tokens, "The weights do not fit the tokens.");
    self.result = output(call, (int64_t[]){self.texts.count, self.width}, 2);
    in_parallel(&attributes->team, pool_texts, &self, self.texts.count, hidden->count / 16);
}
