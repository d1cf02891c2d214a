// Vectors of LANES floats or integers. The library is compiled once for each instruction set, whose header
// gives:
//
//   relax                       Tells the processor that this thread only polls.
//   prefetch_with_row           Asks for a distant line. That is tied to the reading of a row, or else the
//                               requests are compiled into bursts, during which nothing is multiplied.
//                               A line that `is_read_once` is not kept in the last-level cache.
//   GAINS_BY_READING_ONCE       Whether this processor reads weights faster that way.
//   fused, fused_quad           a * b + c, rounded once.
//   at_most, at_least           x, bounded. A NaN in x stays.
//   larger, nearest             The larger integers, and floats rounded to integers.
//   sum_of, maximum_of, ...     Reductions over the lanes.
//   load_some, store_some       The first `count` lanes, which may be none. No other memory is touched.
//   load_halves, store_halves   The same in float16, for a count that is a multiple of 8.
//   widen_low_halves            The float16 in the low half of each lane.
//   load_bytes, store_bytes     A signed byte for each lane.
//   every_other                 The even or the odd lanes of two vectors.
//   join_quads                  A vector of its quads. A Quad is a run of four lanes.
//   sum_quads                   Lane r of each quad becomes the sum of that quad of row r.
//   sum_nibble_dots             The same, more cheaply, for dots of nibbles after two steps and no `dot_end`.
//   transpose_quads             Transposes the quads of QUADS rows.
//   transpose_within_quads      Transposes the lanes within each quad of four rows.
//   weights_in                  The bytes in some words, or their even or odd nibbles, as a step takes them.
//   dot_begin, _step, _end      The exact sum of (weight - middle) * activation over one group, at four
//                               bytes a lane and step. `start` is -middle * the sum of the activations.
//   dot_word                    A step with one word of activations in each lane, which the next may reuse.
//   dot_join                    Two sums as one.
//   PROCESSOR_HAS_INSTRUCTIONS  Whether the library can run here.
//   ON_ANY_PROCESSOR            Marks a function that runs before that is known.
//   VECTOR_REGISTER             The constraint by which inline assembly names a vector.
//   FEW_COLUMNS                 The most columns for which a panel is transposed in the registers.
//   TOKEN_TILE, STRIP_VECTORS   The sizes of the tiles whose sums fit in the registers.
//
// An instruction set that multiplies two columns at once defines MULTIPLIES_PAIRS, and also gives:
//
//   pair_rows, pair_weights     As `transpose` and `weights_in`, for the weights that pairs will meet.
//   pair_word, pair_end         As `dot_word`, for two columns whose two sums start at zero; and one
//                               column's share of those, with a lane for each row.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED_FOR _Pragma("GCC unroll 16") for

typedef float FloatQuad __attribute__((vector_size(16)));

#if defined(__AVX512VNNI__)
#include "avx512.h"
#elif defined(__AVX2__)
#include "avx2.h"
#elif defined(__ARM_FEATURE_MATMUL_INT8)
#include "i8mm.h"
#else
#include "neon.h"
#endif

enum { VECTOR_BYTES = 4 * LANES, CACHE_LINE = 64 };

INLINE int64_t smaller_of(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t larger_of(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats choose(Ints mask, Floats a, Floats b) { return (Floats)((mask & (Ints)a) | (~mask & (Ints)b)); }

INLINE Ints load_words(const void *from) {
    Ints words;
    memcpy(&words, from, sizeof words);
    return words;
}

INLINE Quad load_quad(const void *from) {
    Quad words;
    memcpy(&words, from, sizeof words);
    return words;
}

INLINE Floats load(const float *from) { return (Floats)load_words(from); }
INLINE void store(float *to, Floats x) { memcpy(to, &x, sizeof x); }

INLINE Ints lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load_words(numbers);
}

INLINE void transpose(Ints rows[LANES]) {
    UNROLLED_FOR (int row = 0; row < LANES; row += 4) transpose_within_quads(rows + row);
    UNROLLED_FOR (int lane = 0; lane < 4; lane++) {
        Ints quads[QUADS];
        UNROLLED_FOR (int quad = 0; quad < QUADS; quad++) quads[quad] = rows[4 * quad + lane];
        transpose_quads(quads);
        UNROLLED_FOR (int quad = 0; quad < QUADS; quad++) rows[4 * quad + lane] = quads[quad];
    }
}

// Reads a vector's worth of bytes from each of LANES rows, one after another.
typedef struct {
    const uint8_t *next;
    int64_t stride;
    bool is_read_once;  // It must be a constant, since a branch for each row would undo the gain.
} Rows;

// Bytes from `size` on are read as zeros, since a mapped file may end with the tensor. `spare` then holds a
// copy. `bytes` of each row will be read.
INLINE Rows open_rows(const void *tensor, int64_t size, int64_t offset, int64_t stride, int64_t bytes,
                      Ints spare[LANES]) {
    const uint8_t *from = (const uint8_t *)tensor + offset;
    if (__builtin_expect(offset + (LANES - 1) * stride + bytes <= size, 1)) return (Rows){from, stride};
    for (int64_t row = 0, left = size - offset; row < LANES; row++, left -= stride) {
        spare[row] = left >= VECTOR_BYTES ? load_words(from + row * stride) : (Ints){0};
        if (left > 0 && left < VECTOR_BYTES) memcpy(&spare[row], from + row * stride, left);
    }
    return (Rows){(const uint8_t *)spare, VECTOR_BYTES};
}

INLINE Ints next_row(Rows *rows) {
    Ints words = load_words(rows->next);
    rows->next += rows->stride;
    __asm__("" : "+r"(rows->next));  // Otherwise the compiler keeps an address for each row, on the stack.
    return words;
}

// Reads the row with this number among LANES. With each line that it reads, it asks for one from `distant`
// on.
INLINE Ints next_row_and_ask(Rows *rows, const int row, const uint8_t *distant) {
    if (row * VECTOR_BYTES % CACHE_LINE == 0)
        prefetch_with_row(&rows->next, distant + row * VECTOR_BYTES, rows->is_read_once);
    return next_row(rows);
}

// Reads a vector of each of LANES rows.
INLINE void load_rows(const void *tensor, int64_t size, int64_t offset, int64_t stride, Ints words[LANES]) {
    Ints spare[LANES];
    Rows rows = open_rows(tensor, size, offset, stride, VECTOR_BYTES, spare);
    UNROLLED_FOR (int row = 0; row < LANES; row++) words[row] = next_row(&rows);
}

// Reads four words of each row and transposes them, so that lane r of columns[c] is word c of row r.
INLINE void load_four_columns(const void *tensor, int64_t size, int64_t offset, int64_t stride,
                              Ints columns[4]) {
    Ints spare[LANES];
    Rows rows = open_rows(tensor, size, offset, stride, sizeof(Quad), spare);
    UNROLLED_FOR (int row = 0; row < 4; row++, rows.next += rows.stride) {
        Quad quads[QUADS];
        UNROLLED_FOR (int quad = 0; quad < QUADS; quad++)
            quads[quad] = load_quad(rows.next + 4 * quad * rows.stride);
        columns[row] = join_quads(quads);
    }
    transpose_within_quads(columns);
}

// Replaces each x with e^x, within about one unit in the last place, and with exactly 0 below -87. The
// vectors take turns at each step, since a step must wait for the one before it.
INLINE void exponentiate(Floats x[], const int count) {
    Ints power[STRIP_VECTORS];
    Floats rest[STRIP_VECTORS], series[STRIP_VECTORS];
    UNROLLED_FOR (int v = 0; v < count; v++) {
        rest[v] = at_most(at_least(x[v], splat(-87)), splat(88));
        power[v] = nearest(rest[v] * 1.44269504f);
        series[v] = splat(1 / 5040.f);
    }
    // ln 2 is taken off in two parts, of which the first multiplies exactly.
    static const float parts[] = {-0.693359375f, 2.12194440e-4f};
    UNROLLED_FOR (int part = 0; part < 2; part++)
        UNROLLED_FOR (int v = 0; v < count; v++)
            rest[v] = fused(to_floats(power[v]), splat(parts[part]), rest[v]);
    static const float taylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    UNROLLED_FOR (int term = 0; term < 7; term++)
        UNROLLED_FOR (int v = 0; v < count; v++) {
            series[v] = fused(series[v], rest[v], splat(taylor[term]));
            __asm__ volatile("" : "+" VECTOR_REGISTER(series[v]));  // Or the compiler undoes the turns.
        }
    UNROLLED_FOR (int v = 0; v < count; v++)
        x[v] = choose(x[v] < -87, splat(0), series[v] * (Floats)((power[v] + 127) << 23));
}

INLINE Floats exponential(Floats x) {
    exponentiate(&x, 1);
    return x;
}

// Returns x * sigmoid(sharpness * x), which at a sharpness of 1 is SiLU.
INLINE Floats swish(Floats x, float sharpness) { return x / (1 + exponential(x * -sharpness)); }

INLINE float dot_product(const float *a, const float *b, int64_t width) {
    Floats sum = {0};
    for (int64_t i = 0; i < width; i += LANES)
        sum = fused(load_some(a + i, width - i), load_some(b + i, width - i), sum);
    return sum_of(sum);
}

// Returns the factor by which an RMS norm scales a row.
INLINE float inverse_rms(const float *row, int64_t width, float epsilon) {
    return 1 / sqrtf(dot_product(row, row, width) / width + epsilon);
}

// Asks the second-level cache for lines that will be read soon, and returns where that leaves off.
INLINE const uint8_t *prefetch(const uint8_t *next, int64_t lines) {
    for (int64_t line = 0; line < lines; line++) __builtin_prefetch(next + line * CACHE_LINE, 0, 2);
    return next + lines * CACHE_LINE;
}

// The same for weights, which may be kept out of the last-level cache.
INLINE void prefetch_weights(const uint8_t *next, int64_t lines, bool is_read_once) {
    if (!is_read_once) prefetch(next, lines);
    else
        for (int64_t line = 0; line < lines; line++) __builtin_prefetch(next + line * CACHE_LINE, 0, 0);
}

// Bytes that are asked of memory in order, a little at a time, while others are worked on.
typedef struct {
    const uint8_t *next, *end;
} Stream;

INLINE Stream stream_of(const void *first, int64_t bytes) {
    return (Stream){first, (const uint8_t *)first + bytes};
}

INLINE void ask_for(Stream *stream, const int lines) {
    if (stream->next < stream->end) stream->next = prefetch(stream->next, lines);
}

// Calls `tile(count, ...)` with a count from 1 to 6 as a constant, so that the tile's sums stay in registers.
#define WITH_CONSTANT(count, tile, ...)      \
    do switch (count) {                      \
        case 1: tile(1, __VA_ARGS__); break; \
        case 2: tile(2, __VA_ARGS__); break; \
        case 3: tile(3, __VA_ARGS__); break; \
        case 4: tile(4, __VA_ARGS__); break; \
        case 5: tile(5, __VA_ARGS__); break; \
        default: tile(6, __VA_ARGS__);       \
        }                                    \
    while (0)
enum { LARGEST_TILE = 6 };
