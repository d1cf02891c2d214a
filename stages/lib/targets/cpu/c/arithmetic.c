// Arithmetic on each element of tensors, which are broadcast as in ONNX.
#include "call.h"

enum { PIECE = 1024 };  // Threads share out pieces of so many elements.

typedef enum { ADD, SUBTRACT, MULTIPLY, DIVIDE, SIGMOID } Function;

// A row is as many of the last axes as each operand either has in full, or has a single number for.
typedef struct {
    Function function;
    const float *operands[2];
    int64_t shape[MOST_AXES], strides[2][MOST_AXES], outer_axes, width, pieces;
    bool is_single[2];
    float *result;
} Arithmetic;

INLINE Floats compute(Function function, Floats a, Floats b) {
    switch (function) {
    case ADD: return a + b;
    case SUBTRACT: return a - b;
    case MULTIPLY: return a * b;
    case DIVIDE: return a / b;
    default: return 1 / (1 + exponential(-a));
    }
}

static void compute_pieces(const void *work, int64_t first, int64_t end) {
    const Arithmetic *self = work;
    for (int64_t item = first; item < end; item++) {
        int64_t row = item / self->pieces, start = item % self->pieces * PIECE,
                stop = smaller_of(start + PIECE, self->width);
        const float *a = self->operands[0], *b = self->operands[1];
        for (int64_t axis = self->outer_axes - 1, rest = row; axis >= 0; rest /= self->shape[axis--]) {
            a += rest % self->shape[axis] * self->strides[0][axis];
            b += rest % self->shape[axis] * self->strides[1][axis];
        }
        for (int64_t i = start; i < stop; i += LANES) {
            Floats x = self->is_single[0] ? splat(*a) : load_some(a + i, stop - i),
                   y = self->is_single[1] ? splat(*b) : load_some(b + i, stop - i);
            store_some(self->result + row * self->width + i, compute(self->function, x, y), stop - i);
        }
    }
}

static int64_t length_from_end(const Tensor *x, size_t axis) {
    return axis < x->rank ? x->shape[x->rank - 1 - axis] : 1;
}

static void broadcast(Call *call, const Team *team, Function function, const Tensor *a, const Tensor *b) {
    Arithmetic self = {function, {a->data, b->data}, .width = 1};
    int64_t rank = larger_of(a->rank, b->rank), counts[2] = {1, 1}, count = 1;
    require(call, rank <= MOST_AXES, TOO_MANY_AXES);
    self.outer_axes = rank;
    for (int64_t axis = rank - 1; axis >= 0; axis--) {
        int64_t lengths[] = {length_from_end(a, rank - 1 - axis), length_from_end(b, rank - 1 - axis)};
        count *= self.shape[axis] = lengths[lengths[0] == 1];
        bool is_in_row = self.outer_axes == axis + 1;
        for (int side = 0; side < 2; side++) {
            require(call, lengths[side] == 1 || lengths[side] == self.shape[axis],
                    "Two tensors cannot be broadcast together.");
            self.strides[side][axis] = lengths[side] == 1 ? 0 : counts[side];
            counts[side] *= lengths[side];
            is_in_row &= counts[side] == 1 || counts[side] == count;
        }
        if (!is_in_row) continue;
        self.outer_axes = axis, self.width = count;
        for (int side = 0; side < 2; side++) self.is_single[side] = counts[side] == 1;
    }
    self.result = output(call, self.shape, rank);
    self.pieces = divide_up(self.width, PIECE);
    if (count)
        in_parallel(team, compute_pieces, &self, count / self.width * self.pieces,
                    count / (function == SIGMOID ? 4 : 12));
}

void add(Call *call, const Attributes *attributes, const Tensor *x) {
    broadcast(call, &attributes->team, ADD, x, x + 1);
}
void subtract(Call *call, const Attributes *attributes, const Tensor *x) {
    broadcast(call, &attributes->team, SUBTRACT, x, x + 1);
}
void multiply_elements(Call *call, const Attributes *attributes, const Tensor *x) {
    broadcast(call, &attributes->team, MULTIPLY, x, x + 1);
}
void divide(Call *call, const Attributes *attributes, const Tensor *x) {
    broadcast(call, &attributes->team, DIVIDE, x, x + 1);
}
void sigmoid(Call *call, const Attributes *attributes, const Tensor *x) {
    broadcast(call, &attributes->team, SIGMOID, x, x);
}
