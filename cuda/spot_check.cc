#include "cuda/spot_check.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/kernel_list.h"
#include "cuda/driver.h"
#include "cuda/launch.h"
#include "cuda/status.h"

namespace shardinit::cuda {
namespace {

using detail::FinishStep;
using detail::KernelSpec;

/// One element of a normal in 500 takes another path, so these meet both. The rows are ragged, and
/// the indices pass a multiple of 2^32.
constexpr std::int64_t kRows = 3;
constexpr std::int64_t kColumns = 1021;
constexpr std::int64_t kIndexStride = 4099;

/// What a kernel reads and writes. As under JAX, the key and the origin are in device memory.
struct Memory {
  std::uint32_t key[2] = {0x243f6a88U, 0x85a308d3U};
  std::uint32_t origin[2] = {UINT32_MAX - 5002, 6};
  std::byte out[kRows * kColumns * sizeof(double)] = {};
};

/// Between them these have every formula of both algorithms, in every dtype.
std::vector<Distribution> sample_distributions() {
  const Uniform rescaled{1 + 0x1p-30, 1.3};
  return {Bits{},
          Constant{1.5},
          Uniform{-1, 1},
          rescaled,
          Normal{},
          TruncatedNormal{},
          TruncatedNormal{0, 1, -1, 3}};
}

/// Adds the kernels that follow this draw with a finish: as many steps as each has room for.
void add_finishes(const detail::ResolvedDistribution& resolved, DType drawn, Algorithm algorithm,
                  std::vector<KernelSpec>& specs) {
  using enum FinishStep::Kind;
  for (const DType stored : detail::kFloatDTypes) {
    detail::FinishSteps finish{drawn, {}};
    if (detail::allows_steps(drawn, stored))
      finish.steps = {{kTimes, -0.375F}, {kDividedBy, 1.75F}, {kClamped, -0.5F, 0.25F}};
    finish.steps.push_back({.kind = kCast, .dtype = stored});
    specs.push_back(detail::plan_kernel(resolved, finish, stored, algorithm));
  }
}

std::vector<KernelSpec> sample_specs() {
  std::vector<KernelSpec> specs;
  for (const Algorithm algorithm : {Algorithm::kPhilox, Algorithm::kThreefry}) {
    for (const Distribution& distribution : sample_distributions()) {
      for (const DType dtype : detail::kDTypes) {
        if (detail::is_float(dtype) == std::holds_alternative<Bits>(distribution) ||
            !detail::can_draw(algorithm, dtype))
          continue;
        const auto resolved = detail::resolve(distribution, {}, dtype, algorithm);
        specs.push_back(detail::plan_kernel(resolved, dtype, algorithm));
        if (detail::is_working(dtype) && detail::takes_finish(specs.back().formula))
          add_finishes(resolved, dtype, algorithm, specs);
      }
    }
  }
  return specs;
}

BoundPlan plan_in(Memory* memory, const KernelSpec& spec) {
  const Shard shard = Shard::block({kRows, kIndexStride}, {0, 0}, {kRows, kColumns});
  const detail::Layout layout =
      detail::plan_layout({memory->out, spec.dtype, shard.shape()}, shard);
  return {{{}, spec, layout}, memory->key, memory->origin};
}

detail::FoldInBatch fold_in(Memory* memory) {
  return {memory->key, memory->origin, reinterpret_cast<std::uint32_t*>(memory->out), 1};
}

/// A Memory on the current device, and a stream that waits for no other.
class Trial {
 public:
  Trial() {
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
    stream_.reset(stream, cudaStreamDestroy);
    void* memory = nullptr;
    check(cudaMalloc(&memory, sizeof(Memory)), "allocate memory to try the kernels in");
    on_device_.reset(static_cast<Memory*>(memory), cudaFree);
  }

  /// Whether `on_gpu` and `on_cpu` leave the same bytes in a fresh Memory.
  bool agree(auto on_gpu, auto on_cpu) {
    std::vector<Memory> on_host(2);
    Memory& expected = on_host[0];
    Memory& found = on_host[1];
    copy(on_device_.get(), &expected);
    on_gpu(on_device_.get(), stream_.get());
    copy(&found, on_device_.get());
    on_cpu(&expected);
    return std::ranges::equal(found.out, expected.out);
  }

 private:
  void copy(Memory* to, const Memory* from) {
    check(cudaMemcpyAsync(to, from, sizeof(Memory), cudaMemcpyDefault, stream_.get()), "copy");
    check(cudaStreamSynchronize(stream_.get()), "run a kernel");
  }

  std::shared_ptr<CUstream_st> stream_;
  std::shared_ptr<Memory> on_device_;
};

[[noreturn]] void report_mismatch(const std::string& kernel) {
  throw std::runtime_error("the kernel for " + kernel +
                           " gave other values than the CPU. Please run `shardinit check` on this "
                           "machine, and report its output");
}

}  // namespace

void spot_check(int device, HostFill reference) {
  const DeviceScope scope(device);
  Trial trial;
  for (const KernelSpec& spec : sample_specs()) {
    if (!trial.agree([&](Memory* memory, Stream stream) { launch(plan_in(memory, spec), stream); },
                     [&](Memory* memory) { reference(plan_in(memory, spec)); })) {
      report_mismatch(std::string(formula_name(spec.formula)) + " in " +
                      std::string(name_of(spec.dtype)) + (spec.finish ? " with a finish" : ""));
    }
  }
  if (!trial.agree([](Memory* memory, Stream stream) { launch(fold_in(memory), stream); },
                   [](Memory* memory) { fold_in(memory).run(0, 1); })) {
    report_mismatch("fold_in");
  }
}

int device_of_thread() {
  int device = 0;
  check(cudaGetDevice(&device), "find the current device");
  return device;
}

}  // namespace shardinit::cuda
