// A short causal convolution of each channel with itself. A state holds its sequence's last tokens as [taps,
// channels], and the tentative ones wait as [MOST_TENTATIVE, channels].
#include "spans.h"

enum { MOST_TAPS = 8 };

typedef struct {
    const float *x, *weights;
    Spans spans;
    Region states, pending;
    int64_t channels, taps, vectors;
    bool silu;
    float *result;
} Convolution;

static void convolve(const void *work, int64_t first, int64_t end) {
    const Convolution *self = work;
    int64_t channels = self->channels, taps = self->taps;
    for (int64_t item = first; item < end; item++) {
        const Span *span = &self->spans.each[item / self->vectors];
        int64_t channel = item % self->vectors * LANES, count = channels - channel;
        int64_t start = span->first * channels + channel, settled = span->count - span->tentative;
        float *state = (float *)entry_of(&self->states, span->state) + channel,
              *pending = (float *)entry_of(&self->pending, span->state) + channel;
        if (!span->count) continue;
        Ints weights[LANES];
        load_columns(self->weights, 4 * channels * taps, 4 * channel * taps, 4 * taps, weights);
        Floats recent[MOST_TAPS];  // A ring, in which the oldest token is at `oldest`.
        uint64_t oldest = 0;
        for (int tap = 0; tap < taps; tap++)
            recent[tap] = span->position ? load_some(state + tap * channels, count) : splat(0);
        for (int64_t token = 0; token < span->replayed; token++)
            recent[(oldest++ + taps) % MOST_TAPS] = load_some(pending + token * channels, count);
        for (int64_t token = 0;; token++) {
            for (int tap = 0; token == settled && tap < taps; tap++)
                store_some(state + tap * channels, recent[(oldest + tap) % MOST_TAPS], count);
            if (token == span->count) break;
            Floats x = load_some(self->x + start + token * channels, count), sum = {0};
            if (token >= settled) store_some(pending + (token - settled) * channels, x, count);
            recent[(oldest++ + taps) % MOST_TAPS] = x;
            for (int tap = 0; tap < taps; tap++)
                sum = fused(recent[(oldest + tap) % MOST_TAPS], (Floats)weights[tap], sum);
            store_some(self->result + start + token * channels, self->silu ? swish(sum, 1) : sum, count);
        }
    }
}

void convolution(Call *call, const Attributes *attributes, const Tensor *inputs) {
    const Tensor *x = &inputs[0], *weights = &inputs[1];
    int64_t channels = x->width, taps = weights->width;
    require(call, taps >= 1 && taps <= MOST_TAPS && weights->count == channels * taps,
            "The convolution's inputs do not fit each other.");
    Convolution self = {
        x->data,
        weights->data,
        spans_of(call, &inputs[2], x),
        region_of(call, &inputs[3], taps * channels),
        region_of(call, &inputs[5], MOST_TENTATIVE * channels),
        channels,
        taps,
        divide_up(channels, LANES),
        attributes->silu,
        output_like(call, x, channels),
    };
    check_states(call, &self.spans, &self.states, &self.pending);
    clear_padding(&self.spans, self.result, channels);
    in_parallel(&attributes->team, convolve, &self, self.spans.count * self.vectors,
                (x->count + self.spans.count * weights->count) / 2);
}
