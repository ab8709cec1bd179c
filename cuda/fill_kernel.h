#pragma once

// The kernel itself, for nvcc alone. Two files instantiate it, so that they compile side by side.

#include <cuda_runtime.h>

#include "cuda/thread_body.h"

namespace shardinit::cuda {

struct DeviceMemory {
  __device__ std::uint16_t* table() const {
    __shared__ std::uint16_t entries[detail::Codes<DType::kFloat16>::kCount];
    return entries;
  }

  template <class Element>
  __device__ void store(std::byte* address, Element element) const {
    *reinterpret_cast<Element*>(address) = element;
  }

  __device__ void store(std::byte* address, Vector vector) const {
    const std::uint32_t* words = vector.words;
    *reinterpret_cast<uint4*>(address) = make_uint4(words[0], words[1], words[2], words[3]);
  }
};

__device__ inline Thread this_thread() {
  return {blockIdx.x * blockDim.x + threadIdx.x, blockIdx.y * blockDim.y + threadIdx.y,
          blockIdx.z * blockDim.z + threadIdx.z};
}

// __grid_constant__ lets threads index the axes where they lie, without a copy in local memory.
template <class Tag>
__global__ void __launch_bounds__(kThreadsInBlock, resident_blocks(Tag::kDType))
    fill_kernel(const __grid_constant__ GridPlan grid) {
  if constexpr (kHasTable<Tag>) {
    const unsigned in_block = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    make_table<Tag>(grid, in_block, blockDim.x * blockDim.y * blockDim.z, DeviceMemory{});
    __syncthreads();
  }
  fill_thread<Tag>(grid, this_thread(), DeviceMemory{});
}

using FillKernel = void (*)(GridPlan);

struct FillKernelOf {
  template <class Tag>
  FillKernel operator()(Tag /*tag*/) const {
    return fill_kernel<Tag>;
  }
};

[[nodiscard]] FillKernel finish_kernel(Formula formula, DType working, DType stored);

}  // namespace shardinit::cuda
