// What only a GPU, or the stand-in of ./dev ptx, can show. The suites that run on each back end run
// on it too.

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <future>
#include <memory>
#include <vector>

#include "cpu/schedule.h"
#include "cuda/driver.h"
#include "cuda/launch.h"
#include "cuda/spot_check.h"
#include "shardinit/shardinit.h"
#include "tests/cpp/device_buffer.h"
#include "tests/cpp/refusal.h"

namespace shardinit::test {
namespace {

using cuda::check;
using testing::AssertionResult;

class Gpu : public testing::Test {
 protected:
  void SetUp() override {
    if (cuda::device_count() == 0) GTEST_SKIP() << "needs a GPU";
  }
};

class GpuPair : public testing::Test {
 protected:
  void SetUp() override {
    if (cuda::device_count() < 2) GTEST_SKIP() << "needs a GPU, and a second one";
  }
  void TearDown() override {
    if (!IsSkipped()) check(cudaSetDevice(0), "select a device");
  }
};

constexpr std::int64_t kCount = 10000;
constexpr std::size_t kBytes = kCount * sizeof(float);

/// On the current device.
std::shared_ptr<CUstream_st> new_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return {stream, cudaStreamDestroy};
}

void fill_normal(void* data, Key key, cudaStream_t stream, std::int64_t count = kCount) {
  cuda::fill({data, DType::kFloat32, {count}}, key, Normal{}, Shard::whole({count}), stream);
}

/// Whether memory has the bits that the CPU gives the normals from index `first` on. It compares in
/// pieces and keeps their buffers, as fresh pages would cost more than all the rest.
AssertionResult equals_cpu(const void* data, Key key, std::int64_t count = kCount,
                           std::int64_t first = 0) {
  check(cudaDeviceSynchronize(), "run a kernel");
  const std::int64_t piece = std::min<std::int64_t>(count, 1 << 22);
  std::vector<float> expected(static_cast<std::size_t>(piece));
  std::vector<float> actual(expected.size());
  for (std::int64_t done = 0; done < count; done += piece) {
    const std::int64_t length = std::min(piece, count - done);
    const std::size_t bytes = static_cast<std::size_t>(length) * sizeof(float);
    cpu::fill({expected.data(), DType::kFloat32, {length}}, key, Normal{},
              Shard::flat({first + count}, first + done, length));
    check(
        cudaMemcpy(actual.data(), static_cast<const float*>(data) + done, bytes, cudaMemcpyDefault),
        "copy from the GPU");
    if (std::memcmp(actual.data(), expected.data(), bytes) != 0)
      return testing::AssertionFailure() << "they differ in the piece from element " << done;
  }
  return testing::AssertionSuccess();
}

/// A global capture fails if anything in it allocates at once or waits.
std::shared_ptr<CUgraphExec_st> capture(cudaStream_t stream, const std::function<void()>& enqueue) {
  cudaGraph_t graph = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), "begin a capture");
  enqueue();
  check(cudaStreamEndCapture(stream, &graph), "end a capture");
  cudaGraphExec_t replay = nullptr;
  check(cudaGraphInstantiate(&replay, graph, 0), "instantiate a graph");
  check(cudaGraphDestroy(graph), "destroy a graph");
  return {replay, cudaGraphExecDestroy};
}

/// There no kernel is loaded yet, no device has a context, and a capture that fails ends with it.
void expect_in_a_new_process(const std::function<AssertionResult()>& test) {
  const auto run = [&] {
    const AssertionResult result = test();
    std::fputs(result.message(), stderr);
    std::_Exit(result ? 0 : 1);
  };
  testing::FLAGS_gtest_death_test_style = "threadsafe";  // It starts the program again.
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "");
}

TEST_F(Gpu, AGraphCapturesTheFirstFillAndReplaysIt) {
  expect_in_a_new_process([] {
    const auto stream = new_stream();
    const DeviceBuffer device(kBytes);
    check(cudaMemset(device.data(), 0, kBytes), "clear memory");
    const auto replay =
        capture(stream.get(), [&] { fill_normal(device.data(), key(1), stream.get()); });
    if (equals_cpu(device.data(), key(1))) return testing::AssertionFailure() << "it ran at once";
    check(cudaGraphLaunch(replay.get(), stream.get()), "launch a graph");
    return equals_cpu(device.data(), key(1));
  });
}

TEST_F(Gpu, AGraphFillsMemoryThatItAllocates) {
  expect_in_a_new_process([] {
    const auto stream = new_stream();
    void* data = nullptr;
    const auto replay = capture(stream.get(), [&] {
      check(cudaMallocAsync(&data, kBytes, stream.get()), "allocate in a graph");
      fill_normal(data, key(2), stream.get());
    });
    check(cudaGraphLaunch(replay.get(), stream.get()), "launch a graph");
    return equals_cpu(data, key(2));
  });
}

TEST_F(Gpu, OneModelMayHavePooledManagedAndPinnedBuffers) {
  const auto stream = new_stream();
  const DeviceBuffer plain(kBytes);
  void* pooled = nullptr;
  void* managed = nullptr;
  void* pinned = nullptr;
  check(cudaMallocAsync(&pooled, kBytes, stream.get()), "allocate from a pool");
  check(cudaMallocManaged(&managed, kBytes, cudaMemAttachGlobal), "allocate managed memory");
  check(cudaMallocHost(&pinned, kBytes), "allocate pinned memory");

  std::vector<Parameter> model;
  std::vector<View> buffers;
  for (void* data : {static_cast<void*>(plain.data()), pooled, managed, pinned}) {
    model.push_back({"layer" + std::to_string(model.size()), {100, kCount / 100}, Normal{}});
    buffers.push_back({data, DType::kFloat32, {kCount}});
  }
  cuda::fill(buffers, key(3), model, {}, 0, stream.get());
  for (std::size_t i = 0; i < model.size(); ++i)
    EXPECT_TRUE(equals_cpu(buffers[i].data, key(3).fold_in(model[i].name))) << model[i].name;

  check(cudaFree(pooled), "free");
  check(cudaFree(managed), "free");
  check(cudaFreeHost(pinned), "free");
}

TEST_F(Gpu, ABatchOfStridedShardsEqualsTheCpusAndIsCheckedFirst) {
  const auto batch_in = [](float* data) {
    return std::vector<Fill>{
        {view(data, {30, 100}), key(1), Normal{}, Shard::strided({100, 90}, 7, {30, 100}, {2, 90})},
        {view(data + 3000, 1001), key(2), Uniform{}, Shard::flat({50, 50}, 3, 1001)},
        {view(data + 4001, 0), key(3), Normal{}, Shard::whole({0})},
        // These two are the even and the odd elements of the rest.
        {{data + 4002, DType::kFloat32, {2999}, {8}}, key(4), Constant{3}, Shard::whole({2999})},
        {{data + 4001, DType::kFloat32, {3, 1000}, {8000, 8}},
         key(5),
         TruncatedNormal{},
         Shard::strided({1000}, 0, {3, 1000}, {0, 1})}};
  };
  std::vector<float> expected(kCount);
  std::vector<float> found(kCount);
  const DeviceBuffer device(std::as_bytes(std::span(found)));
  std::vector<Fill> batch = batch_in(reinterpret_cast<float*>(device.data()));

  batch.push_back({view(expected), key(6), Normal{}, Shard::whole({kCount})});
  EXPECT_TRUE(refuses("ordinary host memory", [&] { cuda::fill(batch, nullptr); }));
  device.read(0, std::as_writable_bytes(std::span(found)));
  EXPECT_TRUE(found == expected) << "a refused batch has written";

  batch.pop_back();
  cuda::fill(batch, nullptr);
  cpu::fill(batch_in(expected.data()));
  device.read(0, std::as_writable_bytes(std::span(found)));
  EXPECT_TRUE(found == expected);
}

TEST_F(Gpu, EveryKernelLoadsAndPassesItsSpotCheck) {
  cuda::load_kernels(0);
  cuda::spot_check(0, [](const detail::BoundPlan& bound) { cpu::run_plans({&bound, 1}, 1); });
  EXPECT_TRUE(refuses<std::runtime_error>(
      "other values than the CPU", [] { cuda::spot_check(0, [](const detail::BoundPlan&) {}); }));
}

TEST_F(Gpu, HostMemoryAndMisalignedMemoryAreRefused) {
  std::vector<float> host(kCount);
  const DeviceBuffer device(kBytes + 1);
  EXPECT_TRUE(refuses("ordinary host memory", [&] { fill_normal(host.data(), key(1), nullptr); }));
  EXPECT_TRUE(
      refuses("multiples of 4 bytes", [&] { fill_normal(device.data() + 1, key(1), nullptr); }));
}

// The largest batch has more keys than its grid has threads.
TEST_F(Gpu, KeysFoldedThereEqualTheCpus) {
  for (const std::uint32_t count : {1U, 256U, 1000U, (1U << 20) + 3}) {
    std::vector<Key> parents;
    std::vector<std::uint32_t> numbers;
    std::vector<Key> expected;
    for (std::uint32_t i = 0; i < count; ++i) {
      parents.push_back(key((i + 1) * 0x9e3779b97f4a7c15U));
      numbers.push_back(~i * 0x85ebca6bU);
      expected.push_back(parents.back().fold_in(numbers.back()));
    }
    const DeviceBuffer device_parents(std::as_bytes(std::span(parents)));
    const DeviceBuffer device_numbers(std::as_bytes(std::span(numbers)));
    const DeviceBuffer device_children(count * sizeof(Key));
    cuda::launch(detail::FoldInBatch{device_parents.words(), device_numbers.words(),
                                     device_children.words(), count},
                 nullptr);
    std::vector<Key> children(count);
    device_children.read(0, std::as_writable_bytes(std::span(children)));
    EXPECT_TRUE(children == expected) << count << " keys";
  }
}

/// Three copies of a normal draw, whose keys and origin the kernel reads from device memory.
void fill_copies(const DeviceBuffer& out, std::span<const Key, 3> keys, std::uint64_t origin) {
  const DeviceBuffer device_keys(std::as_bytes(keys));
  const DeviceBuffer device_origin(std::as_bytes(std::span(&origin, 1)));
  detail::BoundPlan bound{detail::plan_fill({out.data(), DType::kFloat32, {kCount}}, key(0),
                                            Normal{}, Shard::whole({kCount}), Algorithm::kPhilox)};
  bound.keys = device_keys.words();
  bound.origin = device_origin.words();
  bound.copies = keys.size();
  cuda::launch(bound, nullptr);
  check(cudaDeviceSynchronize(), "run a kernel");
}

TEST_F(Gpu, KeysAndAnOriginInDeviceMemoryReplaceThePlans) {
  const Key keys[] = {key(0x500000006U), key(7), key(UINT64_MAX)};
  const std::int64_t origin = (std::int64_t{5} << 32) - 4001;
  const DeviceBuffer out(3 * kBytes);
  fill_copies(out, keys, origin);
  // This origin says that the draw lies on other devices, so nothing is written.
  fill_copies(out, keys, std::uint64_t{1} << 63);
  for (std::size_t i = 0; i < 3; ++i)
    EXPECT_TRUE(equals_cpu(out.data() + i * kBytes, keys[i], kCount, origin)) << "copy " << i;
}

TEST_F(Gpu, RowsMoreThanFourGibibytesApartEqualTheCpus) {
  constexpr std::int64_t kStride = (std::int64_t{1} << 32) + 2 * kBytes;
  const DeviceBuffer device(kStride + kBytes);
  cuda::fill({device.data(), DType::kFloat32, {2, kCount}, {kStride, 4}}, key(4), Normal{},
             Shard::whole({2, kCount}), nullptr);
  EXPECT_TRUE(equals_cpu(device.data(), key(4)));
  EXPECT_TRUE(equals_cpu(device.data() + kStride, key(4), kCount, kCount));
}

// Each thread gets several rows only in a shard this large.
TEST_F(Gpu, ALargeShardOfNarrowRowsEqualsTheCpus) {
  constexpr std::int64_t kRows = (1 << 15) + 5;
  for (const std::int64_t column : {64, 67}) {
    const Shard shard = Shard::block({kRows, 1 << 20}, {0, column}, {kRows, 64});
    std::vector<std::uint32_t> expected(static_cast<std::size_t>(shard.size()));
    std::vector<std::uint32_t> actual(expected.size());
    const DeviceBuffer device(std::as_bytes(std::span(actual)));
    cpu::fill({expected.data(), DType::kFloat32, shard.shape()}, key(9), Normal{}, shard);
    cuda::fill({device.data(), DType::kFloat32, shard.shape()}, key(9), Normal{}, shard, nullptr);
    device.read(0, std::as_writable_bytes(std::span(actual)));
    EXPECT_TRUE(actual == expected) << "from column " << column;
  }
}

TEST_F(Gpu, ThirtyTwoGibibytesEqualTheCpus) {
  constexpr std::int64_t kMany = std::int64_t{1} << 33;
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "measure memory");
  if (free < std::size_t{33} << 30) GTEST_SKIP() << "needs a GPU with 33 GiB free";
  const DeviceBuffer device(kMany * sizeof(float));
  fill_normal(device.data(), key(5), nullptr, kMany);
  EXPECT_TRUE(equals_cpu(device.data(), key(5), kMany));
}

bool has_context(int device) {
  const auto get_state = reinterpret_cast<decltype(&cuDevicePrimaryCtxGetState)>(
      cuda::driver_function("cuDevicePrimaryCtxGetState"));
  unsigned flags = 0;
  int is_active = 0;
  check(static_cast<cudaError_t>(get_state(device, &flags, &is_active)), "look for a context");
  return is_active != 0;
}

TEST_F(GpuPair, AThreadWithNoContextFillsTheSecondAndLeavesTheFirstAlone) {
  expect_in_a_new_process([] {
    check(cudaSetDevice(1), "select a device");
    const auto stream = new_stream();
    const DeviceBuffer device(kBytes);
    void* managed = nullptr;
    check(cudaMallocManaged(&managed, kBytes, cudaMemAttachGlobal), "allocate managed memory");
    const auto fill_both = [&] {
      fill_normal(device.data(), key(6), stream.get());
      fill_normal(managed, key(7), stream.get());
      return cuda::current_device();
    };
    if (std::async(std::launch::async, fill_both).get())
      return testing::AssertionFailure() << "the thread was left with a context";
    if (has_context(0) || !has_context(1))
      return testing::AssertionFailure() << "GPU 1 is not the only one with a context";
    const AssertionResult on_device = equals_cpu(device.data(), key(6));
    return on_device ? equals_cpu(managed, key(7)) : on_device;
  });
}

TEST_F(GpuPair, AFillOnTheOtherKeepsTheCurrentDevice) {
  check(cudaSetDevice(1), "select a device");
  const auto stream = new_stream();
  const DeviceBuffer device(kBytes);
  check(cudaSetDevice(0), "select a device");
  fill_normal(device.data(), key(8), stream.get());
  EXPECT_EQ(cuda::current_device(), 0);
  check(cudaSetDevice(1), "select a device");
  EXPECT_TRUE(equals_cpu(device.data(), key(8)));
}

TEST_F(GpuPair, BuffersOnBothAreRefused) {
  const DeviceBuffer first(kBytes);
  check(cudaSetDevice(1), "select a device");
  const DeviceBuffer second(kBytes);
  const std::vector<Parameter> model{{"a", {kCount}, Normal{}}, {"b", {kCount}, Normal{}}};
  const std::vector<View> buffers{{first.data(), DType::kFloat32, {kCount}},
                                  {second.data(), DType::kFloat32, {kCount}}};
  EXPECT_TRUE(
      refuses("devices 0 and 1", [&] { cuda::fill(buffers, key(1), model, {}, 0, nullptr); }));
}

}  // namespace
}  // namespace shardinit::test
