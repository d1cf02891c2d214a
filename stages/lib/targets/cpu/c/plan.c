// Reads a plan from the attributes of its node.
#include "plan.h"

#include <stdio.h>
#include <stdlib.h>

#define TRY(attempt)               \
    do {                           \
        Status status = attempt;   \
        if (status) return status; \
    } while (0)

enum { LONGEST_NAME = 64 };

static Status expect(bool condition, const char *message) {
    return condition ? NULL : create_status(STATUS_FAILED, message);
}

static Status well_formed(bool condition) {
    return expect(condition, "A plan of operators is damaged. Build the program again.");
}

static const char *named(char name[LONGEST_NAME], int64_t step, const char *attribute) {
    snprintf(name, LONGEST_NAME, "%d.%s", (int)step, attribute);
    return name;
}

Status describe(const void *value, Tensor *tensor) {
    TRY(get_type_and_shape(value, &tensor->type, &tensor->shape, &tensor->rank));
    tensor->count = tensor->width = 1;
    for (size_t axis = 0; axis < tensor->rank; axis++) tensor->count *= tensor->width = tensor->shape[axis];
    return get_data(value, (void **)&tensor->data);
}

bool takes(const Step *step, int input, ElementType type) {
    char letter = step->operator->inputs[input];
    return letter == '?' || type == (letter == 'f' ? FLOAT32 : letter == 'b' ? UINT8 : INT64);
}

static Status read_input(const void *node, Plan *plan, Step *step, int input, int64_t number) {
    if (number == NONE) return NULL;
    TRY(well_formed(number >= 0 && number < step->first_result));
    const void *constant;
    int is_constant = false;
    if (number < plan->input_count) TRY(get_constant(node, number, &is_constant, &constant));
    if (is_constant) {
        TRY(describe(constant, &step->inputs[input]));
        return well_formed(takes(step, input, step->inputs[input].type));
    }
    step->variables[step->variable_count].input = input;
    step->variables[step->variable_count++].value = number;
    plan->uses[number].readers++;
    return NULL;
}

static Status read_step(const void *node, Plan *plan, int64_t index, int64_t first_result) {
    Step *step = &plan->steps[index];
    char name[LONGEST_NAME], operator[LONGEST_NAME];
    int64_t inputs[MOST_INPUTS], results;
    size_t length = sizeof operator, count = MOST_INPUTS;
    TRY(get_text_attribute(node, named(name, index, "operator"), operator, &length));
    TRY(get_integers_attribute(node, named(name, index, "inputs"), inputs, &count));
    TRY(get_integer_attribute(node, named(name, index, "results"), &results));
    step->operator = operator_named(operator);
    TRY(well_formed(step->operator && count <= strlen(step->operator->inputs)));
    TRY(well_formed(results > 0 && results <= plan->value_count - first_result));
    step->first_result = first_result, step->end_result = first_result + results;
    for (size_t input = 0; input < count; input++) TRY(read_input(node, plan, step, input, inputs[input]));
#define READ_INTEGER(field) \
    release_status(get_integer_attribute(node, named(name, index, #field), &step->attributes.field));
#define READ_FLOAT(field) \
    release_status(get_float_attribute(node, named(name, index, #field), &step->attributes.field));
    INTEGER_ATTRIBUTES(READ_INTEGER)
    FLOAT_ATTRIBUTES(READ_FLOAT)
    const Tensor *upcoming = &step->inputs[0];
    step->attributes.team =
        (Team){plan->threads, upcoming->data, upcoming->count * (upcoming->type == UINT8 ? 1 : 4)};
    return NULL;
}

static Status read_outputs(const void *node, Plan *plan) {
    size_t count;
    TRY(count_outputs(node, &count));
    for (int64_t value = 0; value < plan->value_count; value++) plan->uses[value].output = NONE;
    for (size_t output = 0; output < count; output++) {
        char name[LONGEST_NAME];
        int64_t value;
        TRY(get_integer_attribute(node, named(name, output, "output"), &value));
        TRY(well_formed(value >= plan->input_count && value < plan->value_count));
        plan->uses[value].output = output;
    }
    return NULL;
}

Status read_plan(const void *node, int64_t threads, Plan **result) {
    Plan *plan = *result = calloc(1, sizeof *plan);
    TRY(expect(plan, OUT_OF_MEMORY));
    size_t inputs;
    TRY(count_inputs(node, &inputs));
    plan->threads = threads, plan->input_count = inputs;
    TRY(get_integer_attribute(node, "steps", &plan->step_count));
    TRY(get_integer_attribute(node, "values", &plan->value_count));
    TRY(well_formed(plan->step_count > 0 && plan->value_count > plan->input_count &&
                    plan->value_count < INT32_MAX));
    plan->steps = calloc(plan->step_count, sizeof(Step)), plan->uses = calloc(plan->value_count, sizeof(Use));
    TRY(expect(plan->steps && plan->uses, OUT_OF_MEMORY));
    for (int64_t index = 0, first_result = inputs; index < plan->step_count;
         first_result = plan->steps[index++].end_result)
        TRY(read_step(node, plan, index, first_result));
    TRY(read_outputs(node, plan));
    return get_allocator(node, DEFAULT_MEMORY, &plan->allocator);
}

void free_plan(void *given) {
    Plan *plan = given;
    if (!plan) return;
    release_allocator(plan->allocator);
    free(plan->steps), free(plan->uses), free(plan);
}
