// A short causal convolution of each channel with itself. A state holds its sequence's last tokens as [taps,
// channels], and the tentative ones wait as [MOST_TENTATIVE, channels].
#include "spans.h"

enum { MOST_TAPS = 8, VECTORS = 16, STRIP = VECTORS * LANES };

typedef struct {
    const float *x, *weights;
    Spans spans;
    Region states, pending;
    int64_t channels, taps, strips;
    bool silu;
    float *result;
} Convolution;

// Some channels of one sequence: its new tokens, and before them those in its state and those that it
// replays.
typedef struct {
    const float *x;
    float *state, *pending;
    int64_t channels, taps, replayed;
} History;

INLINE const float *token_at(const History *self, int64_t token) {
    if (token >= 0) return self->x + token * self->channels;
    token += self->replayed;
    return token >= 0 ? self->pending + token * self->channels
                      : self->state + (token + self->taps) * self->channels;
}

static void convolve_strip(const Convolution *self, const Span *span, int64_t channel) {
    const int64_t channels = self->channels, taps = self->taps, width = smaller_of(channels - channel, STRIP),
                  start = span->first * channels + channel;
    const History history = {self->x + start,
                             (float *)entry_of(&self->states, span->state) + channel,
                             (float *)entry_of(&self->pending, span->state) + channel,
                             channels,
                             taps,
                             span->replayed};
    const bool silu = self->silu;
    Ints weights[VECTORS][MOST_TAPS];
    for (int64_t i = 0; i < width; i += LANES)
        for (int tap = 0; tap < taps; tap += 4)
            load_four_columns(self->weights, 4 * channels * taps, 4 * ((channel + i) * taps + tap), 4 * taps,
                              &weights[i / LANES][tap]);
    for (int tap = 0; !span->position && tap < taps; tap++)
        memset(history.state + tap * channels, 0, 4 * width);
    for (int64_t token = 0; token < span->count; token++) {
        const float *recent[MOST_TAPS];
        for (int tap = 0; tap < taps; tap++) recent[tap] = token_at(&history, token + 1 - taps + tap);
        float *result = self->result + start + token * channels;
        for (int64_t i = 0; i < width; i += LANES) {
            __builtin_prefetch(history.x + (token + 2) * channels + i);
            __builtin_prefetch(result + 2 * channels + i, true);
            Floats sum = {0};
            for (int tap = 0; tap < taps; tap++)
                sum = fused(load_some(recent[tap] + i, width - i), (Floats)weights[i / LANES][tap], sum);
            store_some(result + i, silu ? swish(sum, 1) : sum, width - i);
        }
    }
    // Each row is read before it is overwritten.
    int64_t settled = span->count - span->tentative;
    for (int tap = 0; tap < taps; tap++)
        memmove(history.state + tap * channels, token_at(&history, settled - taps + tap), 4 * width);
    for (int64_t token = 0; token < span->tentative; token++)
        memcpy(history.pending + token * channels, token_at(&history, settled + token), 4 * width);
}

static void convolve(const void *work, int64_t first, int64_t end) {
    const Convolution *self = work;
    for (int64_t item = first; item < end; item++) {
        const Span *span = &self->spans.each[item / self->strips];
        if (span->count) convolve_strip(self, span, item % self->strips * STRIP);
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
        divide_up(channels, STRIP),
        attributes->silu,
        output_like(call, x, channels),
    };
    check_states(call, &self.spans, &self.states, &self.pending);
    clear_padding(&self.spans, self.result, channels);
    in_parallel(&attributes->team, convolve, &self, self.spans.count * self.strips,
                (x->count + self.spans.count * weights->count) / 2);
}
