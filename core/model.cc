// From a model's description and a rank's buffers to a batch: names, ties and addresses.

#include "core/model.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <tuple>
#include <unordered_map>

#include "core/batch.h"
#include "core/dtypes.h"
#include "core/pieces.h"
#include "core/refuse.h"

namespace shardinit::detail {
namespace {

/// A model's parameters on all ranks, by name.
class Parameters {
 public:
  explicit Parameters(std::size_t expected) { by_name_.reserve(expected); }

  void add(const Parameter& parameter) {
    if (!by_name_.emplace(parameter.name, &parameter).second) {
      refuse("two parameters are named '", parameter.name,
             "', and would get the same values: if they should, rename one and set its tied_to");
    }
  }

  /// The parameter whose name and distribution decide this one's values.
  [[nodiscard]] const Parameter& source_of(const Parameter& parameter) const {
    if (parameter.tied_to.empty()) return parameter;
    const auto found = by_name_.find(parameter.tied_to);
    if (found == by_name_.end()) {
      refuse("it is tied to '", parameter.tied_to,
             "', which is not in the model: list that too, with only_on if other ranks hold it");
    }
    const Parameter& source = *found->second;
    if (!source.tied_to.empty())
      refuse("it is tied to '", source.name, "', which is itself tied to '", source.tied_to, "'");
    if (source.global_shape != parameter.global_shape) {
      refuse("it has global shape ", parameter.global_shape, ", but is tied to '", source.name,
             "' of ", source.global_shape);
    }
    if (parameter.distribution != Distribution() && parameter.distribution != source.distribution)
      refuse("it is tied to '", source.name, "', but has another distribution: leave it out");
    return source;
  }

 private:
  std::unordered_map<std::string_view, const Parameter*> by_name_;
};

/// Checks a buffer, and gives its byte stride for each dimension of `shape`.
Shape strides_of(const View& buffer, const Shape& shape) {
  if (buffer.data == nullptr && shape.size() == 1 && shape[0] == 0)
    return {0};  // Other ranks hold the weight.
  check_holds(buffer, shape, false);
  if (!is_row_major(buffer)) {
    std::ignore = plan_layout(buffer, Shard::whole(shape));
    return buffer.byte_strides;
  }
  Shape strides = row_major_strides(shape);
  for (std::int64_t& stride : strides) stride *= size_of(buffer.dtype);
  return strides;
}

/// One number for each loop of a piece.
template <class NumberOf>
Shape along_axes(const Piece& piece, NumberOf number_of) {
  Shape numbers(piece.axes.size());
  std::ranges::transform(piece.axes, numbers.begin(), number_of);
  return numbers;
}

/// The memory of a piece.
View view_of(const Piece& piece, const View& buffer, const Shape& strides) {
  View out{nullptr, buffer.dtype, along_axes(piece, &PieceAxis::extent)};
  if (element_count(out.shape) == 0) return out;
  out.byte_strides = along_axes(piece, [&](const PieceAxis& axis) {
    return axis.extent == 1 ? 0 : axis.step * strides[axis.dimension];
  });
  auto* data = static_cast<std::byte*>(buffer.data);
  for (std::size_t d = 0; d < strides.size(); ++d) data += piece.start[d] * strides[d];
  out.data = data;
  return out;
}

Plan plan_padding(View out, Algorithm algorithm) {
  // Raw words take no constant, but their zero has the bits of float32's.
  if (out.dtype == DType::kUint32) out.dtype = DType::kFloat32;
  return plan_fill(out, {}, Constant{0}, Shard::whole(out.shape), algorithm);
}

Plan plan_values(const Piece& piece, const View& out, Key key, const Parameter& source,
                 Algorithm algorithm) {
  const Shard shard = Shard::strided(source.global_shape, piece.first_index, out.shape,
                                     along_axes(piece, &PieceAxis::index_stride));
  return plan_fill(out, key.fold_in(source.name), source.distribution, shard, algorithm);
}

/// A message names the buffer of a weight by this and the name of its first parameter.
std::string_view opening_for(const std::vector<const Parameter*>& parts) {
  return parts.size() == 1 ? "parameter '" : "the weight that starts with parameter '";
}

template <class Kind>
std::string describe(const Kind& weight) {
  const std::vector<const Parameter*> parts = parameters_of(weight);
  return std::string(opening_for(parts)) + parts.front()->name + "'";
}

}  // namespace

template <class Kind>
std::vector<BoundPlan> plan_model(std::span<const View> buffers, Key key,
                                  std::span<const Kind> model, const Mesh& mesh, std::int64_t rank,
                                  Algorithm algorithm) {
  if (buffers.size() != model.size()) {
    refuse("there are ", buffers.size(), " buffers for ", model.size(),
           std::is_same_v<Kind, Parameter> ? " parameters" : " weights");
  }
  Parameters parameters(model.size());
  for (const Kind& weight : model) {
    for (const Parameter* parameter : parameters_of(weight)) parameters.add(*parameter);
  }

  std::vector<BoundPlan> plans;
  std::vector<std::size_t> weight_of_plan;
  plans.reserve(model.size());
  for (std::size_t i = 0; i < model.size(); ++i) {
    const LocalWeight local = lay_out(model[i], mesh, rank);
    const std::vector<const Parameter*> parts = parameters_of(model[i]);
    // Other ranks' parameters are checked too, so that a bad one stops every rank.
    for (const Parameter* parameter : parts) {
      const auto check = [&] {
        const Parameter& source = parameters.source_of(*parameter);
        if (source.distribution == Distribution() && is_float(buffers[i].dtype))
          refuse("it needs a distribution or tied_to: the default, Bits, needs dtype uint32");
        std::ignore = resolve(source.distribution, source.global_shape, DType::kFloat32, algorithm);
      };
      in_context(check, "parameter '", parameter->name, "'");
    }
    const Shape strides = in_context([&] { return strides_of(buffers[i], local.shape); },
                                     opening_for(parts), parts.front()->name, "'");
    for (const Piece& piece : local.pieces) {
      const View out = view_of(piece, buffers[i], strides);
      const auto plan = [&] {
        return plan_values(piece, out, key, parameters.source_of(*piece.parameter), algorithm);
      };
      plans.push_back({piece.parameter == nullptr
                           ? plan_padding(out, algorithm)
                           : in_context(plan, "parameter '", piece.parameter->name, "'")});
      weight_of_plan.push_back(i);
    }
  }
  if (const auto clash = drop_repeats_and_find_clash(plans)) {
    refuse(describe(model[weight_of_plan[clash->first]]), " and ",
           describe(model[weight_of_plan[clash->second]]),
           " have other values for the same memory: give each a buffer, or tie them with one "
           "partition");
  }
  return plans;
}

template std::vector<BoundPlan> plan_model(std::span<const View>, Key, std::span<const Weight>,
                                           const Mesh&, std::int64_t, Algorithm);
template std::vector<BoundPlan> plan_model(std::span<const View>, Key, std::span<const Parameter>,
                                           const Mesh&, std::int64_t, Algorithm);

}  // namespace shardinit::detail
