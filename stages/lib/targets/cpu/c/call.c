// Runs a plan's steps, and gives each the memory that it asks for. A value is freed after its last reader.
#include <setjmp.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "crowding.h"
#include "plan.h"

// The head of a piece of memory.
typedef struct Piece {
    struct Piece *previous;
    bool is_large;
} Piece;

typedef struct {
    Piece piece;      // A value lies at the head of its data, unless those are another's or ONNX Runtime's.
    int32_t viewed;   // The value whose data it shares, or NONE.
    int32_t holders;  // Its views, and the steps that are still to write or read it.
    Tensor tensor;
    int64_t shape[MOST_AXES];
} Value;

struct Call {
    const Plan *plan;
    void *context;
    Value **values;  // One that is not held is NULL.
    const Step *step;
    int64_t next_result;
    Piece *scratch;
    Status status;
    jmp_buf exit;
};

static void check(Call *call, Status status) {
    if ((call->status = status)) _longjmp(call->exit, 1);
}

void require(Call *call, bool condition, const char *message) {
    if (!condition) check(call, create_status(STATUS_FAILED, message));
}

// A long prompt's values take so many small pages that finding them would slow every operator.
static void ask_for_huge_pages(void *memory, int64_t bytes) {
#ifdef MADV_HUGEPAGE
    const int64_t huge = 2 << 20, skipped = -(uintptr_t)memory % huge;
    if (bytes - skipped >= huge)
        madvise((uint8_t *)memory + skipped, (bytes - skipped) / huge * huge, MADV_HUGEPAGE);
#endif
}

// Returns a head, after which so many bytes can be aligned.
static void *new_piece(Call *call, int64_t head_bytes, int64_t bytes) {
    // malloc is quicker than the session's arena, but gives large pieces back to the system, which has to
    // zero them.
    bool is_large = bytes > 1 << 16;
    void *memory = NULL;
    if (is_large) check(call, allocate(call->plan->allocator, head_bytes + CACHE_LINE + bytes, &memory));
    else memory = malloc(head_bytes + CACHE_LINE + bytes);
    require(call, memory, OUT_OF_MEMORY);
    ask_for_huge_pages(memory, bytes);
    *(Piece *)memory = (Piece){NULL, is_large};
    return memory;
}

static void *aligned(void *memory) { return (uint8_t *)memory + -(uintptr_t)memory % CACHE_LINE; }

static void free_piece(const Call *call, Piece *piece) {
    if (piece->is_large) release_status(deallocate(call->plan->allocator, piece));
    else free(piece);
}

void *scratch(Call *call, int64_t bytes) {
    Piece *piece = new_piece(call, sizeof *piece, bytes);
    piece->previous = call->scratch, call->scratch = piece;
    return aligned(piece + 1);
}

static void free_scratch(Call *call) {
    for (Piece *piece; (piece = call->scratch); free_piece(call, piece)) call->scratch = piece->previous;
}

static Value *new_value(Call *call, int64_t number, int64_t bytes) {
    Value *value = call->values[number] = new_piece(call, sizeof *value, bytes);
    value->viewed = NONE;
    value->holders = call->plan->uses[number].readers + (number >= call->plan->input_count);
    return value;
}

static void let_go(Call *call, int64_t number) {
    for (Value *value; number != NONE && !--(value = call->values[number])->holders;) {
        call->values[number] = NULL;
        number = value->viewed;
        free_piece(call, &value->piece);
    }
}

static int64_t bytes_of(const Tensor *tensor) { return tensor->count * (tensor->type == INT64 ? 8 : 4); }

// Makes the step's next result. It gets no data of its own if it may share these.
static Value *next_result(Call *call, ElementType type, const int64_t *shape, size_t rank,
                          const void *shared) {
    int64_t number = call->next_result++;
    require(call, number < call->step->end_result, "An output is missing.");
    require(call, rank <= MOST_AXES, TOO_MANY_AXES);
    Tensor tensor = {shared, type, rank, .count = 1, .width = 1};
    for (size_t axis = 0; axis < rank; axis++) tensor.count *= tensor.width = shape[axis];
    int64_t output = call->plan->uses[number].output;
    Value *value = new_value(call, number, shared || output != NONE ? 0 : bytes_of(&tensor));
    if (output != NONE) {
        void *given;
        check(call, get_output(call->context, output, shape, rank, &given));
        check(call, get_data(given, (void **)&tensor.data));
    } else if (!shared) {
        tensor.data = aligned(value + 1);
    }
    for (size_t axis = 0; axis < rank; axis++) value->shape[axis] = shape[axis];
    tensor.shape = value->shape, value->tensor = tensor;
    return value;
}

void *output(Call *call, const int64_t *shape, size_t rank) {
    return (void *)next_result(call, FLOAT32, shape, rank, NULL)->tensor.data;
}

int64_t *output_integers(Call *call, const int64_t *shape, size_t rank) {
    return (int64_t *)next_result(call, INT64, shape, rank, NULL)->tensor.data;
}

void *output_like(Call *call, const Tensor *like, int64_t width) {
    int64_t shape[MOST_AXES];
    require(call, like->rank >= 1 && like->rank <= MOST_AXES, "An input has no axes, or too many.");
    memcpy(shape, like->shape, like->rank * sizeof *shape);
    shape[like->rank - 1] = width;
    return output(call, shape, like->rank);
}

void output_view(Call *call, const Tensor *x, const int64_t *shape, size_t rank) {
    Value *view = next_result(call, x->type, shape, rank, x->data);
    require(call, view->tensor.count == x->count, "A new shape does not fit its tensor.");
    if (view->tensor.data != x->data && x->count) memcpy((void *)view->tensor.data, x->data, bytes_of(x));
    for (int index = 0; index < call->step->variable_count && view->viewed == NONE; index++) {
        int64_t number = call->step->variables[index].value;
        if (call->values[number]->tensor.data == view->tensor.data)
            call->values[view->viewed = number]->holders++;
    }
}

static const Tensor *tensor_of(Call *call, int64_t number) {
    if (!call->values[number]) {
        const void *given;
        check(call, get_input(call->context, number, &given));
        check(call, describe(given, &new_value(call, number, 0)->tensor));
    }
    return &call->values[number]->tensor;
}

// The weights that were read since the last run have pushed the coming steps out of the caches.
INLINE void ask_for_steps(const Plan *plan, const Step *next) {
    if (next == plan->steps + plan->step_count) return;
    for (int input = 1; input < MOST_INPUTS; input++)
        if (next->inputs[input].data) __builtin_prefetch(next->inputs[input].shape);
    prefetch((const uint8_t *)(next + 1), divide_up(sizeof *next, CACHE_LINE));
}

static void run_step(Call *call, const Step *step) {
    Tensor inputs[MOST_INPUTS];
    memcpy(inputs, step->inputs, sizeof inputs);
    for (int index = 0; index < step->variable_count; index++) {
        int input = step->variables[index].input;
        inputs[input] = *tensor_of(call, step->variables[index].value);
        require(call, takes(step, input, inputs[input].type), "An operator's input has the wrong type.");
    }
    ask_for_steps(call->plan, step + 1);
    call->step = step, call->next_result = step->first_result;
    step->operator->compute(call, &step->attributes, inputs + 1);
    require(call, call->next_result == step->end_result, "An output is missing.");
    free_scratch(call);
    for (int64_t result = step->first_result; result < step->end_result; result++) let_go(call, result);
    for (int index = 0; index < step->variable_count; index++) let_go(call, step->variables[index].value);
}

static void run_steps(Call *call) {
    if (_setjmp(call->exit)) return;
    const Plan *plan = call->plan;
    Watch watch = start_watch();
    for (const Step *step = plan->steps; step < plan->steps + plan->step_count; step++) run_step(call, step);
    stop_watch(watch);
    review_crowding(plan->threads);
}

Status run_plan(void *plan, void *context) {
    Call call = {plan, context, calloc(((Plan *)plan)->value_count, sizeof(Value *))};
    if (!call.values) return create_status(STATUS_FAILED, OUT_OF_MEMORY);
    run_steps(&call);
    free_scratch(&call);
    for (int64_t number = 0; call.status && number < call.plan->value_count; number++)
        if (call.values[number]) free_piece(&call, &call.values[number]->piece);
    free(call.values);
    return call.status;
}
