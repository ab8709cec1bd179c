#pragma once

#include <cstdint>

#include "shardinit/export.h"
#include "shardinit/mesh.h"
#include "shardinit/shape.h"

namespace shardinit {

/// A part of a global array that never has to exist. The factories throw for a part that does not
/// lie inside the array, so every Shard is valid.
class Shard {
 public:
  [[nodiscard]] SHARDINIT_EXPORT static Shard whole(const Shape& global_shape);

  /// The block of `shape` that starts at `offset`. With a positive `step` for each dimension, it
  /// takes every step-th element.
  [[nodiscard]] SHARDINIT_EXPORT static Shard block(Shape global_shape, Shape offset, Shape shape,
                                                    Shape step = {});

  /// `count` elements from row-major index `offset` on, as FSDP1 and ZeRO hold them.
  [[nodiscard]] SHARDINIT_EXPORT static Shard flat(Shape global_shape, std::int64_t offset,
                                                   std::int64_t count);

  /// Element `i` of `shape` has the row-major index `first + dot(i, index_strides)`. That describes
  /// a part of a transposed or reshaped array. No stride may be negative.
  [[nodiscard]] SHARDINIT_EXPORT static Shard strided(Shape global_shape, std::int64_t first,
                                                      Shape shape, Shape index_strides);

  /// The block that `rank` owns. Each mesh axis cuts its dimension into pieces of the size rounded
  /// up, as `torch.chunk` does, so the last pieces may be short or empty.
  [[nodiscard]] SHARDINIT_EXPORT static Shard of(const Shape& global_shape, const Mesh& mesh,
                                                 const Partition& partition, std::int64_t rank);

  [[nodiscard]] const Shape& global_shape() const { return global_shape_; }

  /// These three have one entry for each dimension of a block, and one in all for a flat range.
  /// A strided shard has its first index as its one offset, and its index strides as its steps.
  [[nodiscard]] const Shape& offset() const { return offset_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] const Shape& step() const { return step_; }

  [[nodiscard]] bool is_flat() const { return kind_ == Kind::kFlat; }
  [[nodiscard]] bool is_strided() const { return kind_ == Kind::kStrided; }
  [[nodiscard]] std::int64_t size() const { return element_count(shape_); }

 private:
  enum class Kind : std::uint8_t { kBlock, kFlat, kStrided };

  Shard(Shape global_shape, Shape offset, Shape shape, Shape step, Kind kind);

  Shape global_shape_;
  Shape offset_;
  Shape shape_;
  Shape step_;
  Kind kind_;
};

}  // namespace shardinit
