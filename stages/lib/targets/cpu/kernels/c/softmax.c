// A block is read in two phases. While its keys are scored its values are asked of memory, and while those
// are summed the next keys are. Each phase has two loops, and each loop asks for half as much as it reads.
#include "softmax.h"

enum { SPAN = SPAN_VECTORS * LANES, SPAN_LINES = 4 * SPAN / CACHE_LINE, DEPTH = 64 };

static const float LOWEST = -1e30f;  // It is finite, so that two empty results can be merged.

typedef Floats Span[SPAN_VECTORS];

// Adds the product of some rows of `a` with `depth` spans to the span of each row in `sums`.
INLINE void tile(const int rows, const float *a, int64_t a_stride, const Span *b, int64_t depth, float *sums,
                 int64_t stride, bool is_first, Stream *stream) {
    Stream own = *stream;
    Span totals[LARGEST_TILE];
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int v = 0; v < SPAN_VECTORS; v++)
            totals[r][v] = is_first ? splat(0) : load(sums + r * stride + v * LANES);
    for (int64_t i = 0; i < depth; i++) {
        if (i % 2 == 0) ask_for(&own, SPAN_LINES);
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int v = 0; v < SPAN_VECTORS; v++)
                totals[r][v] = fused(splat(a[r * a_stride + i]), b[i][v], totals[r][v]);
    }
    *stream = own;
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int v = 0; v < SPAN_VECTORS; v++) store(sums + r * stride + v * LANES, totals[r][v]);
}

static void multiply_spans(int64_t rows, const float *a, int64_t a_stride, const Span *b, int64_t depth,
                           float *sums, int64_t stride, bool is_first, Stream *stream) {
    for (int64_t r = 0; r < rows; r += LARGEST_TILE)
        WITH_CONSTANT(rows - r, tile, a + r * a_stride, a_stride, b, depth, sums + r * stride, stride,
                      is_first, stream);
}

INLINE Floats load_cached(const uint8_t *from, const bool is_half, int64_t count) {
    return is_half ? load_halves((const uint16_t *)from, count) : load_some((const float *)from, count);
}

// Gives each of up to LANES keys a lane.
INLINE void transpose_keys(const Queries *self, const bool is_half, int64_t at, int64_t keys, int64_t count,
                           Ints rows[LANES], Stream *values) {
    const int bytes = is_half ? 2 : 4;
    const uint8_t *from = self->keys + at * bytes;
    int64_t stride = self->width * bytes;
    ask_for(values, LANES * LANES * bytes / CACHE_LINE / 2);
    UNROLLED_FOR (int lane = 0; lane < LANES; lane++, from += stride) {
        rows[lane] = lane < keys ? (Ints)load_cached(from, is_half, count) : (Ints){0};
        __asm__("" : "+r"(from));  // See `next_row`.
    }
    transpose(rows);
}

INLINE void score(const Queries *self, const bool is_half, int64_t start, int64_t keys,
                  float scores[][KEY_BLOCK], Stream *values) {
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
                        transpose_keys(self, is_half, at, LANES, LANES, rows, values);
                    else if (keys > first)
                        transpose_keys(self, is_half, at, keys - first, depth - i, rows, values);
                    UNROLLED_FOR (int lane = 0; lane < LANES; lane++)
                        transposed[i + lane][v] = (Floats)rows[lane];
                }
            multiply_spans(self->count, self->queries + column, width, transposed, depth, &scores[0][key],
                           KEY_BLOCK, !column, values);
        }
    }
}

// Copies some columns of a block's values side by side.
INLINE void copy_values(const Queries *self, const bool is_half, const uint8_t *from, Stream *next_keys,
                        int64_t keys, int64_t count, Span *values) {
    const int bytes = is_half ? 2 : 4;
    for (int64_t key = 0; key < keys; key++, from += self->width * bytes) {
        if (key % 2 == 0) ask_for(next_keys, divide_up(SPAN * bytes, CACHE_LINE));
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

INLINE void gather(const Queries *self, const bool is_half, int64_t start, int64_t keys, Stream *next_keys,
                   void *gathered) {
    int64_t width = self->width;
    _Alignas(CACHE_LINE) float scores[QUERY_BLOCK][KEY_BLOCK];
    float factors[QUERY_BLOCK][2];
    const int bytes = is_half ? 2 : 4;
    const uint8_t *block_values = self->values + start * width * bytes;
    Stream own_values = stream_of(block_values, keys * width * bytes);
    score(self, is_half, start, keys, scores, &own_values);
    for (int64_t q = 0; q < self->count; q++) {
        int64_t position = (self->first + q) / self->group,
                first = horizon(self->attributes, position) - start;
        weigh(scores[q], keys, first, position - start, self->attributes->softcap,
              gathered_at(gathered, q, width), factors[q]);
    }
    for (int64_t column = 0; column < width; column += SPAN) {
        Span values[KEY_BLOCK], sums[QUERY_BLOCK];
        const uint8_t *from = block_values + column * bytes;
        if (width - column >= SPAN) copy_values(self, is_half, from, next_keys, keys, SPAN, values);
        else copy_values(self, is_half, from, next_keys, keys, width - column, values);
        multiply_spans(self->count, scores[0], KEY_BLOCK, values, keys, (float *)sums, SPAN, true, next_keys);
        for (int64_t q = 0; q < self->count; q++)
            add_sums(gathered_at(gathered, q, width)->sums + column, (float *)sums[q],
                     smaller_of(width - column, SPAN), factors[q]);
    }
}

void gather_block(const Queries *queries, int64_t block, void *gathered) {
    int64_t row_bytes = queries->width * (queries->is_half ? 2 : 4), start = block * KEY_BLOCK;
    int64_t end = (queries->first + queries->count - 1) / queries->group + 1,
            keys = smaller_of(end - start, KEY_BLOCK);
    // A thread usually goes on to the next block, and after the last one to the next head.
    bool is_last = start + keys == end;
    int64_t next = is_last ? horizon(queries->attributes, end - 1) : start + keys;
    Stream next_keys = stream_of(queries->keys + is_last * queries->head_bytes + next * row_bytes,
                                 smaller_of(end - next, KEY_BLOCK) * row_bytes);
    if (queries->is_half) gather(queries, true, start, keys, &next_keys, gathered);
    else gather(queries, false, start, keys, &next_keys, gathered);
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
