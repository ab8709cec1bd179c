#pragma once

// From a custom call's operands and attributes to validated plans, for either platform.

#include <xla/ffi/api/ffi.h>

#include <stdexcept>
#include <string>
#include <vector>

#include "core/bound_plan.h"
#include "core/fold_in_batch.h"

namespace shardinit::xla {

namespace ffi = ::xla::ffi;
using WordBuffer = ffi::Buffer<ffi::U32>;

/// `origin` may be null. The attributes are `shape`, `algorithm`, the five fields of a
/// ResolvedDistribution, and optionally:
///
/// - `rows`: for each of several results, its one key in a list;
/// - `order`: the result's axis for each axis of the keys, and then of `shape`;
/// - `start` and `extent`: the block of the result to write, and so of the keys to read;
/// - `finish`: the dtype of the draw and the steps after it, as `parse_finish` reads them;
/// - `first_word`, for the CPU alone: sets `KernelSpec::takes_first_word`.
[[nodiscard]] std::vector<detail::BoundPlan> plans_of(const WordBuffer& keys,
                                                      const WordBuffer* origin,
                                                      const ffi::RemainingRets& results,
                                                      const ffi::Dictionary& attributes);

[[nodiscard]] detail::FoldInBatch fold_in_batch_of(const WordBuffer& keys,
                                                   const WordBuffer& numbers,
                                                   const WordBuffer& out);

/// Runs `body` and reports what it throws. An exception must not unwind into XLA.
template <class Body>
ffi::Error guarded(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("shardinit: ") + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("shardinit: ") + error.what());
  }
}

}  // namespace shardinit::xla
