// Checks the tensors of a matrix before any loop trusts their sizes.
#include "product.h"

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
