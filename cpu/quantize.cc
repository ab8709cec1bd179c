// Checks a request to quantize, and runs its bands in the chosen instruction set.

#include "cpu/quantize.h"

#include <algorithm>
#include <cmath>

#include "core/divide_up.h"
#include "core/float_mode.h"
#include "core/refuse.h"
#include "cpu/quantize_band.h"

namespace shardinit::cpu {
namespace {

using detail::divide_up;
using detail::refuse;

template <class Input, ElementFormat kElement>
std::uint32_t quantize_bands(const band::Job& job, InstructionSet set) {
  const std::int64_t bands = divide_up(job.matrix.rows, job.how.block_rows);
  band::Quantizer<Input, kElement> quantizer(job);
  const auto all = [&]() __attribute__((always_inline)) {
    std::uint32_t greatest = 0;
    for (std::int64_t number = 0; number < bands; ++number)
      greatest = std::max(greatest, quantizer.run(number));
    return greatest;
  };
  return with_instructions(set, all);
}

template <class Input>
std::uint32_t quantize_from(const band::Job& job, InstructionSet set) {
  switch (job.how.element) {
    case ElementFormat::kE4m3:
      return quantize_bands<Input, ElementFormat::kE4m3>(job, set);
    case ElementFormat::kE2m1:
      return quantize_bands<Input, ElementFormat::kE2m1>(job, set);
    case ElementFormat::kInt4:
      return quantize_bands<Input, ElementFormat::kInt4>(job, set);
  }
  return 0;
}

template <class Input>
std::uint32_t greatest_from(const Matrix& matrix, InstructionSet set) {
  const auto* const values = static_cast<const Input*>(matrix.data);
  const auto all = [&]() __attribute__((always_inline)) {
    return band::widened(band::greatest_of(values, matrix.rows * matrix.columns));
  };
  return with_instructions(set, all);
}

void check(const Matrix& matrix) {
  if (matrix.dtype != DType::kFloat32 && matrix.dtype != DType::kBfloat16)
    refuse("only float32 and bfloat16 can be quantized, not ", name_of(matrix.dtype));
}

}  // namespace

QuantizedSizes quantized_sizes(const Matrix& matrix, const Quantization& how) {
  check(matrix);
  if (how.block_rows < 1 || how.block_columns < 1)
    refuse("a block must have elements, not ", Shape{how.block_rows, how.block_columns});
  if (!std::isnormal(how.tensor_scale) || how.tensor_scale < 0)
    refuse("a tensor's scale must be positive and normal, not ", how.tensor_scale);
  const int bits = band::bits_of(how.element);
  const bool fills_words =
      matrix.rows % band::kCodesInWord == 0 && how.block_rows % band::kCodesInWord == 0;
  if (how.transposes && (bits != 4 || !fills_words))
    refuse("transposing takes four-bit elements, and multiples of 8 rows in matrix and block");
  if (!how.transposes && matrix.columns * bits % 8 != 0)
    refuse("four-bit elements need an even number of columns, not ", matrix.columns);
  const std::int64_t blocks =
      divide_up(matrix.rows, how.block_rows) * divide_up(matrix.columns, how.block_columns);
  return {matrix.rows * matrix.columns * bits / 8,
          how.scale ? blocks * band::info_of(*how.scale).bytes : 0};
}

bool quantize(const Matrix& matrix, const Quantization& how, std::byte* codes, std::byte* scales,
              InstructionSet set) {
  if (quantized_sizes(matrix, how).code_bytes == 0) return true;
  const detail::StandardFloatMode mode;
  band::Job job{matrix, how, codes, scales};
  job.how.block_rows = std::min(how.block_rows, matrix.rows);
  job.how.block_columns = std::min(how.block_columns, matrix.columns);
  const std::uint32_t greatest = matrix.dtype == DType::kFloat32
                                     ? quantize_from<std::uint32_t>(job, set)
                                     : quantize_from<std::uint16_t>(job, set);
  return std::isfinite(detail::as_float(greatest));
}

float greatest_magnitude(const Matrix& matrix, InstructionSet set) {
  check(matrix);
  return detail::as_float(matrix.dtype == DType::kFloat32
                              ? greatest_from<std::uint32_t>(matrix, set)
                              : greatest_from<std::uint16_t>(matrix, set));
}

}  // namespace shardinit::cpu
