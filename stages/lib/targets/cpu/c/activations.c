#include "activations.h"

enum { GROUP_VECTORS = GROUP_SIZE / LANES };

// Stores a group's v-th vector. Nibbles come apart into even and odd weights, so for them the evens come
// first.
INLINE void store_steps(ByteGroup *group, int v, Ints steps, int bits) {
    uint8_t *to = (uint8_t *)group->words;
    __m128i bytes = to_bytes(steps);
    if (bits == 8) {
        memcpy(to + v * LANES, &bytes, LANES);
        return;
    }
    bytes = _mm_shuffle_epi8(bytes, _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15));
    int64_t evens = _mm_cvtsi128_si64(bytes), odds = _mm_extract_epi64(bytes, 1);
    memcpy(to + v * LANES / 2, &evens, LANES / 2);
    memcpy(to + GROUP_SIZE / 2 + v * LANES / 2, &odds, LANES / 2);
}

// Rounds a group to bytes, and leaves in `x` what the rounding lost.
INLINE void round_group(Floats x[GROUP_VECTORS], int vectors, int bits, ByteGroup *group) {
    // Magnitudes are compared as integers, among which a NaN is the largest. It then spreads through the
    // scale.
    Ints magnitudes = {0};
    UNROLLED_FOR (int v = 0; v < vectors; v++) magnitudes = larger(magnitudes, (Ints)x[v] & INT32_MAX);
    float largest = ((Floats)(largest_of(magnitudes) + (Ints){0}))[0];
    float scale = largest * (1.f / 127), per_unit = largest > 1e-30f ? 127 / largest : 0;
    Floats sum = {0};
    UNROLLED_FOR (int v = 0; v < vectors; v++) {
        Ints steps = nearest(x[v] * per_unit);
        store_steps(group, v, steps, bits);
        sum += to_floats(steps);
        x[v] = fused(to_floats(steps), splat(-scale), x[v]);
    }
    group->scale = scale;
    group->start = _mm_cvtss_si32(_mm_set_ss(sum_of(sum) * -(1 << (bits - 1))));
}

INLINE void prepare_token(const Activations *self, int64_t token, int vectors) {
    const Product *product = &self->product;
    int64_t width = product->matrix.width, bits = product->matrix.bits;
    const float *row = product->input + (product->sources ? product->sources[token] : token) * width;
    float factor = product->norm ? inverse_rms(row, width, product->attributes->epsilon) : 1;
    for (int64_t group = 0; group < self->groups; group++) {
        Floats x[GROUP_VECTORS];
        UNROLLED_FOR (int v = 0; v < vectors; v++) {
            int64_t at = (group * vectors + v) * LANES;
            x[v] = load_some(row + at, width - at);
            if (product->norm) x[v] = x[v] * factor * load_some(product->norm + at, width - at);
        }
        int64_t place = group * self->stride + token * self->terms;
        if (bits == 32) memcpy((FloatGroup *)self->storage + place, x, vectors * sizeof *x);
        else
            for (int term = 0; term < self->terms; term++)
                round_group(x, vectors, bits, (ByteGroup *)self->storage + place + term);
    }
}

static void prepare_tokens(const void *work, int64_t first, int64_t end) {
    const Activations *self = work;
    for (int64_t token = first; token < end; token++) {
        if (self->group_size == GROUP_SIZE) prepare_token(self, token, GROUP_VECTORS);
        else prepare_token(self, token, GROUP_VECTORS / 2);
    }
}

Activations prepare_activations(Call *call, const Product *product) {
    const Matrix *matrix = &product->matrix;
    bool is_float = matrix->bits == 32;
    if (product->norm) prefetch((const uint8_t *)product->norm, divide_up(4 * matrix->width, CACHE_LINE));
    Activations self = {*product, is_float ? GROUP_SIZE : smaller_of(matrix->block_size, GROUP_SIZE)};
    self.groups = divide_up(matrix->width, self.group_size);
    self.terms = is_float ? 1 : product->attributes->terms;
    require(call, self.terms >= 1 && self.terms <= MOST_TERMS, "Activations are rounded to 1, 2 or 3 terms.");
    self.stride = (product->tokens * self.terms) | 1;  // At a power of two, groups would evict each other.
    int64_t room = divide_up(self.groups, QUADS) * QUADS;  // A single column is read QUADS groups at a time.
    self.storage = scratch(call, room * self.stride * (is_float ? sizeof(FloatGroup) : sizeof(ByteGroup)));
    in_parallel(&product->attributes->team, prepare_tokens, &self, product->tokens,
                product->tokens * self.terms * self.groups * 8);
    return self;
}
