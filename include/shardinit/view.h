#pragma once

#include <cstdint>
#include <ranges>
#include <stdexcept>
#include <utility>

#include "shardinit/dtype.h"
#include "shardinit/shape.h"

namespace shardinit {

/// Memory to fill, which the caller owns. Values follow the logical index, whatever the strides.
///
/// A view has its shard's shape. A row-major view with another number of dimensions, or any view of
/// a flat range, needs only the shard's number of elements.
struct View {
  void* data = nullptr;  ///< The element at index (0, ..., 0).
  DType dtype = DType::kFloat32;
  Shape shape = Shape();
  Shape byte_strides = Shape();  ///< May be negative. Empty means row-major.
};

/// A row-major view of the memory at a pointer, which may be a device's.
template <Element T>
[[nodiscard]] View view(T* data, Shape shape) {
  static_assert(sizeof(T) == size_of(kDTypeOf<T>), "the type does not have the size of its DType");
  return {data, kDTypeOf<T>, std::move(shape)};
}

/// A one-dimensional view of `count` elements there.
template <Element T>
[[nodiscard]] View view(T* data, std::int64_t count) {
  return view(data, Shape(1, count));
}

/// A one-dimensional view of a vector, array or span.
template <std::ranges::contiguous_range Range>
requires Element<std::ranges::range_value_t<Range>> && std::ranges::borrowed_range<Range>
[[nodiscard]] View view(Range&& range) {
  return view(std::ranges::data(range), static_cast<std::int64_t>(std::ranges::size(range)));
}

/// The same for unsigned integers that hold the bits of `dtype`, as uint16_t does for bfloat16.
template <std::ranges::contiguous_range Range>
requires std::unsigned_integral<std::ranges::range_value_t<Range>> &&
    std::ranges::borrowed_range<Range>
[[nodiscard]] View view(Range&& range, DType dtype) {
  if (std::cmp_not_equal(sizeof(std::ranges::range_value_t<Range>), size_of(dtype)))
    throw std::invalid_argument("the integers of the range do not have the size of the dtype");
  return {std::ranges::data(range), dtype, {static_cast<std::int64_t>(std::ranges::size(range))}};
}

}  // namespace shardinit
