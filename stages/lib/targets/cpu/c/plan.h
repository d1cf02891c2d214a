// A plan is consecutive operators, its steps, that ONNX Runtime sees as one node. Between two of its own
// nodes it takes microseconds, in which all other threads wait. own/plans.py says how a plan is stored.
#pragma once

#include "onnxruntime.h"

typedef struct {
    const char *name;
    Compute *compute;
    // A letter for each input: float, byte, long, or ? for any type. The first is always the weights of the
    // next product, and `compute` gets the rest.
    const char *inputs;
} Operator;

// Values are numbered: first the node's inputs, and then each step's results.
typedef struct {
    const Operator *operator;
    int32_t first_result, end_result, variable_count;
    struct {
        int32_t input, value;
    } variables[MOST_INPUTS];  // The inputs that are not constant.
    Attributes attributes;
    Tensor inputs[MOST_INPUTS];  // The constant ones are filled in.
} Step;

typedef struct {
    int32_t readers;  // How many inputs of steps it is.
    int32_t output;   // Which of the node's outputs it is, or NONE.
} Use;
enum { NONE = -1 };

typedef struct {
    int64_t threads, step_count, input_count, value_count;
    void *allocator;
    Step *steps;
    Use *uses;  // One for each value.
} Plan;

// Returns NULL if no operator has the name.
const Operator *operator_named(const char *name);

// Describes a value of ONNX Runtime's, and keeps its shape's address.
Status describe(const void *value, Tensor *tensor);

// Says whether a step's operator takes a tensor of this type as that input.
bool takes(const Step *step, int input, ElementType type);

// If this fails, the plan must still be freed.
Status read_plan(const void *node, int64_t threads, Plan **plan);
void free_plan(void *plan);

Status run_plan(void *plan, void *context);
