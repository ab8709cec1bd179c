// llama_rank.cc on GPU 0, with the same bits.

#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <memory>

#include "llama_command.h"

namespace si = shardinit;

namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

/// One rank's buffers in device memory.
struct Buffers {
  std::vector<std::shared_ptr<void>> memory;
  std::vector<si::View> views;
};

template <class Element>
Buffers initialized(const std::vector<si::Weight>& model, const llama::Command& command) {
  const si::Mesh mesh = command.ranks.mesh();
  Buffers buffers;
  for (const si::Weight& weight : model) {
    const std::int64_t size = si::local_size(weight, mesh, command.rank);
    Element* data = nullptr;
    if (size > 0) check(cudaMalloc(&data, static_cast<std::size_t>(size) * sizeof(Element)));
    buffers.memory.emplace_back(data, [](void* address) { cudaFree(address); });
    buffers.views.push_back(si::view(data, size));
  }
  si::cuda::fill(buffers.views, si::key(42), model, mesh, command.rank, /*stream=*/nullptr);
  return buffers;
}

std::vector<std::byte> download(const si::View& view) {
  std::vector<std::byte> bytes(static_cast<std::size_t>(view.shape[0] * si::size_of(view.dtype)));
  if (!bytes.empty()) check(cudaMemcpy(bytes.data(), view.data, bytes.size(), cudaMemcpyDefault));
  return bytes;
}

void initialize(const llama::Command& command) {
  if (si::cuda::device_count() == 0) throw std::runtime_error(si::cuda::why_no_devices());
  si::cuda::load_kernels(0);  // A trainer does this before it starts any collective.

  const std::vector<si::Weight> model = llama::describe(command.config, command.ranks);
  const Buffers weights = initialized<__nv_bfloat16>(model, command);
  const Buffers master = initialized<float>({llama::master_weights(model)}, command);
  check(cudaDeviceSynchronize());

  if (command.directory.empty()) return;
  for (std::size_t i = 0; i < model.size(); ++i)
    command.save(std::to_string(i), download(weights.views[i]));
  command.save("master", download(master.views[0]));
}

}  // namespace

int main(int argc, char** argv) { return llama::run(initialize, argc, argv); }
