#include "cpu/dispatch.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "core/refuse.h"
#include "shardinit/cpu.h"

namespace shardinit::cpu {
namespace {

using enum InstructionSet;

constexpr std::array kBestFirst{kAvx512, kAvx2, kNeon, kScalar};

InstructionSet choose() {
  const auto* cap = kBestFirst.begin();
  // NOLINTNEXTLINE(concurrency-mt-unsafe): read once, under a static's guard.
  if (const char* name = std::getenv("SHARDINIT_ISA"); name != nullptr && *name != '\0') {
    cap = std::ranges::find(kBestFirst, std::string_view(name), name_of);
    if (cap == kBestFirst.end())
      detail::refuse("SHARDINIT_ISA must be scalar, neon, avx2 or avx512, not '", name, "'");
  }
  return *std::find_if(cap, kBestFirst.end(), is_supported);
}

}  // namespace

std::string_view name_of(InstructionSet set) {
  switch (set) {
    case kScalar:
      return "scalar";
    case kNeon:
      return "neon";
    case kAvx2:
      return "avx2";
    case kAvx512:
      return "avx512";
  }
  return {};
}

std::vector<InstructionSet> supported_instruction_sets() {
  std::vector<InstructionSet> sets;
  std::ranges::copy_if(kBestFirst, std::back_inserter(sets), is_supported);
  return sets;
}

InstructionSet chosen_instruction_set() {
  static const InstructionSet chosen = choose();
  return chosen;
}

std::string_view instruction_set() { return name_of(chosen_instruction_set()); }

Kernels kernels_for(const detail::KernelSpec& spec, InstructionSet set, Values values) {
  return set == kScalar ? scalar_kernels(spec, values) : vector_kernels(spec, values, set);
}

}  // namespace shardinit::cpu
