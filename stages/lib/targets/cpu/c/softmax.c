// A block is read in two phases. While its keys are scored its values are asked of memory, and while those
// are summed the next keys are. Each phase has two loops, and each loop asks for half as much as it reads.
#include "softmax.h"

enum { STRIP = STRIP_VECTORS * LANES, STRIP_LINES = 4 * STRIP / CACHE_LINE, DEPTH = 64 };

static const float LOWEST = -1e30f;  // It is finite, so that two empty results can be merged.

typedef Floats Strip[STRIP_VECTORS];

// The keys of one block that some query sees, from a multiple of PAGE_TOKENS on. Each piece of so many keys
// lies in one page.
enum { PIECES = KEY_BLOCK / PAGE_TOKENS };
typedef struct {
    int64_t start, keys, offsets[PIECES];
} Block;

// A stream that goes on from piece to piece. The last of the `later` ones is empty.
typedef struct {
    Stream now;
    const Stream *later;
} Streams;

INLINE void ask_for_pieces(Streams *streams, const int lines) {
    if (streams->now.next >= streams->now.end) {
        if (!streams->later->next) return;
        streams->now = *streams->later++;
    }
    streams->now.next = prefetch(streams->now.next, lines);
}

// Returns the part of a block that lies between two positions, of which the first is in the block.
static Block block_of(const Cache *cache, int64_t from, int64_t end) {
    Block block = {from - from % PAGE_TOKENS};
    block.keys = smaller_of(end, from - from % KEY_BLOCK + KEY_BLOCK) - block.start;
    for (int64_t key = 0; key < block.keys; key += PAGE_TOKENS)
        block.offsets[key / PAGE_TOKENS] = offset_in(cache, block.start + key);
    return block;
}

static Streams streams_of(const Cache *cache, const uint8_t *first, const Block *block,
                          Stream pieces[PIECES + 1]) {
    Stream *piece = pieces;
    for (int64_t key = 0; key < block->keys; key += PAGE_TOKENS)
        *piece++ = stream_of(first + block->offsets[key / PAGE_TOKENS],
                             smaller_of(block->keys - key, PAGE_TOKENS) * cache->row_bytes);
    *piece = (Stream){0};
    return (Streams){*piece, pieces};
}

// Adds the product of some rows of `a` with `depth` strips to the strip of each row in `sums`.
INLINE void tile(const int rows, const float *a, int64_t a_stride, const Strip *b, int64_t depth, float *sums,
                 int64_t stride, bool is_first, Streams *stream) {
    Streams own = *stream;
    Strip totals[LARGEST_TILE];
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int v = 0; v < STRIP_VECTORS; v++)
            totals[r][v] = is_first ? splat(0) : load(sums + r * stride + v * LANES);
    for (int64_t i = 0; i < depth; i++) {
        if (i % 2 == 0) ask_for_pieces(&own, STRIP_LINES);
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int v = 0; v < STRIP_VECTORS; v++)
                totals[r][v] = fused(splat(a[r * a_stride + i]), b[i][v], totals[r][v]);
    }
    *stream = own;
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int v = 0; v < STRIP_VECTORS; v++) store(sums + r * stride + v * LANES, totals[r][v]);
}

static void multiply_strips(int64_t rows, const float *a, int64_t a_stride, const Strip *b, int64_t depth,
                            float *sums, int64_t stride, bool is_first, Streams *stream) {
    for (int64_t r = 0; r < rows; r += LARGEST_TILE)
        WITH_CONSTANT(rows - r, tile, a + r * a_stride, a_stride, b, depth, sums + r * stride, stride,
                      is_first, stream);
}

INLINE Floats load_cached(const uint8_t *from, const bool is_half, int64_t count) {
    return is_half ? load_halves((const uint16_t *)from, count) : load_some((const float *)from, count);
}

// Gives each of up to LANES keys a lane.
INLINE void transpose_keys(const Queries *self, const bool is_half, const uint8_t *from, int64_t keys,
                           int64_t count, Ints rows[LANES], Streams *values) {
    const int bytes = is_half ? 2 : 4;
    int64_t stride = self->width * bytes;
    ask_for_pieces(values, divide_up(LANES * LANES * bytes, 2 * CACHE_LINE));
    UNROLLED_FOR (int lane = 0; lane < LANES; lane++, from += stride) {
        rows[lane] = lane < keys ? (Ints)load_cached(from, is_half, count) : (Ints){0};
        __asm__("" : "+r"(from));  // See `next_row`.
    }
    transpose(rows);
}

INLINE void score(const Queries *self, const bool is_half, const Block *block, float scores[][KEY_BLOCK],
                  Streams *values) {
    const int bytes = is_half ? 2 : 4;
    int64_t width = self->width, keys = block->keys;
    for (int64_t key = 0; key < keys; key += STRIP) {
        for (int64_t column = 0; column < width; column += DEPTH) {
            Strip transposed[DEPTH];
            int64_t depth = smaller_of(width - column, DEPTH);
            for (int v = 0; v < STRIP_VECTORS; v++)
                for (int64_t i = 0; i < depth; i += LANES) {
                    Ints rows[LANES] = {0};
                    int64_t first = key + v * LANES;
                    const uint8_t *at = self->cache.keys + block->offsets[first / PAGE_TOKENS] +
                                        (first % PAGE_TOKENS * width + column + i) * bytes;
                    if (keys - first >= LANES && depth - i >= LANES)
                        transpose_keys(self, is_half, at, LANES, LANES, rows, values);
                    else if (keys > first)
                        transpose_keys(self, is_half, at, keys - first, depth - i, rows, values);
                    UNROLLED_FOR (int lane = 0; lane < LANES; lane++)
                        transposed[i + lane][v] = (Floats)rows[lane];
                }
            multiply_strips(self->count, self->queries + column, width, transposed, depth, &scores[0][key],
                            KEY_BLOCK, !column, values);
        }
    }
}

// Copies some columns of a block's values side by side.
INLINE void copy_values(const Queries *self, const bool is_half, const Block *block, int64_t column,
                        Streams *next_keys, int64_t count, Strip *values) {
    const int bytes = is_half ? 2 : 4;
    const uint8_t *from = NULL;
    for (uint64_t key = 0, keys = block->keys; key < keys; key++, from += self->width * bytes) {
        if (key % PAGE_TOKENS == 0)
            from = self->cache.values + block->offsets[key / PAGE_TOKENS] + column * bytes;
        if (key % 2 == 0) ask_for_pieces(next_keys, divide_up(STRIP * bytes, CACHE_LINE));
        UNROLLED_FOR (int v = 0; v < STRIP_VECTORS; v++)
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

// Caps a query's scores, hides all but those from `first` to `last`, and returns the highest.
INLINE float confine(float *scores, int32_t keys, int32_t first, int32_t last, float softcap) {
    Floats highest = splat(LOWEST);
    for (int32_t key = 0; key < keys; key += LANES) {
        Floats x = load(scores + key);
        if (softcap) store(scores + key, x = softcap - 2 * softcap / (exponential(x * (2 / softcap)) + 1));
        if (key < first || key + LANES - 1 > last) {
            Ints numbers = lane_numbers() + key;
            store(scores + key, x = choose((numbers >= first) & (numbers <= last), x, splat(-INFINITY)));
        }
        highest = at_least(highest, x);
    }
    return maximum_of(highest);
}

// Turns the queries' scores into weights. Each loop takes all queries, so that one's waits overlap the next's
// work.
static void weigh(const Queries *self, const Block *block, float scores[][KEY_BLOCK], void *gathered,
                  float factors[][2]) {
    const int64_t count = self->count, keys = divide_up(block->keys, STRIP) * STRIP;
    float tops[QUERY_BLOCK], totals[QUERY_BLOCK];
    for (int64_t q = 0, position = self->first / self->group; q < count; position++) {
        int64_t first = horizon(self->attributes, position) - block->start,
                last = smaller_of(last_seen(self, q) - block->start, block->keys - 1),
                end = smaller_of((position + 1) * self->group - self->first, count);
        for (; q < end; q++) tops[q] = confine(scores[q], keys, first, last, self->attributes->softcap);
    }
    for (int64_t q = 0; q < count; q++) {
        Floats total = {0}, top = splat(tops[q]);
        for (int32_t key = 0; key < keys; key += STRIP) {
            Strip weights;
            UNROLLED_FOR (int v = 0; v < STRIP_VECTORS; v++)
                weights[v] = load(scores[q] + key + v * LANES) - top;
            exponentiate(weights, STRIP_VECTORS);
            UNROLLED_FOR (int v = 0; v < STRIP_VECTORS; v++)
                store(scores[q] + key + v * LANES, weights[v]), total += weights[v];
        }
        totals[q] = sum_of(total);
    }
    for (int64_t q = 0; q < count; q++)
        rescale(gathered_at(gathered, q, self->width), tops[q], totals[q], factors[q]);
}

INLINE void gather(const Queries *self, const bool is_half, const Block *block, Streams *next_keys,
                   void *gathered) {
    int64_t width = self->width, keys = block->keys;
    _Alignas(CACHE_LINE) float scores[QUERY_BLOCK][KEY_BLOCK];
    float factors[QUERY_BLOCK][2];
    Stream pieces[PIECES + 1];
    Streams own_values = streams_of(&self->cache, self->cache.values, block, pieces);
    score(self, is_half, block, scores, &own_values);
    weigh(self, block, scores, gathered, factors);
    for (int64_t column = 0; column < width; column += STRIP) {
        Strip values[KEY_BLOCK], sums[QUERY_BLOCK];
        if (width - column >= STRIP) copy_values(self, is_half, block, column, next_keys, STRIP, values);
        else copy_values(self, is_half, block, column, next_keys, width - column, values);
        multiply_strips(self->count, scores[0], KEY_BLOCK, values, keys, (float *)sums, STRIP, true,
                        next_keys);
        for (int64_t q = 0; q < self->count; q++)
            add_sums(gathered_at(gathered, q, width)->sums + column, (float *)sums[q],
                     smaller_of(width - column, STRIP), factors[q]);
    }
}

void gather_block(const Queries *queries, int64_t number, NextKeys next, void *gathered) {
    const Cache *cache = &queries->cache;
    int64_t lowest = horizon(queries->attributes, queries->first / queries->group),
            end = last_seen(queries, queries->count - 1) + 1;
    // Keys before the horizon would get a weight of zero, so leaving them out changes no bit.
    Block block = block_of(cache, larger_of(number * KEY_BLOCK, lowest), end);
    Block coming = block_of(cache, larger_of(next.block * KEY_BLOCK, lowest), end);
    Stream pieces[PIECES + 1];
    Streams next_keys = streams_of(cache, cache->keys + next.heads_on * cache->head_bytes, &coming, pieces);
    if (cache->is_half) gather(queries, true, &block, &next_keys, gathered);
    else gather(queries, false, &block, &next_keys, gathered);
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
