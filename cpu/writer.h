#pragma once

#include <cstddef>
#include <cstdint>

#include "core/plan.h"
#include "cpu/cursor.h"
#include "cpu/kernels.h"

namespace shardinit::cpu {

/// Whether the layout's order is that of memory, so that kernels may store there.
[[nodiscard]] bool is_dense(const detail::Layout& layout, std::int64_t element_size);

/// Whether the layout's indices are consecutive, and only memory has another order, in short runs.
[[nodiscard]] bool is_worth_staging(const detail::Layout& layout);

/// Drives the kernels over parts of a plan, on one thread. Long runs go from the generator straight
/// to memory. All else passes through a tile on the stack, so that short runs fill whole vectors.
class Writer {
 public:
  /// `table` is null unless the kernels look their values up.
  Writer(const detail::Plan& plan, const Kernels& kernels, const std::byte* table, bool streaming);

  /// Writes `count` elements from position `first` on, in the layout's order.
  void write_range(std::int64_t first, std::int64_t count);

  /// Writes a rectangle at most kStripWidth long, of a layout in which rows are neighbours in
  /// memory.
  void write_strip(Rows strip);

  /// Writes the whole layout once for each key, each copy right after the one before. The layout is
  /// dense, and has at most kMostElementsAcrossKeys elements.
  void write_copies(const std::uint32_t* keys, std::int64_t copies, std::byte* address);

 private:
  [[nodiscard]] bool write_whole_rows(Cursor& cursor, std::int64_t& count);
  [[nodiscard]] bool write_staged(Cursor& cursor, std::int64_t& count);
  void scatter_stage(const std::byte* from, Cursor& cursor, std::int64_t count) const;
  void write_run(std::uint64_t index, std::byte* address, std::int64_t count);
  void write_edge(const Rows& edge);
  void write_tile(Cursor& cursor, std::int64_t count);
  void write_quad_column(const Rows& column);
  void write_ragged_columns(const Rows& columns);

  void generate_words(std::uint64_t* list_end);
  void transform_to(const std::uint32_t* words, std::byte* address, std::int64_t count);
  void transform_to_stage(const std::uint32_t* words, std::int64_t count);

  [[nodiscard]] std::int64_t next_tile(const Cursor& cursor, std::int64_t left) const;

  /// The elements before a run's body, which starts with a quad and, if it can, on a cache line.
  [[nodiscard]] std::int64_t head_of_run(std::uint64_t index, const std::byte* address) const;

  [[nodiscard]] std::int64_t elements_to_line(const std::byte* address) const;
  [[nodiscard]] bool is_on_line_or_cached(const std::byte* address) const;
  [[nodiscard]] Destination destination(std::byte* address, std::int64_t count) const;

  const detail::Plan& plan_;
  const detail::Layout& layout_;
  const Kernels& kernels_;
  const std::byte* table_;
  std::int64_t element_size_;
  bool streaming_;
  bool dense_;
  bool whole_quads_;  ///< Every run starts and ends with a quad.

  // Kernels work in whole steps, hence the slack. Zeroing these would cost a small fill more than
  // its values do.
  alignas(kCacheLine) std::uint64_t quads_[kTile + kMaxStep];
  alignas(kCacheLine) std::uint32_t words_[kTile * detail::kQuad + 2 * kMaxStep];
  alignas(kCacheLine) std::uint32_t ordered_words_[kTile + kMaxStep];
  alignas(kCacheLine) std::byte stage_[kStageBytes];
  static_assert(kStageBytes >= kTile * sizeof(double));
};

}  // namespace shardinit::cpu
