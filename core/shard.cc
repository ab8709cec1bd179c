#include "shardinit/shard.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "core/divide_up.h"
#include "core/mesh_ranks.h"
#include "core/refuse.h"

namespace shardinit {

using detail::refuse;

std::int64_t element_count(const Shape& shape) {
  if (shape.size() > kMaxRank)
    refuse("shape ", shape, " has rank ", shape.size(), "; the limit is ", kMaxRank);
  std::int64_t count = 1;
  bool overflow = false;
  for (const std::int64_t size : shape) {
    if (size < 0) refuse("shape ", shape, " has a negative size");
    overflow |= __builtin_mul_overflow(count, size, &count);
  }
  if (overflow && std::ranges::count(shape, 0) == 0) {
    refuse("shape ", shape, " overflows the limit of 2^63 - 1 elements");
  }
  return count;
}

Shard::Shard(Shape global_shape, Shape offset, Shape shape, Shape step, Kind kind)
    : global_shape_(std::move(global_shape)),
      offset_(std::move(offset)),
      shape_(std::move(shape)),
      step_(std::move(step)),
      kind_(kind) {}

Shard Shard::whole(const Shape& global_shape) {
  return block(global_shape, Shape(global_shape.size(), 0), global_shape);
}

Shard Shard::block(Shape global_shape, Shape offset, Shape shape, Shape step) {
  const std::size_t rank = global_shape.size();
  if (step.empty()) step.assign(rank, 1);
  std::ignore = element_count(global_shape);
  std::ignore = element_count(shape);
  for (const auto& [name, part] :
       {std::pair{"shard ", &shape}, {"offset ", &offset}, {"step ", &step}}) {
    if (part->size() != rank) {
      refuse(name, *part, " has rank ", part->size(), ", but global shape ", global_shape,
             " has rank ", rank);
    }
  }
  for (std::size_t d = 0; d < rank; ++d) {
    if (offset[d] < 0) refuse("offset ", offset, " is negative in dimension ", d);
    if (step[d] < 1) refuse("step ", step, " is not positive in dimension ", d);
    const std::int64_t room = global_shape[d] - offset[d];
    if (room < 0 || shape[d] > detail::divide_up(room, step[d])) {
      refuse("offset ", offset, " plus shard ", shape, step[d] > 1 ? " with its step" : "",
             " exceeds global shape ", global_shape, " in dimension ", d);
    }
  }
  return {std::move(global_shape), std::move(offset), std::move(shape), std::move(step),
          Kind::kBlock};
}

Shard Shard::flat(Shape global_shape, std::int64_t offset, std::int64_t count) {
  const std::int64_t total = element_count(global_shape);
  if (offset < 0) refuse("flat offset ", offset, " is negative");
  if (count < 0) refuse("flat count ", count, " is negative");
  if (count > total - offset) {
    refuse("flat offset ", offset, " plus ", count, " elements exceeds the ", total,
           " elements of global shape ", global_shape);
  }
  return {std::move(global_shape), {offset}, {count}, {1}, Kind::kFlat};
}

Shard Shard::strided(Shape global_shape, std::int64_t first, Shape shape, Shape index_strides) {
  const std::int64_t total = element_count(global_shape);
  const bool is_empty = element_count(shape) == 0;
  if (index_strides.size() != shape.size()) {
    refuse("index strides ", index_strides, " do not have the rank of shard ", shape);
  }
  if (first < 0) refuse("first index ", first, " is negative");
  std::int64_t last = first;
  bool overflow = false;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    if (index_strides[d] < 0) refuse("index strides ", index_strides, " have a negative one");
    std::int64_t span = 0;
    overflow |= __builtin_mul_overflow(index_strides[d], shape[d] - 1, &span) ||
                __builtin_add_overflow(last, span, &last);
  }
  if (!is_empty && (overflow || last >= total)) {
    refuse("shard ", shape, " with first index ", first, " and index strides ", index_strides,
           " exceeds the ", total, " elements of global shape ", global_shape);
  }
  return {
      std::move(global_shape), {first}, std::move(shape), std::move(index_strides), Kind::kStrided};
}

Shard Shard::of(const Shape& global_shape, const Mesh& mesh, const Partition& partition,
                std::int64_t rank) {
  std::ignore = element_count(global_shape);
  if (partition.size() > global_shape.size()) {
    refuse("the partition has ", partition.size(), " entries, more than global shape ",
           global_shape, " has dimensions");
  }
  const Shape coordinates = detail::coordinates_of(mesh, rank);
  std::vector<bool> used(mesh.size());
  Shape offset(global_shape.size(), 0);
  Shape shape = global_shape;
  for (std::size_t d = 0; d < partition.size(); ++d) {
    for (const std::string& name : partition[d]) {
      const std::size_t a = detail::axis_named(mesh, name, "the partition");
      if (used[a]) refuse("the partition names mesh axis '", name, "' twice");
      used[a] = true;
      if (shape[d] == 0) continue;
      const std::int64_t piece = detail::divide_up(shape[d], mesh[a].size);
      const std::int64_t start =
          coordinates[a] > shape[d] / piece ? shape[d] : coordinates[a] * piece;
      offset[d] += start;
      shape[d] = std::min(piece, shape[d] - start);
    }
  }
  return block(global_shape, std::move(offset), std::move(shape));
}

}  // namespace shardinit
