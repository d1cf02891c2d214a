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

// Multiplies a vector's worth of each of a side's rows, and gives the sum of each quad with a lane for each
// row. Meanwhile it asks for as much memory as it reads.
INLINE void multiply_rows(const int bits, Rows rows, Ints x, Ints odd, const uint8_t *next,
                          Ints dots[QUADS]) {
    UNROLLED_FOR (int quad = 0; quad < QUADS; quad++) {
        Ints four[4];
        UNROLLED_FOR (int row = 0; row < 4; row++) {
            Ints words = next_row_and_ask(&rows, 4 * quad + row, next);
            four[row] = dot_step(dot_begin(0, bits), bits == 4 ? words & 0x0F0F0F0F : words, x, bits);
            if (bits == 4) four[row] = dot_step(four[row], words >> 4 & 0x0F0F0F0F, odd, bits);
            four[row] = dot_end(four[row], 0, bits);
        }
        dots[quad] = bits == 4 ? sum_small_quads(four) : sum_quads(four);
    }
    transpose_quads(dots);
}

// For one column it is cheaper to multiply the rows as they lie, and to transpose only the sums of their
// quads. Those are integers, so the result is the same to the last bit. It reads whole vectors, even past the
// end of a row or of the activations, and drops what those give.
INLINE void single_column(const int bits, const bool has_zero_points, const Tiling *tiling, const Slab *slab,
                          const ByteGroup *x, int64_t groups, const uint8_t *from, Floats sums[SIDES],
                          Ahead *ahead) {
    const int group_quads = bits / 4, tile_groups = QUADS / group_quads;
    int64_t stride = tiling->activations.stride, row_bytes = tiling->row_bytes,
            side_stride = tiling->half * row_bytes, shift = tiling->block_shift;
    Floats totals[SIDES] = {sums[0], sums[1]};
    Ahead own = *ahead;
    for (int64_t group = 0; group < groups; from += VECTOR_BYTES) {
        __m128i quads[2][QUADS];
        UNROLLED_FOR (int quad = 0; quad < QUADS; quad++) {
            const __m128i_u *words = (const __m128i_u *)x[quad / group_quads * stride].words;
            quads[0][quad] = words[quad % group_quads], quads[1][quad] = words[1];
        }
        Ints first = join_quads(quads[0]), odd = join_quads(quads[1]), dots[SIDES][QUADS];
        UNROLLED_FOR (int side = 0; side < SIDES; side++)
            multiply_rows(bits, (Rows){from + side * side_stride, row_bytes}, first, odd, own.next[side],
                          dots[side]);
        pass_tile(&own);
        UNROLLED_FOR (int g = 0; g < tile_groups; g++, x += stride) {
            Ints start = dot_end(dot_begin(x->start, bits), x->start, bits);
            UNROLLED_FOR (int side = 0; side < SIDES; side++) {
                Ints dot = bits == 4 ? dots[side][g] : dots[side][2 * g] + dots[side][2 * g + 1];
                totals[side] =
                    add_group(totals[side], dot + start, x,
                              block_of(slab, group >> shift, side, has_zero_points), has_zero_points);
            }
            if (++group == groups) break;
        }
    }
    sums[0] = totals[0], sums[1] = totals[1], *ahead = own;
}

// Adds one group of a side's rows, which lies in registers, to the sums of all columns.
INLINE void add_to_columns(const int bits, const bool has_zero_points, const Ints *words, const Slab *slab,
                           int64_t block, int side, const ByteGroup *x, int64_t columns,
                           Floats sums[][SIDES]) {
    // A column is two chains of steps, since each step waits for the one before it.
    Ints weights[2][4];
    UNROLLED_FOR (int step = 0; step < 4; step++) {
        weights[0][step] = bits == 4 ? words[step] & 0x0F0F0F0F : words[step];
        weights[1][step] = bits == 4 ? words[step] >> 4 & 0x0F0F0F0F : words[4 + step];
    }
    Block own = block_of(slab, block, side, has_zero_points);
    const ByteGroup *end = x + columns;
    do {
        Ints dots[] = {dot_begin(x->start, bits), dot_begin(0, bits)};
        UNROLLED_FOR (int step = 0; step < 4; step++)
            UNROLLED_FOR (int chain = 0; chain < 2; chain++)
                dots[chain] = dot_word(dots[chain], weights[chain][step], &x->words[4 * chain + step], bits);
        Ints dot = dot_end(dot_join(dots[0], dots[1], bits), x->start, bits);
        (*sums)[side] = add_group((*sums)[side], dot, x, own, has_zero_points);
    } while (sums++, ++x < end);
}

// For a few columns, a vector of each row is transposed in the registers, and meets all of them from there.
// So memory is asked for the next panel at an even pace. Like `single_column`, it reads past the end of a
// row.
INLINE void few_columns(const int bits, const bool has_zero_points, const Tiling *tiling, const Slab *slab,
                        const ByteGroup *x, int64_t columns, int64_t groups, const uint8_t *from,
                        Floats sums[][SIDES], Ahead *ahead) {
    const int tile_groups = LANES / bits;  // A group has as many words as a weight has bits.
    int64_t stride = tiling->activations.stride, row_bytes = tiling->row_bytes,
            side_stride = tiling->half * row_bytes, shift = tiling->block_shift;
    for (int64_t first = 0; first < groups; first += tile_groups, from += VECTOR_BYTES) {
        for (int side = 0; side < SIDES; side++) {
            Rows rows = {from + side * side_stride, row_bytes};
            Ints words[LANES];
            UNROLLED_FOR (int row = 0; row < LANES; row++)
                words[row] = next_row_and_ask(&rows, row, ahead->next[side]);
            transpose(words);
            UNROLLED_FOR (int g = 0; g < tile_groups; g++) {
                if (first + g == groups) break;
                add_to_columns(bits, has_zero_points, words + g * bits, slab, (first + g) >> shift, side,
                               x + (first + g) * stride, columns, sums);
            }
        }
        pass_tile(ahead);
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
#define IN_PLACE(...)                                                                            \
    (columns == 1 ? single_column(__VA_ARGS__, tiling, slab, x, end - first, from, *sums, ahead) \
                  : few_columns(__VA_ARGS__, tiling, slab, x, columns, end - first, from, sums, ahead))
    if (matrix->bits == 8) IN_PLACE(8, has_zero_points);
    else if (has_zero_points) IN_PLACE(4, true);
    else IN_PLACE(4, false);
#undef IN_PLACE
}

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
        UNROLLED_FOR (int c = 0; c < columns; c++) dots[c][0] = dots[c][1] = dot_begin(x[c].start, bits);
        UNROLLED_FOR (int step = 0; step < steps; step++, weights++)
            UNROLLED_FOR (int c = 0; c < columns; c++)
                UNROLLED_FOR (int side = 0; side < SIDES; side++)
                    dots[c][side] =
                        dot_step(dots[c][side], (*weights)[side],
                                 x[c].words[bits == 4 ? step / 2 + step % 2 * 4 : step] + (Ints){0}, bits);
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
