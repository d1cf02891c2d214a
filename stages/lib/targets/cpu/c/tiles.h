// The inner loops. Each adds a slab's products with a few columns of activations to their sums.
#pragma once

#include "panel.h"

INLINE Floats add_group(Floats total, Ints dot, const ByteGroup *x, const Slab *slab, int64_t block, int side,
                        bool has_zero_points) {
    Floats sum = to_floats(dot);
    if (has_zero_points) sum = fused(slab->corrections[block][side], splat(x->start), sum);
    return fused(sum, slab->scales[block][side] * x->scale, total);
}

// Multiplies a vector's worth of each of a side's rows, and gives the sum of each quad with a lane for each
// row. Meanwhile it asks for as much memory as it reads.
INLINE void multiply_rows(const int bits, Rows rows, Ints x, Ints odd, const uint8_t *next,
                          Ints dots[QUADS]) {
    UNROLLED_FOR (int quad = 0; quad < QUADS; quad++) {
        Ints four[4];
        UNROLLED_FOR (int row = 0; row < 4; row++) {
            if ((4 * quad + row) * VECTOR_BYTES % CACHE_LINE == 0)
                prefetch_with_row(&rows, next + (4 * quad + row) * VECTOR_BYTES);
            Ints words = next_row(&rows);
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
INLINE void single_column(const int bits, const bool has_zero_points, const Plan *plan, const Slab *slab,
                          const ByteGroup *x, int64_t groups, const uint8_t *from, Floats sums[SIDES],
                          Ahead *ahead) {
    const int group_quads = bits / 4, tile_groups = QUADS / group_quads;
    int64_t stride = plan->activations.stride, row_bytes = plan->row_bytes,
            side_stride = plan->half * row_bytes, shift = plan->block_shift;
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
                    add_group(totals[side], dot + start, x, slab, group >> shift, side, has_zero_points);
            }
            if (++group == groups) break;
        }
    }
    sums[0] = totals[0], sums[1] = totals[1], *ahead = own;
}

// It is a function of its own, so that its loop has the registers to itself.
__attribute__((noinline)) static void multiply_column(const Plan *plan, const Panel *panel, const Slab *slab,
                                                      int64_t column, int64_t first, int64_t end,
                                                      Floats sums[SIDES], Ahead *ahead) {
    const Matrix *matrix = &plan->activations.product.matrix;
    const ByteGroup *x =
        (const ByteGroup *)plan->activations.storage + first * plan->activations.stride + column;
    const uint8_t *from = first_byte(plan, panel) + first * GROUP_SIZE * matrix->bits / 8;
    bool has_zero_points = matrix->zero_points.data;
    if (matrix->bits == 8) single_column(8, has_zero_points, plan, slab, x, end - first, from, sums, ahead);
    else if (has_zero_points) single_column(4, true, plan, slab, x, end - first, from, sums, ahead);
    else single_column(4, false, plan, slab, x, end - first, from, sums, ahead);
}

INLINE void integer_tile(const int columns, const int bits, const int steps, const bool has_zero_points,
                         const Plan *plan, const Slab *slab, const ByteGroup *x, int64_t first, int64_t end,
                         Floats sums[][SIDES], Ahead *ahead) {
    const Ints(*weights)[SIDES] = slab->weights;
    int64_t stride = plan->activations.stride, shift = plan->block_shift;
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
                totals[c][side] = add_group(totals[c][side], dot, &x[c], slab, block, side, has_zero_points);
            }
        }
    }
    UNROLLED_FOR (int c = 0; c < columns; c++)
        UNROLLED_FOR (int side = 0; side < SIDES; side++) sums[c][side] = totals[c][side];
    *ahead = own;
}

// A branch inside a tile would cost it registers, so each common scheme has a tile of its own.
__attribute__((noinline)) static void multiply_tile(int columns, const Plan *plan, const Slab *slab,
                                                    int64_t column, int64_t first, int64_t end,
                                                    Floats sums[][SIDES], Ahead *ahead) {
    const Matrix *matrix = &plan->activations.product.matrix;
    const ByteGroup *x =
        (const ByteGroup *)plan->activations.storage + first * plan->activations.stride + column;
    bool has_zero_points = matrix->zero_points.data, is_whole = plan->group_steps == GROUP_SIZE / 4;
#define TILE(...) WITH_CONSTANT(columns, integer_tile, __VA_ARGS__, plan, slab, x, first, end, sums, ahead)
    if (matrix->bits == 8 && is_whole) TILE(8, GROUP_SIZE / 4, has_zero_points);
    else if (matrix->bits == 8) TILE(8, GROUP_SIZE / 8, has_zero_points);
    else if (!is_whole) TILE(4, GROUP_SIZE / 8, has_zero_points);
    else if (has_zero_points) TILE(4, GROUP_SIZE / 4, true);
    else TILE(4, GROUP_SIZE / 4, false);
#undef TILE
}

INLINE void float_tile(const int columns, const Plan *plan, const Slab *slab, int64_t column, int64_t first,
                       int64_t end, Floats sums[][SIDES], Ahead *ahead) {
    const Activations *activations = &plan->activations;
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
__attribute__((noinline)) static void multiply_float_column(const Plan *plan, const Panel *panel,
                                                            int64_t column, Floats sums[SIDES],
                                                            Ahead *ahead) {
    const FloatGroup *x = (const FloatGroup *)plan->activations.storage + column;
    const uint8_t *from = first_byte(plan, panel);
    int64_t row_bytes = plan->row_bytes, side_stride = plan->half * row_bytes;
    Ahead own = *ahead;
    for (int64_t group = 0; group < plan->activations.groups; group++, x += plan->activations.stride) {
        Floats dots[SIDES] = {0};
        for (int step = 0; step < GROUP_SIZE; step += LANES, from += VECTOR_BYTES) {
            UNROLLED_FOR (int side = 0; side < SIDES; side++) {
                Rows rows = {from + side * side_stride, row_bytes};
                Ints words[LANES];
                UNROLLED_FOR (int row = 0; row < LANES; row++) {
                    if (row * VECTOR_BYTES % CACHE_LINE == 0)
                        prefetch_with_row(&rows, own.next[side] + row * VECTOR_BYTES);
                    words[row] = next_row(&rows);
                }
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
