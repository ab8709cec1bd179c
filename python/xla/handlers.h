#pragma once

#include <xla/ffi/api/c_api.h>

namespace shardinit::xla {

/// One platform's custom calls. Keys are u32[batch..., 2].
struct Handlers {
  /// (keys) -> [batch..., shape...]. Ignores further operands, which are the partitioner's.
  XLA_FFI_Handler* fill;

  /// (keys, origin) -> [batch..., local shape...], where `origin` is the global index of the first
  /// element: u32[2], low word first. A third operand is the result's buffer, partly written.
  XLA_FFI_Handler* fill_shard;

  /// (keys, u32[batch...]) -> keys.
  XLA_FFI_Handler* fold_in;

  /// If set, the stage of each of these that XLA runs before any part of their program.
  XLA_FFI_Handler* initialize = nullptr;
};

[[nodiscard]] Handlers cpu_handlers();
[[nodiscard]] Handlers cuda_handlers();

}  // namespace shardinit::xla
