#pragma once

// Quantizes the matrices of a checkpoint, on the caller's thread. docs/values.md defines the bits,
// which are frozen.

#include <cstddef>
#include <cstdint>
#include <optional>

#include "cpu/kernels.h"
#include "shardinit/dtype.h"

namespace shardinit::cpu {

/// Four-bit codes go two to a byte, the first in the low bits. An int4's code is its value plus 8.
enum class ElementFormat { kE4m3, kE2m1, kInt4 };

enum class ScaleFormat { kFloat32, kBfloat16, kFloat16, kE4m3, kE8m0 };

/// An element stands for its value, times its block's scale, times the tensor's.
struct Quantization {
  ElementFormat element = ElementFormat::kE4m3;
  std::optional<ScaleFormat> scale;  ///< Empty if the blocks have no scales.
  std::int64_t block_rows = 1;       ///< The blocks at the matrix's edges may be smaller.
  std::int64_t block_columns = 1;
  float tensor_scale = 1;
  /// Whether codes and scales are written column by column. That takes four-bit elements, and
  /// multiples of eight rows in the matrix and in a block.
  bool transposes = false;
};

/// Contiguous and row-major, in float32 or bfloat16.
struct Matrix {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
};

struct QuantizedSizes {
  std::int64_t code_bytes = 0;
  std::int64_t scale_bytes = 0;
};

/// Throws if the matrix cannot be quantized so.
[[nodiscard]] QuantizedSizes quantized_sizes(const Matrix& matrix, const Quantization& how);

/// Fills buffers of those sizes. Returns false if a block's scale would have to fit a NaN or an
/// infinity, and the buffers then mean nothing.
[[nodiscard]] bool quantize(const Matrix& matrix, const Quantization& how, std::byte* codes,
                            std::byte* scales, InstructionSet set);

/// Not finite if any element is not.
[[nodiscard]] float greatest_magnitude(const Matrix& matrix, InstructionSet set);

}  // namespace shardinit::cpu
