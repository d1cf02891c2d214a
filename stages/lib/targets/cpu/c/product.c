// A product takes its matrix a panel at a time. Every token meets a panel through the same roundings in the
// same order, so its result depends neither on the other tokens nor on the number of threads.
#include "tiles.h"

// Adds up the products of a panel with some columns of activations.
INLINE void sum_panel(const int bits, const Plan *plan, const Panel *panel, int64_t column, int64_t columns,
                      Floats sums[][SIDES], Ahead *ahead) {
    if (bits == 32 && columns == 1 && plan->row_bytes % sizeof(FloatGroup) == 0 &&
        can_read_as_it_lies(plan, panel)) {
        multiply_float_column(plan, panel, column, sums[0], ahead);
        return;
    }
    const int tile = bits == 32 ? LARGEST_TILE : TOKEN_TILE;
    bool is_short = columns <= 2 * tile,
         is_single = columns <= 2 && bits != 32 && can_read_as_it_lies(plan, panel);
    int64_t groups = plan->activations.groups;
    int64_t slab_groups =
        is_single ? SCALED_GROUPS : (is_short ? SHORT_SLAB : SLAB_STEPS) / plan->group_steps;
    Slab slab;
    for (int64_t first = 0; first < groups; first += slab_groups) {
        int64_t end = smaller_of(first + slab_groups, groups);
        if (bits != 32 && first % SCALED_GROUPS == 0) unpack_scales(plan, panel, first, &slab);
        if (is_single) {
            for (int64_t c = 0; c < columns; c++)
                multiply_column(plan, panel, &slab, column + c, first, end, sums[c], ahead);
            continue;
        }
        unpack_weights(plan, panel, first * plan->group_steps, (end - first) * plan->group_steps, bits,
                       is_short, &slab, ahead);
        for (int64_t c = 0; c < columns; c += tile) {
            int count = smaller_of(columns - c, tile);
            if (bits == 32)
                WITH_CONSTANT(count, float_tile, plan, &slab, column + c, first, end, sums + c, ahead);
            else multiply_tile(count, plan, &slab, column + c, first, end, sums + c, ahead);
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

// Where gates and ups take turns, each side gives half a vector of results.
INLINE void write_pairs(const Plan *plan, const Panel *panel, const Floats y[SIDES], float *row) {
    Floats results = gated(plan->activations.product.attributes, every_other(y, false), every_other(y, true));
    UNROLLED_FOR (int side = 0; side < SIDES; side++) {
        const float *own = (const float *)&results + side * LANES / 2;
        int64_t output = (panel->first_row + side * plan->half) / 2, count = plan->outputs - output;
        if (count >= LANES / 2) memcpy(row + output, own, VECTOR_BYTES / 2);
        else if (count > 0) memcpy(row + output, own, count * sizeof *own);
    }
}

static void write_results(const Plan *plan, const Panel *panel, int64_t first, int64_t end,
                          Floats sums[][SIDES]) {
    const Product *product = &plan->activations.product;
    const Tensor *bias = &product->matrix.bias;
    Floats biases[SIDES] = {0};
    for (int side = 0; bias->data && side < SIDES; side++)
        biases[side] =
            load_some((const float *)bias->data + panel->rows[side], bias->count - panel->rows[side]);
    for (int64_t token = first; token < end; token++) {
        Floats y[SIDES] = {biases[0], biases[1]};
        for (int side = 0; product->addends && product->addends[token] && side < SIDES; side++) {
            int64_t row = panel->first_row + side * plan->half;
            y[side] += load_some(product->addends[token] + row, product->matrix.rows - row);
        }
        for (int term = 0; term < plan->activations.terms; term++, sums++)
            y[0] += (*sums)[0], y[1] += (*sums)[1];
        if (product->gating == INTERLEAVED) {
            write_pairs(plan, panel, y, product->result + token * plan->outputs);
            continue;
        }
        if (product->gating) y[0] = gated(product->attributes, y[0], y[1]);
        UNROLLED_FOR (int side = 0; side < SIDES; side++) {
            int64_t output = panel->first_row + side * plan->half, at = token * plan->outputs + output,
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
    const Team *team = &plan->activations.product.attributes->team;
    int64_t items = plan->panels * plan->activations.product.run_count,
            part = ((first + 1) * team->threads - 1) / items, last = part_start(team, items, part + 1) - 1;
    Panel next = panel_at(plan, first);
    Ahead ahead = asked_for == first_byte(plan, &next) ? (Ahead){0} : start_reading(plan, &next);
    for (int64_t index = first; index < end; index++) {
        while (ahead.lines > 0) look_ahead(&ahead, 1);
        Panel panel = next;
        if (index + 1 < items) next = panel_at(plan, index + 1);
        // What follows a part is another thread's, so the last panel looks ahead to the next product.
        bool is_last = index + 1 == items || (index == last && index + 1 == end);
        ahead = is_last ? start_upcoming(plan, &panel, part) : start_reading(plan, &next);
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
    plan.half = product->gating == GATES_FIRST ? plan.outputs : plan.panels * LANES;
    plan.row_bytes = matrix->width * matrix->bits / 8;
    plan.stack_bytes = matrix->values.count * (matrix->bits == 32 ? 4 : 1);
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
