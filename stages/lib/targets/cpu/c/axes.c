// The operators that reshape a tensor, or that cut it, pick from it or sum it along one axis.
#include "call.h"

// A tensor as [outer, length, inner], around one of its axes.
typedef struct {
    size_t number;
    int64_t outer, length, inner;
} Axis;

static Axis axis_of(Call *call, const Tensor *x, int64_t number) {
    require(call, x->rank <= MOST_AXES, TOO_MANY_AXES);
    Axis axis = {number < 0 ? number + x->rank : number, .outer = 1, .inner = 1};
    require(call, axis.number < x->rank, "A tensor does not have that axis.");
    for (size_t each = 0; each < axis.number; each++) axis.outer *= x->shape[each];
    for (size_t each = axis.number + 1; each < x->rank; each++) axis.inner *= x->shape[each];
    axis.length = x->shape[axis.number];
    return axis;
}

void shape_of(Call *call, const Attributes *attributes, const Tensor *x) {
    int64_t *lengths = output_integers(call, (int64_t[]){x->rank}, 1);
    for (size_t axis = 0; axis < x->rank; axis++) lengths[axis] = x->shape[axis];
}

void reshape(Call *call, const Attributes *attributes, const Tensor *inputs) {
    const Tensor *x = &inputs[0];
    const int64_t *wanted = inputs[1].data;
    size_t rank = inputs[1].count;
    require(call, rank <= MOST_AXES, TOO_MANY_AXES);
    int64_t shape[MOST_AXES], known = 1, *unknown = NULL;
    for (size_t axis = 0; axis < rank; axis++) {
        shape[axis] =
            !wanted[axis] && !attributes->allowzero && axis < x->rank ? x->shape[axis] : wanted[axis];
        if (shape[axis] == -1 && !unknown) unknown = &shape[axis];
        else
            require(call, shape[axis] >= 0 && !__builtin_mul_overflow(known, shape[axis], &known),
                    "A new shape is not valid.");
    }
    if (unknown) *unknown = known ? x->count / known : 0;
    output_view(call, x, shape, rank);
}

// Copies runs of `size` elements. Each of the outer rows gives one at each of the indices.
typedef struct {
    const float *x;
    Axis axis;
    const int64_t *indices;
    int64_t count, size;
    float *result;
} Picking;

static void pick_runs(const void *work, int64_t first, int64_t end) {
    const Picking *self = work;
    for (int64_t run = first, row = first / self->count, at = first % self->count; run < end; run++) {
        int64_t index = self->indices[at] + (self->indices[at] < 0 ? self->axis.length : 0);
        const float *from = self->x + (row * self->axis.length + index) * self->axis.inner;
        if (self->size == 1) self->result[run] = *from;
        else memcpy(self->result + run * self->size, from, self->size * sizeof *from);
        if (++at == self->count) row++, at = 0;
    }
}

static void pick(const Team *team, Picking self) {
    int64_t runs = self.size ? self.axis.outer * self.count : 0;
    in_parallel(team, pick_runs, &self, runs, runs + runs * self.size / 12);
}

void split(Call *call, const Attributes *attributes, const Tensor *inputs) {
    const Tensor *x = &inputs[0];
    const int64_t *lengths = inputs[1].data;
    Axis axis = axis_of(call, x, attributes->axis);
    int64_t shape[MOST_AXES], start = 0;
    memcpy(shape, x->shape, x->rank * sizeof *shape);
    for (int64_t part = 0; part < inputs[1].count; start += lengths[part++]) {
        require(call, lengths[part] >= 0 && lengths[part] <= axis.length - start,
                "The parts do not fit the axis.");
        shape[axis.number] = lengths[part];
        pick(&attributes->team,
             (Picking){x->data, axis, &start, 1, lengths[part] * axis.inner, output(call, shape, x->rank)});
    }
}

void gather_along(Call *call, const Attributes *attributes, const Tensor *inputs) {
    const Tensor *x = &inputs[0], *given = &inputs[1];
    const int64_t *indices = given->data;
    Axis axis = axis_of(call, x, attributes->axis);
    for (int64_t at = 0; at < given->count; at++)
        require(call, indices[at] >= -axis.length && indices[at] < axis.length,
                "An index lies outside its axis.");
    require(call, x->rank - 1 + given->rank <= MOST_AXES, TOO_MANY_AXES);
    int64_t shape[MOST_AXES], rank = 0;
    for (size_t each = 0; each < x->rank; each++) {
        if (each != axis.number) shape[rank++] = x->shape[each];
        else
            for (size_t inner = 0; inner < given->rank; inner++) shape[rank++] = given->shape[inner];
    }
    pick(&attributes->team,
         (Picking){x->data, axis, indices, given->count, axis.inner, output(call, shape, rank)});
}

void running_sum(Call *call, const Attributes *attributes, const Tensor *inputs) {
    const Tensor *x = &inputs[0];
    require(call, inputs[1].count == 1, "A sum runs along one axis.");
    Axis axis = axis_of(call, x, *(const int64_t *)inputs[1].data);
    const float *terms = x->data;
    float *sums = output(call, x->shape, x->rank);
    for (int64_t row = 0, at = 0; row < axis.outer; row++)
        for (int64_t i = 0; i < axis.length * axis.inner; i++, at++)
            sums[at] = i < axis.inner ? terms[at] : sums[at - axis.inner] + terms[at];
}
