#include "activations.h"

enum { GROUP_VECTORS = GROUP_SIZE / LANES };

typedef Floats Group[GROUP_VECTORS];

// A token's row, as a product takes it.
typedef struct {
    const float *values, *norm;
    int64_t width, group_size;
    float factor;
} Row;

// Reads a group, with zeros past its end.
INLINE void read_group(const Row *row, int64_t number, const bool is_whole, Group x) {
    int64_t first = number * row->group_size,
            count = is_whole ? GROUP_SIZE : smaller_of(row->width - first, row->group_size);
    UNROLLED_FOR (int v = 0; v < GROUP_VECTORS; v++) {
        int64_t at = first + v * LANES, left = count - v * LANES;
        __builtin_prefetch(row->values + row->width + at);  // Another core may have written the next token.
        x[v] = load_some(row->values + at, left);
        if (row->norm) x[v] = x[v] * row->factor * load_some(row->norm + at, left);
    }
}

// Nibbles come apart into even and odd weights, so for them a group's even activations come first.
INLINE void put_evens_first(Group x) {
    Group given;
    memcpy(given, x, sizeof given);
    UNROLLED_FOR (int v = 0; v < GROUP_VECTORS; v++)
        x[v] = every_other(given + 2 * v % GROUP_VECTORS, 2 * v >= GROUP_VECTORS);
}

// Returns a lane for each of the vectors, with the sum of its lanes or else the largest.
INLINE Ints reduce_each(Ints vectors[LANES], const bool is_sum) {
    Ints quads[QUADS];
    UNROLLED_FOR (int quad = 0; quad < QUADS; quad++) {
        Ints *four = vectors + 4 * quad;
        if (!is_sum) transpose_within_quads(four);
        quads[quad] = is_sum ? sum_quads(four) : larger(larger(four[0], four[1]), larger(four[2], four[3]));
    }
    transpose_quads(quads);
    UNROLLED_FOR (int quad = 1; quad < QUADS; quad++)
        quads[0] = is_sum ? quads[0] + quads[quad] : larger(quads[0], quads[quad]);
    return quads[0];
}

// Rounds up to LANES groups to bytes. If more terms follow, it leaves in `x` what the rounding lost.
static void round_groups(Group x[LANES], int64_t count, int bits, bool is_last, ByteGroup *to,
                         int64_t stride) {
    // Magnitudes are compared as integers, among which a NaN is the largest. It then spreads through the
    // scale.
    Ints each[LANES] = {0};
    for (int g = 0; g < count; g++) {
        Ints magnitudes = (Ints)x[g][0] & INT32_MAX;
        UNROLLED_FOR (int v = 1; v < GROUP_VECTORS; v++)
            magnitudes = larger(magnitudes, (Ints)x[g][v] & INT32_MAX);
        each[g] = magnitudes;
    }
    Floats largest = (Floats)reduce_each(each, false), scales = largest * (1.f / 127),
           per_unit = choose(largest > 1e-30f, 127 / largest, splat(0));
    for (int g = 0; g < count; g++) {
        Ints sum = {0};
        Floats factor = splat(per_unit[g]);
        __builtin_prefetch(to + g * stride + 4, true);  // Later tokens go there.
        UNROLLED_FOR (int v = 0; v < GROUP_VECTORS; v++) {
            Ints steps = nearest(x[g][v] * factor);
            store_bytes((int8_t *)to[g * stride].words + v * LANES, steps);
            sum += steps;
            if (!is_last) x[g][v] = fused(to_floats(steps), splat(-scales[g]), x[g][v]);
        }
        each[g] = sum;
    }
    Ints starts = reduce_each(each, true) * -(1 << (bits - 1));
    for (int g = 0; g < count; g++) to[g * stride].scale = scales[g], to[g * stride].start = starts[g];
}

INLINE void prepare_token(const Activations *self, int64_t token, const bool is_whole) {
    const Product *product = &self->product;
    const int64_t width = product->matrix.width, bits = product->matrix.bits, stride = self->stride,
                  terms = self->terms;
    Row row = {product->input + token * width, product->norm, width, self->group_size, 1};
    if (row.norm) row.factor = inverse_rms(row.values, width, product->attributes->epsilon);
    for (int64_t first = 0; first < self->groups; first += LANES) {
        int64_t count = smaller_of(self->groups - first, LANES), place = first * stride + token * terms;
        Group x[LANES];
        for (int g = 0; g < count; g++) {
            Group own;
            read_group(&row, first + g, is_whole, own);
            if (bits == 4) put_evens_first(own);
            Floats *to = bits == 32 ? (Floats *)((FloatGroup *)self->storage + place + g * stride) : x[g];
            UNROLLED_FOR (int v = 0; v < GROUP_VECTORS; v++) to[v] = own[v];
        }
        for (int term = 0; bits != 32 && term < terms; term++)
            round_groups(x, count, bits, term + 1 == terms, (ByteGroup *)self->storage + place + term,
                         stride);
    }
}

static void prepare_tokens(const void *work, int64_t first, int64_t end) {
    const Activations *self = work;
    bool is_whole = self->groups * GROUP_SIZE == self->product.matrix.width;
    for (int64_t token = first; token < end; token++) {
        if (is_whole) prepare_token(self, token, true);
        else prepare_token(self, token, false);
    }
}

// Returns room for the activations of so many tokens.
static Activations room_for(Call *call, const Product *product, int64_t tokens) {
    const Matrix *matrix = &product->matrix;
    bool is_float = matrix->bits == 32;
    Activations self = {*product, is_float ? GROUP_SIZE : smaller_of(matrix->block_size, GROUP_SIZE)};
    self.groups = divide_up(matrix->width, self.group_size);
    self.terms = is_float ? 1 : product->attributes->terms;
    require(call, self.terms >= 1 && self.terms <= MOST_TERMS, "Activations are rounded to 1, 2 or 3 terms.");
    self.stride = (tokens * self.terms) | 1;  // At a power of two, groups would evict each other.
    int64_t room = divide_up(self.groups, QUADS) * QUADS;  // A single column is read QUADS groups at a time.
    self.storage = scratch(call, room * self.stride * (is_float ? sizeof(FloatGroup) : sizeof(ByteGroup)));
    return self;
}

INLINE void copy_group(const Activations *from, const Activations *to, int64_t group, const int64_t bytes) {
    const uint8_t *rows = (const uint8_t *)from->storage + group * from->stride * bytes;
    uint8_t *next = (uint8_t *)to->storage + group * to->stride * bytes;
    const int64_t *sources = to->product.sources, terms = to->terms;
    for (int64_t token = 0, tokens = to->product.tokens; token < tokens; token++)
        for (int term = 0; term < terms; term++, next += bytes)
            memcpy(next, rows + (sources[token] * terms + term) * bytes, bytes);
}

// Gives each token a copy of its source. The work is the two Activations.
static void copy_groups(const void *work, int64_t first, int64_t end) {
    const Activations *from = work, *to = from + 1;
    for (int64_t group = first; group < end; group++) {
        if (to->product.matrix.bits == 32) copy_group(from, to, group, sizeof(FloatGroup));
        else copy_group(from, to, group, sizeof(ByteGroup));
    }
}

Activations prepare_activations(Call *call, const Product *product) {
    const Team *team = &product->attributes->team;
    if (product->norm)
        prefetch((const uint8_t *)product->norm, divide_up(4 * product->matrix.width, CACHE_LINE));
    int64_t rows = product->sources ? product->source_count : product->tokens;
    Activations own = room_for(call, product, rows);
    in_parallel(team, prepare_tokens, &own, rows, rows * own.terms * own.groups * 5);
    if (!product->sources) return own;
    Activations both[] = {own, room_for(call, product, product->tokens)};
    in_parallel(team, copy_groups, both, own.groups, product->tokens * own.terms * own.groups * 2);
    return both[1];
}
