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
  piece.axes.reserve(shape.size());
  for (std::size_t d = 0; d < shape.size(); ++d) piece.axes.push_back({shape[d], 0, d});
  return piece;
}

// Parameters.

const Shape& padded_shape_of(const Parameter& parameter) {
  return parameter.padded_shape.empty() ? parameter.global_shape : parameter.padded_shape;
}

bool splits_over(const Partition& partition, const std::string& axis) {
  return std::ranges::any_of(
      partition, [&](const auto& names) { return std::ranges::count(names, axis) > 0; });
}

bool is_only_on(const Parameter& parameter, const std::string& axis) {
  return std::ranges::count(parameter.only_on, axis, &MeshPosition::axis) > 0;
}

/// The rank's block of the padded shape, if it were among the holders.
Shard padded_block(const Parameter& parameter, const Mesh& mesh, std::int64_t rank) {
  const Shape& padded = padded_shape_of(parameter);
  std::ignore = element_count(parameter.global_shape);
  if (!std::ranges::equal(padded, parameter.global_shape, std::ranges::greater_equal()))
    refuse("padded shape ", padded, " does not contain global shape ", parameter.global_shape);
  return Shard::of(padded, mesh, parameter.partition, rank);
}

bool is_held(const Parameter& parameter, const Mesh& mesh, std::int64_t rank) {
  bool is_here = true;
  for (const auto& [name, index] : parameter.only_on) {
    const std::size_t axis = axis_named(mesh, name, "only_on");
    if (index < 0 || index >= mesh[axis].size)
      refuse("only_on has index ", index, ", but axis '", name, "' has size ", mesh[axis].size);
    if (std::ranges::count(parameter.only_on, name, &MeshPosition::axis) > 1)
      refuse("only_on names mesh axis '", name, "' twice, and no rank is at two of its indices");
    if (splits_over(parameter.partition, name))
      refuse("only_on and the partition both name '", name, "', so some shards are on no rank");
    is_here &= coordinates_of(mesh, rank)[axis] == index;
  }
  return is_here;
}

/// How far a block of the padded shape has real elements along a dimension.
std::int64_t real_extent(const Shard& padded, const Shape& real, std::size_t d) {
  return std::clamp<std::int64_t>(real[d] - padded.offset()[d], 0, padded.shape()[d]);
}

Shard without_padding(const Shard& padded, const Shape& real) {
  Shape offset = padded.offset();
  Shape shape = padded.shape();
  for (std::size_t d = 0; d < real.size(); ++d) {
    offset[d] = std::min(offset[d], real[d]);
    shape[d] = real_extent(padded, real, d);
  }
  return Shard::block(real, std::move(offset), std::move(shape));
}

bool is_empty(const Piece& piece) {
  return std::ranges::count(piece.axes, 0, &PieceAxis::extent) > 0;
}

/// The elements of a block that are not padding.
Piece real_piece(const Parameter& parameter, const Shard& padded) {
  const Shape& real = parameter.global_shape;
  Piece piece = box(&parameter, Shape(real.size(), 0), padded.shape());
  for (std::size_t d = 0; d < real.size(); ++d) piece.axes[d].extent = real_extent(padded, real, d);
  if (is_empty(piece)) return piece;
  std::int64_t stride = 1;
  for (std::size_t d = real.size(); d-- > 0; stride *= real[d]) {
    piece.first_index += padded.offset()[d] * stride;
    piece.axes[d].index_stride = stride;
  }
  return piece;
}

LocalWeight lay_out_block(const Parameter& parameter, const Shard& padded) {
  LocalWeight local{padded.shape(), {}};
  local.pieces.push_back(real_piece(parameter, padded));

  // A box of padding for each dimension: the rows below the real ones, then the columns beside
  // them, and so on.
  const Shape& real = parameter.global_shape;
  for (std::size_t d = 0; d < real.size(); ++d) {
    const std::int64_t extent = real_extent(padded, real, d);
    if (extent == padded.shape()[d]) continue;
    Piece padding = box(nullptr, Shape(real.size(), 0), padded.shape());
    for (std::size_t outer = 0; outer < d; ++outer)
      padding.axes[outer].extent = real_extent(padded, real, outer);
    padding.start[d] = extent;
    padding.axes[d].extent -= extent;
    local.pieces.push_back(std::move(padding));
  }
  return local;
}

// Splitting what has been joined.

Piece narrowed(Piece piece, std::size_t axis, std::int64_t begin, std::int64_t end) {
  PieceAxis& loop = piece.axes[axis];
  piece.first_index += begin * loop.index_stride;
  piece.start[loop.dimension] += begin * loop.step;
  loop.extent = end - begin;
  return piece;
}

/// Adds the part of a piece that lies in [0, size) along a dimension. The piece is not empty.
// NOLINTNEXTLINE(misc-no-recursion): once for each of its axes.
void add_within(std::size_t dimension, std::int64_t size, const Piece& piece,
                std::vector<Piece>& kept) {
  const auto moves = [&](const PieceAxis& loop) {
    return loop.dimension == dimension && loop.extent > 1;
  };
  const std::int64_t first = piece.start[dimension];
  std::int64_t last = first;
  for (const PieceAxis& loop : piece.axes) last += moves(loop) ? (loop.extent - 1) * loop.step : 0;
  if (last < 0 || first >= size) return;
  if (first >= 0 && last < size) {
    kept.push_back(piece);
    return;
  }
  // Rows [begin, end) of the outermost loop lie wholly inside, and one on either side may in part.
  const auto axis =
      static_cast<std::size_t>(std::ranges::find_if(piece.axes, moves) - piece.axes.begin());
  const std::int64_t extent = piece.axes[axis].extent;
  const std::int64_t step = piece.axes[axis].step;
  const std::int64_t begin = first >= 0 ? 0 : divide_up(-first, step);
  const std::int64_t end =
      std::max(begin, last < size ? extent : extent - divide_up(last - size + 1, step));
  if (begin > 0) add_within(dimension, size, narrowed(piece, axis, begin - 1, begin), kept);
  if (begin < end) kept.push_back(narrowed(piece, axis, begin, end));
  if (end < extent) add_within(dimension, size, narrowed(piece, axis, end, end + 1), kept);
}

/// The rank's block of a joined tensor.
LocalWeight split(LocalWeight joined, const Partition& partition, const Mesh& mesh,
                  std::int64_t rank) {
  const Shard own = Shard::of(joined.shape, mesh, partition, rank);
  for (std::size_t d = 0; d < partition.size(); ++d) {
    std::vector<Piece> kept;
    for (Piece& piece : joined.pieces) {
      piece.start[d] -= own.offset()[d];
      if (!is_empty(piece)) add_within(d, own.shape()[d], piece, kept);
    }
    joined.pieces = std::move(kept);
  }
  return {own.shape(), std::move(joined.pieces)};
}

/// The ranks that share a joined tensor must agree on what is in it. Returns their number.
std::int64_t count_sharers(const std::vector<const Parameter*>& parts, const Partition& partition,
                           const Mesh& mesh) {
  Shape sizes;
  for (const std::vector<std::string>& names : partition) {
    for (const std::string& axis : names) {
      sizes.push_back(mesh[axis_named(mesh, axis, "the partition")].size);
      for (const Parameter* part : parts) {
        if (splits_over(part->partition, axis) || is_only_on(*part, axis)) {
          refuse("parameter '", part->name, "' names mesh axis '", axis,
                 "', and so does its weight's own partition, so some elements are on no rank");
        }
      }
    }
  }
  return element_count(sizes);
}

// Fused weights.

std::size_t axis_of(const Fused& fused) {
  if (fused.parts.empty()) refuse("a fused weight has no parts");
  const Parameter& first = fused.parts.front();
  const auto dimensions = std::ssize(first.global_shape);
  if (fused.axis < -dimensions || fused.axis >= dimensions) {
    refuse("the fused axis ", fused.axis, " is out of range for '", first.name, "' of shape ",
           first.global_shape, "; to give a number of groups, write .groups");
  }
  return static_cast<std::size_t>(fused.axis < 0 ? fused.axis + dimensions : fused.axis);
}

std::vector<std::string> splits_of(const Parameter& parameter, std::size_t dimension) {
  if (dimension >= parameter.partition.size()) return {};
  return parameter.partition[dimension];
}

/// By the description alone, so that every rank comes to the same verdict.
void check_fits(const Parameter& part, const Fused& fused, std::size_t axis) {
  const Parameter& first = fused.parts.front();
  const bool has_groups = fused.groups != 0;
  Shape shape = padded_shape_of(part);
  if (shape.size() == first.global_shape.size()) shape[axis] = padded_shape_of(first)[axis];
  if (shape != padded_shape_of(first)) {
    refuse("its shape ", padded_shape_of(part), " cannot be joined to that of '", first.name, "', ",
           padded_shape_of(first), ", along axis ", axis);
  }
  for (std::size_t d = 0; d < shape.size(); ++d) {
    if ((d != axis || has_groups) && splits_of(part, d) != splits_of(first, d))
      refuse("it is fused with '", first.name, "', and needs the same partition of dimension ", d);
  }
  const auto names_axis = [&](const MeshPosition& at) { return is_only_on(first, at.axis); };
  if (part.only_on.size() != first.only_on.size() ||
      !std::ranges::all_of(part.only_on, names_axis) ||
      (has_groups && !std::ranges::is_permutation(part.only_on, first.only_on)))
    refuse("it is fused with '", first.name, "', but its only_on is not alike");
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
           ": split it over fewer ranks, or split the joined weight by its own partition");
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

/// ZeRO and FSDP hold a tied tensor once, so a second copy would shift all that follows it.
void check_ties_once(const std::vector<const Parameter*>& parts) {
  for (const Parameter* tied : parts) {
    if (tied->tied_to.empty()) continue;
    for (const Parameter* part : parts) {
      if (part->name == tied->tied_to && std::ranges::is_permutation(part->only_on, tied->only_on))
        refuse("a flat weight has both '", part->name, "' and its tie '", tied->name,
               "' on the same ranks: leave the tie out");
    }
  }
}

}  // namespace

Shape row_major_strides(const Shape& shape) {
  Shape strides(shape.size(), element_count(shape) == 0 ? 0 : 1);
  for (std::size_t d = shape.size(); d-- > 1;) strides[d - 1] = strides[d] * shape[d];
  return strides;
}

LocalWeight lay_out(const Parameter& parameter, const Mesh& mesh, std::int64_t rank) {
  const auto lay_out_own = [&] {
    const Shard block = padded_block(parameter, mesh, rank);
    return is_held(parameter, mesh, rank) ? lay_out_block(parameter, block) : LocalWeight{{0}, {}};
  };
  return in_context(lay_out_own, "parameter '", parameter.name, "'");
}

LocalWeight lay_out(const Fused& fused, const Mesh& mesh, std::int64_t rank) {
  const std::size_t axis = axis_of(fused);
  LocalWeight joined;
  std::optional<Groups> owned;
  std::int64_t length = 0;  // Of one group of all the parts so far.
  const auto add = [&](const Parameter& part) {
    const Shard block = padded_block(part, mesh, rank);
    check_fits(part, fused, axis);
    const Groups groups = groups_of(part, block, axis, fused.groups);
    if (owned && (groups.first != owned->first || groups.count != owned->count))
      refuse("this rank has other groups of it than of '", fused.parts.front().name, "'");
    owned = groups;
    joined.shape = block.shape();
    if (!is_held(part, mesh, rank)) return;
    for (Piece& piece : lay_out_block(part, block).pieces) {
      piece.start[axis] += length;
      if (fused.groups != 0) piece.axes[axis].extent = groups.length;
      joined.pieces.push_back(std::move(piece));
    }
    length = checked_size(length + checked_size(groups.length));
  };
  for (const Parameter& part : fused.parts)
    in_context([&] { add(part); }, "parameter '", part.name, "'");
  joined.shape[axis] = element_count({owned->count, length});

  // So far each piece is the first of its groups. A loop round it adds the others.
  for (Piece& piece : joined.pieces) {
    if (fused.groups == 0) break;
    const auto within = piece.axes.begin() + static_cast<std::ptrdiff_t>(axis);
    piece.axes.insert(within, {owned->count, within->extent * within->index_stride, axis, length});
  }
  count_sharers(parameters_of(fused), fused.partition, mesh);
  const bool holds_any = !joined.pieces.empty();
  const LocalWeight local = split(std::move(joined), fused.partition, mesh, rank);
  return holds_any ? local : LocalWeight{{0}, {}};
}

LocalWeight lay_out(const Flat& flat, const Mesh& mesh, std::int64_t rank) {
  if (flat.parts.empty()) refuse("a flat weight has no parts");
  for (const std::int64_t alignment : {flat.part_alignment, flat.total_alignment}) {
    if (alignment < 1 || alignment > INT32_MAX)
      refuse("a flat weight's alignments must be from 1 to 2^31 - 1, not ", alignment);
  }
  std::ignore = coordinates_of(mesh, rank);  // The mesh must be valid before its sizes are used.
  const std::vector<const Parameter*> parameters = parameters_of(flat);
  check_ties_once(parameters);
  const std::int64_t sharers = count_sharers(parameters, flat.partition, mesh);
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
      if (!is_empty(piece)) pieces.push_back(flattened(std::move(piece), held.shape, size));
    }
    size = checked_size(size + count);
  }
  pad_to(std::lcm(sharers, flat.total_alignment));
  return split({{size}, std::move(pieces)}, flat.partition, mesh, rank);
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
  const Shard block = detail::padded_block(*this, mesh, rank);
  return detail::is_held(*this, mesh, rank) ? detail::without_padding(block, global_shape)
                                            : Shard::flat(global_shape, 0, 0);
}

Shape local_shape(const Weight& weight, const Mesh& mesh, std::int64_t rank) {
  return detail::lay_out(weight, mesh, rank).shape;
}

}  // namespace shardinit
