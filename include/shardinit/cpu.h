#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "shardinit/algorithm.h"
#include "shardinit/distribution.h"
#include "shardinit/export.h"
#include "shardinit/fill.h"
#include "shardinit/key.h"
#include "shardinit/parameter.h"
#include "shardinit/shard.h"
#include "shardinit/view.h"
#include "shardinit/weight.h"

/// Fills host memory. Bad input throws std::invalid_argument before the first write. Any number of
/// threads may call these at once.
namespace shardinit::cpu {

struct Options {
  Algorithm algorithm = Algorithm::kPhilox;
  int threads = 0;  ///< The most threads to use; 0 means `default_threads()`.
};

/// Writes the values that `shard` has in its global array.
SHARDINIT_EXPORT void fill(const View& out, Key key, const Distribution& distribution,
                           const Shard& shard, const Options& options = {});

/// Does a batch of fills. Two outputs may share memory only if they are the very same fill.
/// The threads share all the work, so many small tensors use every core too.
SHARDINIT_EXPORT void fill(std::span<const Fill> batch, const Options& options = {});

/// Writes what `rank` holds of each weight to the buffer at the same position, as one batch.
/// It is a template only so that a braced list of Parameters chooses the next function.
template <class = void>
SHARDINIT_EXPORT void fill(std::span<const View> buffers, Key key, std::span<const Weight> model,
                           const Mesh& mesh, std::int64_t rank, const Options& options = {});

/// The same for a model that has nothing fused or flat.
SHARDINIT_EXPORT void fill(std::span<const View> buffers, Key key,
                           std::span<const Parameter> parameters, const Mesh& mesh,
                           std::int64_t rank, const Options& options = {});

/// "avx512", "avx2", "neon" or "scalar": the best that the processor and SHARDINIT_ISA allow.
[[nodiscard]] SHARDINIT_EXPORT std::string_view instruction_set();

/// OpenMP's thread count, capped by the CPU affinity mask. It is 1 in a forked child.
[[nodiscard]] SHARDINIT_EXPORT int default_threads();

}  // namespace shardinit::cpu
