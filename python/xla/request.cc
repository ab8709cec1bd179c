#include "python/xla/request.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <string_view>
#include <utility>

#include "core/dtypes.h"
#include "core/finish.h"
#include "core/refuse.h"

namespace shardinit::xla {
namespace {

using detail::refuse;

template <class Buffer>
Shape shape_of(const Buffer& buffer) {
  const auto sizes = buffer.dimensions();
  return Shape(sizes.begin(), sizes.end());
}

Shape batch_of(const WordBuffer& keys) {
  Shape shape = shape_of(keys);
  if (shape.empty() || shape.back() != 2)
    refuse("keys must have a last dimension of 2, but have shape ", shape);
  shape.pop_back();
  return shape;
}

template <class Type>
Type attribute(const ffi::Dictionary& attributes, std::string_view name) {
  const auto value = attributes.get<Type>(name);
  if (!value.has_value()) refuse("attribute '", name, "' is missing or has the wrong type");
  return *value;
}

ffi::DataType xla_type_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return ffi::DataType::F32;
    case DType::kBfloat16:
      return ffi::DataType::BF16;
    case DType::kFloat16:
      return ffi::DataType::F16;
    case DType::kFloat64:
      return ffi::DataType::F64;
    case DType::kUint32:
      return ffi::DataType::U32;
    case DType::kFloat8E4m3fn:
      return ffi::DataType::F8E4M3FN;
    case DType::kFloat8E5m2:
      return ffi::DataType::F8E5M2;
  }
  return ffi::DataType::INVALID;
}

DType dtype_of(ffi::DataType type) {
  for (const DType dtype : detail::kDTypes) {
    if (type == xla_type_of(dtype)) return dtype;
  }
  refuse("the result's dtype must be ", detail::float_dtype_names(), ", or uint32 for Bits");
}

Shape sizes(const ffi::Dictionary& attributes, std::string_view name, Shape otherwise) {
  if (!attributes.contains(name)) return otherwise;
  const auto span = attribute<ffi::Span<const std::int64_t>>(attributes, name);
  return {span.begin(), span.end()};
}

/// One axis of the result, and the part of it that a call writes.
struct ResultAxis {
  std::int64_t size = 0;
  std::int64_t start = 0;
  std::int64_t extent = 0;
  std::int64_t byte_stride = 0;
};

/// The result's axes, in the order of the keys' and then of the draw's.
std::vector<ResultAxis> axes_of(const ffi::AnyBuffer& out, const ffi::Dictionary& attributes) {
  const Shape shape = shape_of(out);
  const Shape start = sizes(attributes, "start", Shape(shape.size(), 0));
  const Shape extent = sizes(attributes, "extent", shape);
  Shape rising(shape.size());
  std::iota(rising.begin(), rising.end(), 0);
  const Shape order = sizes(attributes, "order", rising);
  if (!std::ranges::is_permutation(order, rising))
    refuse("order ", order, " is not an order of the axes of shape ", shape);

  std::vector<ResultAxis> axes(shape.size());
  std::int64_t stride = size_of(dtype_of(out.element_type()));
  const bool ranks_agree = start.size() == shape.size() && extent.size() == shape.size();
  for (std::size_t d = shape.size(); d-- > 0; stride *= shape[d]) {
    if (!ranks_agree || start[d] < 0 || extent[d] < 0 || extent[d] > shape[d] - start[d])
      refuse("start ", start, " and extent ", extent, " do not lie in the result's shape ", shape);
    const auto position = static_cast<std::size_t>(std::ranges::find(order, d) - order.begin());
    axes[position] = {shape[d], start[d], extent[d], stride};
  }
  return axes;
}

detail::KernelSpec spec_of(DType stored, const ffi::Dictionary& attributes) {
  const detail::ResolvedDistribution resolved{
      static_cast<detail::Family>(attribute<std::int32_t>(attributes, "family")),
      attribute<double>(attributes, "lower"), attribute<double>(attributes, "upper"),
      attribute<double>(attributes, "scale"), attribute<double>(attributes, "shift")};
  const Algorithm algorithm = algorithm_named(attribute<std::string_view>(attributes, "algorithm"));
  if (attributes.contains("first_word")) {
    detail::KernelSpec spec = detail::plan_kernel(resolved, stored, algorithm);
    if (spec.formula != detail::Formula::kThreefryBits) refuse("first_word needs threefry's bits");
    spec.takes_first_word = true;
    return spec;
  }
  if (!attributes.contains("finish")) return detail::plan_kernel(resolved, stored, algorithm);
  const auto finish = detail::parse_finish(attribute<std::string_view>(attributes, "finish"));
  return detail::plan_kernel(resolved, finish, stored, algorithm);
}

/// One key's plan, repeated for the keys that `batch` selects.
std::vector<detail::BoundPlan> for_each_key(detail::BoundPlan bound,
                                            std::span<const ResultAxis> batch) {
  // Whole axes that continue each other in memory make one row of copies.
  bound.copy_stride = batch.empty() ? 0 : batch.back().byte_stride;
  std::int64_t keys_in_step = 1;
  while (!batch.empty() && bound.copies == keys_in_step &&
         batch.back().byte_stride == bound.copies * bound.copy_stride) {
    bound.keys += 2 * batch.back().start * keys_in_step;
    bound.copies *= batch.back().extent;
    keys_in_step *= batch.back().size;
    batch = batch.first(batch.size() - 1);
  }

  std::vector<detail::BoundPlan> plans{bound};
  for (; !batch.empty(); batch = batch.first(batch.size() - 1)) {
    const ResultAxis& axis = batch.back();
    std::vector<detail::BoundPlan> repeated;
    for (std::int64_t i = 0; i < axis.extent; ++i) {
      for (detail::BoundPlan each : plans) {
        each.keys += 2 * (axis.start + i) * keys_in_step;
        each.plan.layout.data += i * axis.byte_stride;
        repeated.push_back(each);
      }
    }
    plans = std::move(repeated);
    keys_in_step *= axis.size;
  }
  return plans;
}

/// The plans for one result, from keys of shape `batch`.
std::vector<detail::BoundPlan> plans_for(const ffi::AnyBuffer& out, const std::uint32_t* keys,
                                         const Shape& batch, const WordBuffer* origin,
                                         const ffi::Dictionary& attributes) {
  const std::vector<ResultAxis> axes = axes_of(out, attributes);
  if (axes.size() < batch.size() ||
      !std::ranges::equal(batch, std::span(axes).first(batch.size()), {}, {}, &ResultAxis::size)) {
    refuse("the result's shape ", shape_of(out), " does not start with that of the keys, ", batch);
  }
  if (origin != nullptr && shape_of(*origin) != Shape{2})
    refuse("the origin must have shape (2,), not ", shape_of(*origin));

  auto* data = static_cast<std::byte*>(out.untyped_data());
  for (const ResultAxis& axis : axes) data += axis.start * axis.byte_stride;
  View view{data, dtype_of(out.element_type())};
  for (const ResultAxis& axis : std::span(axes).subspan(batch.size())) {
    view.shape.push_back(axis.extent);
    view.byte_strides.push_back(axis.byte_stride);
  }

  detail::BoundPlan bound{{}, keys, origin == nullptr ? nullptr : origin->typed_data()};
  bound.plan.spec = spec_of(view.dtype, attributes);
  // The block is planned at the array's corner and moved by the origin. So a last shard that XLA
  // has padded needs no care: its padding gets the values of other indices, which XLA drops.
  const auto global = attribute<ffi::Span<const std::int64_t>>(attributes, "shape");
  const Shard corner =
      Shard::block(Shape(global.begin(), global.end()), Shape(global.size(), 0), view.shape);
  if (std::ranges::count(axes, 0, &ResultAxis::extent) > 0) return {};
  bound.plan.layout = detail::plan_layout(view, corner);
  return for_each_key(bound, std::span(axes).first(batch.size()));
}

}  // namespace

std::vector<detail::BoundPlan> plans_of(const WordBuffer& keys, const WordBuffer* origin,
                                        const ffi::RemainingRets& results,
                                        const ffi::Dictionary& attributes) {
  const auto result = [&](std::size_t i) {
    auto buffer = results.get<ffi::AnyBuffer>(i);
    if (!buffer.has_value()) refuse("result ", i, " is missing, or is no array");
    return **buffer;
  };
  const Shape batch = batch_of(keys);
  const Shape rows = sizes(attributes, "rows", {});
  if (results.size() != std::max<std::size_t>(1, rows.size()))
    refuse("there are ", results.size(), " results for rows ", rows);
  if (rows.empty()) return plans_for(result(0), keys.typed_data(), batch, origin, attributes);

  std::vector<detail::BoundPlan> plans;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (batch.size() != 1 || rows[i] < 0 || rows[i] >= batch[0])
      refuse("keys of shape ", batch, " have no row ", rows[i]);
    const std::vector<detail::BoundPlan> more =
        plans_for(result(i), keys.typed_data() + 2 * rows[i], {}, origin, attributes);
    plans.insert(plans.end(), more.begin(), more.end());
  }
  return plans;
}

detail::FoldInBatch fold_in_batch_of(const WordBuffer& keys, const WordBuffer& numbers,
                                     const WordBuffer& out) {
  const Shape batch = batch_of(keys);
  if (shape_of(numbers) != batch || batch_of(out) != batch) {
    refuse("keys ", batch, ", numbers ", shape_of(numbers), " and result ", batch_of(out),
           " must have one shape");
  }
  return {keys.typed_data(), numbers.typed_data(), out.typed_data(), element_count(batch)};
}

}  // namespace shardinit::xla
