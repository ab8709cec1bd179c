// Takes the back end's place in a build without the CUDA Toolkit.

#include <stdexcept>

#include "cuda/launch.h"
#include "cuda/spot_check.h"
#include "shardinit/cuda.h"

namespace shardinit::cuda {
namespace {

[[noreturn]] void refuse_gpu_work() { throw std::runtime_error(kBuildAdvice); }

}  // namespace

void fill(const View&, Key, const Distribution&, const Shard&, Stream, const Options&) {
  refuse_gpu_work();
}

void fill(std::span<const View>, Key, std::span<const Parameter>, const Mesh&, std::int64_t, Stream,
          const Options&) {
  refuse_gpu_work();
}

void fill(std::span<const Fill>, Stream, const Options&) { refuse_gpu_work(); }

template <class>
void fill(std::span<const View>, Key, std::span<const Weight>, const Mesh&, std::int64_t, Stream,
          const Options&) {
  refuse_gpu_work();
}

template void fill(std::span<const View>, Key, std::span<const Weight>, const Mesh&, std::int64_t,
                   Stream, const Options&);

void load_kernels(int) { refuse_gpu_work(); }

void spot_check(int, HostFill) { refuse_gpu_work(); }

int device_of_thread() { refuse_gpu_work(); }

void launch_all(std::span<const BoundPlan>, Stream) { refuse_gpu_work(); }

void launch(BoundPlan, Stream) { refuse_gpu_work(); }

void launch(const detail::FoldInBatch&, Stream) { refuse_gpu_work(); }

bool is_built() { return false; }

int device_count() { return 0; }

std::string why_no_devices() { return kBuildAdvice; }

}  // namespace shardinit::cuda
