// The calls of the CUDA runtime and driver that the library and its tests make, for two GPUs, as
// CUDA's documentation describes them. Work runs when it is enqueued, and one thread calls at a
// time.
//
// SHARDINIT_PTX_MACHINE plays a machine that cannot run the kernels: no-driver, old-driver,
// no-gpu, old-gpu, or new-gpu, whose driver is too old to compile the PTX.

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "tools/ptx/device.h"

// From here on the names, and the parameters' order, are CUDA's.
// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name,bugprone-reserved-identifier)

struct CUctx_st {
  int device;
  bool is_active;
};

struct CUgraph_st {
  std::vector<shardinit::ptx::Launch> launches;
};

struct CUgraphExec_st : CUgraph_st {};

struct CUstream_st {
  int device;
  CUgraph_st* capture;
};

namespace {

using namespace shardinit::ptx;

CUctx_st primary_contexts[] = {{0, false}, {1, false}};
thread_local CUctx_st* current = nullptr;
int captures = 0;

bool machine_is(const char* name) { return setting("SHARDINIT_PTX_MACHINE") == name; }

std::map<const void*, std::string>& kernel_names() {
  static std::map<const void*, std::string> names;
  return names;
}

cudaError_t initialize() {
  static const pid_t first_user = getpid();
  if (machine_is("no-driver") || machine_is("old-driver")) return cudaErrorInsufficientDriver;
  if (machine_is("no-gpu")) return cudaErrorNoDevice;
  return getpid() == first_user ? cudaSuccess : cudaErrorInitializationError;
}

CUctx_st* activate(int device) {
  primary_contexts[device].is_active = true;
  return &primary_contexts[device];
}

/// A call that needs a context, on a thread without one, makes GPU 0's.
int device_in_use() {
  if (current == nullptr) current = activate(0);
  return current->device;
}

/// A kernel is loaded on each device by its first use there, which is reported.
cudaError_t load(const void* function) {
  if (machine_is("old-gpu")) return cudaErrorNoKernelImageForDevice;
  if (machine_is("new-gpu")) return cudaErrorUnsupportedPtxVersion;
  static std::set<std::pair<int, const void*>> loaded;
  if (const int device = device_in_use(); loaded.emplace(device, function).second)
    std::fprintf(stderr, "loaded %s on GPU %d\n", kernel_names().at(function).c_str(), device);
  return cudaSuccess;
}

/// For the calls that a global capture forbids.
cudaError_t outside_capture() {
  device_in_use();
  return captures == 0 ? cudaSuccess : cudaErrorStreamCaptureUnsupported;
}

cudaError_t allocate_now(void** address, size_t bytes, MemoryKind kind) {
  *address = allocate({bytes, kind, device_in_use()});
  return outside_capture();
}

}  // namespace

extern "C" {

// nvcc's generated code calls these. It uses the last three only for <<<...>>>.

void** __cudaRegisterFatBinary(void* binary) { return static_cast<void**>(binary); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterFunction(void**, const char* function, char*, const char* name, int, uint3*,
                            uint3*, dim3*, dim3*, int*) {
  kernel_names()[function] = name;
}
cudaError_t __cudaGetKernel(void*, const void*) { return cudaErrorNotSupported; }
cudaError_t __cudaLaunchKernel(void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return cudaErrorNotSupported;
}
cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, void*) {
  return cudaErrorNotSupported;
}

// Errors.

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "an error of the stand-in"; }
const char* cudaGetErrorName(cudaError_t error) {
  static std::map<cudaError_t, std::string> names;
  return names.emplace(error, "number " + std::to_string(error)).first->second.c_str();
}

// Devices and contexts.

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  if (machine_is("no-driver")) *version = 0;
  if (machine_is("old-driver")) *version = 11080;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = std::size(primary_contexts);
  return initialize();
}

cudaError_t cudaGetDevice(int* device) {
  *device = current == nullptr ? 0 : current->device;
  return initialize();
}

cudaError_t cudaSetDevice(int device) {
  current = activate(device);
  return initialize();
}

cudaError_t cudaDeviceSynchronize() { return outside_capture(); }

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = activate(device);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = primary_contexts[device].is_active ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  current = context;
  return CUDA_SUCCESS;
}

// Memory.

cudaError_t cudaMalloc(void** address, size_t bytes) {
  return allocate_now(address, bytes, MemoryKind::kDevice);
}

cudaError_t cudaMallocManaged(void** address, size_t bytes, unsigned) {
  return allocate_now(address, bytes, MemoryKind::kManaged);
}

cudaError_t cudaMallocHost(void** address, size_t bytes) {
  return allocate_now(address, bytes, MemoryKind::kPinned);
}

cudaError_t cudaMallocAsync(void** address, size_t bytes, cudaStream_t stream) {
  *address = allocate({bytes, MemoryKind::kDevice, stream->device});
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  release(address);
  return outside_capture();
}

cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  std::memcpy(to, from, bytes);
  return outside_capture();
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t) {
  return cudaMemcpy(to, from, bytes, kind);
}

cudaError_t cudaMemset(void* to, int byte, size_t bytes) {
  std::memset(to, byte, bytes);
  return outside_capture();
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = size_t{8} << 30;
  return cudaSuccess;
}

// NOLINTNEXTLINE(readability-non-const-parameter)
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* names, void** values,
                                CUdeviceptr address) {
  const Allocation* const found = find_allocation(address, 1);
  std::map<CUpointer_attribute, int> known;  // All are 0 for memory that CUDA does not know.
  if (found != nullptr) {
    known[CU_POINTER_ATTRIBUTE_MEMORY_TYPE] =
        found->kind == MemoryKind::kPinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
    known[CU_POINTER_ATTRIBUTE_IS_MANAGED] = found->kind == MemoryKind::kManaged ? 1 : 0;
    known[CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL] = found->device;
  }
  for (unsigned i = 0; i < count; ++i) *static_cast<int*>(values[i]) = known[names[i]];
  return static_cast<CUresult>(initialize());
}

// Streams, launches and graphs.

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  *stream = new CUstream_st{device_in_use(), nullptr};
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t) { return outside_capture(); }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void* function) {
  return load(function);
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments, size_t,
                             cudaStream_t stream) {
  if (const cudaError_t status = load(function); status != cudaSuccess) return status;
  if (stream == cudaStreamLegacy) stream = nullptr;
  const int device = device_in_use();
  if (stream != nullptr && stream->device != device) return cudaErrorInvalidResourceHandle;
  const Launch launch =
      prepare_launch(kernel_names().at(function), grid, block, arguments[0], device);
  if (!launch) return cudaErrorInvalidConfiguration;
  if (stream != nullptr && stream->capture != nullptr)
    stream->capture->launches.push_back(launch);
  else
    launch();
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  stream->capture = new CUgraph_st;
  ++captures;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = stream->capture;
  stream->capture = nullptr;
  --captures;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* replay, cudaGraph_t graph, unsigned long long) {
  *replay = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t replay, cudaStream_t) {
  for (const Launch& launch : replay->launches) launch();
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t replay) {
  delete replay;
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

}  // extern "C"

// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name,bugprone-reserved-identifier)
