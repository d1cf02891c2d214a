#include "softmax.h"

enum { SPAN = SPAN_VECTORS * LANES, DEPTH = 64 };

static const float LOWEST = -1e30f;  // It is finite, so that two empty results can be merged.

typedef Floats Span[SPAN_VECTORS];

// Adds the product of some rows of `a` with `depth` spans to the span of each row in `sums`.
INLINE void tile(const int rows, const float *a, int64_t a_stride, const Span *b, int64_t depth, float *sums,
                 int64_t stride, bool is_first) {
    Span totals[LARGEST_TILE];
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int v = 0; v < SPAN_VECTORS; v++)
            totals[r][v] = is_first ? splat(0) : load(sums + r * stride + v * LANES);
    for (int64_t i = 0; i < depth; i++)
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int v = 0; v < SPAN_VECTORS; v++)
                totals[r][v] = fused(splat(a[r * a_stride + i]), b[i][v], totals[r][v]);
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int v = 0; v < SPAN_VECTORS; v++) store(sums + r * stride + v * LANES, totals[r][v]);
}

static void multiply_spans(int64_t rows, const float *a, int64_t a_stride, const Span *b, int64_t depth,
                           float *sums, int64_t stride, bool is_first) {
    for (int64_t r = 0; r < rows; r += LARGEST_TILE)
        WITH_CONSTANT(rows - r, tile, a + r * a_stride, a_stride, b, depth, sums + r * stride, stride,
                      is_first);
}

INLINE Floats load_cached(const uint8_t *from, const bool is_half, int64_t count) {
    return is_half ? load_halves((const uint16_t *)from, count) : load_some((const float *)from, count);
}

// Gives each of up to LANES keys a lane. Meanwhile it asks for the values of those keys.
INLINE void transpose_keys(const Queries *self, const bool is_half, int64_t at, int64_t keys, int64_t count,
                           Ints rows[LANES]) {
    const int bytes = is_half ? 2 : 4;
    const uint8_t *from = self->keys + at * bytes;
    int64_t stride = self->width * bytes, to_values = self->values - self->keys;
    UNROLLED_FOR (int lane = 0; lane < LANES; lane++, from += stride) {
        prefetch(from + to_values, 1);
        rows[lane] = lane < keys ? (Ints)load_cached(from, is_half, count) : (Ints){0};
        __asm__("" : "+r"(from));  // See `next_row`.
    }
    transpose(rows);
}

INLINE void score(const Queries *self, const bool is_half, int64_t start, int64_t keys,
                  float scores[][KEY_BLOCK]) {
    int64_t width = self->width;
    for (int64_t key = 0; key < keys; key += SPAN) {
        for (int64_t column = 0; column < width; column += DEPTH) {
            Span transposed[DEPTH];
            int64_t depth = smaller_of(width - column, DEPTH);
            for (int v = 0; v < SPAN_VECTORS; v++)
                for (int64_t i = 0; i < depth; i += LANES) {
                    Ints rows[LANES] = {0};
                    int64_t first = key + v * LANES, at = (start + first) * width + column + i;
                    if (keys - first >= LANES && depth - i >= LANES)
                        transpose_keys(self, is_half, at, LANES, LANES, rows);
                    else if (keys > first) transpose_keys(self, is_half, at, keys - first, depth - i, rows);
                    UNROLLED_FOR (int lane = 0; lane < LANES; lane++)
                        transposed[i + lane][v] = (Floats)rows[lane];
                }
            multiply_spans(self->count, self->queries + column, width, transposed, depth, &scores[0][key],
                           KEY_BLOCK, !column);
        }
    }
}

// Copies some columns of a block's values side by side. Meanwhile it asks for the keys that are read next.
INLINE void copy_values(const Queries *self, const bool is_half, const uint8_t *from, int64_t to_next,
                        int64_t keys, int64_t count, Span *values) {
    const int bytes = is_half ? 2 : 4;
    for (int64_t key = 0; key < keys; key++, from += self->width * bytes) {
        prefetch(from + to_next, divide_up(SPAN * bytes, CACHE_LINE));
        UNROLLED_FOR (int v = 0; v < SPAN_VECTORS; v++)
            values[key][v] = load_cached(from + v * LANES * bytes, is_half, count - v * LANES);
    }
}

// Takes a new highest score and total into a result, and gives the factors for its own sums and for the new
// ones.
INLINE void rescale(Gathered *into, float highest, float total, float factors[2]) {
    float both = into->highest > highest ? into->highest : highest;
    Floats shrunk = exponential((Floats){into->highest, highest} - both);
    factors[0] = shrunk[0], factors[1] = shrunk[1];
    into->highest = both;
    into->total = into->total * factors[0] + total * factors[1];
}

INLINE void add_sums(float *into, const float *more, int64_t width, const float factors[2]) {
    for (int64_t i = 0; i < width; i += LANES)
        store(into + i, fused(load(more + i), splat(factors[1]), load(into + i) * factors[0]));
}

// Turns a query's scores into weights, of which only those from `first` to `last` are not zero.
static void weigh(float *scores, int32_t keys, int32_t first, int32_t last, float softcap, Gathered *into,
                  float factors[2]) {
    Floats highest = splat(LOWEST), total = {0};
    for (int32_t key = 0; key < keys; key += LANES) {
        Floats x = load(scores + key);
        if (softcap) x = softcap - 2 * softcap / (exponential(x * (2 / softcap)) + 1);
        if (key < first || key + LANES - 1 > last) {
            Ints numbers = lane_numbers() + key;
            x = choose((numbers >= first) & (numbers <= last), x, splat(-INFINITY));
        }
        store(scores + key, x);
        highest = at_least(highest, x);
    }
    float top = maximum_of(highest);
    for (int32_t key = 0; key < keys; key += LANES) {
        Floats weight = exponential(load(scores + key) - top);
        store(scores + key, weight);
        total += weight;
    }
    rescale(into, top, sum_of(total), factors);
}

INLINE void gather(const Queries *self, const bool is_half, int64_t start, int64_t keys,
                   const uint8_t *next_keys, void *gathered) {
    int64_t width = self->width;
    _Alignas(CACHE_LINE) float scores[QUERY_BLOCK][KEY_BLOCK];
    float factors[QUERY_BLOCK][2];
    score(self, is_half, start, keys, scores);
    for (int64_t q = 0; q < self->count; q++) {
        int64_t position = (self->first + q) / self->group,
                first = horizon(self->attributes, position) - start;
        weigh(scores[q], keys, first, position - start, self->attributes->softcap,
              gathered_at(gathered, q, width), factors[q]);
    }
    const int bytes = is_half ? 2 : 4;
    const uint8_t *block_values = self->values + start * width * bytes;
    for (int64_t column = 0; column < width; column += SPAN) {
        Span values[KEY_BLOCK], sums[QUERY_BLOCK];
        const uint8_t *from = block_values + column * bytes;
        if (width - column >= SPAN)
            copy_values(self, is_half, from, next_keys - block_values, keys, SPAN, values);
        else copy_values(self, is_half, from, next_keys - block_values, keys, width - column, values);
        multiply_spans(self->count, scores[0], KEY_BLOCK, values, keys, (float *)sums, SPAN, true);
        for (int64_t q = 0; q < self->count; q++)
            add_sums(gathered_at(gathered, q, width)->sums + column, (float *)sums[q],
                     smaller_of(width - column, SPAN), factors[q]);
    }
}

void gather_block(const Queries *queries, int64_t block, void *gathered) {
    // A thread usually goes on to the next block, whose keys were asked for while this one's values were
    // read.
    static _Thread_local const uint8_t *asked_for;
    int64_t row_bytes = queries->width * (queries->is_half ? 2 : 4), start = block * KEY_BLOCK;
    int64_t left = (queries->first + queries->count - 1) / queries->group + 1 - start,
            keys = smaller_of(left, KEY_BLOCK);
    const uint8_t *own_keys = queries->keys + start * row_bytes;
    if (asked_for != own_keys) prefetch(own_keys, divide_up(keys * row_bytes, CACHE_LINE));
    asked_for = left > KEY_BLOCK ? own_keys + KEY_BLOCK * row_bytes : own_keys;
    if (queries->is_half) gather(queries, true, start, keys, asked_for, gathered);
    else gather(queries, false, start, keys, asked_for, gathered);
}

void begin_gathering(Gathered *gathered, int64_t width, const float *sink) {
    memset(gathered, 0, gathered_bytes(width));
    gathered->highest = sink ? *sink : LOWEST;
    gathered->total = sink != NULL;
}

void merge(Gathered *into, const Gathered *more, int64_t width) {
    float factors[2];
    rescale(into, more->highest, more->total, factors);
    add_sums(into->sums, more->sums, width, factors);
}
