// The few parts of ONNX Runtime's C interface that the library uses. Its wheel has no header, but the
// interface is a table of functions that only ever grows, so each can be found by its index.
#pragma once

#include "call.h"

enum { API_VERSION = 24, CUSTOM_OPERATOR_VERSION = 16, STATUS_FAILED = 1, VARIADIC = 2, DEFAULT_MEMORY = 0 };
#define OUT_OF_MEMORY "Cannot allocate memory"  // host.py knows these words.

typedef struct OrtStatus *Status;  // NULL means success.
typedef void (*const *Api)(void);

typedef struct {
    Api (*get_api)(uint32_t version);
} ApiBase;

extern Api api;
#define API(index, result, ...) ((result (*)(__VA_ARGS__))api[index])
#define create_status API(0, Status, int code, const char *message)
#define create_domain API(26, Status, const char *name, void **domain)
#define add_to_domain API(27, Status, void *domain, const void *custom_operator)
#define add_domain API(28, Status, void *session_options, void *domain)
#define get_data API(51, Status, const void *value, void **data)
#define allocate API(75, Status, void *allocator, size_t bytes, void **memory)
#define deallocate API(76, Status, void *allocator, void *memory)
#define get_float_attribute API(85, Status, const void *info, const char *name, float *value)
#define get_integer_attribute API(86, Status, const void *info, const char *name, int64_t *value)
#define get_text_attribute API(87, Status, const void *info, const char *name, char *text, size_t *room)
#define get_input API(90, Status, const void *context, size_t index, const void **value)
#define get_output \
    API(91, Status, void *context, size_t index, const int64_t *shape, size_t rank, void **value)
#define release_status API(93, void, Status status)
#define release_allocator API(132, void, void *allocator)
#define get_integers_attribute \
    API(163, Status, const void *info, const char *name, int64_t *values, size_t *room)
#define count_inputs API(230, Status, const void *info, size_t *count)
#define count_outputs API(231, Status, const void *info, size_t *count)
#define get_constant API(249, Status, const void *info, size_t index, int *is_constant, const void **value)
#define get_allocator API(278, Status, const void *info, int memory_type, void **allocator)
#define get_type_and_shape \
    API(414, Status, const void *value, ElementType *type, const int64_t **shape, size_t *rank)

// The callbacks of a custom operator, in the order in which ONNX Runtime expects them.
typedef struct CustomOperator CustomOperator;
struct CustomOperator {
    uint32_t version;
    void *create_without_status;
    const char *(*name)(const CustomOperator *);
    const char *(*provider)(const CustomOperator *);
    ElementType (*input_type)(const CustomOperator *, size_t);
    size_t (*input_count)(const CustomOperator *);
    ElementType (*output_type)(const CustomOperator *, size_t);
    size_t (*output_count)(const CustomOperator *);
    void *compute_without_status;
    void (*destroy)(void *node);
    int (*input_characteristic)(const CustomOperator *, size_t);
    int (*output_characteristic)(const CustomOperator *, size_t);
    int (*input_memory_type)(const CustomOperator *, size_t);
    int (*fewest_inputs)(const CustomOperator *);
    int (*are_inputs_alike)(const CustomOperator *);
    int (*fewest_outputs)(const CustomOperator *);
    int (*are_outputs_alike)(const CustomOperator *);
    Status (*create)(const CustomOperator *, Api, const void *info, void **node);
    Status (*compute)(void *node, void *context);
    void *of_later_versions[7];
};
