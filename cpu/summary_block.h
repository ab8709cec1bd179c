#pragma once

// Summarizes elements a block at a time. A block stays in the first cache through several loops
// without branches, which the compiler vectorizes for the instruction set of their caller.

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numeric>
#include <type_traits>
#include <utility>

#include "core/checksum.h"
#include "core/conversions.h"
#include "core/dtypes.h"
#include "cpu/with_instructions.h"
#include "shardinit/summary.h"

namespace shardinit::cpu::summary {

/// A format has `Bits` for a stored element, and `decode`, which gives a float or a double.
template <class Number, class Unsigned>
struct Native {
  using Bits = Unsigned;
  using Real = std::conditional_t<std::is_same_v<Number, float> || sizeof(Bits) < 4, float, double>;
  static SHARDINIT_IN_CALLERS_SET Real decode(Bits bits) {
    return static_cast<Real>(std::bit_cast<Number>(bits));
  }
};

/// Unlike the conversions that fills use, this may meet a NaN.
template <DType kDType>
struct NarrowFloat {
  using Bits = detail::Stored<kDType>;
  using Real = float;
  static SHARDINIT_IN_CALLERS_SET float decode(Bits bits) {
    constexpr detail::FloatFormat kFormat = detail::info_of(kDType).format;
    constexpr int kWidth = 8 * sizeof(Bits);
    const std::uint32_t on_top = std::uint32_t{bits} << (32 - kWidth);
    if constexpr (kDType == DType::kBfloat16) return detail::as_float(on_top);
    // The least normal value lands on float32's, and a multiplication moves it back.
    const std::uint32_t shifted = (on_top & 0x7fffffffU) >> (kFormat.mantissa_bits + 9 - kWidth);
    // Subnormal operands are slow, so those values are lifted by one binade and lowered again.
    const std::uint32_t is_subnormal = shifted < 0x800000U ? ~0U : 0U;
    const float magnitude =
        detail::as_float(shifted | (is_subnormal & 0x800000U)) * (kFormat.least_normal / FLT_MIN) -
        detail::as_float(is_subnormal & detail::as_bits(kFormat.least_normal));
    const std::uint32_t beyond = magnitude > kFormat.largest ? 0x7f800000U : 0U;
    return detail::as_float(detail::as_bits(magnitude) | beyond | (on_top & 0x80000000U));
  }
};

template <class Format>
class Accumulator {
  using Bits = typename Format::Bits;
  using Real = typename Format::Real;
  using Rank = std::conditional_t<sizeof(Real) == 4, std::int32_t, std::int64_t>;
  static constexpr Rank kMagnitude = std::numeric_limits<Rank>::max();

 public:
  /// Takes `count` elements that are evenly spaced, in memory and in the global tensor.
  SHARDINIT_IN_CALLERS_SET void add(const std::byte* data, std::int64_t byte_stride,
                                    std::uint64_t index, std::uint64_t index_stride,
                                    std::int64_t count) {
    const std::uint64_t salt_step = kWords * index_stride * detail::kIndexStep;
    for (std::int64_t done = 0; done < count;) {
      const std::int64_t taken = std::min(count - done, kBlock - size_);
      const std::byte* const from = data + done * byte_stride;
      Bits* const bits = bits_ + size_;
      if (byte_stride == sizeof(Bits)) {
        std::memcpy(bits, from, static_cast<std::size_t>(taken) * sizeof(Bits));
      } else {
        for (std::int64_t i = 0; i < taken; ++i)
          std::memcpy(bits + i, from + i * byte_stride, sizeof(Bits));
      }
      std::uint64_t salt =
          detail::salt_of(kWords * index) + static_cast<std::uint64_t>(done) * salt_step;
      std::uint64_t checksum = 0;
      for (std::int64_t i = 0; i < taken; ++i, salt += salt_step) {
        checksum += detail::element_hash(salt, static_cast<std::uint32_t>(bits[i]));
        if constexpr (kWords == 2)
          checksum += detail::element_hash(salt + detail::kIndexStep, bits[i] >> 32);
      }
      total_.checksum += checksum;
      done += taken;
      size_ += taken;
      if (size_ == kBlock) flush();
    }
  }

  SHARDINIT_IN_CALLERS_SET const ShardSummary& finish() {
    if (size_ > 0) flush();
    return total_;
  }

 private:
  static constexpr std::int64_t kBlock = 2048;
  /// A wide element is hashed in halves: some differences in 64 bits pass the hash's first round.
  static constexpr std::uint64_t kWords = sizeof(Bits) == 8 ? 2 : 1;

  /// Floats as integers in the same order, with the NaNs at both ends, and back. Compilers do not
  /// vectorize the minimum of floats.
  static SHARDINIT_IN_CALLERS_SET Rank flipped(Rank bits) {
    return bits ^ ((bits >> (8 * sizeof(Rank) - 1)) & kMagnitude);
  }

  SHARDINIT_IN_CALLERS_SET void flush() {
    ShardSummary block;
    block.count = std::exchange(size_, 0);
    for (std::int64_t i = 0; i < block.count; ++i) values_[i] = Format::decode(bits_[i]);
    std::int64_t finite = block.count;
    find_range(block, finite);
    if (!std::isfinite(block.min) || !std::isfinite(block.max)) {
      const auto is_nonfinite = [](Real value) { return !std::isfinite(value); };
      finite = std::remove_if(values_, values_ + finite, is_nonfinite) - values_;
      block.nonfinite = block.count - finite;
      block.min = block.max = ShardSummary().min;
      if (finite > 0) find_range(block, finite);
    }
    if (finite > 0) {
      find_moments(block, finite);
      count_bins(block, finite);
    }
    total_ += block;
  }

  SHARDINIT_IN_CALLERS_SET void find_range(ShardSummary& block, std::int64_t count) const {
    Rank least = std::numeric_limits<Rank>::max();
    Rank greatest = std::numeric_limits<Rank>::min();
    Rank zeros = 0;
    for (std::int64_t i = 0; i < count; ++i) {
      const auto bits = std::bit_cast<Rank>(values_[i]);
      least = std::min(least, flipped(bits));
      greatest = std::max(greatest, flipped(bits));
      zeros += (bits & kMagnitude) == 0;
    }
    block.min = std::bit_cast<Real>(flipped(least));
    block.max = std::bit_cast<Real>(flipped(greatest));
    block.zeros = zeros;
  }

  /// The sums are taken round the first value, so a mean far above the spread costs no digits.
  SHARDINIT_IN_CALLERS_SET void find_moments(ShardSummary& block, std::int64_t count) {
    constexpr std::int64_t kLanes = 16;
    const double origin = values_[0];
    std::fill_n(values_ + count, kLanes, values_[0]);
    double sums[kLanes] = {};
    double squares[kLanes] = {};
    for (std::int64_t i = 0; i < count; i += kLanes) {
#pragma omp simd
      for (std::int64_t lane = 0; lane < kLanes; ++lane) {
        const double offset = values_[i + lane] - origin;
        sums[lane] += offset;
        squares[lane] += offset * offset;
      }
    }
    const double shift = std::reduce(sums, sums + kLanes) / static_cast<double>(count);
    const double square = std::reduce(squares, squares + kLanes) / static_cast<double>(count);
    block.mean = origin + shift;
    block.variance = std::isinf(square) ? square : std::max(0.0, square - shift * shift);
  }

  SHARDINIT_IN_CALLERS_SET void count_bins(ShardSummary& block, std::int64_t count) {
    constexpr int kHalf = Histogram::kBins / 2;
    Histogram& histogram = block.histogram;
    histogram.exponent = total_.histogram.exponent;
    if (const double reach = std::max(-block.min, block.max); reach > 0)
      histogram.exponent = std::max(histogram.exponent, std::ilogb(reach) + 1);
    const Real scale = std::ldexp(Real{kHalf}, -histogram.exponent);
    // Neighbours go to different tables, so that none waits for the count before it.
    constexpr std::int32_t kTables = 4;
    for (std::int32_t i = 0; i < count; ++i) {
      const std::int32_t bin = kHalf + static_cast<std::int32_t>(values_[i] * scale);
      slots_[i] = bin - (values_[i] < 0) + (i & (kTables - 1)) * Histogram::kBins;
    }
    std::int32_t counts[kTables * Histogram::kBins] = {};
#pragma GCC unroll 8
    for (std::int64_t i = 0; i < count; ++i) ++counts[slots_[i]];
    for (std::size_t table = 0; table < kTables; ++table) {
      for (std::size_t bin = 0; bin < Histogram::kBins; ++bin)
        histogram.counts[bin] += counts[table * Histogram::kBins + bin];
    }
  }

  alignas(64) Bits bits_[kBlock];
  alignas(64) Real values_[kBlock + 16];
  alignas(64) std::int32_t slots_[kBlock];
  std::int64_t size_ = 0;
  ShardSummary total_;
};

}  // namespace shardinit::cpu::summary
