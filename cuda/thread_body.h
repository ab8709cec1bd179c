#pragma once

// All that one thread of a kernel does. Within `make_table` and `fill_thread` no thread needs
// another, so the tests can loop each over thread ids on the host, under sanitizers.

#include <cstddef>
#include <cstdint>

#include "cuda/element_writer.h"
#include "cuda/grid_plan.h"

namespace shardinit::cuda {

/// A thread's place in the whole grid.
struct Thread {
  std::uint32_t x = 0;
  std::uint32_t y = 0;
  std::uint32_t z = 0;
};

/// An element's place in the global array and in memory.
struct Place {
  std::uint64_t index = 0;
  std::byte* address = nullptr;

  [[nodiscard]] SHARDINIT_PORTABLE Place along(const detail::Axis& axis, std::int64_t steps) const {
    return {index + static_cast<std::uint64_t>(steps) * axis.index_stride,
            address + steps * axis.byte_stride};
  }
};

/// A run's whole chunks. They lie between a head, which ends on a vector's alignment, and a tail.
struct Body {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

template <DType kDType>
SHARDINIT_PORTABLE Body body_of(const detail::Axis& run, const std::byte* address) {
  constexpr std::int64_t kSize = size_of(kDType);
  constexpr std::int64_t kChunk = elements_in_chunk(kDType);
  const auto head =
      static_cast<std::int64_t>(-reinterpret_cast<std::uintptr_t>(address) % kVectorBytes / kSize);
  if (run.byte_stride != kSize || run.extent < head + kChunk) return {};
  return {head, head + ((run.extent - head) & -kChunk)};
}

/// Writes a thread's share of a run's elements from `begin` to `end`: whole quads, a store for each
/// element.
template <class Writer>
SHARDINIT_PORTABLE void write_edge(Writer& writer, const GridPlan& grid, Thread thread, Place start,
                                   std::int64_t begin, std::int64_t end) {
  constexpr std::int64_t kQuad = detail::kQuad;
  const auto phase =
      static_cast<std::int64_t>((start.index + static_cast<std::uint64_t>(begin)) % kQuad);
  SHARDINIT_NO_UNROLL
  for (std::int64_t first = begin - phase + thread.x * kQuad; first < end;
       first += grid.threads.x * kQuad) {
    const auto elements =
        writer.elements_of((start.index + static_cast<std::uint64_t>(first)) / kQuad);
    SHARDINIT_UNROLL
    for (unsigned i = 0; i < kQuad; ++i) {
      const std::int64_t column = first + i;
      if (column >= begin && column < end)
        writer.store(start.along(grid.run, column).address, elements[i]);
    }
  }
}

template <class Tag, class Memory>
SHARDINIT_PORTABLE void write_plane(ElementWriter<Tag, Memory> writer, const GridPlan& grid,
                                    Thread thread, Place corner) {
  constexpr std::int64_t kSize = size_of(Tag::kDType);
  const std::int64_t length = grid.run.extent;
  for (std::int64_t row = thread.y; row < grid.rows.extent; row += grid.threads.y) {
    const Place start = corner.along(grid.rows, row);
    const Body body = body_of<Tag::kDType>(grid.run, start.address);

    const bool has_head = body.begin > 0;
    const bool has_tail = body.end < length;
    // A loop over the two, so that the kernel holds one copy of their code.
    const int last_edge = has_tail ? 1 : 0;
    SHARDINIT_NO_UNROLL
    for (int edge = has_head ? 0 : 1; edge <= last_edge; ++edge) {
      const bool is_head = edge == 0;
      write_edge(writer, grid, thread, start, is_head ? 0 : body.end,
                 is_head ? body.begin : length);
    }

    // One loop serves long rows and narrow ones: it goes along the former, and down the latter.
    const bool goes_down = grid.has_columns && !has_head && !has_tail;
    const std::int64_t column = body.begin + thread.x * elements_in_chunk(Tag::kDType);
    if (column < body.end) {
      const std::uint64_t index = start.index + static_cast<std::uint64_t>(column);
      const std::uint64_t reach =
          goes_down ? static_cast<std::uint64_t>(grid.rows.extent - row) * grid.rows.index_stride
                    : static_cast<std::uint64_t>(body.end - column);
      writer.write_chunks({index, start.address + column * kSize, index + reach,
                           goes_down ? grid.down : grid.along});
    }
    if (goes_down) return;
  }
}

/// One thread's share of its block's table, among `threads`. The block must wait for all of it.
template <class Tag, class Memory>
SHARDINIT_PORTABLE void make_table(const GridPlan& grid, unsigned thread, unsigned threads,
                                   Memory memory) {
  ElementWriter<Tag, Memory> writer(grid.bound, {}, memory);
  SHARDINIT_NO_UNROLL
  for (unsigned quad = thread; quad < CodesOf<Tag>::kCount / detail::kQuad; quad += threads)
    writer.write_entries(quad * detail::kQuad);
}

/// `Memory` has `store(address, value)`, and the block's `table()` of 16-bit elements.
template <class Tag, class Memory>
SHARDINIT_PORTABLE void fill_thread(const GridPlan& grid, Thread thread, Memory memory) {
  const BoundPlan& bound = grid.bound;
  if (bound.is_elsewhere()) return;
  const detail::Layout& layout = bound.plan.layout;

  for (std::int64_t plane = thread.z; plane < grid.planes; plane += grid.threads.z) {
    // A plane's number has a digit for each outer axis. What remains of it numbers the copy.
    Place corner{bound.first_index(), layout.data};
    std::int64_t copy = plane;
    SHARDINIT_NO_UNROLL
    for (int d = layout.rank - 3; d >= 0; --d) {
      corner = corner.along(layout.axes[d], copy % layout.axes[d].extent);
      copy /= layout.axes[d].extent;
    }
    corner.address += copy * grid.copy_stride;
    write_plane(ElementWriter<Tag, Memory>(bound, bound.key_of(copy), memory), grid, thread,
                corner);
  }
}

}  // namespace shardinit::cuda
