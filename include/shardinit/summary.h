#pragma once

// Statistics and a digest of a tensor, taken shard by shard. docs/values.md defines the digest.

#include <array>
#include <concepts>
#include <cstdint>
#include <limits>
#include <ranges>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "shardinit/dtype.h"
#include "shardinit/export.h"
#include "shardinit/shape.h"
#include "shardinit/shard.h"
#include "shardinit/view.h"

namespace shardinit {

/// Memory to read. It is like a View, but may also hold integers.
struct ConstView {
  const void* data = nullptr;
  std::string dtype;  ///< NumPy's name: that of a DType, "bool", or "int8" to "uint64".
  Shape shape;
  Shape byte_strides;  ///< May be negative. Empty means row-major.

  ConstView(const void* first, std::string name, Shape sizes, Shape strides = {})
      : data(first),
        dtype(std::move(name)),
        shape(std::move(sizes)),
        byte_strides(std::move(strides)) {}

  // NOLINTBEGIN(google-explicit-constructor): whatever was filled can be passed as it is.
  ConstView(const View& view)
      : ConstView(view.data, std::string(name_of(view.dtype)), view.shape, view.byte_strides) {}

  /// A one-dimensional view of a vector, array or span.
  template <std::ranges::contiguous_range Range, class T = std::ranges::range_value_t<Range>>
  requires Element<T> || std::integral<T> ConstView(const Range& range)
      : ConstView(std::ranges::data(range), name_of_type<T>(), {std::ranges::ssize(range)}) {}
  // NOLINTEND(google-explicit-constructor)

 private:
  template <class T>
  static std::string name_of_type() {
    if constexpr (Element<T>) return std::string(name_of(kDTypeOf<T>));
    if (std::same_as<T, bool>) return "bool";
    return (std::is_signed_v<T> ? "int" : "uint") + std::to_string(8 * sizeof(T));
  }
};

/// Counts of finite values in equal bins from -2^exponent to 2^exponent, which is the least power
/// of two above every magnitude. A value on an edge is in the bin that is further from zero.
struct Histogram {
  static constexpr int kBins = 128;
  static constexpr int kLeastExponent = -120;

  int exponent = kLeastExponent;
  std::array<std::int64_t, kBins> counts{};

  /// Joins bins until the range is at least 2^`wider` on each side.
  SHARDINIT_EXPORT void widen(int wider);
};

/// Of some elements of a tensor. It can be sent to another rank as bytes.
struct ShardSummary {
  std::int64_t count = 0;
  std::int64_t zeros = 0;
  std::int64_t nonfinite = 0;

  /// These are of the finite values, and NaN if there are none.
  double mean = std::numeric_limits<double>::quiet_NaN();
  double variance = std::numeric_limits<double>::quiet_NaN();  ///< Divided by their number.
  double min = std::numeric_limits<double>::quiet_NaN();
  double max = std::numeric_limits<double>::quiet_NaN();
  Histogram histogram;

  /// The sum of a hash of each element's bits and global index.
  std::uint64_t checksum = 0;

  /// Adds other elements of the same tensor. Add each once, however many ranks hold it.
  SHARDINIT_EXPORT ShardSummary& operator+=(const ShardSummary& other);
};

/// A whole tensor of a model.
struct TensorSummary {
  std::string name;
  std::string dtype;
  Shape global_shape;
  ShardSummary summary;
};

/// Covers the dtype, the shape and the elements. Throws unless the summary counts every element.
[[nodiscard]] SHARDINIT_EXPORT std::uint64_t digest(const TensorSummary& tensor);

/// Covers the names too, in any order. Python prints it as 16 hexadecimal digits. Throws if a name
/// comes twice.
[[nodiscard]] SHARDINIT_EXPORT std::uint64_t digest(std::span<const TensorSummary> model);

namespace cpu {

/// Reads host memory that holds `shard`, once, on at most `threads` threads, or on
/// `default_threads()` for 0. Bad input throws std::invalid_argument.
[[nodiscard]] SHARDINIT_EXPORT ShardSummary summarize(const ConstView& values, const Shard& shard,
                                                      int threads = 0);

}  // namespace cpu
}  // namespace shardinit
