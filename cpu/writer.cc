#include "cpu/writer.h"

#include <algorithm>
#include <cstring>

#include "core/dtypes.h"
#include "cpu/scatter.h"

namespace shardinit::cpu {
namespace {

using detail::Axis;
using detail::kQuad;

/// A kernel's indices must not cross a multiple of this.
constexpr std::uint64_t kCarry = std::uint64_t{1} << 32;

/// `unit` is a power of two.
std::int64_t round_down_to(std::int64_t count, std::int64_t unit) { return count & -unit; }

std::int64_t round_up_to(std::int64_t count, std::int64_t unit) {
  return round_down_to(count + unit - 1, unit);
}

std::int64_t until_carry(std::uint64_t index) {
  return static_cast<std::int64_t>(kCarry - index % kCarry);
}

bool has_whole_quads(const detail::Layout& layout) {
  std::uint64_t bits = layout.first_index | static_cast<std::uint64_t>(layout.run().extent);
  for (int d = 0; d < layout.rank - 1; ++d) bits |= layout.axes[d].index_stride;
  return bits % kQuad == 0;
}

/// Copies the words that some rows use out of the quads that they touch, and advances both
/// pointers.
void compact(const Rows& rows, const std::uint32_t*& from, std::uint32_t*& to) {
  std::uint64_t index = rows.index;
  for (std::int64_t row = 0; row < rows.count; ++row, index += rows.index_stride) {
    // Four at a time, whatever the length: the next row overwrites the surplus.
    for (std::int64_t i = 0; i < rows.length; i += kQuad)
      std::memcpy(to + i, from + phase_of(index) + i, kQuad * sizeof *to);
    from += quads_spanned(index, rows.length) * kQuad;
    to += rows.length;
  }
}

/// Calls `visit` with the rectangles that make up the next `count` elements, and passes them.
template <class Visit>
void for_each_rows(Cursor& cursor, std::int64_t count, Visit visit) {
  while (count > 0) {
    const Rows rows = cursor.take(count);
    visit(rows);
    count -= rows.length * rows.count;
  }
}

}  // namespace

bool is_dense(const detail::Layout& layout, std::int64_t element_size) {
  for (int d = layout.rank - 1; d >= 0; --d) {
    const Axis& axis = layout.axes[d];
    if (axis.extent > 1 && axis.byte_stride != element_size) return false;
    element_size *= axis.extent;
  }
  return true;
}

bool is_worth_staging(const detail::Layout& layout) {
  std::uint64_t index_stride = 1;
  for (int d = layout.rank - 1; d >= 0; --d) {
    if (layout.axes[d].extent > 1 && layout.axes[d].index_stride != index_stride) return false;
    index_stride *= static_cast<std::uint64_t>(layout.axes[d].extent);
  }
  return layout.run().extent <= kWidestStagedRun && layout.rows().extent > 1;
}

Writer::Writer(const detail::Plan& plan, const Kernels& kernels, const std::byte* table,
               bool streaming)
    : plan_(plan),
      layout_(plan.layout),
      kernels_(kernels),
      table_(table),
      element_size_(size_of(plan.spec.dtype)),
      streaming_(streaming),
      dense_(is_dense(layout_, element_size_)),
      whole_quads_(has_whole_quads(layout_)) {}

void Writer::write_range(std::int64_t first, std::int64_t count) {
  if (dense_ && layout_.run().extent == layout_.count) {
    // One run needs none of the choices below, which would cost a small fill a tenth more.
    write_run(layout_.first_index + static_cast<std::uint64_t>(first),
              layout_.data + first * element_size_, count);
    return;
  }
  Cursor cursor(layout_, first);
  const bool has_long_runs = layout_.run().byte_stride == element_size_ &&
                             layout_.run().extent >= std::min(kLongRun, layout_.count);
  const bool has_rows_of_steps =
      dense_ && whole_quads_ && layout_.run().extent % kernels_.step == 0;
  const bool stages = is_worth_staging(layout_);
  while (count > 0) {
    if (has_rows_of_steps && write_whole_rows(cursor, count)) continue;
    if (stages && write_staged(cursor, count)) continue;
    if (has_long_runs) {
      const Rows run = cursor.take(std::min(count, cursor.left_in_run()));
      write_run(run.index, run.address, run.length);
      count -= run.length;
    } else {
      // The tile ends with a row, if whole rows can follow.
      const std::int64_t left = cursor.left_in_run();
      const bool ends_row = has_rows_of_steps && left < layout_.run().extent &&
                            is_on_line_or_cached(cursor.address() + left * element_size_);
      const std::int64_t tile = next_tile(cursor, ends_row ? std::min(count, left) : count);
      write_tile(cursor, tile);
      count -= tile;
    }
  }
}

/// Has one call of the kernel write the next rows, if there are several that it can.
bool Writer::write_whole_rows(Cursor& cursor, std::int64_t& count) {
  const std::int64_t length = layout_.run().extent;
  const std::uint64_t stride = layout_.rows().index_stride;
  const std::int64_t room = until_carry(cursor.index());
  if (cursor.left_in_run() < length || std::min(count, room) / 2 < length || stride == 0 ||
      !is_on_line_or_cached(cursor.address()))
    return false;
  const auto before_carry =
      static_cast<std::int64_t>(static_cast<std::uint64_t>(room - length) / stride + 1);
  const Rows rows = cursor.take(std::min(count / length, before_carry) * length);
  kernels_.consecutive(plan_.spec, plan_.key,
                       {rows.index / kQuad, length / kernels_.step, stride / kQuad},
                       destination(rows.address, rows.count * length));
  count -= rows.count * length;
  return true;
}

/// Draws the next elements into the stage as one run, from the quad before to the step after.
bool Writer::write_staged(Cursor& cursor, std::int64_t& count) {
  const std::int64_t phase = phase_of(cursor.index());
  const std::int64_t length = layout_.run().extent;
  const std::int64_t most = (kStageBytes / element_size_ - kQuad) / length * length;
  const std::int64_t taken = std::min(count, most - (length - cursor.left_in_run()));
  const std::int64_t drawn = round_up_to(phase + taken, kernels_.step);
  if (drawn > until_carry(cursor.index()) + phase) return false;
  // The scatter is too quick to hide the wait for its lines, so the kernel prefetches them. In
  // dense memory, a matrix's elements take up the same bytes in any order: this gets the next
  // one's.
  const std::uint64_t position = cursor.index() - layout_.first_index;
  const auto ahead = position + static_cast<std::uint64_t>(length * layout_.rows().extent);
  const std::uintptr_t prefetch_bytes = reinterpret_cast<std::uintptr_t>(layout_.data) +
                                        ahead * static_cast<std::uint64_t>(element_size_) -
                                        reinterpret_cast<std::uintptr_t>(stage_);
  kernels_.consecutive(plan_.spec, plan_.key, {cursor.index() / kQuad},
                       {stage_, drawn, false, table_, prefetch_bytes});
  scatter_stage(stage_ + phase * element_size_, cursor, taken);
  count -= taken;
  return true;
}

void Writer::scatter_stage(const std::byte* from, Cursor& cursor, std::int64_t count) const {
  const auto copy = detail::visit_among<detail::kDTypes>(
      plan_.spec.dtype, [](auto dtype) { return &scatter<size_of(decltype(dtype)::value)>; });
  for_each_rows(cursor, count, [&](const Rows& rows) { from = copy(from, rows, layout_); });
}

void Writer::write_copies(const std::uint32_t* keys, std::int64_t copies, std::byte* address) {
  const std::int64_t size = layout_.count;
  const std::int64_t most = std::min(kTile, kTile * kQuad / size);
  for (std::int64_t done = 0; done < copies; done += most) {
    const std::int64_t count = std::min(most, copies - done);
    Cursor cursor(layout_, 0);
    for (std::int64_t element = 0; element < size; ++element) {
      kernels_.words_of_keys(keys + 2 * done, cursor.take(1).index, ordered_words_, count);
      for (std::int64_t i = 0; i < count; ++i) words_[i * size + element] = ordered_words_[i];
    }
    std::fill_n(words_ + count * size, kMaxStep, 0);  // The last pack reads on.
    transform_to(words_, address + done * size * element_size_, count * size);
  }
}

std::int64_t Writer::next_tile(const Cursor& cursor, std::int64_t left) const {
  // A short first tile puts the others on cache lines.
  const std::int64_t to_line = dense_ && streaming_ ? elements_to_line(cursor.address()) : 0;
  if (to_line > 0) return std::min(left, to_line);
  // Full quads that go straight to memory need only the list, which holds four times as many.
  const bool direct = dense_ && whole_quads_ && phase_of(cursor.index()) == 0;
  return direct && left >= kTile * kQuad ? kTile * kQuad : std::min(left, kTile);
}

std::int64_t Writer::head_of_run(std::uint64_t index, const std::byte* address) const {
  const std::int64_t to_line = streaming_ ? elements_to_line(address) : 0;
  const bool line_starts_quad = phase_of(index + static_cast<std::uint64_t>(to_line)) == 0;
  return line_starts_quad ? to_line : phase_of(-index);
}

void Writer::write_run(std::uint64_t index, std::byte* address, std::int64_t count) {
  while (count > 0) {
    const std::int64_t room = std::min(count, until_carry(index));
    const std::int64_t head = head_of_run(index, address);
    std::int64_t length = room;
    if (head > 0) {
      length = std::min(head, room);
      write_edge({index, address, length});
    } else if (room < kernels_.step) {
      write_edge({index, address, length});
    } else {
      length = round_down_to(room, kernels_.step);
      kernels_.consecutive(plan_.spec, plan_.key, {index / kQuad}, destination(address, length));
    }
    index += static_cast<std::uint64_t>(length);
    address += length * element_size_;
    count -= length;
  }
}

void Writer::write_edge(const Rows& edge) {
  generate_words(kernels_.list_quads(edge, quads_));
  transform_to(words_ + phase_of(edge.index), edge.address, edge.length);
}

void Writer::write_tile(Cursor& cursor, std::int64_t count) {
  const Cursor start = cursor;
  std::uint64_t* list_end = quads_;
  for_each_rows(cursor, count,
                [&](const Rows& rows) { list_end = kernels_.list_quads(rows, list_end); });
  if (dense_ && list_end - quads_ == count / kQuad && count % kernels_.step == 0) {
    // The quads hold these elements and no others.
    kernels_.listed(plan_.spec, plan_.key, quads_, destination(start.address(), count));
    return;
  }

  generate_words(list_end);
  const std::uint32_t* words = words_ + phase_of(start.index());
  if (!whole_quads_) {
    Cursor again = start;
    const std::uint32_t* from = words_;
    std::uint32_t* to = ordered_words_;
    for_each_rows(again, count, [&](const Rows& rows) { compact(rows, from, to); });
    words = ordered_words_;
  }
  if (dense_) {
    transform_to(words, start.address(), count);
    return;
  }
  transform_to_stage(words, count);
  Cursor again = start;
  scatter_stage(stage_, again, count);
}

// Words come a row at a time, and memory runs down the columns. Transposing the words, rather than
// the values, serves every dtype and lets the kernel store each column itself.
void Writer::write_strip(Rows strip) {
  // A ragged row touches one quad more than its width holds.
  const std::int64_t most_rows = whole_quads_ ? kTile / kQuad : kMaxStep;
  static_assert(kMaxStep * (kStripWidth / kQuad + 1) <= kTile);
  for (std::int64_t left = strip.count; left > 0;) {
    // A short first piece puts the others on cache lines.
    const std::int64_t to_line = streaming_ ? elements_to_line(strip.address) : 0;
    strip.count = std::min(left, to_line > 0 ? to_line : most_rows);
    if (whole_quads_) {
      for (std::int64_t first = 0; first < strip.length; first += kQuad) {
        write_quad_column({strip.index + static_cast<std::uint64_t>(first),
                           strip.address + first * layout_.run().byte_stride, kQuad, strip.count,
                           strip.index_stride});
      }
    } else {
      write_ragged_columns(strip);
    }
    left -= strip.count;
    strip.index += static_cast<std::uint64_t>(strip.count) * strip.index_stride;
    strip.address += strip.count * element_size_;
  }
}

void Writer::write_quad_column(const Rows& column) {
  constexpr std::int64_t kPitch = kTile / kQuad;
  const std::int64_t height = column.count;
  const std::uint64_t stride = column.index_stride / kQuad;
  std::uint64_t quad = column.index / kQuad;
  for (std::int64_t row = 0; row < height; ++row, quad += stride) quads_[row] = quad;
  generate_words(quads_ + height);
  for (std::int64_t row = 0; row < height; ++row) {
    for (std::int64_t i = 0; i < kQuad; ++i)
      ordered_words_[i * kPitch + row] = words_[row * kQuad + i];
  }
  for (std::int64_t i = 0; i < kQuad; ++i) {
    transform_to(ordered_words_ + i * kPitch, column.address + i * layout_.run().byte_stride,
                 height);
  }
}

void Writer::write_ragged_columns(const Rows& columns) {
  generate_words(kernels_.list_quads(columns, quads_));
  const std::uint32_t* row_words[kMaxStep];
  const std::uint32_t* next = words_;
  std::uint64_t index = columns.index;
  for (std::int64_t row = 0; row < columns.count; ++row, index += columns.index_stride) {
    row_words[row] = next + phase_of(index);
    next += quads_spanned(index, columns.length) * kQuad;
  }
  for (std::int64_t i = 0; i < columns.length; ++i) {
    for (std::int64_t row = 0; row < columns.count; ++row) ordered_words_[row] = row_words[row][i];
    transform_to(ordered_words_, columns.address + i * layout_.run().byte_stride, columns.count);
  }
}

void Writer::generate_words(std::uint64_t* list_end) {
  // Surplus lanes compute quad 0, and are dropped.
  const std::int64_t count = round_up_to((list_end - quads_) * kQuad, kernels_.step);
  std::fill(list_end, quads_ + count / kQuad, 0);
  kernels_.listed_words(plan_.key, quads_, words_, count);
}

void Writer::transform_to(const std::uint32_t* words, std::byte* address, std::int64_t count) {
  const std::int64_t body = round_down_to(count, kernels_.pack);
  if (body > 0) kernels_.transform(plan_.spec, words, destination(address, body));
  if (body == count) return;
  transform_to_stage(words + body, count - body);
  std::memcpy(address + body * element_size_, stage_,
              static_cast<std::size_t>((count - body) * element_size_));
}

void Writer::transform_to_stage(const std::uint32_t* words, std::int64_t count) {
  kernels_.transform(plan_.spec, words, {stage_, round_up_to(count, kernels_.pack), false, table_});
}

std::int64_t Writer::elements_to_line(const std::byte* address) const {
  return static_cast<std::int64_t>(-reinterpret_cast<std::uintptr_t>(address) % kCacheLine) /
         element_size_;
}

bool Writer::is_on_line_or_cached(const std::byte* address) const {
  return !streaming_ || reinterpret_cast<std::uintptr_t>(address) % kCacheLine == 0;
}

Destination Writer::destination(std::byte* address, std::int64_t count) const {
  return {address, count, streaming_ && is_on_line_or_cached(address), table_};
}

}  // namespace shardinit::cpu
