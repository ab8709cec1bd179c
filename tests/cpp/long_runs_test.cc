// The CPU's paths for large fills and many keys, against small fills by the scalar kernels, which
// take none of them.

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "core/threefry/codes.h"
#include "core/threefry/words.h"
#include "cpu/schedule.h"
#include "cpu/task_set.h"
#include "tests/cpp/backends.h"

namespace shardinit::test {
namespace {

using detail::FinishStep;
using Bytes = std::vector<std::byte>;

Bytes bytes_for(std::int64_t count, DType dtype) {
  return Bytes(static_cast<std::size_t>(count * size_of(dtype)));
}

/// The values from a global index on, a hundred at a time.
void fill_plainly(Request request, std::int64_t first, std::int64_t count, std::byte* to) {
  const Shape global = request.shard.global_shape();
  for (std::int64_t done = 0; done < count; done += 100) {
    const std::int64_t length = std::min<std::int64_t>(100, count - done);
    request.out = {to + done * size_of(request.out.dtype), request.out.dtype, {length}};
    request.shard = Shard::flat(global, first + done, length);
    const detail::BoundPlan bound{request.plan()};
    cpu::run_plans({&bound, 1}, 1, cpu::InstructionSet::kScalar);
  }
}

/// For a block of a matrix, in row-major order.
Bytes plain_rows(const Request& request) {
  const Shard& shard = request.shard;
  Bytes bytes = bytes_for(shard.size(), request.out.dtype);
  for (std::int64_t row = 0; row < shard.shape()[0]; ++row) {
    fill_plainly(request, (shard.offset()[0] + row) * shard.global_shape()[1] + shard.offset()[1],
                 shard.shape()[1], bytes.data() + row * std::ssize(bytes) / shard.shape()[0]);
  }
  return bytes;
}

/// The output lies `skew` bytes after a cache line, and the bytes around it must stay zero.
Bytes filled(Request request, cpu::InstructionSet set, bool streaming = false,
             std::int64_t skew = 0) {
  const std::int64_t size = request.shard.size() * size_of(request.out.dtype);
  Bytes memory(static_cast<std::size_t>(size + 4 * cpu::kCacheLine));
  const auto past_line =
      static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(memory.data()) % cpu::kCacheLine);
  std::byte* const first = memory.data() + 2 * cpu::kCacheLine - past_line + skew;
  request.out.data = first;
  const detail::BoundPlan bound{request.plan()};
  cpu::CallSize call({&bound, 1});
  if (streaming) call.bytes = cpu::kLeastStreamingBytes;
  const cpu::TaskSet tasks(bound, call, set);
  for (std::int64_t task = 0; task < tasks.task_count(); ++task) tasks.run(task);
  cpu::flush_streaming();

  Bytes output(first, first + size);
  std::fill_n(first, size, std::byte{});
  EXPECT_TRUE(memory == Bytes(memory.size())) << "written outside the output";
  return output;
}

void expect_plain_values(const Request& request) {
  const Bytes expected = plain_rows(request);
  for (const cpu::InstructionSet set : cpu::supported_instruction_sets()) {
    for (const auto& [streaming, skew] : {std::pair{false, 0}, {true, 0}, {true, 16}}) {
      EXPECT_TRUE(filled(request, set, streaming, skew) == expected)
          << name_of(set) << ", " << name_of(request.out.dtype) << ", " << request.shard.size()
          << ", " << streaming << ", " << skew;
    }
  }
}

Request request_for(const Distribution& distribution, DType dtype, const Shard& shard,
                    Algorithm algorithm) {
  return {{nullptr, dtype, shard.shape()}, key(11), distribution, shard, algorithm};
}

TEST(LongRuns, ATableHasTheValuesOfTheTransformAndItsFinish) {
  const Shard shard = Shard::block({9, 5000}, {1, 3}, {3, 4001});
  for (const DType drawn : detail::kCodedDTypes) {
    for (const Distribution& distribution :
         std::vector<Distribution>{Uniform{-1, 3}, Normal{1, 2}, TruncatedNormal{}}) {
      Request request = request_for(distribution, drawn, shard, Algorithm::kThreefry);
      expect_plain_values(request);
      for (const DType stored : {drawn, DType::kFloat8E5m2, DType::kFloat32, DType::kFloat64}) {
        request.out.dtype = stored;
        request.finish = {
            drawn, {{FinishStep::Kind::kTimes, -0.3F}, {FinishStep::Kind::kCast, 0, 0, stored}}};
        expect_plain_values(request);
      }
    }
  }
}

TEST(LongRuns, ANormalHasItsTailsInARunOfAnyLength) {
  for (const std::int64_t count : {1024, 1152, 4096, 8192 + 128, 16384, 70001}) {
    const Shard shard = Shard::block({1, count}, {0, 0}, {1, count});
    Request request = request_for(Normal{1, 2}, DType::kFloat32, shard, Algorithm::kPhilox);
    expect_plain_values(request);
    request.finish = {DType::kFloat32, {{FinishStep::Kind::kTimes, -0.3F}}};
    expect_plain_values(request);
    // Its tails reach the bounds of the dtype.
    expect_plain_values(
        request_for(Normal{0, 140}, DType::kFloat8E4m3fn, shard, Algorithm::kPhilox));
  }
}

TEST(LongRuns, ANormalHasEvenTheTailsThatAreNearestToItsBody) {
  // One word in a million is in a tail although it is more than 2^22 from the nearer end.
  const Shard shard = Shard::whole({1, 1 << 23});
  expect_plain_values(request_for(Normal{}, DType::kFloat32, shard, Algorithm::kPhilox));
}

TEST(LongRuns, RowsOfWholeStepsHaveTheirValuesAcrossTheCarry) {
  const std::int64_t rows_to_carry = (std::int64_t{1} << 32) / 1000;
  const Shard shard = Shard::block({2 * rows_to_carry, 1000}, {rows_to_carry - 70, 200}, {99, 384});
  for (const Algorithm algorithm : {Algorithm::kPhilox, Algorithm::kThreefry}) {
    for (const DType dtype : {DType::kFloat32, DType::kBfloat16})
      expect_plain_values(request_for(Normal{}, dtype, shard, algorithm));
  }
}

TEST(LongRuns, ManyNarrowRowsHaveTheirValuesAcrossTheCarry) {
  const std::int64_t rows_to_carry = (std::int64_t{1} << 32) / 1000;
  for (const std::int64_t column : {200, 203}) {
    for (const std::int64_t width : {1, 4, 8, 12, 13, 16, 32}) {
      const Shard shard =
          Shard::block({2 * rows_to_carry, 1000}, {rows_to_carry - 70, column}, {1201, width});
      expect_plain_values(request_for(Uniform{}, DType::kFloat32, shard, Algorithm::kPhilox));
    }
  }
}

TEST(LongRuns, AChannelsLastWeightHasTheValuesOfARowMajorOne) {
  constexpr std::int64_t kFilters = 37;
  constexpr std::int64_t kChannels = 71;
  constexpr std::int64_t kFirst = (std::int64_t{1} << 32) / (kChannels * 9) - 29;
  const Shard shard =
      Shard::block({2 * kFirst, kChannels, 9}, {kFirst, 0, 0}, {kFilters, kChannels, 9});
  for (const DType dtype :
       {DType::kFloat32, DType::kBfloat16, DType::kFloat64, DType::kFloat8E5m2}) {
    const std::int64_t size = size_of(dtype);
    Request request = request_for(Normal{}, dtype, shard, Algorithm::kPhilox);
    Bytes row_major = bytes_for(shard.size(), dtype);
    fill_plainly(request, kFirst * kChannels * 9, shard.size(), row_major.data());
    Bytes expected(row_major.size());
    for (std::int64_t i = 0; i < shard.size(); ++i) {
      const std::int64_t place = (i / (9 * kChannels) * 9 + i % 9) * kChannels + i / 9 % kChannels;
      std::copy_n(row_major.data() + i * size, size, expected.data() + place * size);
    }
    request.out.byte_strides = {9 * kChannels * size, size, kChannels * size};
    for (const cpu::InstructionSet set : cpu::supported_instruction_sets())
      EXPECT_TRUE(filled(request, set) == expected) << name_of(set) << ", " << name_of(dtype);
  }
}

TEST(LongRuns, ManyKeysWithAFewValuesEachEqualSingleFills) {
  constexpr std::int64_t kKeys = 3001;
  std::vector<std::uint32_t> keys(2 * kKeys);
  cpu::fill(view(keys), key(1), Bits{}, Shard::whole({2 * kKeys}));
  for (const Algorithm algorithm : {Algorithm::kPhilox, Algorithm::kThreefry}) {
    for (const std::int64_t width : {1, 3}) {
      const Shard shard = Shard::block({9, 7}, {2, 3}, {width, width});
      Request request = request_for(Normal{}, DType::kBfloat16, shard, algorithm);
      Bytes expected;
      for (std::size_t i = 0; i < keys.size(); i += 2) {
        request.key = {{keys[i], keys[i + 1]}};
        std::ranges::copy(plain_rows(request), std::back_inserter(expected));
      }
      for (const cpu::InstructionSet set : cpu::supported_instruction_sets()) {
        Bytes found(expected.size());
        request.out.data = found.data();
        const detail::BoundPlan bound{request.plan(), keys.data(), nullptr, kKeys};
        cpu::run_plans({&bound, 1}, 2, set);
        EXPECT_TRUE(found == expected) << name_of(set) << ", " << width;
      }
    }
  }
}

TEST(LongRuns, TheFirstWordIsThatOfEachElementsBlock) {
  const std::vector<std::uint32_t> keys = {0, 0, 5, 6};
  for (const std::int64_t width : {2, 700, 5000}) {
    std::vector<std::uint32_t> expected;
    for (const Key each : {key(0), Key{{5, 6}}}) {
      for (std::int64_t i = 0; i < 2 * width; ++i) {
        const auto index = static_cast<std::uint64_t>(i / width * 9000 + i % width);
        expected.push_back(detail::threefry(each, detail::split(index)).words[0]);
      }
    }
    EXPECT_EQ(expected[0], 0x6b200159U);  // Published with Threefry.
    Request request = request_for(
        Bits{}, DType::kUint32, Shard::block({2, 9000}, {0, 0}, {2, width}), Algorithm::kThreefry);
    for (const cpu::InstructionSet set : cpu::supported_instruction_sets()) {
      std::vector<std::uint32_t> found(expected.size());
      request.out.data = found.data();
      detail::BoundPlan bound{request.plan(), keys.data(), nullptr, 2};
      bound.plan.spec.takes_first_word = true;
      cpu::run_plans({&bound, 1}, 1, set);
      EXPECT_TRUE(found == expected) << name_of(set) << ", " << width;
    }
  }
}

}  // namespace
}  // namespace shardinit::test
