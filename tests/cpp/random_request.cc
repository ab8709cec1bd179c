#include "tests/cpp/random_request.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "core/scalar.h"
#include "core/words.h"

namespace shardinit::test {
namespace {

class Chooser {
 public:
  explicit Chooser(std::uint64_t seed) : engine_(seed) {}

  std::int64_t below(std::int64_t limit) {
    return static_cast<std::int64_t>(engine_() % static_cast<std::uint64_t>(limit));
  }
  bool one_in(std::int64_t n) { return below(n) == 0; }

  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[below(std::ssize(choices))];
  }

 private:
  std::mt19937_64 engine_;
};

DType random_dtype(Chooser& choose, const Distribution& distribution, Algorithm algorithm) {
  std::vector<DType> fitting;
  for (const DType dtype : detail::kDTypes) {
    if (detail::is_float(dtype) != std::holds_alternative<Bits>(distribution) &&
        detail::can_draw(algorithm, dtype)) {
      fitting.push_back(dtype);
    }
  }
  return fitting[static_cast<std::size_t>(choose.below(std::ssize(fitting)))];
}

/// Sizes on both sides of each width that the kernels treat specially.
Shape random_shape(Chooser& choose) {
  Shape shape(static_cast<std::size_t>(choose.among({0, 1, 1, 2, 2, 2, 2, 3, 3, 4, 6})));
  std::int64_t budget = choose.one_in(20) ? 150000 : 12000;
  for (std::int64_t& size : shape) {
    size = choose.among<std::int64_t>(
        {1, 2, 3, 4, 7, 8, 16, 20, 33, 64, 128, 131, 300, 1024, 4099, 70000});
    if (size > budget) size = 1 + choose.below(budget);
    budget /= size;
  }
  if (choose.one_in(2)) std::ranges::reverse(shape);
  if (!shape.empty() && choose.one_in(40)) shape.back() = 0;
  return shape;
}

Shard random_shard(Chooser& choose, const Shape& shape) {
  const std::int64_t count = element_count(shape);
  if (choose.one_in(4)) {
    // Across the carry of Threefry's counter, that of Philox's, or at the very end.
    const auto mark = choose.among<std::int64_t>(
        {count, std::int64_t{1} << 32, std::int64_t{1} << 34, INT64_MAX - count});
    return Shard::flat({INT64_MAX}, mark - choose.below(count + 1), count);
  }
  if (choose.one_in(4)) {
    // In any order, and so that they may interleave or repeat an index.
    Shape strides(shape.size());
    for (std::int64_t& stride : strides) stride = choose.among({0, 1, 1, 2, 4, 7, 64, 4099, 70000});
    const auto first =
        choose.among<std::int64_t>({0, (std::int64_t{1} << 32) - count, std::int64_t{1} << 34});
    return Shard::strided({INT64_MAX}, first + choose.below(8), shape, strides);
  }
  const std::int64_t unit = choose.among({1, 4});
  Shape global;
  Shape offset;
  Shape step;
  for (const std::int64_t size : shape) {
    const bool whole = choose.one_in(3);
    step.push_back(!whole && choose.one_in(8) ? 2 + choose.below(4) : 1);
    offset.push_back(whole ? 0 : unit * choose.below(6));
    global.push_back(offset.back() + size * step.back() + (whole ? 0 : unit * choose.below(6)));
  }
  if (count > 0 && choose.one_in(3) && !shape.empty()) {
    const std::int64_t rows_before_carry =
        (std::int64_t{1} << choose.among({32, 34})) / (element_count(global) / global[0]);
    offset[0] += rows_before_carry - std::min(rows_before_carry, shape[0] / 2 + offset[0]);
    global[0] += offset[0];
  }
  return Shard::block(global, offset, shape, step);
}

/// Permutes, spreads and reverses the dimensions in memory.
Shape random_strides(Chooser& choose, const Shape& shape, std::int64_t stride) {
  std::vector<std::size_t> order(shape.size());
  std::iota(order.rbegin(), order.rend(), 0);
  const bool permuted = choose.one_in(2);
  const bool spread = choose.one_in(2);
  for (std::size_t i = order.size(); permuted && i > 1; --i) {
    std::swap(order[i - 1],
              order[static_cast<std::size_t>(choose.below(static_cast<std::int64_t>(i)))]);
  }
  Shape strides(shape.size());
  for (const std::size_t d : order) {
    if (spread && choose.one_in(3)) stride *= 2;
    strides[d] = spread && choose.one_in(5) ? -stride : stride;
    stride *= std::max<std::int64_t>(1, shape[d] + (spread ? choose.below(2) : 0));
  }
  return strides;
}

Trial trial_of(Request request, std::int64_t skew) {
  const View& out = request.out;
  std::int64_t before = 0;
  std::int64_t after =
      size_of(out.dtype) * (out.byte_strides.empty() ? element_count(out.shape) : 1);
  for (std::size_t d = 0; d < out.byte_strides.size(); ++d) {
    (out.byte_strides[d] < 0 ? before : after) +=
        std::abs(out.byte_strides[d]) * std::max<std::int64_t>(0, out.shape[d] - 1);
  }
  std::vector<std::byte> buffer(static_cast<std::size_t>(before + after + 1024), kGuard);
  std::byte* const line =
      buffer.data() + 256 - reinterpret_cast<std::uintptr_t>(buffer.data()) % 64;
  request.out.data = line + before + skew * size_of(out.dtype);
  return {std::move(buffer), std::move(request)};
}

template <class Tag>
void write_element(const detail::Plan& plan, std::uint64_t index, std::byte* address) {
  std::uint32_t words[detail::kQuad];
  detail::quad_words<Tag::kAlgorithm>(plan.key, index / detail::kQuad, words);
  const auto element = detail::to_stored<Tag::kDType>(
      detail::scalar::transform<Tag>(words[index % detail::kQuad], plan.spec.coefficients));
  std::memcpy(address, &element, sizeof element);
}

/// The position of row-major element `flat` of `shape`.
void unravel(std::int64_t flat, const Shape& shape, Shape& position) {
  position.resize(shape.size());
  for (std::size_t d = shape.size(); d-- > 0; flat /= shape[d]) position[d] = flat % shape[d];
}

}  // namespace

Trial dense_trial(const Distribution& distribution, DType dtype, const Shard& shard,
                  Algorithm algorithm, std::int64_t skew) {
  return trial_of({{nullptr, dtype, shard.shape()},
                   key(2026).fold_in("weight"),
                   distribution,
                   shard,
                   algorithm},
                  skew);
}

Trial random_trial(std::uint64_t seed) {
  Chooser choose(seed);
  const auto distribution = choose.among<Distribution>(
      {Bits{}, Constant{1.5}, Uniform{-1, 3}, Uniform{95.1, 97.3}, Uniform{0, 1e-40}, Normal{},
       Normal{1, 0}, Normal{0, 1e-41}, Normal{0, 3e4}, TruncatedNormal{0.5, 0.02},
       TruncatedNormal{0, 1, 0, 1}, TruncatedNormal{0, 0.02, -100, 100},
       TruncatedNormal{0, 1, 3, HUGE_VAL}});
  const Algorithm algorithm = choose.one_in(3) ? Algorithm::kThreefry : Algorithm::kPhilox;
  const DType dtype = random_dtype(choose, distribution, algorithm);
  const Shape shape = random_shape(choose);
  const View out{nullptr, dtype, shape, random_strides(choose, shape, size_of(dtype))};
  const Shard shard = random_shard(choose, shape);
  return trial_of({out, key(seed * 0x9e3779b97f4a7c15U), distribution, shard, algorithm},
                  choose.below(33));
}

testing::AssertionResult holds_its_slice(const Trial& trial) {
  const View& out = trial.request.out;
  const Shard& shard = trial.request.shard;
  const detail::Plan plan = trial.request.plan();
  const auto write =
      detail::visit_kernel(plan.spec, []<class Tag>(Tag) { return &write_element<Tag>; });
  std::vector<std::byte> expected(trial.buffer.size(), kGuard);
  std::byte* const first =
      expected.data() + (static_cast<const std::byte*>(out.data) - trial.buffer.data());
  Shape position;
  for (std::int64_t i = 0, count = shard.size(); i < count; ++i) {
    unravel(i, out.shape, position);
    std::int64_t index = shard.is_flat() ? shard.offset()[0] + i : 0;
    if (shard.is_strided()) {
      index = std::inner_product(position.begin(), position.end(), shard.step().begin(),
                                 shard.offset()[0]);
    }
    for (std::size_t d = 0; !shard.is_flat() && !shard.is_strided() && d < position.size(); ++d) {
      index = index * shard.global_shape()[d] + shard.offset()[d] + position[d] * shard.step()[d];
    }
    const std::int64_t offset = out.byte_strides.empty()
                                    ? i * size_of(out.dtype)
                                    : std::inner_product(position.begin(), position.end(),
                                                         out.byte_strides.begin(), std::int64_t{0});
    write(plan, static_cast<std::uint64_t>(index), first + offset);
  }
  if (expected == trial.buffer) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "byte " << &*std::ranges::mismatch(expected, trial.buffer).in1 - first << " of a "
         << name_of(out.dtype) << " output of shape " << testing::PrintToString(out.shape)
         << " and strides " << testing::PrintToString(out.byte_strides) << " is wrong";
}

}  // namespace shardinit::test
