#include "core/float_mode.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace shardinit::detail {

#ifdef __x86_64__
// <cfenv> would also save and load the x87 state, which nothing here uses and which is slow.
[[gnu::noinline]] StandardFloatMode::StandardFloatMode() : saved_(_mm_getcsr()) {
  // Writing the register stalls the next operations, and the mode is mostly right already.
  const unsigned standard = _MM_MASK_MASK | (saved_ & _MM_EXCEPT_MASK);
  if (saved_ != standard) _mm_setcsr(standard);
}

[[gnu::noinline]] StandardFloatMode::~StandardFloatMode() {
  if (_mm_getcsr() != saved_) _mm_setcsr(saved_);
}
#else
[[gnu::noinline]] StandardFloatMode::StandardFloatMode() {
  std::fegetenv(&saved_);
  std::fesetenv(FE_DFL_ENV);
}

[[gnu::noinline]] StandardFloatMode::~StandardFloatMode() { std::fesetenv(&saved_); }
#endif

}  // namespace shardinit::detail
