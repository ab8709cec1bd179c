// The quantizing kernel against a search among each format's values, in every instruction set.

#include "cpu/quantize.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "core/conversions.h"
#include "cpu/dispatch.h"
#include "shardinit/shape.h"

namespace shardinit::cpu {
namespace {

using Bytes = std::vector<std::byte>;

/// Those of a float format's codes below `count`, which are in ascending order.
std::vector<float> magnitudes(int mantissa_bits, int least_exponent, int count) {
  std::vector<float> values;
  for (int code = 0; code < count; ++code) {
    const int exponent = code >> mantissa_bits;
    const int steps = code % (1 << mantissa_bits) + (exponent > 0 ? 1 << mantissa_bits : 0);
    values.push_back(std::ldexp(static_cast<float>(steps),
                                std::max(exponent - 1, 0) + least_exponent - mantissa_bits));
  }
  return values;
}

std::vector<float> magnitudes_of(ElementFormat element) {
  if (element == ElementFormat::kInt4) return {0, 1, 2, 3, 4, 5, 6, 7};
  return element == ElementFormat::kE4m3 ? magnitudes(3, -6, 127) : magnitudes(1, 0, 8);
}

int nearest_code(float x, ElementFormat element, const std::vector<float>& values) {
  const double size = std::min(std::fabs(x), values.back());
  auto code = static_cast<std::size_t>(std::ranges::lower_bound(values, size) - values.begin());
  if (code > 0) {
    const double middle = (double{values[code - 1]} + values[code]) / 2;
    if (size < middle || (size == middle && code % 2 == 1)) --code;
  }
  const auto number = static_cast<int>(code);
  if (element == ElementFormat::kInt4) return 8 + (x < 0 ? -number : number);
  return number + (std::signbit(x) ? (element == ElementFormat::kE4m3 ? 128 : 8) : 0);
}

struct Scale {
  float value;
  std::uint32_t code;
  std::size_t bytes;
};

/// The least normal value of the format that is not below `needed`, or else its largest.
Scale scale_for(float needed, ScaleFormat format) {
  static const std::vector<float> bfloat16 = magnitudes(7, -126, 0x7f80);
  static const std::vector<float> float16 = magnitudes(10, -14, 0x7c00);
  static const std::vector<float> e4m3 = magnitudes(3, -6, 127);
  static const std::vector<float> e8m0 = magnitudes(0, -126, 255);
  const auto among = [needed](const std::vector<float>& values, int first, std::size_t bytes) {
    const auto found = std::lower_bound(values.begin() + first, values.end() - 1, needed);
    return Scale{*found, static_cast<std::uint32_t>(found - values.begin()), bytes};
  };
  if (format == ScaleFormat::kBfloat16) return among(bfloat16, 1 << 7, 2);
  if (format == ScaleFormat::kFloat16) return among(float16, 1 << 10, 2);
  if (format == ScaleFormat::kE4m3) return among(e4m3, 1 << 3, 1);
  if (format == ScaleFormat::kE8m0) return among(e8m0, 1, 1);
  const float value = std::max(needed, std::numeric_limits<float>::min());
  return {value, detail::as_bits(value), 4};
}

struct Result {
  Bytes codes;
  Bytes scales;
  bool operator==(const Result&) const = default;
};

Result reference(const std::vector<float>& values, std::int64_t rows, const Quantization& how) {
  const std::int64_t columns = std::ssize(values) / rows;
  const std::int64_t down = (rows + how.block_rows - 1) / how.block_rows;
  const std::int64_t across = (columns + how.block_columns - 1) / how.block_columns;
  const auto place = [&](std::int64_t row, std::int64_t column, const Shape& shape) {
    return static_cast<std::size_t>(how.transposes ? column * shape[0] + row
                                                   : row * shape[1] + column);
  };
  const auto block_of = [&](std::int64_t i) {
    return place(i / columns / how.block_rows, i % columns / how.block_columns, {down, across});
  };
  std::vector<float> greatest(static_cast<std::size_t>(down * across));
  for (std::int64_t i = 0; const float value : values) {
    float& of_block = greatest[block_of(i++)];
    of_block = std::max(of_block, std::fabs(value));
  }

  const std::vector<float> elements = magnitudes_of(how.element);
  std::vector<float> divisors(greatest.size(), how.tensor_scale);
  Result result;
  for (std::size_t block = 0; how.scale && block < greatest.size(); ++block) {
    const float needed = greatest[block] / (elements.back() * how.tensor_scale);
    const Scale scale = scale_for(greatest[block] == 0 ? 1 : needed, *how.scale);
    divisors[block] *= scale.value;
    for (std::size_t byte = 0; byte < scale.bytes; ++byte)
      result.scales.push_back(static_cast<std::byte>(scale.code >> (8 * byte)));
  }
  const std::size_t in_byte = how.element == ElementFormat::kE4m3 ? 1 : 2;
  result.codes.resize(values.size() / in_byte);
  for (std::int64_t i = 0; const float value : values) {
    const std::size_t at = place(i / columns, i % columns, {rows, columns});
    const int code = nearest_code(value / divisors[block_of(i++)], how.element, elements);
    result.codes[at / in_byte] |= static_cast<std::byte>(code << (4 * (at % in_byte)));
  }
  return result;
}

/// As float32, and as bfloat16 if that holds the values.
void expect_reference(const std::vector<float>& values, std::int64_t rows,
                      const Quantization& how) {
  const Result wanted = reference(values, rows, how);
  std::vector<std::uint16_t> narrow(values.size());
  std::ranges::transform(values, narrow.begin(), [](float x) { return detail::to_bfloat16(x); });
  std::vector<Matrix> matrices{{values.data(), DType::kFloat32, rows, std::ssize(values) / rows}};
  if (std::ranges::all_of(values,
                          [](float x) { return detail::round_to<DType::kBfloat16>(x) == x; }))
    matrices.push_back({narrow.data(), DType::kBfloat16, rows, matrices[0].columns});
  const float greatest = std::max(std::ranges::max(values), -std::ranges::min(values));
  for (const Matrix& matrix : matrices) {
    for (const InstructionSet set : supported_instruction_sets()) {
      const auto [code_bytes, scale_bytes] = quantized_sizes(matrix, how);
      Result found{Bytes(static_cast<std::size_t>(code_bytes)),
                   Bytes(static_cast<std::size_t>(scale_bytes))};
      ASSERT_TRUE(quantize(matrix, how, found.codes.data(), found.scales.data(), set));
      ASSERT_TRUE(found == wanted) << name_of(set) << " from " << name_of(matrix.dtype);
      ASSERT_EQ(greatest_magnitude(matrix, set), greatest);
    }
  }
}

constexpr ElementFormat kElements[] = {ElementFormat::kE4m3, ElementFormat::kE2m1,
                                       ElementFormat::kInt4};

TEST(Quantize, EveryBfloat16GoesToItsNearestElement) {
  std::vector<float> values;
  for (std::uint16_t bits = 0; bits < 0x7f80; ++bits)
    values.insert(values.end(), {detail::from_bfloat16(bits), -detail::from_bfloat16(bits)});
  for (const ElementFormat element : kElements) expect_reference(values, 1, {element, {}});
}

TEST(Quantize, AnyBlockAndFormatFollowsTheDefinition) {
  std::mt19937 random(1);
  const auto below = [&](int count) { return static_cast<int>(random() % unsigned(count)); };
  for (int round = 0; round < 400; ++round) {
    SCOPED_TRACE(round);
    Quantization how{kElements[below(3)], static_cast<ScaleFormat>(below(5))};
    how.transposes = how.element != ElementFormat::kE4m3 && below(3) == 0;
    const std::int64_t unit = how.transposes ? 8 : 1;
    how.block_rows = unit * (1 + below(2) * below(5));
    how.block_columns = std::int64_t{1 + 2 * below(3)} << below(7);
    how.tensor_scale = below(2) == 0 ? 1 : 0x1p-9F;
    const std::int64_t rows = unit * (1 + below(9));
    const bool has_whole_blocks = below(2) == 0;
    const std::int64_t columns =
        2 * (has_whole_blocks ? how.block_columns * (1 + below(3)) : 1 + below(400));
    const int exponent = below(4) == 0 ? below(260) - 150 : below(20) - 15;
    const bool is_narrow = below(2) == 0;
    std::vector<float> values(static_cast<std::size_t>(rows * columns));
    std::normal_distribution<float> normal;
    for (float& value : values) value = std::ldexp(normal(random), exponent);
    for (float& value : values)
      value = is_narrow ? detail::round_to<DType::kBfloat16>(value) : value;
    std::fill_n(values.begin(), below(2) * rows * columns / 2, -0.0F);
    expect_reference(values, rows, how);
  }
}

TEST(Quantize, ReportsWhatNoScaleCanFit) {
  using Limits = std::numeric_limits<float>;
  for (const float bad : {Limits::infinity(), -Limits::infinity(), Limits::quiet_NaN()}) {
    std::vector<float> values(200, 1);
    values[137] = bad;
    const Matrix matrix{values.data(), DType::kFloat32, 2, 100};
    const Quantization how{ElementFormat::kE4m3, ScaleFormat::kE8m0, 1, 100};
    Result result{Bytes(200), Bytes(2)};
    for (const InstructionSet set : supported_instruction_sets()) {
      EXPECT_FALSE(quantize(matrix, how, result.codes.data(), result.scales.data(), set));
      EXPECT_FALSE(std::isfinite(greatest_magnitude(matrix, set)));
    }
  }
}

}  // namespace
}  // namespace shardinit::cpu
