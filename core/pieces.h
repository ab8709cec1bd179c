#pragma once

// What a rank's buffer holds of a weight: its shape, and the pieces that make it up. Each piece is
// a strided set of one parameter's elements, or padding, and so is one fill for the kernels.

#include <cstddef>
#include <cstdint>
#include <vector>

#include "shardinit/weight.h"

namespace shardinit::detail {

/// One loop over a piece.
struct PieceAxis {
  std::int64_t extent = 0;
  std::int64_t index_stride = 0;  ///< The step in the parameter's global row-major index.
  std::size_t dimension = 0;      ///< The buffer's dimension that the loop moves along.
  std::int64_t step = 1;          ///< How far it moves there.
};

struct Piece {
  const Parameter* parameter = nullptr;  ///< Null for padding.
  std::int64_t first_index = 0;          ///< In the parameter's global array.
  Shape start;                           ///< In the buffer.
  std::vector<PieceAxis> axes;           ///< Outermost first.
};

struct LocalWeight {
  Shape shape;
  std::vector<Piece> pieces;  ///< They point into the weight. None if the rank has no part of it.
};

// These throw for a weight that cannot lie on the mesh.

[[nodiscard]] LocalWeight lay_out(const Parameter& parameter, const Mesh& mesh, std::int64_t rank);
[[nodiscard]] LocalWeight lay_out(const Fused& fused, const Mesh& mesh, std::int64_t rank);
[[nodiscard]] LocalWeight lay_out(const Flat& flat, const Mesh& mesh, std::int64_t rank);

/// The parameters of a weight, in order.
[[nodiscard]] std::vector<const Parameter*> parameters_of(const Parameter& parameter);
[[nodiscard]] std::vector<const Parameter*> parameters_of(const Fused& fused);
[[nodiscard]] std::vector<const Parameter*> parameters_of(const Flat& flat);

/// The same for whichever kind a variant holds.
template <class... Kinds>
[[nodiscard]] LocalWeight lay_out(const std::variant<Kinds...>& weight, const Mesh& mesh,
                                  std::int64_t rank) {
  return std::visit([&](const auto& kind) { return lay_out(kind, mesh, rank); }, weight);
}

template <class... Kinds>
[[nodiscard]] std::vector<const Parameter*> parameters_of(const std::variant<Kinds...>& weight) {
  return std::visit([](const auto& kind) { return parameters_of(kind); }, weight);
}

/// In elements.
[[nodiscard]] Shape row_major_strides(const Shape& shape);

}  // namespace shardinit::detail
