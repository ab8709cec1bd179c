// 2^28 elements on the GPU, beside cudaMemsetAsync and cuRAND's Philox, timed by CUDA events.

#include <benchmark/benchmark.h>
#include <cuda_runtime_api.h>
#include <curand.h>

#include <cstdio>
#include <functional>
#include <stdexcept>
#include <string>
#include <utility>

#include "core/plan.h"
#include "cuda/launch.h"
#include "cuda/status.h"
#include "shardinit/shardinit.h"

namespace shardinit::bench {
namespace {

using cuda::check;

constexpr std::int64_t kElements = std::int64_t{1} << 28;

/// Enough launches between two events that the first one's latency does not count.
constexpr int kLaunches = 10;

void check_curand(curandStatus_t status) {
  if (status != CURAND_STATUS_SUCCESS)
    throw std::runtime_error("cuRAND failed with status " + std::to_string(status));
}

void add_case(const std::string& name, const std::function<void()>& enqueue) {
  const auto measure = [enqueue](benchmark::State& state) {
    cudaEvent_t events[2];
    for (cudaEvent_t& event : events) check(cudaEventCreate(&event), "create an event");
    for ([[maybe_unused]] auto iteration : state) {
      enqueue();
      check(cudaEventRecord(events[0]), "record an event");
      for (int i = 0; i < kLaunches; ++i) enqueue();
      check(cudaEventRecord(events[1]), "record an event");
      check(cudaEventSynchronize(events[1]), "run a kernel");
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, events[0], events[1]), "read the events");
      state.SetIterationTime(milliseconds / 1e3);
    }
    for (cudaEvent_t event : events) check(cudaEventDestroy(event), "destroy an event");
    state.SetItemsProcessed(state.iterations() * kLaunches * kElements);
  };
  benchmark::RegisterBenchmark(name.c_str(), measure)->UseManualTime();
}

void add_all() {
  void* data = nullptr;
  check(cudaMalloc(&data, kElements * sizeof(float)), "allocate");
  add_case("memset/zero",
           [=] { check(cudaMemsetAsync(data, 0, kElements * sizeof(float)), "clear memory"); });

  curandGenerator_t generator = nullptr;
  check_curand(curandCreateGenerator(&generator, CURAND_RNG_PSEUDO_PHILOX4_32_10));
  auto* const floats = static_cast<float*>(data);
  add_case("curand/uniform",
           [=] { check_curand(curandGenerateUniform(generator, floats, kElements)); });
  add_case("curand/normal",
           [=] { check_curand(curandGenerateNormal(generator, floats, kElements, 0, 1)); });

  const auto add = [&](const std::string& name, const Distribution& distribution,
                       Algorithm algorithm, DType dtype, const Shard& shard) {
    add_case(name, [=] {
      cuda::fill({data, dtype, shard.shape()}, key(1), distribution, shard, nullptr, {algorithm});
    });
  };
  const Shard flat = Shard::whole({kElements});
  const Shard columns = Shard::block({kElements / 128, 1024}, {0, 128}, {kElements / 128, 128});
  const std::pair<std::string, Distribution> distributions[] = {
      {"uniform", Uniform{}}, {"normal", Normal{}}, {"truncated", TruncatedNormal{}}};
  for (const auto& [name, distribution] : distributions) {
    add("philox/" + name, distribution, Algorithm::kPhilox, DType::kFloat32, flat);
    add("philox/" + name + "/bfloat16", distribution, Algorithm::kPhilox, DType::kBfloat16, flat);
    add("philox/" + name + "/float8_e4m3fn", distribution, Algorithm::kPhilox, DType::kFloat8E4m3fn,
        flat);
    add("philox/" + name + "/columns_128", distribution, Algorithm::kPhilox, DType::kFloat32,
        columns);
    add("threefry/" + name, distribution, Algorithm::kThreefry, DType::kFloat32, flat);
  }

  using Kind = detail::FinishStep::Kind;
  for (const DType dtype : {DType::kFloat32, DType::kBfloat16, DType::kFloat8E4m3fn}) {
    const detail::FinishSteps finish{
        DType::kFloat32, {{Kind::kDividedBy, 3}, {.kind = Kind::kCast, .dtype = dtype}}};
    const detail::BoundPlan plan{detail::plan_fill({data, dtype, flat.shape()}, key(1), Normal{},
                                                   flat, Algorithm::kPhilox, finish)};
    add_case("philox/normal/divided/" + std::string(name_of(dtype)), [=] {
      cuda::launch_all({&plan, 1}, nullptr);
    });
  }
}

}  // namespace
}  // namespace shardinit::bench

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  try {
    shardinit::bench::add_all();
    benchmark::RunSpecifiedBenchmarks();
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
