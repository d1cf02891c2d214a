// For one column it is cheaper to multiply the rows as they lie, and to transpose only the sums of their
// quads. Those are integers, so their order changes no bit. Each loop asks for as much memory as it reads.
#include "column.h"

// Multiplies a vector of each of a side's rows, or two, and gives the sum of each quad with a lane for each
// row.
INLINE void multiply_rows(const int bits, Rows rows, Ints x, Ints odd, const uint8_t *next,
                          Ints dots[QUADS]) {
    Rows second = {rows.next + VECTOR_BYTES, rows.stride, rows.is_read_once};
    UNROLLED_FOR (int quad = 0; quad < QUADS; quad++) {
        Ints four[4];
        UNROLLED_FOR (int row = 0; row < 4; row++) {
            Ints words = next_row_and_ask(&rows, 4 * quad + row, next);
            four[row] = dot_step(dot_begin(0, bits), weights_in(words, bits, false), x, bits);
            if (bits > LANES) words = next_row_and_ask(&second, row, next + TILE_BYTES);
            if (bits == 4 || bits > LANES)
                four[row] = dot_step(four[row], weights_in(words, bits, true), odd, bits);
        }
        dots[quad] = bits == 4 ? sum_nibble_dots(four) : sum_quads(four);
    }
    transpose_quads(dots);
}

// It reads whole vectors, even past the end of a row or of the activations, and drops what those give.
INLINE void multiply_integers(const int bits, const bool has_zero_points, const bool is_read_once,
                              const Tiling *tiling, const Panel *panel, const Ahead *ahead,
                              Floats sums[SIDES]) {
    const int vectors = vectors_at_a_time(bits), group_quads = bits / 4 / vectors,
              tile_groups = QUADS / group_quads;
    const int64_t stride = tiling->activations.stride, groups = tiling->activations.groups,
                  row_bytes = tiling->row_bytes, side_stride = tiling->half * row_bytes,
                  shift = tiling->block_shift;
    const ByteGroup *x = (const ByteGroup *)tiling->activations.storage + panel->run->first;
    const uint8_t *from = first_byte(tiling, panel), *next[] = {ahead->next[0], ahead->next[1]};
    const int64_t room = divide_up(tiling->blocks, FIELDS_AT_ONCE) * FIELDS_AT_ONCE;
    Floats scales[room][SIDES], corrections[has_zero_points ? room : 1][SIDES], totals[SIDES] = {0};
    unpack_blocks(tiling, panel, 0, tiling->blocks, scales, corrections);
    for (int64_t group = 0; group < groups; from += vectors * VECTOR_BYTES) {
        Quad quads[2][QUADS];
        UNROLLED_FOR (int quad = 0; quad < QUADS; quad++) {
            const int32_t *words = x[quad / group_quads * stride].words;
            quads[0][quad] = load_quad(words + quad % group_quads * 4), quads[1][quad] = load_quad(words + 4);
        }
        Ints first = join_quads(quads[0]), odd = join_quads(quads[1]), dots[SIDES][QUADS];
        UNROLLED_FOR (int side = 0; side < SIDES; side++) {
            multiply_rows(bits, (Rows){from + side * side_stride, row_bytes, is_read_once}, first, odd,
                          next[side], dots[side]);
            next[side] += vectors * TILE_BYTES;
        }
        UNROLLED_FOR (int g = 0; g < tile_groups; g++, x += stride) {
            Ints start = dot_end(dot_begin(x->start, bits), x->start, bits);
            UNROLLED_FOR (int side = 0; side < SIDES; side++) {
                Ints dot = group_quads == 1 ? dots[side][g] : dots[side][2 * g] + dots[side][2 * g + 1];
                Block block = {scales[group >> shift][side],
                               has_zero_points ? corrections[group >> shift][side] : splat(0)};
                totals[side] = add_group(totals[side], dot + start, x, block, has_zero_points);
            }
            if (++group == groups) break;
        }
    }
    sums[0] = totals[0], sums[1] = totals[1];
}

// A panel of floats is multiplied as it is transposed, in the order that `float_tile` has.
INLINE void multiply_floats(const Tiling *tiling, const Panel *panel, const Ahead *ahead,
                            Floats sums[SIDES]) {
    const FloatGroup *x = (const FloatGroup *)tiling->activations.storage + panel->run->first;
    const uint8_t *from = first_byte(tiling, panel), *next[] = {ahead->next[0], ahead->next[1]};
    int64_t row_bytes = tiling->row_bytes, side_stride = tiling->half * row_bytes;
    Floats totals[SIDES] = {0};
    for (int64_t group = 0; group < tiling->activations.groups; group++, x += tiling->activations.stride) {
        Floats dots[SIDES] = {0};
        for (int step = 0; step < GROUP_SIZE; step += LANES, from += VECTOR_BYTES) {
            UNROLLED_FOR (int side = 0; side < SIDES; side++) {
                Rows rows = {from + side * side_stride, row_bytes};
                Ints words[LANES];
                UNROLLED_FOR (int row = 0; row < LANES; row++)
                    words[row] = next_row_and_ask(&rows, row, next[side]);
                next[side] += TILE_BYTES;
                transpose(words);
                UNROLLED_FOR (int word = 0; word < LANES; word++)
                    dots[side] = fused((Floats)words[word], splat(x->values[step + word]), dots[side]);
            }
        }
        totals[0] += dots[0], totals[1] += dots[1];
    }
    sums[0] = totals[0], sums[1] = totals[1];
}

void multiply_column(const Tiling *tiling, const Panel *panel, const Ahead *ahead, Floats sums[SIDES]) {
    const Matrix *matrix = &tiling->activations.product.matrix;
    bool has_zero_points = matrix->zero_points.data;
#define INTEGERS(...)                                                                        \
    (tiling->is_read_once ? multiply_integers(__VA_ARGS__, true, tiling, panel, ahead, sums) \
                          : multiply_integers(__VA_ARGS__, false, tiling, panel, ahead, sums))
    if (matrix->bits == 32) multiply_floats(tiling, panel, ahead, sums);
    else if (matrix->bits == 8) INTEGERS(8, has_zero_points);
    else if (has_zero_points) INTEGERS(4, true);
    else INTEGERS(4, false);
#undef INTEGERS
}
