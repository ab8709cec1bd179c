#pragma once

#include <cstddef>
#include <cstdint>

#include "core/kernel_spec.h"
#include "cpu/rows.h"
#include "cpu/tuning.h"
#include "shardinit/key.h"

namespace shardinit::cpu {

enum class InstructionSet { kScalar, kNeon, kAvx2, kAvx512 };

inline constexpr std::int64_t kCacheLine = 64;

/// Consecutive elements in memory.
struct Destination {
  std::byte* data = nullptr;
  std::int64_t count = 0;  ///< One or more of the kernel's steps or, for `transform`, its packs.
  bool streaming = false;  ///< Whether to bypass the caches, which needs `data` on a cache line.
  const std::byte* table = nullptr;  ///< For Values::kFromTable, the elements to choose from.

  /// Unless streaming, each store comes with a prefetch of the memory so many bytes beyond it.
  std::uintptr_t prefetch_bytes = kPrefetchBytes;
};

/// Evenly spaced rows of consecutive quads. By default there is one, of any length.
struct QuadRows {
  std::uint64_t first = 0;
  std::int64_t steps_in_row = INT64_MAX;
  std::uint64_t stride = 0;
};

/// The inner loops for one kernel spec and instruction set. They apply any finish themselves.
struct Kernels {
  std::int64_t step = 0;  ///< The words made at a time: a power of two, and at most kMaxStep.
  std::int64_t pack = 0;  ///< The words transformed at a time: whole quads, and a step's divisor.

  /// Writes the values of rows, one after another. Their indices must not cross a multiple of 2^32.
  void (*consecutive)(const detail::KernelSpec&, Key, QuadRows, Destination) = nullptr;

  /// Writes the values of any quads, one after another.
  void (*listed)(const detail::KernelSpec&, Key, const std::uint64_t* quads, Destination) = nullptr;

  /// Writes their words, in whole steps, from the start of a cache line.
  void (*listed_words)(Key, const std::uint64_t* quads, std::uint32_t* words,
                       std::int64_t count) = nullptr;

  /// Writes the word at one index for each of `count` keys, which are two words each.
  void (*words_of_keys)(const std::uint32_t* keys, std::uint64_t index, std::uint32_t* words,
                        std::int64_t count) = nullptr;

  /// Writes the values of given words.
  void (*transform)(const detail::KernelSpec&, const std::uint32_t* words, Destination) = nullptr;

  /// Lists the quads that some rows touch and returns the list's end. It may write a step further.
  std::uint64_t* (*list_quads)(const Rows&, std::uint64_t* list) = nullptr;
};

/// Whether kernels work each value out, or look it up in the Destination's table.
enum class Values { kComputed, kFromTable };

[[nodiscard]] Kernels scalar_kernels(const detail::KernelSpec& spec, Values values);

/// Needs a vector instruction set that `is_supported`.
[[nodiscard]] Kernels vector_kernels(const detail::KernelSpec& spec, Values values,
                                     InstructionSet set);

/// Whether this build has the set's kernels and this processor can run them.
[[nodiscard]] bool is_supported(InstructionSet set);

/// Makes this thread's streaming stores visible to other threads.
void flush_streaming();

}  // namespace shardinit::cpu
