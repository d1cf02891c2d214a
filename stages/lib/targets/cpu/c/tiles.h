// The inner loops. Each adds a slab's products with a few columns of activations to their sums.
#pragma once

#include "panel.h"

// The scale and the correction that each of a side's rows has in one block of weights.
typedef struct {
    Floats scale, correction;
} Block;

INLINE Block block_of(const Slab *slab, int64_t block, int side, bool has_zero_points) {
    return (Block){slab->scales[block][side], has_zero_points ? slab->corrections[block][side] : splat(0)};
}

INLINE Floats add_group(Floats total, Ints dot, const ByteGroup *x, Block block, bool has_zero_points) {
    Floats sum = to_floats(dot);
    if (has_zero_points) sum = fused(block.correction, splat(x->start), sum);
    return fused(sum, block.scale * x->scale, total);
}

// Adds one group of a side's rows, which lies in registers, to the sums of all columns.
INLINE void add_to_columns(const int bits, const bool has_zero_points, const Ints *words, const Slab *slab,
                           int64_t block, int side, const ByteGroup *x, int64_t columns,
                           Floats sums[][SIDES]) {
    // A column is two chains of steps, since each step waits for the one before it.
    Ints weights[2][4];
    UNROLLED_FOR (int step = 0; step < 4; step++) {
        weights[0][step] = weights_in(words[step], bits, false);
        weights[1][step] = weights_in(words[bits == 4 ? step : 4 + step], bits, true);
    }
    Block own = block_of(slab, block, side, has_zero_points);
    const ByteGroup *end = x + columns;
    do {
        Ints dots[] = {dot_begin(x->start, bits), dot_begin(0, bits)};
        UNROLLED_FOR (int step = 0; step < 4; step++)
            UNROLLED_FOR (int chain = 0; chain < 2; chain++)
                dots[chain] =
                    dot_word(dots[chain], weights[chain][step], x->words, 4 * chain + step, false, bits);
        Ints dot = dot_end(dot_join(dots[0], dots[1], bits), x->start, bits);
        (*sums)[side] = add_group((*sums)[side], dot, x, own, has_zero_points);
    } while (sums++, ++x < end);
}

// For a few columns, a vector of each row is transposed in the registers, and meets all of them from there.
// So memory is asked for the next panel at an even pace. It reads whole vectors, even past the end of a
// row.
INLINE void few_columns(const int bits, const bool has_zero_points, const bool is_read_once,
                        const Tiling *tiling, const Slab *slab, const ByteGroup *x, int64_t columns,
                        int64_t groups, const uint8_t *from, Floats sums[][SIDES], Ahead *ahead) {
    const int vectors = vectors_at_a_time(bits), tile_groups = vectors * LANES / bits;
    int64_t stride = tiling->activations.stride, row_bytes = tiling->row_bytes,
            side_stride = tiling->half * row_bytes, shift = tiling->block_shift;
    for (int64_t first = 0; first < groups; first += tile_groups, from += vectors * VECTOR_BYTES) {
        for (int side = 0; side < SIDES; side++) {
            Ints words[2 * LANES];
            UNROLLED_FOR (int v = 0; v < vectors; v++) {
                Rows rows = {from + side * side_stride + v * VECTOR_BYTES, row_bytes, is_read_once};
                UNROLLED_FOR (int row = 0; row < LANES; row++)
                    words[v * LANES + row] = next_row_and_ask(&rows, row, ahead->next[side] + v * TILE_BYTES);
                transpose(words + v * LANES);
            }
            UNROLLED_FOR (int g = 0; g < tile_groups; g++) {
                if (first + g == groups) break;
                add_to_columns(bits, has_zero_points, words + g * bits, slab, (first + g) >> shift, side,
                               x + (first + g) * stride, columns, sums);
            }
        }
        UNROLLED_FOR (int v = 0; v < vectors; v++) pass_tile(ahead);
    }
}

// It is a function of its own, so that its loops have the registers to themselves.
__attribute__((noinline)) static void multiply_in_place(const Tiling *tiling, const Panel *panel,
                                                        const Slab *slab, int64_t column, int64_t columns,
                                                        int64_t first, int64_t end, Floats sums[][SIDES],
                                                        Ahead *ahead) {
    const Matrix *matrix = &tiling->activations.product.matrix;
    const ByteGroup *x =
        (const ByteGroup *)tiling->activations.storage + first * tiling->activations.stride + column;
    const uint8_t *from = first_byte(tiling, panel) + first * GROUP_SIZE * matrix->bits / 8;
    bool has_zero_points = matrix->zero_points.data;
#define FEW(...) few_columns(__VA_ARGS__, tiling, slab, x, columns, end - first, from, sums, ahead)
#define IN_PLACE(...) (tiling->is_read_once ? FEW(__VA_ARGS__, true) : FEW(__VA_ARGS__, false))
    if (matrix->bits == 8) IN_PLACE(8, has_zero_points);
    else if (has_zero_points) IN_PLACE(4, true);
    else IN_PLACE(4, false);
#undef IN_PLACE
#undef FEW
}

// Returns the word of a group's activations that a step of a slab meets.
INLINE int word_at(const int step, const int bits) { return bits == 4 ? step / 2 + step % 2 * 4 : step; }

#ifdef MULTIPLIES_PAIRS
// Multiplies one group of a slab with some columns, two at a time. An odd column is its own partner.
INLINE void multiply_pairs(const int columns, const int bits, const int steps, const Ints weights[][SIDES],
                           const ByteGroup *x, Ints dots[][SIDES]) {
    Ints sums[LARGEST_TILE / 2][SIDES][2] = {0};
    UNROLLED_FOR (int step = 0; step < steps; step++)
        UNROLLED_FOR (int c = 0; c < columns; c += 2)
            UNROLLED_FOR (int side = 0; side < SIDES; side++)
                pair_word(sums[c / 2][side], weights[step][side], x[c].words,
                          x[smaller_of(c + 1, columns - 1)].words, word_at(step, bits));
    UNROLLED_FOR (int c = 0; c < columns; c++)
        UNROLLED_FOR (int side = 0; side < SIDES; side++) dots[c][side] = pair_end(sums[c / 2][side], c % 2);
}
#endif

INLINE void integer_tile(const int columns, const int bits, const int steps, const bool has_zero_points,
                         const Tiling *tiling, const Slab *slab, const ByteGroup *x, int64_t first,
                         int64_t end, Floats sums[][SIDES], Ahead *ahead) {
    const Ints(*weights)[SIDES] = slab->weights;
    int64_t stride = tiling->activations.stride, shift = tiling->block_shift;
    Ahead own = *ahead;
    Floats totals[LARGEST_TILE][SIDES];
    UNROLLED_FOR (int c = 0; c < columns; c++)
        UNROLLED_FOR (int side = 0; side < SIDES; side++) totals[c][side] = sums[c][side];
    for (int64_t group = first; group < end; group++, x += stride) {
        look_ahead(&own, 1);
        Ints dots[LARGEST_TILE][SIDES];
#ifdef MULTIPLIES_PAIRS
        multiply_pairs(columns, bits, steps, weights, x, dots);
        weights += steps;
#else
        UNROLLED_FOR (int c = 0; c < columns; c++) dots[c][0] = dots[c][1] = dot_begin(x[c].start, bits);
        UNROLLED_FOR (int step = 0; step < steps; step++, weights++)
            UNROLLED_FOR (int c = 0; c < columns; c++)
                UNROLLED_FOR (int side = 0; side < SIDES; side++)
                    dots[c][side] = dot_word(dots[c][side], (*weights)[side], x[c].words, word_at(step, bits),
                                             true, bits);
#endif
        int64_t block = (group & (SCALED_GROUPS - 1)) >> shift;
        UNROLLED_FOR (int c = 0; c < columns; c++) {
            // Otherwise the compiler loads every column's scale at once, and runs out of registers.
            __asm__ volatile("" ::: "memory");
            UNROLLED_FOR (int side = 0; side < SIDES; side++) {
                Ints dot = dot_end(dots[c][side], x[c].start, bits);
                totals[c][side] = add_group(totals[c][side], dot, &x[c],
                                            block_of(slab, block, side, has_zero_points), has_zero_points);
            }
        }
    }
    UNROLLED_FOR (int c = 0; c < columns; c++)
        UNROLLED_FOR (int side = 0; side < SIDES; side++) sums[c][side] = totals[c][side];
    *ahead = own;
}

// A branch inside a tile would cost it registers, so each common scheme has a tile of its own.
__attribute__((noinline)) static void multiply_tile(int columns, const Tiling *tiling, const Slab *slab,
                                                    int64_t column, int64_t first, int64_t end,
                                                    Floats sums[][SIDES], Ahead *ahead) {
    const Matrix *matrix = &tiling->activations.product.matrix;
    const ByteGroup *x =
        (const ByteGroup *)tiling->activations.storage + first * tiling->activations.stride + column;
    bool has_zero_points = matrix->zero_points.data, is_whole = tiling->group_steps == GROUP_SIZE / 4;
#define TILE(...) WITH_CONSTANT(columns, integer_tile, __VA_ARGS__, tiling, slab, x, first, end, sums, ahead)
    if (matrix->bits == 8 && is_whole) TILE(8, GROUP_SIZE / 4, has_zero_points);
    else if (matrix->bits == 8) TILE(8, GROUP_SIZE / 8, has_zero_points);
    else if (!is_whole) TILE(4, GROUP_SIZE / 8, has_zero_points);
    else if (has_zero_points) TILE(4, GROUP_SIZE / 4, true);
    else TILE(4, GROUP_SIZE / 4, false);
#undef TILE
}

INLINE void float_tile(const int columns, const Tiling *tiling, const Slab *slab, int64_t column,
                       int64_t first, int64_t end, Floats sums[][SIDES], Ahead *ahead) {
    const Activations *activations = &tiling->activations;
    const FloatGroup *x = (const FloatGroup *)activations->storage + first * activations->stride + column;
    const Ints(*weights)[SIDES] = slab->weights;
    for (int64_t group = first; group < end; group++, x += activations->stride) {
        look_ahead(ahead, 4);
        Floats dots[LARGEST_TILE][SIDES];
        UNROLLED_FOR (int c = 0; c < columns; c++) dots[c][0] = dots[c][1] = (Floats){0};
        for (int step = 0; step < GROUP_SIZE; step++, weights++)
            UNROLLED_FOR (int c = 0; c < columns; c++)
                UNROLLED_FOR (int side = 0; side < SIDES; side++)
                    dots[c][side] = fused((Floats)(*weights)[side], splat(x[c].values[step]), dots[c][side]);
        UNROLLED_FOR (int c = 0; c < columns; c++)
            UNROLLED_FOR (int side = 0; side < SIDES; side++) sums[c][side] += dots[c][side];
    }
}

// For one column, a panel of floats is multiplied as it is transposed, in the order that `float_tile` has.
// Meanwhile it asks for as much memory as it reads. Its rows must be whole groups.
__attribute__((noinline)) static void multiply_float_column(const Tiling *tiling, const Panel *panel,
                                                            int64_t column, Floats sums[SIDES],
                                                            Ahead *ahead) {
    const FloatGroup *x = (const FloatGroup *)tiling->activations.storage + column;
    const uint8_t *from = first_byte(tiling, panel);
    int64_t row_bytes = tiling->row_bytes, side_stride = tiling->half * row_bytes;
    Ahead own = *ahead;
    for (int64_t group = 0; group < tiling->activations.groups; group++, x += tiling->activations.stride) {
        Floats dots[SIDES] = {0};
        for (int step = 0; step < GROUP_SIZE; step += LANES, from += VECTOR_BYTES) {
            UNROLLED_FOR (int side = 0; side < SIDES; side++) {
                Rows rows = {from + side * side_stride, row_bytes};
                Ints words[LANES];
                UNROLLED_FOR (int row = 0; row < LANES; row++)
                    words[row] = next_row_and_ask(&rows, row, own.next[side]);
                transpose(words);
                UNROLLED_FOR (int word = 0; word < LANES; word++)
                    dots[side] = fused((Floats)words[word], splat(x->values[step + word]), dots[side]);
            }
            pass_tile(&own);
        }
        sums[0] += dots[0], sums[1] += dots[1];
    }
    *ahead = own;
}
