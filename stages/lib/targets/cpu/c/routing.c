// The operators with which a router chooses experts. Each works along the last axis.
#include "call.h"

typedef struct {
    const float *x;
    int64_t width, k;
    float *result;
    int64_t *indices;
} Scores;

static int64_t rows_of(const Tensor *x) { return x->width ? x->count / x->width : 0; }

static void softmax_rows(const void *work, int64_t first, int64_t end) {
    const Scores *self = work;
    int64_t width = self->width;
    for (int64_t row = first; row < end; row++) {
        const float *x = self->x + row * width;
        float *result = self->result + row * width;
        Floats highest = splat(-INFINITY), total = {0};
        for (int32_t i = 0; i < width; i += LANES)
            highest = at_least(
                highest, choose(lane_numbers() + i < (int32_t)width, load_some(x + i, width - i), highest));
        float top = maximum_of(highest);
        for (int32_t i = 0; i < width; i += LANES) {
            Floats weights = exponential(load_some(x + i, width - i) - top);
            store_some(result + i, weights, width - i);
            total += choose(lane_numbers() + i < (int32_t)width, weights, splat(0));
        }
        float sum = sum_of(total);
        for (int64_t i = 0; i < width; i += LANES)
            store_some(result + i, load_some(result + i, width - i) / sum, width - i);
    }
}

void softmax(Call *call, const Attributes *attributes, const Tensor *x) {
    Scores self = {x->data, x->width, .result = output_like(call, x, x->width)};
    in_parallel(&attributes->team, softmax_rows, &self, rows_of(x), x->count / 2);
}

// Keeps the best k so far in order. Of equal scores the earlier wins, as in ONNX.
static void top_k_rows(const void *work, int64_t first, int64_t end) {
    const Scores *self = work;
    int64_t k = self->k;
    for (int64_t row = first; row < end; row++) {
        const float *x = self->x + row * self->width;
        float *best = self->result + row * k;
        int64_t *indices = self->indices + row * k;
        for (int64_t i = 0; i < self->width; i++) {
            if (i >= k && !(x[i] > best[k - 1])) continue;
            int64_t place = smaller_of(i, k - 1);
            for (; place && x[i] > best[place - 1]; place--)
                best[place] = best[place - 1], indices[place] = indices[place - 1];
            best[place] = x[i], indices[place] = i;
        }
    }
}

void top_k(Call *call, const Attributes *attributes, const Tensor *inputs) {
    const Tensor *x = &inputs[0];
    int64_t k = inputs[1].count == 1 ? *(const int64_t *)inputs[1].data : 0, shape[MOST_AXES];
    require(call, k >= 1 && k <= x->width, "A row does not have that many scores.");
    Scores self = {x->data, x->width, k, output_like(call, x, k)};
    memcpy(shape, x->shape, x->rank * sizeof *shape);
    shape[x->rank - 1] = k;
    self.indices = output_integers(call, shape, x->rank);
    in_parallel(&attributes->team, top_k_rows, &self, rows_of(x), 3 * x->count);
}
