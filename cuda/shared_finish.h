#pragma once

// From words to values in the kernel of a SharedFinishTag. All threads take the same branches.

#include "cuda/finish_tags.h"
#include "cuda/lanes.h"

namespace shardinit::cuda {

template <Algorithm kAlgorithm>
constexpr bool is_finished_formula_of(Formula formula) {
  return detail::takes_finish(formula) && algorithm_of(formula) == kAlgorithm;
}

template <Algorithm kAlgorithm>
inline constexpr auto kFinishedFormulasOf =
    detail::filter_list<detail::kFormulas, is_finished_formula_of<kAlgorithm>>();

template <DType kStored>
constexpr bool shares_kernel_into(DType working) {
  return detail::is_working(working) && !has_own_kernels(working, kStored);
}

template <DType kStored>
inline constexpr auto kSharingDTypes =
    detail::filter_list<detail::kDTypes, shares_kernel_into<kStored>>();

template <Algorithm kAlgorithm, DType kWorking>
SHARDINIT_PORTABLE lanes::Floats any_draw(lanes::Words words, const detail::KernelSpec& spec) {
  return detail::visit_among<kFinishedFormulasOf<kAlgorithm>>(spec.formula, [&](auto formula) {
    using Draw = detail::DrawTag<decltype(formula)::value, kWorking>;
    return lanes::transform<Draw>(words, spec.coefficients);
  });
}

template <Algorithm kAlgorithm, DType kStored>
SHARDINIT_PORTABLE lanes::Floats shared_finish_values(lanes::Words words,
                                                      const detail::KernelSpec& spec) {
  // The transforms of `philox` do not depend on the working dtype, so one copy serves all.
  constexpr bool kIsPhilox = kAlgorithm == Algorithm::kPhilox;
  lanes::Floats drawn = 0;
  if constexpr (kIsPhilox) drawn = any_draw<kAlgorithm, DType::kFloat32>(words, spec);
  const detail::Finish& finish = *spec.finish;
  return detail::visit_among<kSharingDTypes<kStored>>(finish.working, [&](auto working) {
    constexpr DType kWorking = decltype(working)::value;
    if constexpr (!kIsPhilox) drawn = any_draw<kAlgorithm, kWorking>(words, spec);
    return lanes::finished<kWorking, kStored, true>(drawn, finish);
  });
}

}  // namespace shardinit::cuda
