#include "cuda/fill_kernel.h"
#include "cuda/finish_tags.h"

namespace shardinit::cuda {

FillKernel finish_kernel(Formula formula, DType working, DType stored) {
  return visit_finish_kernel(formula, working, stored, FillKernelOf{});
}

}  // namespace shardinit::cuda
