#include "core/pieces.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <tuple>
#include <utility>

#include "core/divide_up.h"
#include "core/mesh_ranks.h"
#include "core/refuse.h"

namespace shardinit::detail {
namespace {

/// Sizes stay below this, so that the sum of two cannot overflow.
constexpr std::int64_t kMostElements = std::int64_t{1} << 61;

std::int64_t checked_size(std::int64_t size) {
  if (size > kMostElements) refuse("a fused or flat weight has more than 2^61 elements");
  return size;
}

Piece box(const Parameter* parameter, Shape start, const Shape& shape) {
  Piece piece{parameter, 0, std::move(start), {}};
  for (std::size_t d = 0; d < shape.size(); ++d) piece.axes.push_back({shape[d], 0, d});
  return piece;
}

// Parameters.

/// The block that the rank owns of the padded shape, or nothing if it is not among the holders.
std::optional<Shard> padded_block(const Parameter& parameter, const Mesh& mesh, std::int64_t rank) {
  const Shape& real = parameter.global_shape;
  const Shape& padded = parameter.padded_shape.empty() ? real : parameter.padded_shape;
  std::ignore = element_count(real);
  if (!std::ranges::equal(padded, real, std::ranges::greater_equal()))
    refuse("padded shape ", padded, " does not contain global shape ", real);
  Shard block = Shard::of(padded, mesh, parameter.partition, rank);

  bool is_here = true;
  for (const auto& [name, index] : parameter.only_on) {
    const std::size_t axis = axis_named(mesh, name, "only_on");
    if (index < 0 || index >= mesh[axis].size)
      refuse("only_on has index ", index, ", but axis '", name, "' has size ", mesh[axis].size);
    if (std::ranges::count(parameter.only_on, name, &MeshPosition::axis) > 1)
      refuse("only_on names mesh axis '", name, "' twice, and no rank is at two of its indices");
    for (const std::vector<std::string>& splits : parameter.partition) {
      if (std::ranges::count(splits, name) > 0)
        refuse("only_on and the partition both name '", name, "', so some shards are on no rank");
    }
    is_here &= coordinates_of(mesh, rank)[axis] == index;
  }
  return is_here ? std::optional(std::move(block)) : std::nullopt;
}

Shard without_padding(const Shard& padded, const Shape& real) {
  Shape offset = padded.offset();
  Shape shape = padded.shape();
  for (std::size_t d = 0; d < real.size(); ++d) {
    offset[d] = std::min(offset[d], real[d]);
    shape[d] = std::min(shape[d], real[d] - offset[d]);
  }
  return Shard::block(real, std::move(offset), std::move(shape));
}

LocalWeight lay_out_block(const Parameter& parameter, const Shard& padded) {
  const Shard real = without_padding(padded, parameter.global_shape);
  const std::size_t dimensions = real.shape().size();
  LocalWeight local{padded.shape(), {box(&parameter, Shape(dimensions, 0), real.shape())}};
  if (real.size() > 0) {
    Piece& piece = local.pieces.front();
    const Shape strides = row_major_strides(parameter.global_shape);
    for (std::size_t d = 0; d < dimensions; ++d) {
      piece.first_index += real.offset()[d] * strides[d];
      piece.axes[d].index_stride = strides[d];
    }
  }

  // Each dimension's padding is a slab of what the dimensions before it have left.
  Shape left = padded.shape();
  for (std::size_t d = 0; d < dimensions; ++d) {
    Shape start(dimensions, 0);
    start[d] = real.shape()[d];
    left[d] -= start[d];
    if (left[d] > 0) local.pieces.push_back(box(nullptr, start, left));
    left[d] = start[d];
  }
  return local;
}

// Fused weights.

std::size_t axis_of(const Fused& fused) {
  if (fused.parts.empty()) refuse("a fused weight has no parts");
  const Parameter& first = fused.parts.front();
  const auto dimensions = std::ssize(first.global_shape);
  for (const Parameter& part : fused.parts) {
    if (std::ssize(part.global_shape) != dimensions || fused.axis < -dimensions ||
        fused.axis >= dimensions) {
      refuse("'", part.name, "' of shape ", part.global_shape, " cannot be fused with '",
             first.name, "' of shape ", first.global_shape, " along axis ", fused.axis);
    }
  }
  return static_cast<std::size_t>(fused.axis < 0 ? fused.axis + dimensions : fused.axis);
}

/// The groups of a part that a rank owns.
struct Groups {
  std::int64_t first = 0;
  std::int64_t count = 1;
  std::int64_t length = 0;  ///< Of one group, along the fused axis.
};

Groups groups_of(const Parameter& part, const Shard& block, std::size_t axis, std::int64_t groups) {
  if (groups == 0) return {0, 1, block.shape()[axis]};
  const std::int64_t size = part.global_shape[axis];
  if (groups < 0 || size == 0 || size % groups != 0)
    refuse("its size ", size, " along the fused axis is not ", groups, " equal groups");
  if (block.global_shape()[axis] != size) refuse("padding along the fused axis is in no group");
  const std::int64_t length = size / groups;
  if (block.offset()[axis] % length != 0 || block.shape()[axis] % length != 0) {
    refuse("this rank's ", block.shape()[axis], " of its ", size,
           " along the fused axis are not whole groups of ", length,
           ": split it over fewer ranks, or leave groups out");
  }
  return {block.offset()[axis] / length, block.shape()[axis] / length, length};
}

// Flat weights.

/// The same elements, in a vector that has the row-major buffer of `shape` from `offset` on.
Piece flattened(Piece piece, const Shape& shape, std::int64_t offset) {
  const Shape strides = row_major_strides(shape);
  piece.start = {std::inner_product(strides.begin(), strides.end(), piece.start.begin(), offset)};
  for (PieceAxis& axis : piece.axes)
    axis = {axis.extent, axis.index_stride, 0, axis.step * strides[axis.dimension]};
  return piece;
}

Piece narrowed(Piece piece, std::size_t axis, std::int64_t begin, std::int64_t end) {
  piece.first_index += begin * piece.axes[axis].index_stride;
  piece.start[0] += begin * piece.axes[axis].step;
  piece.axes[axis].extent = end - begin;
  return piece;
}

/// Adds the part of a flattened piece that lies in [0, size). Its axes before `axis` have one row.
// NOLINTNEXTLINE(misc-no-recursion): once for each axis.
void add_within(std::int64_t size, const Piece& piece, std::size_t axis, std::vector<Piece>& kept) {
  const std::int64_t first = piece.start[0];
  std::int64_t last = first;
  for (const PieceAxis& loop : piece.axes) last += (loop.extent - 1) * loop.step;
  if (last < 0 || first >= size) return;
  if (first >= 0 && last < size) {
    kept.push_back(piece);
    return;
  }
  // Rows [begin, end) lie wholly inside, and the row on either side may lie there in part.
  const auto [extent, index_stride, dimension, step] = piece.axes[axis];
  const std::int64_t begin = first >= 0 ? 0 : divide_up(-first, step);
  const std::int64_t end =
      std::max(begin, last < size ? extent : extent - divide_up(last - size + 1, step));
  if (begin > 0) add_within(size, narrowed(piece, axis, begin - 1, begin), axis + 1, kept);
  if (begin < end) kept.push_back(narrowed(piece, axis, begin, end));
  if (end < extent) add_within(size, narrowed(piece, axis, end, end + 1), axis + 1, kept);
}

/// The ranks that share a flat vector must agree on what is in it.
void check_is_replicated(const Parameter& part, const std::string& axis) {
  const auto splits = [&](const auto& names) { return std::ranges::count(names, axis) > 0; };
  if (std::ranges::any_of(part.partition, splits) ||
      std::ranges::count(part.only_on, axis, &MeshPosition::axis) > 0) {
    refuse("parameter '", part.name, "' names mesh axis '", axis,
           "', and so does its flat weight's split_over, so some of its elements are on no rank");
  }
}

std::int64_t number_of_pieces(const Flat& flat, const Mesh& mesh) {
  Shape sizes;
  for (const std::string& axis : flat.split_over) {
    sizes.push_back(mesh[axis_named(mesh, axis, "split_over")].size);
    for (const Parameter* part : parameters_of(flat)) check_is_replicated(*part, axis);
  }
  return element_count(sizes);
}

}  // namespace

Shape row_major_strides(const Shape& shape) {
  Shape strides(shape.size(), element_count(shape) == 0 ? 0 : 1);
  for (std::size_t d = shape.size(); d-- > 1;) strides[d - 1] = strides[d] * shape[d];
  return strides;
}

LocalWeight lay_out(const Parameter& parameter, const Mesh& mesh, std::int64_t rank) {
  const std::optional<Shard> block = in_context([&] { return padded_block(parameter, mesh, rank); },
                                                "parameter '", parameter.name, "'");
  return block ? lay_out_block(parameter, *block) : LocalWeight{{0}, {}};
}

LocalWeight lay_out(const Fused& fused, const Mesh& mesh, std::int64_t rank) {
  const std::size_t axis = axis_of(fused);
  LocalWeight local{{0}, {}};
  Groups owned;  // Its length is that of one group of all the parts so far.
  const auto add = [&](const Parameter& part) {
    const std::optional<Shard> block = padded_block(part, mesh, rank);
    if (!block) return;
    const Groups groups = groups_of(part, *block, axis, fused.groups);
    Shape shape = block->shape();
    shape[axis] = 0;
    if (local.pieces.empty()) {
      local.shape = shape;
      owned = {groups.first, groups.count, 0};
    }
    if (shape != local.shape || groups.first != owned.first || groups.count != owned.count) {
      refuse("its shard of shape ", block->shape(), " at offset ", block->offset(),
             " does not fit the parts that it is fused with: give them the same partition");
    }
    for (Piece& piece : lay_out_block(part, *block).pieces) {
      piece.start[axis] += owned.length;
      if (fused.groups != 0) piece.axes[axis].extent = groups.length;
      local.pieces.push_back(std::move(piece));
    }
    owned.length = checked_size(owned.length + checked_size(groups.length));
  };
  for (const Parameter& part : fused.parts)
    in_context([&] { add(part); }, "parameter '", part.name, "'");
  if (local.pieces.empty()) return local;

  local.shape[axis] = element_count({owned.count, owned.length});
  if (fused.groups == 0) return local;
  // So far each piece is the first of its groups. A loop round it adds the others.
  for (Piece& piece : local.pieces) {
    const auto within = piece.axes.begin() + static_cast<std::ptrdiff_t>(axis);
    piece.axes.insert(within,
                      {owned.count, within->extent * within->index_stride, axis, owned.length});
  }
  return local;
}

LocalWeight lay_out(const Flat& flat, const Mesh& mesh, std::int64_t rank) {
  if (flat.parts.empty()) refuse("a flat weight has no parts");
  for (const std::int64_t alignment : {flat.part_alignment, flat.total_alignment}) {
    if (alignment < 1 || alignment > INT32_MAX)
      refuse("a flat weight's alignments must be from 1 to 2^31 - 1, not ", alignment);
  }
  std::ignore = coordinates_of(mesh, rank);  // The mesh must be valid before its sizes are used.
  const std::int64_t sharers = number_of_pieces(flat, mesh);
  if (sharers > INT32_MAX) refuse("a flat weight is split over more than 2^31 - 1 ranks");

  std::vector<Piece> pieces;
  std::int64_t size = 0;
  const auto pad_to = [&](std::int64_t multiple) {
    const std::int64_t gap = divide_up(size, multiple) * multiple - size;
    if (gap > 0) pieces.push_back(box(nullptr, {size}, {gap}));
    size += gap;
  };
  for (const auto& part : flat.parts) {
    LocalWeight held = lay_out(part, mesh, rank);
    const std::int64_t count = checked_size(element_count(held.shape));
    if (count == 0) continue;
    pad_to(flat.part_alignment);
    for (Piece& piece : held.pieces) {
      if (std::ranges::count(piece.axes, 0, &PieceAxis::extent) == 0)
        pieces.push_back(flattened(std::move(piece), held.shape, size));
    }
    size = checked_size(size + count);
  }
  pad_to(std::lcm(sharers, flat.total_alignment));

  const Shard own = Shard::of({size}, mesh, {flat.split_over}, rank);
  LocalWeight local{own.shape(), {}};
  for (Piece& piece : pieces) {
    piece.start[0] -= own.offset()[0];
    add_within(own.size(), piece, 0, local.pieces);
  }
  return local;
}

std::vector<const Parameter*> parameters_of(const Parameter& parameter) { return {&parameter}; }

std::vector<const Parameter*> parameters_of(const Fused& fused) {
  std::vector<const Parameter*> parameters;
  parameters.reserve(fused.parts.size());
  for (const Parameter& part : fused.parts) parameters.push_back(&part);
  return parameters;
}

std::vector<const Parameter*> parameters_of(const Flat& flat) {
  std::vector<const Parameter*> parameters;
  for (const auto& part : flat.parts)
    std::ranges::copy(parameters_of(part), std::back_inserter(parameters));
  return parameters;
}

}  // namespace shardinit::detail

namespace shardinit {

Shard Parameter::shard(const Mesh& mesh, std::int64_t rank) const {
  const std::optional<Shard> block = detail::padded_block(*this, mesh, rank);
  return block ? detail::without_padding(*block, global_shape) : Shard::flat(global_shape, 0, 0);
}

Shape local_shape(const Weight& weight, const Mesh& mesh, std::int64_t rank) {
  return detail::lay_out(weight, mesh, rank).shape;
}

}  // namespace shardinit
