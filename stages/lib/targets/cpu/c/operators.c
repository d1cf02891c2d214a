// Lists the operators, and registers with ONNX Runtime the one that runs a plan of them.
#include "crowding.h"
#include "plan.h"

#define EXPORTED __attribute__((visibility("default")))
#define OPERATOR_SET "pipeline.cpu.v2"  // library.py has it too, and says when to change it.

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
    {.name = "PickAdapters", pick_adapters, "?ll"},
    // The rest mean what ONNX's operators of these names do. own/plans.py says which nodes they stand in for.
    {.name = "Add", add, "?ff"},
    {.name = "Sub", subtract, "?ff"},
    {.name = "Mul", multiply_elements, "?ff"},
    {.name = "Div", divide, "?ff"},
    {.name = "Sigmoid", sigmoid, "?f"},
    {.name = "Softmax", softmax, "?f"},
    {.name = "TopK", top_k, "?fl"},
    {.name = "CumSum", running_sum, "?fl"},
    {.name = "Shape", shape_of, "?f"},
    {.name = "Reshape", reshape, "?fl"},
    {.name = "Split", split, "?fl"},
    {.name = "Gather", gather_along, "?fl"},
};

Api api;
static _Thread_local int64_t threads = 1;

const Operator *operator_named(const char *name) {
    for (size_t index = 0; index < sizeof operators / sizeof *operators; index++)
        if (!strcmp(operators[index].name, name)) return &operators[index];
    return NULL;
}

static Status create(const CustomOperator *op, Api same_api, const void *node, void **plan) {
    Status status = read_plan(node, threads, (Plan **)plan);
    if (status) free_plan(*plan), *plan = NULL;
    return status;
}

// A plan has any number of inputs and outputs, of any types.
static const char *name(const CustomOperator *op) { return "Plan"; }
static const char *on_the_cpu(const CustomOperator *op) { return NULL; }
static size_t one_port(const CustomOperator *op) { return 1; }
static ElementType any_type(const CustomOperator *op, size_t index) { return ANY_TYPE; }
static int variadic(const CustomOperator *op, size_t index) { return VARIADIC; }
static int as_usual(const CustomOperator *op, size_t index) { return 0; }
static int at_least_one(const CustomOperator *op) { return 1; }
static int no(const CustomOperator *op) { return false; }

static const CustomOperator plan_operator = {
    .version = CUSTOM_OPERATOR_VERSION,
    .name = name,
    .provider = on_the_cpu,
    .input_type = any_type,
    .input_count = one_port,
    .output_type = any_type,
    .output_count = one_port,
    .destroy = free_plan,
    .input_characteristic = variadic,
    .output_characteristic = variadic,
    .input_memory_type = as_usual,
    .fewest_inputs = at_least_one,
    .are_inputs_alike = no,
    .fewest_outputs = at_least_one,
    .are_outputs_alike = no,
    .create = create,
    .compute = run_plan,
};

// Sets the number of threads for the sessions that the calling thread opens from now on.
EXPORTED void use_threads(int count) {
    threads = count;
    forget_crowding();
}

// ONNX Runtime calls this for each session, under Python's global lock.
EXPORTED Status RegisterCustomOps(void *session_options, const ApiBase *base) {
    static void *domain;
    Status status = NULL;
    if (!domain) {
        api = base->get_api(API_VERSION);
        status = create_domain(OPERATOR_SET, &domain);
        if (!status) status = add_to_domain(domain, &plan_operator);
    }
    return status ? status : add_domain(session_options, domain);
}

// This is the only function that may be called before it has answered, so it uses no newer instruction
// itself.
EXPORTED ON_ANY_PROCESSOR int is_supported(void) { return PROCESSOR_HAS_INSTRUCTIONS; }
