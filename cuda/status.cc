#include "cuda/status.h"

#include <stdexcept>

namespace shardinit::cuda {
namespace {

/// CUDA writes 12.4 as 12040.
std::string version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

/// 0 without a driver.
int driver_version() {
  int version = 0;
  static_cast<void>(cudaDriverGetVersion(&version));
  return version;
}

std::string driver_advice(int needed) {
  const int found = driver_version();
  if (found == 0)
    return "No NVIDIA driver is installed, or libcuda.so.1 is not on the library path";
  return "The NVIDIA driver is for CUDA " + version_text(found) + ", and this build needs " +
         version_text(needed) + ": update the driver, or build with an older CUDA Toolkit";
}

std::string advice_for(cudaError_t status) {
  // Machine code runs on any driver of the toolkit's major version; PTX needs the minor one too.
  if (status == cudaErrorInsufficientDriver) return driver_advice(CUDART_VERSION / 1000 * 1000);
  if (status == cudaErrorUnsupportedPtxVersion) return driver_advice(CUDART_VERSION);
  if (status == cudaErrorNoKernelImageForDevice) {
    return "This build has no kernels for the GPU: shardinit needs compute capability 8.0 or "
           "later, and CMAKE_CUDA_ARCHITECTURES or CUDAARCHS, if set, must include the GPU's";
  }
  if (status == cudaErrorNoDevice) return "Check nvidia-smi and CUDA_VISIBLE_DEVICES";
  if (status == cudaErrorInitializationError)
    return "A process forked after its parent used CUDA cannot use it: start it with spawn";
  return "";
}

}  // namespace

std::string explain(cudaError_t status) {
  const std::string advice = advice_for(status);
  return std::string(cudaGetErrorString(status)) + " (" + cudaGetErrorName(status) + ")" +
         (advice.empty() ? "" : ". " + advice);
}

std::string explain_no_devices(cudaError_t status) {
  const bool has_no_driver = status == cudaErrorInsufficientDriver && driver_version() == 0;
  if (has_no_driver || status == cudaErrorNoDevice) return "there is no GPU. " + advice_for(status);
  return explain(status);
}

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  const std::string message = std::string("CUDA failed to ") + action + ": " + explain(status);
  // The exception reports the error, so the caller's next cudaGetLastError must not.
  static_cast<void>(cudaGetLastError());
  throw std::runtime_error(message);
}

}  // namespace shardinit::cuda
