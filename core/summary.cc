// Adding summaries up, and the digests of tensors and models.

#include "shardinit/summary.h"

#include <algorithm>
#include <unordered_set>

#include "core/checksum.h"
#include "core/refuse.h"

namespace shardinit {
namespace {

static_assert(std::is_trivially_copyable_v<ShardSummary>);

/// `ShardSummary::checksum` of a vector of integers, or of a text's bytes.
template <class Range>
std::uint64_t checksum_of(const Range& range) {
  using Bits = std::make_unsigned_t<std::ranges::range_value_t<Range>>;
  std::uint64_t sum = 0;
  std::uint64_t index = 0;
  for (const auto element : range)
    sum += detail::element_hash(detail::salt_of(index++), static_cast<Bits>(element));
  return sum;
}

/// Chan's update, which never subtracts large sums of squares. Both must have finite values.
void add_moments(ShardSummary& total, const ShardSummary& other) {
  const auto own = static_cast<double>(total.count - total.nonfinite);
  const auto added = static_cast<double>(other.count - other.nonfinite);
  const double share = added / (own + added);
  const double rest = own / (own + added);
  const double step = other.mean - total.mean;
  total.mean += step * share;
  total.variance = total.variance * rest + other.variance * share + step * share * step * rest;
  total.min = std::min(total.min, other.min);
  total.max = std::max(total.max, other.max);
}

}  // namespace

void Histogram::widen(int wider) {
  if (wider <= exponent) return;
  constexpr std::size_t kHalf = kBins / 2;
  const int shift = std::min(wider - exponent, 8);
  const auto narrow = std::exchange(counts, {});
  for (std::size_t from_zero = 0; from_zero < kHalf; ++from_zero) {
    counts[kHalf + (from_zero >> shift)] += narrow[kHalf + from_zero];
    counts[kHalf - 1 - (from_zero >> shift)] += narrow[kHalf - 1 - from_zero];
  }
  exponent = wider;
}

ShardSummary& ShardSummary::operator+=(const ShardSummary& other) {
  if (count == nonfinite) {
    mean = other.mean;
    variance = other.variance;
    min = other.min;
    max = other.max;
  } else if (other.count > other.nonfinite) {
    add_moments(*this, other);
  }
  count += other.count;
  zeros += other.zeros;
  nonfinite += other.nonfinite;
  checksum += other.checksum;

  Histogram added = other.histogram;
  added.widen(histogram.exponent);
  histogram.widen(added.exponent);
  for (std::size_t bin = 0; bin < Histogram::kBins; ++bin)
    histogram.counts[bin] += added.counts[bin];
  return *this;
}

std::uint64_t digest(const TensorSummary& tensor) {
  if (tensor.summary.count != element_count(tensor.global_shape)) {
    detail::refuse("the summary of '", tensor.name, "' counts ", tensor.summary.count,
                   " elements, and its shape is ", tensor.global_shape,
                   ": add up the summaries of all its shards, with one of each set of replicas");
  }
  return checksum_of(std::array{checksum_of(tensor.dtype), checksum_of(tensor.global_shape),
                                tensor.summary.checksum});
}

std::uint64_t digest(std::span<const TensorSummary> model) {
  std::unordered_set<std::string_view> names;
  std::uint64_t sum = 0;
  for (const TensorSummary& tensor : model) {
    if (!names.insert(tensor.name).second)
      detail::refuse("the model has two tensors named '", tensor.name, "'");
    // A checksum is itself a sum. Without a second one, two tensors could swap names unnoticed.
    const std::uint64_t named = checksum_of(std::array{checksum_of(tensor.name), digest(tensor)});
    sum += checksum_of(std::array{named});
  }
  return sum;
}

}  // namespace shardinit
