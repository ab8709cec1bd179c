#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "shardinit/algorithm.h"
#include "shardinit/distribution.h"
#include "shardinit/export.h"
#include "shardinit/fill.h"
#include "shardinit/key.h"
#include "shardinit/parameter.h"
#include "shardinit/shard.h"
#include "shardinit/view.h"
#include "shardinit/weight.h"

struct CUstream_st;  // NOLINT(readability-identifier-naming): CUDA's name

/// Fills device memory with the bits that `cpu::fill` writes. A call only enqueues kernels, on the
/// device that owns the memory: it neither allocates nor waits, and a CUDA graph can capture it.
///
/// Bad input throws std::invalid_argument before the first launch. A CUDA failure, or a library
/// built without CUDA, throws std::runtime_error.
namespace shardinit::cuda {

using Stream = CUstream_st*;  ///< The same type as cudaStream_t.

struct Options {
  Algorithm algorithm = Algorithm::kPhilox;
};

/// Writes the values that `shard` has in its global array.
SHARDINIT_EXPORT void fill(const View& out, Key key, const Distribution& distribution,
                           const Shard& shard, Stream stream, const Options& options = {});

/// Does a batch of fills. Two outputs may share memory only if they are the very same fill.
SHARDINIT_EXPORT void fill(std::span<const Fill> batch, Stream stream, const Options& options = {});

/// Writes what `rank` holds of each weight to the buffer at the same position, as one batch.
/// It is a template only so that a braced list of Parameters chooses the next function.
template <class = void>
SHARDINIT_EXPORT void fill(std::span<const View> buffers, Key key, std::span<const Weight> model,
                           const Mesh& mesh, std::int64_t rank, Stream stream,
                           const Options& options = {});

/// The same for a model that has nothing fused or flat.
SHARDINIT_EXPORT void fill(std::span<const View> buffers, Key key,
                           std::span<const Parameter> parameters, const Mesh& mesh,
                           std::int64_t rank, Stream stream, const Options& options = {});

/// Loads all the kernels on a device, which CUDA would otherwise do in the first fill of each kind.
/// Loading may wait for the device, so call this before any collective is in flight. Throws if the
/// GPU or its driver cannot run them.
SHARDINIT_EXPORT void load_kernels(int device);

/// Whether this build of the library has the CUDA kernels.
[[nodiscard]] SHARDINIT_EXPORT bool is_built();

/// The GPUs that can be used: 0 without the kernels, a driver or a device. Asking initializes CUDA,
/// so a child forked afterwards cannot use it.
[[nodiscard]] SHARDINIT_EXPORT int device_count();

/// Why `device_count` is 0, and the cure. Empty if it is not. This too initializes CUDA.
[[nodiscard]] SHARDINIT_EXPORT std::string why_no_devices();

}  // namespace shardinit::cuda
