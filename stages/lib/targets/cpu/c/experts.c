// A mixture of gated experts. An assignment is one token's visit to one expert. Assignments are sorted by
// expert, so that each expert's weights are read once however many tokens chose it.
#include "product.h"

typedef struct {
    const float *routing_weights, *results;
    const int64_t *places;  // Where each assignment lies once they are sorted.
    int64_t each, width;
    float *mixed;
} Mixture;

static void mix(const void *work, int64_t first, int64_t end) {
    const Mixture *self = work;
    for (int64_t token = first; token < end; token++) {
        for (int64_t i = 0; i < self->width; i += LANES) {
            Floats sum = {0};
            for (int64_t at = token * self->each; at < (token + 1) * self->each; at++) {
                Floats result =
                    load_some(self->results + self->places[at] * self->width + i, self->width - i);
                sum = fused(result, splat(self->routing_weights[at]), sum);
            }
            store_some(self->mixed + token * self->width + i, sum, self->width - i);
        }
    }
}

// Sorts the assignments by counting. It gives the product its runs and sources, and returns the assignments'
// places.
static int64_t *sort_by_expert(Call *call, const Tensor *chosen, Product *product) {
    const int64_t *experts = chosen->data, count = product->matrix.stacked;
    Run *runs = memset(scratch(call, count * sizeof *runs), 0, count * sizeof *runs);
    int64_t *places = scratch(call, 2 * chosen->count * sizeof *places), *sources = places + chosen->count;
    for (int64_t at = 0; at < chosen->count; at++) {
        require(call, experts[at] >= 0 && experts[at] < count,
                "A token chose an expert that does not exist.");
        runs[experts[at]].end++;
    }
    for (int64_t expert = 0, first = 0; expert < count; expert++) {
        int64_t length = runs[expert].end;
        runs[expert] = (Run){expert, first, first};
        first += length;
    }
    for (int64_t at = 0; at < chosen->count; at++) {
        places[at] = runs[experts[at]].end++;
        sources[places[at]] = at / chosen->width;
    }
    for (int64_t expert = 0; expert < count; expert++)
        if (runs[expert].end > runs[expert].first) runs[product->run_count++] = runs[expert];
    product->runs = runs, product->sources = sources;
    return places;
}

void experts(Call *call, const Attributes *attributes, const Tensor *inputs) {
    const Tensor *x = &inputs[0], *chosen = &inputs[1], *routing_weights = &inputs[2];
    Matrix gate_up = matrix_of(call, attributes, &inputs[3], true, x->width);
    Matrix down = matrix_of(call, attributes, &inputs[7], true, gate_up.rows / 2);
    int64_t tokens = x->count / x->width, assignments = chosen->count;
    require(call, down.stacked == gate_up.stacked && down.rows == x->width,
            "The experts' matrices do not fit each other.");
    require(call, assignments == tokens * chosen->width && routing_weights->count == assignments,
            "The routing does not fit the tokens.");

    Product inward = {
        gate_up, attributes, x->data, .source_count = tokens, .tokens = assignments, .gating = INTERLEAVED};
    int64_t *places = sort_by_expert(call, chosen, &inward);
    inward.result = scratch(call, assignments * down.width * sizeof(float));
    multiply(call, &inward);

    Product outward = {down,
                       attributes,
                       inward.result,
                       .tokens = assignments,
                       .runs = inward.runs,
                       .run_count = inward.run_count};
    outward.result = scratch(call, assignments * x->width * sizeof(float));
    multiply(call, &outward);

    Mixture mixture = {routing_weights->data, outward.result, places,
                       chosen->width,         x->width,       output_like(call, x, x->width)};
    in_parallel(&attributes->team, mix, &mixture, tokens, assignments * x->width / 8);
}
