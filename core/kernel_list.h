#pragma once

// Which kernels exist. Every back end, the tests and the inspection of device code go by this.

#include <vector>

#include "core/dtypes.h"
#include "core/enumerators.h"
#include "core/kernel_spec.h"

namespace shardinit::detail {

constexpr bool is_bits(Formula formula) {
  return formula == Formula::kPhiloxBits || formula == Formula::kThreefryBits;
}

constexpr bool has_kernel(Formula formula, DType dtype) {
  if (is_bits(formula)) return !is_float(dtype);
  return is_float(dtype) && can_draw(algorithm_of(formula), dtype);
}

/// Whether a finish can compute in this dtype.
constexpr bool is_working(DType dtype) {
  return is_float(dtype) && (size_of(dtype) == 2 || size_of(dtype) == 4);
}

/// Whether a finish may follow the formula. A constant's is worked out in planning.
constexpr bool takes_finish(Formula formula) {
  return !is_bits(formula) && formula != Formula::kConstant;
}

/// Between the 16-bit dtypes a finish only casts. Steps before such a cast are rare, and with its
/// second rounding would cost a GPU more than any other finish does.
constexpr bool allows_steps(DType working, DType stored) {
  return size_of(working) != 2 || size_of(stored) != 2 || working == stored;
}

inline constexpr auto kWorkingDTypes = filter_list<kDTypes, is_working>();
inline constexpr auto kFinishedFormulas = filter_list<kFormulas, takes_finish>();

/// A spec for each kernel that has no finish, without coefficients.
inline std::vector<KernelSpec> all_kernels() {
  std::vector<KernelSpec> kernels;
  for (const Formula formula : kFormulas) {
    for (const DType dtype : kDTypes) {
      if (has_kernel(formula, dtype)) kernels.push_back({formula, dtype, {}});
    }
  }
  return kernels;
}

/// Names one kernel at compile time.
template <Formula kFormulaOfKernel, DType kDTypeOfKernel>
struct KernelTag {
  static constexpr Formula kFormula = kFormulaOfKernel;
  static constexpr DType kDType = kDTypeOfKernel;
  static constexpr Algorithm kAlgorithm = algorithm_of(kFormula);
};

template <Formula kFormula>
constexpr bool has_kernel_for(DType dtype) {
  return has_kernel(kFormula, dtype);
}

template <Formula kFormula>
inline constexpr auto kDTypesOf = filter_list<kDTypes, has_kernel_for<kFormula>>();

/// Calls `visitor` with the KernelTag of a planned spec that has no finish.
template <class Visitor>
auto visit_kernel(const KernelSpec& spec, Visitor visitor) {
  return visit_among<kFormulas>(spec.formula, [&](auto formula) {
    constexpr Formula kFormula = decltype(formula)::value;
    return visit_among<kDTypesOf<kFormula>>(spec.dtype, [&](auto dtype) {
      return visitor(KernelTag<kFormula, decltype(dtype)::value>{});
    });
  });
}

/// Names the transform that a finish follows. That of `philox` is the same for every dtype, except
/// that float32's uniform leaves out a bound that it cannot reach.
template <Formula kFormula, DType kWorking>
using DrawTag =
    KernelTag<kFormula, algorithm_of(kFormula) == Algorithm::kPhilox ? DType::kBfloat16 : kWorking>;

/// Calls `visitor` with the DrawTag of a spec that has a finish.
template <class Visitor>
auto visit_draw(Formula formula, DType working, Visitor visitor) {
  return visit_among<kFinishedFormulas>(formula, [&](auto known) {
    return visit_among<kWorkingDTypes>(working, [&](auto dtype) {
      return visitor(DrawTag<decltype(known)::value, decltype(dtype)::value>{});
    });
  });
}

/// Calls `visitor` with a finish's working and stored dtypes, as std::integral_constants.
template <class Visitor>
auto visit_dtypes(DType working, DType stored, Visitor visitor) {
  return visit_among<kWorkingDTypes>(working, [&](auto from) {
    return visit_among<kFloatDTypes>(stored, [&](auto to) { return visitor(from, to); });
  });
}

}  // namespace shardinit::detail
