// Registers the operators with ONNX Runtime, and carries their calls.
#include <setjmp.h>
#include <stdlib.h>

#include "onnxruntime.h"

#define EXPORTED __attribute__((visibility("default")))
#define DOMAIN "pipeline.cpu.v1"  // This is OPERATOR_SET in library.py, which says when to change it.

typedef struct {
    CustomOperator callbacks;
    const char *name;
    Compute *compute;
    // A letter for each input: float, byte, long, or ? for any type. The first is always the weights of the
    // next product, and `compute` gets the rest. The one output is float32.
    const char *inputs;
} Operator;

static Operator operators[] = {
    {.name = "Linear", linear, "?f??bffflllb"},
    {.name = "Experts", experts, "?flf??bf??bf"},
    {.name = "Attention", attention, "?ffffffll?l?ll"},
    {.name = "Convolution", convolution, "?fflflfl"},
    {.name = "Recurrence", recurrence, "?ffffflflfl"},
    {.name = "Norm", norm, "?fff"},
    {.name = "Cos", cosine, "?f"},
    {.name = "Sin", sine, "?f"},
    {.name = "Log", logarithm, "?f"},
    {.name = "Softplus", softplus, "?f"},
    {.name = "TextAttention", text_attention, "?ffflf"},
    {.name = "Pool", pool, "?fll"},
    {.name = "LayerNorm", layer_norm, "?fff"},
    {.name = "Gelu", gelu, "?f"},
};

// One node of a session's graph.
typedef struct {
    const Operator *operator;
    Attributes attributes;
    void *allocator;
    size_t input_count;
    Tensor constants[MOST_INPUTS];  // Asking for the weights again in every call would take microseconds.
} Node;

// The head of a piece of scratch memory.
typedef struct Piece {
    struct Piece *previous;
    bool is_large;
} Piece;

struct Call {
    const Node *node;
    void *context;
    Piece *last_piece;
    Status status;
    jmp_buf exit;
};

static Api api;
static _Thread_local int64_t threads = 1;

static void check(Call *call, Status status) {
    if ((call->status = status)) _longjmp(call->exit, 1);
}

void require(Call *call, bool condition, const char *message) {
    if (!condition) check(call, create_status(STATUS_FAILED, message));
}

// Describes a value, and keeps its shape's address. A value of NULL is an input that was left out.
static Status describe(const void *value, Tensor *tensor) {
    if (!value) return NULL;
    Status status = get_type_and_shape(value, &tensor->type, &tensor->shape, &tensor->rank);
    if (status) return status;
    tensor->count = tensor->width = 1;
    for (size_t axis = 0; axis < tensor->rank; axis++) tensor->count *= tensor->width = tensor->shape[axis];
    return get_data(value, (void **)&tensor->data);
}

void *output(Call *call, const int64_t *shape, size_t rank) {
    void *value, *data;
    check(call, get_output(call->context, 0, shape, rank, &value));
    require(call, value, "An output is missing.");
    check(call, get_data(value, &data));
    return data;
}

void *output_like(Call *call, const Tensor *like, int64_t width) {
    int64_t shape[MOST_AXES];
    require(call, like->rank >= 1 && like->rank <= MOST_AXES, "An input has no axes, or too many.");
    memcpy(shape, like->shape, like->rank * sizeof *shape);
    shape[like->rank - 1] = width;
    return output(call, shape, like->rank);
}

void *scratch(Call *call, int64_t bytes) {
    // malloc is quicker than the session's arena, but gives large pieces back to the system, which has to
    // zero them.
    bool is_large = bytes > 1 << 16;
    void *memory = NULL;
    if (is_large) check(call, allocate(call->node->allocator, CACHE_LINE + bytes, &memory));
    else memory = malloc(CACHE_LINE + bytes);
    require(call, memory, "Cannot allocate memory");
    *(Piece *)memory = (Piece){call->last_piece, is_large};
    call->last_piece = memory;
    return (uint8_t *)memory + CACHE_LINE - (uintptr_t)memory % CACHE_LINE;
}

static void run(Call *call) {
    if (_setjmp(call->exit)) return;
    const Node *node = call->node;
    Tensor inputs[MOST_INPUTS];
    memcpy(inputs, node->constants, sizeof inputs);
    for (size_t index = 0; index < node->input_count; index++) {
        const void *value;
        if (inputs[index].data) continue;
        check(call, get_input(call->context, index, &value));
        check(call, describe(value, &inputs[index]));
    }
    node->operator->compute(call, &node->attributes, inputs + 1);
}

static Status compute(void *node, void *context) {
    Call call = {node, context};
    run(&call);
    for (Piece *piece; (piece = call.last_piece);) {
        call.last_piece = piece->previous;
        if (piece->is_large) release_status(deallocate(call.node->allocator, piece));
        else free(piece);
    }
    return call.status;
}

static Status create(const CustomOperator *operator, Api same_api, const void *info, void **result) {
    Node *node = *result = calloc(1, sizeof *node);
    if (!node) return create_status(STATUS_FAILED, "Cannot allocate memory");
    node->operator = (const Operator *)operator;
#define READ_INTEGER(name) release_status(get_integer_attribute(info, #name, &node->attributes.name));
#define READ_FLOAT(name) release_status(get_float_attribute(info, #name, &node->attributes.name));
    INTEGER_ATTRIBUTES(READ_INTEGER)
    FLOAT_ATTRIBUTES(READ_FLOAT)
    Status status = count_inputs(info, &node->input_count);
    for (size_t index = 0; !status && index < node->input_count; index++) {
        const void *value;
        int is_constant;
        if (!(status = get_constant(info, index, &is_constant, &value)) && is_constant)
            status = describe(value, &node->constants[index]);
    }
    const Tensor *upcoming = &node->constants[0];
    node->attributes.team =
        (Team){threads, upcoming->data, upcoming->count * (upcoming->type == UINT8 ? 1 : 4)};
    return status ? status : get_allocator(info, DEFAULT_MEMORY, &node->allocator);
}

static void destroy(void *node) {
    release_allocator(((Node *)node)->allocator);
    free(node);
}

static ElementType type_of(char letter) {
    static const ElementType types[128] = {['f'] = FLOAT32, ['b'] = UINT8, ['l'] = INT64};
    return types[(int)letter];
}

static const Operator *own(const CustomOperator *callbacks) { return (const Operator *)callbacks; }
static const char *name(const CustomOperator *op) { return own(op)->name; }
static const char *on_the_cpu(const CustomOperator *op) { return NULL; }
static size_t input_count(const CustomOperator *op) { return strlen(own(op)->inputs); }
static size_t output_count(const CustomOperator *op) { return 1; }
static ElementType input_type(const CustomOperator *op, size_t index) {
    return type_of(own(op)->inputs[index]);
}
static ElementType output_type(const CustomOperator *op, size_t index) { return FLOAT32; }
static int optional(const CustomOperator *op, size_t index) { return OPTIONAL; }
static int as_usual(const CustomOperator *op, size_t index) { return 0; }

static const CustomOperator callbacks = {
    .version = CUSTOM_OPERATOR_VERSION,
    .name = name,
    .provider = on_the_cpu,
    .input_type = input_type,
    .input_count = input_count,
    .output_type = output_type,
    .output_count = output_count,
    .destroy = destroy,
    .input_characteristic = optional,
    .output_characteristic = as_usual,
    .input_memory_type = as_usual,
    .create = create,
    .compute = compute,
};

// Sets the number of threads for the sessions that the calling thread opens from now on.
EXPORTED void use_threads(int count) { threads = count; }

// ONNX Runtime calls this for each session, under Python's global lock.
EXPORTED Status RegisterCustomOps(void *session_options, const ApiBase *base) {
    static void *domain;
    Status status = NULL;
    if (!domain) {
        api = base->get_api(API_VERSION);
        status = create_domain(DOMAIN, &domain);
        for (size_t index = 0; !status && index < sizeof operators / sizeof *operators; index++) {
            operators[index].callbacks = callbacks;
            status = add_to_domain(domain, &operators[index]);
        }
    }
    return status ? status : add_domain(session_options, domain);
}

// This is the only function that may be called before it has answered, so it uses no newer instruction
// itself.
EXPORTED __attribute__((target("no-avx"))) int is_supported(void) { return PROCESSOR_HAS_INSTRUCTIONS; }
