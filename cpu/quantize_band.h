#pragma once

// The one definition of quantizing, for a band: the rows that share a row of blocks.
//
// Each step is a loop without branches over a row, which the compiler vectorizes for the
// instruction set of the function that it is inlined into. All operations are exact or exactly
// rounded, so every set gives the same bits. Magnitudes are compared as integers: their bits are in
// the order of their values, with infinity and then NaN last.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <vector>

#include "core/conversions.h"
#include "core/divide_up.h"
#include "core/dtypes.h"
#include "cpu/quantize.h"
#include "cpu/with_instructions.h"

namespace shardinit::cpu::band {

using detail::as_bits;
using detail::as_float;
using detail::FloatFormat;

inline constexpr std::uint32_t kSignMask = 0x80000000U;
inline constexpr std::uint32_t kExponentMask = 0x7f800000U;
inline constexpr int kFloat32MantissaBits = detail::kFloat32Format.mantissa_bits;
inline constexpr std::int64_t kCodesInWord = 8;

constexpr int bits_of(ElementFormat element) { return element == ElementFormat::kE4m3 ? 8 : 4; }

constexpr FloatFormat values_of(ElementFormat element) {
  switch (element) {
    case ElementFormat::kE4m3:
      return detail::info_of(DType::kFloat8E4m3fn).format;
    case ElementFormat::kE2m1:
      return {1, 1, 6};
    case ElementFormat::kInt4:
      return {.largest = 7};
  }
  return {};
}

struct ScaleInfo {
  FloatFormat values;
  std::int64_t bytes = 0;
};

constexpr ScaleInfo info_of(ScaleFormat scale) {
  const auto of = [](DType dtype) {
    return ScaleInfo{detail::info_of(dtype).format, static_cast<std::int64_t>(size_of(dtype))};
  };
  switch (scale) {
    case ScaleFormat::kFloat32:
      return of(DType::kFloat32);
    case ScaleFormat::kBfloat16:
      return of(DType::kBfloat16);
    case ScaleFormat::kFloat16:
      return of(DType::kFloat16);
    case ScaleFormat::kE4m3:
      return of(DType::kFloat8E4m3fn);
    case ScaleFormat::kE8m0:
      return {{0, 0x1p-126F, 0x1p127F}, 1};
  }
  return {};
}

SHARDINIT_IN_CALLERS_SET std::uint32_t widened(std::uint32_t float32) { return float32; }
SHARDINIT_IN_CALLERS_SET std::uint32_t widened(std::uint16_t bfloat16) {
  return std::uint32_t{bfloat16} << 16;
}

// By value: the references of std::min and std::max keep an OpenMP loop's variables in memory.
template <class Bits>
SHARDINIT_IN_CALLERS_SET Bits lesser(Bits a, Bits b) {
  return a < b ? a : b;
}
template <class Bits>
SHARDINIT_IN_CALLERS_SET Bits greater(Bits a, Bits b) {
  return a > b ? a : b;
}

template <class Bits>
SHARDINIT_IN_CALLERS_SET Bits magnitude_of(Bits bits) {
  return static_cast<Bits>(bits & (std::numeric_limits<Bits>::max() >> 1));
}

template <class Bits>
SHARDINIT_IN_CALLERS_SET Bits greatest_of(const Bits* values, std::int64_t count) {
  Bits greatest = 0;
  for (std::int64_t i = 0; i < count; ++i) greatest = greater(greatest, magnitude_of(values[i]));
  return greatest;
}

/// The code of the element nearest to `x`, with ties to even, in a word's highest bits. The other
/// bits mean nothing. From there a compiler narrows the code once, and not each of its terms.
template <ElementFormat kElement>
SHARDINIT_IN_CALLERS_SET std::uint32_t high_code_of(float x) {
  constexpr FloatFormat kValues = values_of(kElement);
  constexpr int kShift = 32 - bits_of(kElement);
  const std::uint32_t sign = as_bits(x) & kSignMask;
  const std::uint32_t magnitude = lesser(magnitude_of(as_bits(x)), as_bits(kValues.largest));
  // The last bit of each sum below weighs one step of the format, so the adder rounds.
  if constexpr (kElement == ElementFormat::kInt4) {
    return as_bits(as_float(magnitude | sign) + (0x1p23F + 8)) << kShift;
  } else {
    // As in `to_float8`, but without a multiply-add, which the scalar set would have to call. The
    // code is the sum's low bits plus its exponent, and `bias` makes that 0 for a zero.
    constexpr int kDroppedBits = kFloat32MantissaBits - kValues.mantissa_bits;
    constexpr std::uint32_t kRaise = std::uint32_t{kDroppedBits} << kFloat32MantissaBits;
    const std::uint32_t least_binade = as_bits(kValues.least_normal);
    const std::uint32_t bias = -((least_binade + kRaise) >> kDroppedBits) & 0xffU;
    const std::uint32_t binade = greater(magnitude & kExponentMask, least_binade);
    const std::uint32_t sum = as_bits(as_float(magnitude) + as_float(binade + kRaise + bias));
    return ((sum << kShift) + (sum << (kShift - kDroppedBits))) | sign;
  }
}

/// Zeros from the start of a cache line, since a vector that straddles two takes twice as long.
template <class Element>
class Scratch {
 public:
  explicit Scratch(std::int64_t count) : memory_(static_cast<std::size_t>(count + kCacheLine)) {}

  SHARDINIT_IN_CALLERS_SET Element* data() {
    const auto address = reinterpret_cast<std::uintptr_t>(memory_.data());
    return memory_.data() + -address % kCacheLine / sizeof(Element);
  }

 private:
  std::vector<Element> memory_;
};

/// One call of `quantize`. Its blocks are no larger than its matrix.
struct Job {
  Matrix matrix;
  Quantization how;
  std::byte* codes = nullptr;
  std::byte* scales = nullptr;
};

/// Quantizes bands of a job. `Input` holds the bits of the matrix's elements.
template <class Input, ElementFormat kElement>
class Quantizer {
 public:
  explicit Quantizer(const Job& job)
      : job_(job),
        width_(job.matrix.columns),
        blocks_(detail::divide_up(width_, job.how.block_columns)),
        of_columns_(blocks_ * job.how.block_columns),
        halved_(width_),
        words_(width_ * kWordsInStore),
        divisors_(blocks_ * job.how.block_columns + kBroadcast),
        unpacked_(width_) {
    if (!job.how.scale) std::fill_n(divisors_.data(), width_, job.how.tensor_scale);
  }

  /// Returns the bits of the greatest magnitude that a scale had to fit.
  SHARDINIT_IN_CALLERS_SET std::uint32_t run(std::int64_t band) {
    const std::int64_t first = band * job_.how.block_rows;
    const std::int64_t end = std::min(first + job_.how.block_rows, job_.matrix.rows);
    std::uint32_t greatest = 0;
    if (job_.how.scale) {
      const ScaleInfo format = info_of(*job_.how.scale);
      const Input* const maxima = find_maxima(first, end);
      greatest = widened(greatest_of(maxima, blocks_));
      choose_scales(maxima, format.values);
      spread_scales();
      if (format.bytes == 1) store_scales<std::uint8_t>(band, format.values);
      if (format.bytes == 2) store_scales<std::uint16_t>(band, format.values);
      if (format.bytes == 4) store_scales<std::uint32_t>(band, format.values);
    }
    if (job_.how.transposes) {
      std::int64_t row = first;
      for (; row + kRowsInStore <= end; row += kRowsInStore)
        encode_down_columns<kWordsInStore>(row);
      for (; row < end; row += kCodesInWord) encode_down_columns<1>(row);
    } else {
      for (std::int64_t row = first; row < end; ++row) encode_row(row);
    }
    return greatest;
  }

 private:
  /// So many copies of a scale are written at a time.
  static constexpr std::int64_t kBroadcast = 16;
  /// So many elements are encoded between two bursts of prefetches.
  static constexpr std::int64_t kStretch = 512;
  /// From this width on, a block is worth a loop of its own.
  static constexpr std::int64_t kWideBlock = 256;
  /// Each transposed store goes to another cache line, so it should carry several words.
  static constexpr std::int64_t kWordsInStore = 4;
  static constexpr std::int64_t kRowsInStore = kWordsInStore * kCodesInWord;

  [[nodiscard]] SHARDINIT_IN_CALLERS_SET const Input* row_at(std::int64_t row) const {
    return static_cast<const Input*>(job_.matrix.data) + row * width_;
  }

  /// Asks for these columns of the row that is a band further on, so that finding its maxima need
  /// not wait for memory.
  SHARDINIT_IN_CALLERS_SET void prefetch_next_band(std::int64_t row, std::int64_t start,
                                                   std::int64_t end) const {
    constexpr std::int64_t kInLine = kCacheLine / std::int64_t{sizeof(Input)};
    const Input* const next = row_at(std::min(row + job_.how.block_rows, job_.matrix.rows - 1));
    for (std::int64_t i = start; i < end; i += kInLine) __builtin_prefetch(next + i, 0, 2);
  }

  /// Each block's greatest magnitude: that of each column, then of each two neighbours for as long
  /// as they are in one block, then of what is left of a block.
  SHARDINIT_IN_CALLERS_SET const Input* find_maxima(std::int64_t first, std::int64_t end) {
    std::int64_t in_block = job_.how.block_columns;
    const bool needs_only_row = end == first + 1 && in_block > 1 && blocks_ * in_block == width_;
    const Input* maxima = needs_only_row ? row_at(first) : find_columns_maxima(first, end);
    Input* fewer = halved_.data();
    for (Input* other = of_columns_.data(); in_block < kWideBlock && in_block % 2 == 0;) {
      in_block /= 2;
      const std::int64_t pairs = blocks_ * in_block;
#pragma omp simd
      for (std::int64_t i = 0; i < pairs; ++i)
        fewer[i] = greater(magnitude_of(maxima[2 * i]), magnitude_of(maxima[2 * i + 1]));
      maxima = fewer;
      std::swap(fewer, other);
    }
    if (in_block == 1) return maxima;
    for (std::int64_t block = 0; block < blocks_; ++block)
      fewer[block] = greatest_of(maxima + block * in_block, in_block);
    return fewer;
  }

  /// With zeros for the rest of the last block.
  SHARDINIT_IN_CALLERS_SET const Input* find_columns_maxima(std::int64_t first, std::int64_t end) {
    const std::int64_t width = width_;
    Input* const maxima = of_columns_.data();
    const Input* values = row_at(first);
#pragma omp simd
    for (std::int64_t i = 0; i < width; ++i) maxima[i] = magnitude_of(values[i]);
    for (std::int64_t row = first + 1; row < end; ++row) {
      values += width;
#pragma omp simd
      for (std::int64_t i = 0; i < width; ++i)
        maxima[i] = greater(maxima[i], magnitude_of(values[i]));
    }
    std::fill(maxima + width, maxima + blocks_ * job_.how.block_columns, Input{0});
    return maxima;
  }

  /// Leaves each block's scale in `words_`, as a float32. It is rounded up, so nothing is clipped.
  SHARDINIT_IN_CALLERS_SET void choose_scales(const Input* maxima, FloatFormat format) {
    const float reach = values_of(kElement).largest * job_.how.tensor_scale;
    const std::uint32_t dropped = (1U << (kFloat32MantissaBits - format.mantissa_bits)) - 1;
    const std::uint32_t least = as_bits(format.least_normal);
    const std::uint32_t largest = as_bits(format.largest);
    std::uint32_t* const scales = words_.data();
    const std::int64_t blocks = blocks_;
#pragma omp simd
    for (std::int64_t i = 0; i < blocks; ++i) {
      const std::uint32_t needed = as_bits(as_float(widened(maxima[i])) / reach);
      const std::uint32_t of_zeros = maxima[i] == 0 ? as_bits(1.0F) : least;
      scales[i] = (lesser(greater(needed, of_zeros), largest) + dropped) & ~dropped;
    }
  }

  /// Gives each column its divisor.
  SHARDINIT_IN_CALLERS_SET void spread_scales() {
    const std::uint32_t* const scales = words_.data();
    float* const divisors = divisors_.data();
    const float tensor_scale = job_.how.tensor_scale;
    const std::int64_t blocks = blocks_;
    const std::int64_t columns = job_.how.block_columns;
    if (columns == 1) {
#pragma omp simd
      for (std::int64_t i = 0; i < blocks; ++i) divisors[i] = as_float(scales[i]) * tensor_scale;
      return;
    }
    if (columns >= kWideBlock) {
      for (std::int64_t block = 0; block < blocks; ++block)
        std::fill_n(divisors + block * columns, columns, as_float(scales[block]) * tensor_scale);
      return;
    }
    // Whole vectors from a block's end to its start, so the next block overwrites any surplus.
    const std::int64_t last = (columns - 1) / kBroadcast * kBroadcast;
    for (std::int64_t start = 0; start < columns; start += kBroadcast) {
      for (std::int64_t block = 0; block < blocks; ++block) {
        const float divisor = as_float(scales[block]) * tensor_scale;
        float* const next = divisors + block * columns + last - start;
#pragma omp simd
        for (std::int64_t i = 0; i < kBroadcast; ++i) next[i] = divisor;
      }
    }
  }

  /// A scale is positive and normal, so its code is its float32's bits with another bias.
  template <class Code>
  SHARDINIT_IN_CALLERS_SET void store_scales(std::int64_t band, FloatFormat format) {
    const std::uint32_t bias = as_bits(format.least_normal) - (1U << kFloat32MantissaBits);
    const int dropped_bits = kFloat32MantissaBits - format.mantissa_bits;
    const std::int64_t bands = detail::divide_up(job_.matrix.rows, job_.how.block_rows);
    const std::int64_t step = job_.how.transposes ? bands : 1;
    Code* const codes =
        reinterpret_cast<Code*>(job_.scales) + (job_.how.transposes ? band : band * blocks_);
    const std::uint32_t* const scales = words_.data();
    const std::int64_t blocks = blocks_;
    for (std::int64_t i = 0; i < blocks; ++i)
      codes[i * step] = static_cast<Code>((scales[i] - bias) >> dropped_bits);
  }

  SHARDINIT_IN_CALLERS_SET void encode_row(std::int64_t row) {
    constexpr bool kPacks = bits_of(kElement) == 4;
    const std::int64_t width = width_;
    const Input* const values = row_at(row);
    const float* const divisors = divisors_.data();
    auto* const out =
        reinterpret_cast<std::uint8_t*>(job_.codes) + row * width * bits_of(kElement) / 8;
    std::uint8_t* const codes = kPacks ? unpacked_.data() : out;
    for (std::int64_t start = 0; start < width; start += kStretch) {
      const std::int64_t end = std::min(start + kStretch, width);
      prefetch_next_band(row, start, end);
#pragma omp simd
      for (std::int64_t i = start; i < end; ++i) {
        const float scaled = as_float(widened(values[i])) / divisors[i];
        codes[i] = static_cast<std::uint8_t>(high_code_of<kElement>(scaled) >> 24);
      }
    }
    if constexpr (kPacks) {
      const std::int64_t pairs = width / 2;
#pragma omp simd
      for (std::int64_t i = 0; i < pairs; ++i)
        out[i] = static_cast<std::uint8_t>(codes[2 * i] >> 4 | (codes[2 * i + 1] & 0xf0));
    }
  }

  /// Packs each eight rows into a word for each column, so that only whole words are transposed.
  template <std::int64_t kWords>
  SHARDINIT_IN_CALLERS_SET void encode_down_columns(std::int64_t first) {
    const std::int64_t width = width_;
    const float* const divisors = divisors_.data();
    std::uint32_t* const all_words = words_.data();
    for (std::int64_t row = 0; row < kWords * kCodesInWord; ++row) {
      const Input* const values = row_at(first + row);
      std::uint32_t* const words = all_words + row / kCodesInWord * width;
      for (std::int64_t start = 0; start < width; start += kStretch) {
        const std::int64_t end = std::min(start + kStretch, width);
        prefetch_next_band(first + row, start, end);
#pragma omp simd
        for (std::int64_t i = start; i < end; ++i) {
          const float scaled = as_float(widened(values[i])) / divisors[i];
          words[i] = words[i] >> 4 | (high_code_of<kElement>(scaled) & 0xf0000000U);
        }
      }
    }
    std::byte* const out = job_.codes + first / 2;
    const std::int64_t column_bytes = job_.matrix.rows / 2;
    for (std::int64_t i = 0; i < width; ++i) {
      std::array<std::uint32_t, kWords> column;
      for (std::size_t word = 0; word < column.size(); ++word)
        column[word] = all_words[static_cast<std::int64_t>(word) * width + i];
      std::memcpy(out + i * column_bytes, column.data(), sizeof column);
    }
  }

  Job job_;
  std::int64_t width_;
  std::int64_t blocks_;  ///< In a band.
  Scratch<Input> of_columns_;
  Scratch<Input> halved_;
  Scratch<std::uint32_t> words_;
  Scratch<float> divisors_;
  Scratch<std::uint8_t> unpacked_;
};

}  // namespace shardinit::cpu::band
