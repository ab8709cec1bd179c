#pragma once

// From consecutive elements of `kSize` bytes to an output whose memory has another order.

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <tuple>

#include "core/layout.h"
#include "core/portable.h"
#include "core/quad.h"
#include "cpu/rows.h"

namespace shardinit::cpu {

inline constexpr std::int64_t kLeastColumnHeight = 8;

/// Copies the first element of each row to consecutive memory.
template <std::size_t kSize>
void copy_column(const std::byte* from, const Rows& rows, std::byte* to) {
  constexpr std::int64_t kBytes = kSize;
  const std::int64_t pitch = rows.length * kBytes;
  const std::int64_t height = rows.count;
  std::int64_t row = 0;
  for (; row + kLeastColumnHeight <= height; row += kLeastColumnHeight) {
    SHARDINIT_UNROLL
    for (std::int64_t i = row; i < row + kLeastColumnHeight; ++i)
      std::memcpy(to + i * kBytes, from + i * pitch, kSize);
  }
  for (; row < height; ++row) std::memcpy(to + row * kBytes, from + row * pitch, kSize);
}

/// The same for the first four elements, whose columns go `stride` bytes apart. It transposes
/// squares of four by four in vectors, which needs a quarter of the loads and stores.
template <std::size_t kSize>
void copy_four_columns(const std::byte* from, const Rows& rows, std::byte* to,
                       std::int64_t stride) {
  using BySize = std::tuple<std::uint8_t, std::uint16_t, std::uint32_t, std::uint64_t>;
  using Four [[gnu::vector_size(4 * kSize)]] =
      std::tuple_element_t<std::countr_zero(kSize), BySize>;
  constexpr std::int64_t kBytes = kSize;
  const std::int64_t pitch = rows.length * kBytes;
  const std::int64_t height = rows.count;
  for (std::int64_t done = 0; done < height; done += 4) {
    const std::int64_t row = std::min(done, height - 4);  // The last square may overlap another.
    Four square[4];
    SHARDINIT_UNROLL
    for (int i = 0; i < 4; ++i) std::memcpy(&square[i], from + (row + i) * pitch, sizeof(Four));
    const Four top_left = __builtin_shufflevector(square[0], square[1], 0, 4, 1, 5);
    const Four top_right = __builtin_shufflevector(square[0], square[1], 2, 6, 3, 7);
    const Four bottom_left = __builtin_shufflevector(square[2], square[3], 0, 4, 1, 5);
    const Four bottom_right = __builtin_shufflevector(square[2], square[3], 2, 6, 3, 7);
    square[0] = __builtin_shufflevector(top_left, bottom_left, 0, 1, 4, 5);
    square[1] = __builtin_shufflevector(top_left, bottom_left, 2, 3, 6, 7);
    square[2] = __builtin_shufflevector(top_right, bottom_right, 0, 1, 4, 5);
    square[3] = __builtin_shufflevector(top_right, bottom_right, 2, 3, 6, 7);
    SHARDINIT_UNROLL
    for (int i = 0; i < 4; ++i)
      std::memcpy(to + i * stride + row * kBytes, &square[i], sizeof(Four));
  }
}

/// Copies a rectangle's elements to their places in the layout, and returns the end of those read.
template <std::size_t kSize>
const std::byte* scatter(const std::byte* from, const Rows& rows, const detail::Layout& layout) {
  const std::int64_t stride = layout.run().byte_stride;
  if (layout.rows().byte_stride == kSize && rows.count >= kLeastColumnHeight) {
    std::int64_t column = 0;
    for (; column + 4 <= rows.length; column += 4)
      copy_four_columns<kSize>(from + column * std::int64_t{kSize}, rows,
                               rows.address + column * stride, stride);
    for (; column < rows.length; ++column)
      copy_column<kSize>(from + column * std::int64_t{kSize}, rows, rows.address + column * stride);
    return from + rows.count * rows.length * std::int64_t{kSize};
  }
  for (std::int64_t row = 0; row < rows.count; ++row) {
    std::byte* to = rows.address + row * layout.rows().byte_stride;
    if (stride == kSize && rows.length > detail::kQuad) {
      std::memcpy(to, from, static_cast<std::size_t>(rows.length) * kSize);
      from += rows.length * stride;
    } else {
      for (std::int64_t i = 0; i < rows.length; ++i, from += kSize)
        std::memcpy(to + i * stride, from, kSize);
    }
  }
  return from;
}

}  // namespace shardinit::cpu
