#pragma once

// Which kernels carry out a finish. One for each formula and pair of dtypes would triple the
// library, so only those into 16 bits, and those that stay in float32, have their own.

#include <type_traits>

#include "core/kernel_list.h"
#include "core/threefry/codes.h"

namespace shardinit::cuda {

using detail::Formula;

constexpr bool has_own_kernels(DType working, DType stored) {
  return working == stored || size_of(stored) == 2;
}

/// Names a kernel that knows its formula and both dtypes. Its finish has no branch.
template <Formula kFormula, DType kWorkingOfKernel, DType kDTypeOfKernel>
struct FinishTag {
  using Draw = detail::DrawTag<kFormula, kWorkingOfKernel>;
  static constexpr DType kWorking = kWorkingOfKernel;
  static constexpr DType kDType = kDTypeOfKernel;
  static constexpr Algorithm kAlgorithm = algorithm_of(kFormula);
};

/// Names the kernel for the other finishes into a dtype: those into float8, and into a wider dtype
/// than they work in. It branches once for each quad, and never for an element.
template <Algorithm kAlgorithmOfKernel, DType kDTypeOfKernel>
struct SharedFinishTag {
  static constexpr DType kDType = kDTypeOfKernel;
  static constexpr Algorithm kAlgorithm = kAlgorithmOfKernel;
};

template <class Tag>
inline constexpr bool kHasOwnFinish = requires {
  typename Tag::Draw;
};

template <class Tag>
inline constexpr bool kHasOwnSteps = requires {
  requires detail::allows_steps(Tag::kWorking, Tag::kDType);
};

template <class Tag>
inline constexpr bool kHasSharedFinish =
    std::is_same_v<Tag, SharedFinishTag<Tag::kAlgorithm, Tag::kDType>>;

template <class Tag>
constexpr DType dtype_drawn_by() {
  if constexpr (kHasOwnFinish<Tag>)
    return Tag::kWorking;
  else
    return Tag::kDType;
}

/// Whether the kernel looks its elements up in a table, which each block makes first.
template <class Tag>
inline constexpr bool kHasTable = Tag::kAlgorithm == Algorithm::kThreefry &&
                                  !kHasSharedFinish<Tag> && size_of(dtype_drawn_by<Tag>()) == 2;

template <class Tag>
using CodesOf = detail::Codes<dtype_drawn_by<Tag>()>;

/// Calls `visitor` with the FinishTag or SharedFinishTag of a spec that has a finish.
template <class Visitor>
auto visit_finish_kernel(Formula formula, DType working, DType stored, Visitor visitor) {
  return detail::visit_among<detail::kFinishedFormulas>(formula, [&](auto known) {
    return detail::visit_dtypes(working, stored, [&](auto from, auto to) {
      constexpr Formula kFormula = decltype(known)::value;
      constexpr DType kWorking = decltype(from)::value;
      constexpr DType kStored = decltype(to)::value;
      if constexpr (has_own_kernels(kWorking, kStored))
        return visitor(FinishTag<kFormula, kWorking, kStored>{});
      else
        return visitor(SharedFinishTag<algorithm_of(kFormula), kStored>{});
    });
  });
}

}  // namespace shardinit::cuda
