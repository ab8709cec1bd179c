// Prints the kernel list for inspect_kernels.py, a kernel on each line: a pattern for its mangled
// name, the size of its elements, its name, and for a finish the kernel that it adds to.

#include <iostream>
#include <set>
#include <string>

#include "core/kernel_list.h"
#include "core/names.h"
#include "cuda/finish_tags.h"

namespace shardinit {
namespace {

using detail::Formula;

template <class... Enums>
std::string mangled(const std::string& tag, Enums... arguments) {
  std::string pattern = std::to_string(tag.size()) + tag + "I";
  ((pattern += "L\\w+?[E_]" + std::to_string(static_cast<int>(arguments)) + "E"), ...);
  return pattern + "E";
}

std::string name(std::string_view what, DType dtype) {
  return std::string(what) + ", " + std::string(name_of(dtype));
}

std::string line(const std::string& pattern, DType dtype, const std::string& kernel,
                 const std::string& adds_to = "") {
  return pattern + ";" + std::to_string(size_of(dtype)) + ";" + kernel + ";" + adds_to;
}

std::string finish_line(Formula formula, DType working, DType stored) {
  const Algorithm algorithm = algorithm_of(formula);
  if (!cuda::has_own_kernels(working, stored)) {
    const std::string what = std::string(detail::algorithm_name(algorithm)) + ", any other finish";
    return line(mangled("SharedFinishTag", algorithm, stored), stored, name(what, stored));
  }
  // A draw of `threefry` costs what its own dtype makes it cost.
  const DType plain = algorithm == Algorithm::kPhilox ? stored : working;
  return line(mangled("FinishTag", formula, working, stored), stored,
              name(formula_name(formula), working) + " finished to " + std::string(name_of(stored)),
              name(formula_name(formula), plain));
}

void print_kernels() {
  for (const detail::KernelSpec& kernel : detail::all_kernels()) {
    std::cout << line(mangled("KernelTag", kernel.formula, kernel.dtype), kernel.dtype,
                      name(formula_name(kernel.formula), kernel.dtype))
              << '\n';
  }
  std::set<std::string> finishes;
  for (const Formula formula : detail::kFinishedFormulas) {
    for (const DType working : detail::kWorkingDTypes) {
      for (const DType stored : detail::kFloatDTypes)
        finishes.insert(finish_line(formula, working, stored));
    }
  }
  for (const std::string& each : finishes) std::cout << each << '\n';
}

}  // namespace
}  // namespace shardinit

int main() { shardinit::print_kernels(); }
