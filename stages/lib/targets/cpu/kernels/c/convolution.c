// A short causal convolution of each channel with itself. The state holds a row's last tokens, as [taps,
// channels].
#include "call.h"

enum { MOST_TAPS = 8 };

typedef struct {
    const float *x, *weights;
    const bool *starts_afresh;
    const int64_t *newest;  // Each row's first element is its number of real tokens.
    int64_t length, channels, taps, vectors;
    bool silu;
    float *state, *result;
} Convolution;

static void convolve(const void *work, int64_t first, int64_t end) {
    const Convolution *self = work;
    int64_t channels = self->channels, taps = self->taps;
    for (int64_t item = first; item < end; item++) {
        int64_t row = item / self->vectors, channel = item % self->vectors * LANES,
                count = channels - channel;
        int64_t real = self->newest[row * channels * taps], start = row * self->length * channels + channel;
        float *state = self->state + row * taps * channels + channel;
        Ints weights[LANES];
        load_columns(self->weights, 4 * channels * taps, 4 * channel * taps, 4 * taps, weights);
        Floats recent[MOST_TAPS];  // A ring, in which the oldest token is at the chunk's token number.
        for (int tap = 0; tap < taps; tap++)
            recent[tap] = self->starts_afresh[row] ? splat(0) : load_some(state + tap * channels, count);
        for (uint64_t token = 0; token < (uint64_t)self->length; token++) {
            Floats sum = {0};
            if ((int64_t)token < real) {
                recent[(token + taps) % MOST_TAPS] = load_some(self->x + start + token * channels, count);
                for (int tap = 0; tap < taps; tap++)
                    sum = fused(recent[(token + 1 + tap) % MOST_TAPS], (Floats)weights[tap], sum);
            }
            store_some(self->result + start + token * channels, self->silu ? swish(sum, 1) : sum, count);
        }
        for (int tap = 0; tap < taps; tap++)
            store_some(state + tap * channels, recent[(real + tap) % MOST_TAPS], count);
    }
}

void convolution(Call *call, const Attributes *attributes, const Tensor *inputs) {
    const Tensor *x = &inputs[0], *weights = &inputs[1], *state = &inputs[2], *afresh = &inputs[3],
                 *newest = &inputs[4];
    const char *misfit = "The convolution's inputs do not fit each other.";
    require(call, x->rank == 3 && weights->width >= 1 && weights->width <= MOST_TAPS && x->width > 0, misfit);
    int64_t rows = x->shape[0], channels = x->width, taps = weights->width;
    require(call, weights->count == channels * taps && state->count == rows * weights->count, misfit);
    require(call, afresh->count == rows && newest->count == state->count, misfit);
    Convolution self = {x->data,         weights->data, afresh->data, newest->data,
                        x->shape[1],     channels,      taps,         divide_up(channels, LANES),
                        attributes->silu};
    for (int64_t row = 0; row < rows; row++)
        require(call, (uint64_t)self.newest[row * weights->count] <= (uint64_t)self.length, misfit);
    self.result = output_like(call, 0, x, channels);
    self.state = updated_state(call, 1, state);
    in_parallel(&attributes->team, convolve, &self, rows * self.vectors, x->count / 2 + state->count / 2);
}
