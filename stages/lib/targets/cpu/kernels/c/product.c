// A product takes a panel of 2 * LANES rows at a time, and transposes it slab by slab so that each row has a
// lane. Every token then meets the slab through the same instructions in the same order. So one token, a
// batch and a chunk share this code, and a token's result depends neither on the other tokens nor on the
// number of threads.
#include "activations.h"

enum {
    SIDES = 2,         // A panel has a vector of rows from each half of the matrix, or gates and their ups.
    SLAB_STEPS = 128,  // A step is the 32 bits that a lane multiplies at once: four bytes, or one float.
    SHORT_SLAB = 32,   // With few tokens, shorter slabs spread the reads of memory more evenly.
    TILE_LINES = LANES * VECTOR_BYTES / CACHE_LINE,  // The cache lines in a vector of each of a side's rows.
    MOST_COLUMNS = 192,  // The columns of activations that share one unpacking of a panel.
};

typedef struct {
    Ints weights[SLAB_STEPS][SIDES];
    Floats scales[SLAB_STEPS / 4][SIDES];
    Floats corrections[SLAB_STEPS / 4]
                      [SIDES];  // (zero point - middle) / middle, to be multiplied by a group's `start`.
} Slab;

typedef struct {
    const Run *run;
    int64_t first_output;
    int64_t rows[SIDES];  // The row of the whole stack that each side's first lane has.
    int64_t row_step;
} Panel;

// The transposed words of the scales or the zero points, which serve several slabs.
typedef struct {
    Ints words[SIDES][LANES];
    int64_t end;
} Window;

typedef struct {
    Activations activations;
    int64_t outputs, half, panels, row_bytes, blocks, scale_bits, zero_point_bytes;
    int group_steps, block_shift;  // A block has 1 << block_shift groups.
} Plan;

// The next panel, which is asked of memory a little at a time while this one is multiplied.
typedef struct {
    const uint8_t *next[SIDES];
    int64_t lines;
} Ahead;

INLINE void look_ahead(Ahead *ahead, const int lines) {
    if (ahead->lines <= 0) return;
    ahead->lines -= lines;
    UNROLLED_FOR (int side = 0; side < SIDES; side++)
        UNROLLED_FOR (int line = 0; line < lines; line++) ahead->next[side] = prefetch(ahead->next[side], 1);
}

static Panel panel_at(const Plan *plan, int64_t index) {
    const Product *product = &plan->activations.product;
    const Run *run = &product->runs[index / plan->panels];
    int64_t base = run->matrix * product->matrix.rows, first = index % plan->panels * LANES;
    if (product->gating == INTERLEAVED)
        return (Panel){run, first, {base + 2 * first, base + 2 * first + 1}, 2};
    return (Panel){run, first, {base + first, base + plan->half + first}, 1};
}

static const uint8_t *first_byte(const Plan *plan, const Panel *panel) {
    return (const uint8_t *)plan->activations.product.matrix.values.data + panel->rows[0] * plan->row_bytes;
}

static Ahead start_reading(const Plan *plan, const Panel *panel) {
    const Matrix *matrix = &plan->activations.product.matrix;
    Ahead ahead = {.lines = divide_up(LANES * plan->row_bytes, CACHE_LINE)};
    for (int side = 0; side < SIDES; side++) {
        int64_t row = panel->row_step == 1 ? panel->rows[side] : panel->rows[0] + side * LANES;
        ahead.next[side] = (const uint8_t *)matrix->values.data + row * plan->row_bytes;
        if (matrix->bits == 32) continue;
        int64_t bytes = plan->blocks * plan->scale_bits / 8;
        prefetch((const uint8_t *)matrix->scales.data + row * bytes, divide_up(LANES * bytes, CACHE_LINE));
        if (!matrix->zero_points.data) continue;
        bytes = plan->zero_point_bytes;
        prefetch((const uint8_t *)matrix->zero_points.data + row * bytes,
                 divide_up(LANES * bytes, CACHE_LINE));
    }
    return ahead;
}

INLINE void unpack_weights(const Plan *plan, const Panel *panel, int64_t first, int steps, int bits,
                           bool is_short, Slab *slab, Ahead *ahead) {
    const Tensor *values = &plan->activations.product.matrix.values;
    const int spread =
        bits == 4 ? 2 : 1;  // A word of nibbles makes two steps: its even weights, then its odd ones.
    int64_t size = values->count * (bits == 32 ? 4 : 1), row_bytes = plan->row_bytes;
    for (int step = 0; step < steps; step += spread * LANES) {
        for (int side = 0; side < SIDES; side++) {
            Ints words[LANES];
            if (is_short) look_ahead(ahead, TILE_LINES * 3 / 8);
            int64_t offset = panel->rows[side] * row_bytes + (first + step) * 4 / spread;
            load_columns(values->data, size, offset, panel->row_step * row_bytes, words);
            UNROLLED_FOR (int word = 0; word < LANES; word++) {
                slab->weights[step + spread * word][side] =
                    bits == 4 ? words[word] & 0x0F0F0F0F : words[word];
                if (bits == 4) slab->weights[step + 2 * word + 1][side] = words[word] >> 4 & 0x0F0F0F0F;
            }
        }
    }
    // Only a row of floats can end inside a group. What was read past its end belongs to the next row.
    for (int64_t step = row_bytes / 4 - first; bits == 32 && step < steps; step++)
        slab->weights[step][0] = slab->weights[step][1] = (Ints){0};
}

// Returns one field of each row of a side, in the low bits of its lane. Fields must be asked for in order.
INLINE Ints field_at(Window *window, const Tensor *tensor, int64_t size, int64_t row_bytes,
                     const Panel *panel, int side, int64_t bit) {
    uint64_t word = (uint64_t)bit / 32;
    if ((int64_t)word >= window->end) {
        for (int each = 0; each < SIDES; each++)
            load_columns(tensor->data, size, panel->rows[each] * row_bytes + 4 * word,
                         panel->row_step * row_bytes, window->words[each]);
        window->end = word + LANES;
    }
    return window->words[side][word % LANES] >> (int)(bit & 31);
}

static void unpack_scales(const Plan *plan, const Panel *panel, int64_t first, int64_t end, Window windows[2],
                          Slab *slab) {
    const Matrix *matrix = &plan->activations.product.matrix;
    const Tensor *scales = &matrix->scales, *zero_points = &matrix->zero_points;
    int64_t bits = plan->scale_bits, size = scales->count * bits / 8, row_bytes = plan->blocks * bits / 8;
    for (int64_t block = first; block < end; block++)
        UNROLLED_FOR (int side = 0; side < SIDES; side++) {
            Ints scale = field_at(&windows[0], scales, size, row_bytes, panel, side, block * bits);
            slab->scales[block - first][side] = bits == 16 ? widen_low_halves(scale) : (Floats)scale;
        }
    int32_t middle = 1 << (matrix->bits - 1);
    for (int64_t block = first; zero_points->data && block < end; block++)
        UNROLLED_FOR (int side = 0; side < SIDES; side++) {
            Ints zero = field_at(&windows[1], zero_points, zero_points->count, plan->zero_point_bytes, panel,
                                 side, block * matrix->bits);
            slab->corrections[block - first][side] =
                to_floats((zero & (2 * middle - 1)) - middle) * (1.f / middle);
        }
}

INLINE Floats add_group(Floats total, Ints dot, const ByteGroup *x, const Slab *slab, int64_t block, int side,
                        bool has_zero_points) {
    Floats sum = to_floats(dot);
    if (has_zero_points) sum = fused(slab->corrections[block][side], splat(x->start), sum);
    return fused(sum, slab->scales[block][side] * x->scale, total);
}

// For one column it is cheaper to multiply the rows as they lie, and to transpose only the sums of their
// quads. Those are integers, so the result is the same to the last bit.
INLINE void single_column(const int bits, const Plan *plan, const Panel *panel, const Slab *slab,
                          int64_t column, int64_t first, int64_t end, Floats sums[SIDES], Ahead *ahead) {
    const int group_quads = bits / 4, tile_groups = QUADS / group_quads;
    const Matrix *matrix = &plan->activations.product.matrix;
    const ByteGroup *column_groups = (const ByteGroup *)plan->activations.storage + column;
    int64_t stride = plan->activations.stride;
    for (int64_t group = first; group < end; group += tile_groups) {
        __m128i quads[2][QUADS];
        UNROLLED_FOR (int quad = 0; quad < QUADS; quad++) {
            const __m128i_u *words =
                (const __m128i_u *)column_groups[smaller_of(group + quad / group_quads, end - 1) * stride]
                    .words;
            quads[0][quad] = words[quad % group_quads], quads[1][quad] = words[1];
        }
        Ints x = join_quads(quads[0]), odd = join_quads(quads[1]);
        UNROLLED_FOR (int side = 0; side < SIDES; side++) {
            Ints spare[LANES], dots[QUADS];
            int64_t offset = panel->rows[side] * plan->row_bytes + group * GROUP_SIZE * bits / 8;
            Rows rows = open_rows(matrix->values.data, matrix->values.count, offset,
                                  panel->row_step * plan->row_bytes, spare);
            UNROLLED_FOR (int quad = 0; quad < QUADS; quad++) {
                Ints four[4];
                look_ahead(ahead, TILE_LINES / QUADS / SIDES);
                UNROLLED_FOR (int row = 0; row < 4; row++) {
                    Ints words = next_row(&rows),
                         dot = dot_step(dot_begin(0, bits), bits == 4 ? words & 0x0F0F0F0F : words, x, bits);
                    four[row] =
                        dot_end(bits == 4 ? dot_step(dot, words >> 4 & 0x0F0F0F0F, odd, bits) : dot, 0, bits);
                }
                dots[quad] = sum_quads(four);
            }
            transpose_quads(dots);
            UNROLLED_FOR (int g = 0; g < tile_groups; g++) {
                if (group + g == end) break;
                const ByteGroup *own = &column_groups[(group + g) * stride];
                Ints dot = (bits == 4 ? dots[g] : dots[2 * g] + dots[2 * g + 1]) +
                           dot_end(dot_begin(own->start, bits), own->start, bits);
                int64_t block = ((group + g) >> plan->block_shift) - (first >> plan->block_shift);
                sums[side] = add_group(sums[side], dot, own, slab, block, side, matrix->zero_points.data);
            }
        }
    }
}

INLINE void integer_tile(const int columns, const int bits, const Plan *plan, const Slab *slab,
                         int64_t column, int64_t first, int64_t end, Floats sums[][SIDES], Ahead *ahead) {
    const Activations *activations = &plan->activations;
    const ByteGroup *x = (const ByteGroup *)activations->storage + first * activations->stride + column;
    const Ints(*weights)[SIDES] = slab->weights;
    bool has_zero_points = activations->product.matrix.zero_points.data;
    Floats totals[LARGEST_TILE][SIDES];
    UNROLLED_FOR (int c = 0; c < columns; c++)
        UNROLLED_FOR (int side = 0; side < SIDES; side++) totals[c][side] = sums[c][side];
    for (int64_t group = first; group < end; group++, x += activations->stride) {
        look_ahead(ahead, 1);
        Ints dots[LARGEST_TILE][SIDES];
        UNROLLED_FOR (int c = 0; c < columns; c++) dots[c][0] = dots[c][1] = dot_begin(x[c].start, bits);
        UNROLLED_FOR (int step = 0; step < GROUP_SIZE / 4; step++, weights++) {
            if (step == GROUP_SIZE / 8 && step == plan->group_steps) break;
            UNROLLED_FOR (int c = 0; c < columns; c++)
                UNROLLED_FOR (int side = 0; side < SIDES; side++)
                    dots[c][side] =
                        dot_step(dots[c][side], (*weights)[side],
                                 x[c].words[bits == 4 ? step / 2 + step % 2 * 4 : step] + (Ints){0}, bits);
        }
        int64_t block = (group >> plan->block_shift) - (first >> plan->block_shift);
        UNROLLED_FOR (int c = 0; c < columns; c++)
            UNROLLED_FOR (int side = 0; side < SIDES; side++) {
                Ints dot = dot_end(dots[c][side], x[c].start, bits);
                totals[c][side] = add_group(totals[c][side], dot, &x[c], slab, block, side, has_zero_points);
            }
    }
    UNROLLED_FOR (int c = 0; c < columns; c++)
        UNROLLED_FOR (int side = 0; side < SIDES; side++) sums[c][side] = totals[c][side];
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

// Adds up the products of a panel with some columns of activations.
INLINE void sum_panel(const int bits, const Plan *plan, const Panel *panel, int64_t column, int64_t columns,
                      Floats sums[][SIDES], Ahead *ahead) {
    const int tile = bits == 32 ? LARGEST_TILE : TOKEN_TILE;
    bool is_single = columns <= 2 && bits != 32 && plan->activations.group_size == GROUP_SIZE,
         is_short = columns <= 2 * tile;
    int64_t groups = plan->activations.groups;
    int64_t slab_groups =
        is_single ? SLAB_STEPS / 4 : (is_short ? SHORT_SLAB : SLAB_STEPS) / plan->group_steps;
    Slab slab;
    Window windows[2];
    windows[0].end = windows[1].end = 0;
    for (int64_t first = 0; first < groups; first += slab_groups) {
        int64_t end = smaller_of(first + slab_groups, groups);
        if (bits != 32)
            unpack_scales(plan, panel, first >> plan->block_shift, ((end - 1) >> plan->block_shift) + 1,
                          windows, &slab);
        if (is_single) {
            for (int64_t c = 0; c < columns; c++)
                single_column(bits, plan, panel, &slab, column + c, first, end, sums[c], ahead);
            continue;
        }
        unpack_weights(plan, panel, first * plan->group_steps, (end - first) * plan->group_steps, bits,
                       is_short, &slab, ahead);
        for (int64_t c = 0; c < columns; c += tile) {
            int count = smaller_of(columns - c, tile);
            if (bits == 32)
                WITH_CONSTANT(count, float_tile, plan, &slab, column + c, first, end, sums + c, ahead);
            else
                WITH_CONSTANT(count, integer_tile, bits, plan, &slab, column + c, first, end, sums + c,
                              ahead);
        }
    }
}

static Floats gated(const Attributes *attributes, Floats gate, Floats up) {
    if (attributes->limit) {
        gate = at_most(gate, splat(attributes->limit));
        up = at_least(at_most(up, splat(attributes->limit)), splat(-attributes->limit));
    }
    return swish(gate, attributes->alpha) * (up + attributes->beta);
}

static void write_results(const Plan *plan, const Panel *panel, int64_t first, int64_t end,
                          Floats sums[][SIDES]) {
    const Product *product = &plan->activations.product;
    const Tensor *bias = &product->matrix.bias;
    Floats biases[SIDES] = {0};
    for (int side = 0; bias->data && side < SIDES; side++)
        for (int64_t lane = 0, row = panel->rows[side]; lane < LANES && row < bias->count;
             lane++, row += panel->row_step)
            biases[side][lane] = ((const float *)bias->data)[row];
    for (int64_t token = first; token < end; token++) {
        Floats y[SIDES] = {biases[0], biases[1]};
        for (int term = 0; term < plan->activations.terms; term++, sums++)
            y[0] += (*sums)[0], y[1] += (*sums)[1];
        if (product->gating) y[0] = gated(product->attributes, y[0], y[1]);
        UNROLLED_FOR (int side = 0; side < SIDES; side++) {
            int64_t output = panel->first_output + side * plan->half, at = token * plan->outputs + output,
                    count = plan->outputs - output;
            if (product->residual)
                y[side] = fused(y[side], splat(product->attributes->scale),
                                load_some(product->residual + at, count));
            store_some(product->result + at, y[side], count);
            if (product->gating) break;
        }
    }
}

static void multiply_panels(const void *work, int64_t first, int64_t end) {
    const Plan *plan = work;
    int64_t terms = plan->activations.terms, bits = plan->activations.product.matrix.bits;
    // A thread's next range usually follows on from its last one, which has asked for its first panel.
    static _Thread_local const uint8_t *asked_for;
    Panel next = panel_at(plan, first);
    Ahead ahead = asked_for == first_byte(plan, &next) ? (Ahead){0} : start_reading(plan, &next);
    for (int64_t index = first; index < end; index++) {
        while (ahead.lines > 0) look_ahead(&ahead, 1);
        Panel panel = next;
        if (index + 1 < plan->panels * plan->activations.product.run_count) {
            next = panel_at(plan, index + 1);
            ahead = start_reading(plan, &next);
        }
        for (int64_t token = panel.run->first; token < panel.run->end; token += MOST_COLUMNS / terms) {
            int64_t tokens = smaller_of(panel.run->end - token, MOST_COLUMNS / terms);
            Floats sums[MOST_COLUMNS][SIDES];
            memset(sums, 0, tokens * terms * sizeof *sums);
            if (bits == 4) sum_panel(4, plan, &panel, token * terms, tokens * terms, sums, &ahead);
            else if (bits == 8) sum_panel(8, plan, &panel, token * terms, tokens * terms, sums, &ahead);
            else sum_panel(32, plan, &panel, token * terms, tokens * terms, sums, &ahead);
            write_results(plan, &panel, token, token + tokens, sums);
        }
    }
    asked_for = first_byte(plan, &next);
}

void multiply(Call *call, const Product *product) {
    const Matrix *matrix = &product->matrix;
    Plan plan = {prepare_activations(call, product), product->gating ? matrix->rows / 2 : matrix->rows};
    plan.panels = divide_up(matrix->rows, SIDES * LANES);
    plan.half = product->gating ? plan.outputs : plan.panels * LANES;
    plan.row_bytes = matrix->width * matrix->bits / 8;
    plan.group_steps = plan.activations.group_size / (matrix->bits == 32 ? 1 : 4);
    if (matrix->bits != 32) {
        plan.blocks = matrix->width / matrix->block_size;
        plan.block_shift = __builtin_ctzll(matrix->block_size / plan.activations.group_size);
        plan.scale_bits = matrix->scales.type == FLOAT16 ? 16 : 32;
        plan.zero_point_bytes = divide_up(plan.blocks * matrix->bits, 8);
    }
    int64_t bytes = matrix->rows * plan.row_bytes,
            cost = bytes * product->run_count / 20 + bytes * product->tokens / 200;
    in_parallel(&product->attributes->team, multiply_panels, &plan, plan.panels * product->run_count, cost);
}

Matrix matrix_of(Call *call, const Attributes *attributes, const Tensor parts[4], bool is_stack,
                 int64_t width) {
    const char *misfit = "A matrix's tensors do not fit each other, or its input.";
    Matrix matrix = {parts[0],      parts[1], parts[2], parts[3], attributes->bits, attributes->block_size,
                     .width = width};
    require(call, width > 0 && matrix.values.rank >= 2u + is_stack, misfit);
    matrix.stacked = is_stack ? matrix.values.shape[0] : 1;
    matrix.rows = matrix.values.shape[is_stack];
    int64_t rows = matrix.stacked * matrix.rows, bits = matrix.bits, size = matrix.block_size;
    require(call, !matrix.bias.data || matrix.bias.count == rows, misfit);
    if (bits == 32) {
        require(call, matrix.values.type == FLOAT32 && matrix.values.count == rows * width, misfit);
        return matrix;
    }
    require(call, (bits == 4 || bits == 8) && size >= 16 && !(size & (size - 1)) && width % size == 0,
            "Weights must have 4 or 8 bits, in blocks of a power of two from 16 that divide their rows.");
    require(call, matrix.values.type == UINT8 && matrix.values.count == rows * width * bits / 8, misfit);
    require(call, matrix.scales.type == FLOAT32 || matrix.scales.type == FLOAT16, misfit);
    require(call, matrix.scales.count == rows * (width / size), misfit);
    require(call,
            !matrix.zero_points.data || matrix.zero_points.count == rows * divide_up(width / size * bits, 8),
            misfit);
    return matrix;
}
