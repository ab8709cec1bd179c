#pragma once

// The words of `threefry`, one block at a time, from Random123.

#include <Random123/threefry.h>

#include <cstdint>

#include "core/portable.h"
#include "core/quad.h"
#include "shardinit/key.h"

namespace shardinit::detail {

/// Both words of Threefry2x32-20, as a key.
SHARDINIT_PORTABLE Key threefry(Key key, Counter counter) {
  const threefry2x32_ctr_t block =
      threefry2x32_R(20, {{counter.high, counter.low}}, {{key.words[0], key.words[1]}});
  return {{block.v[0], block.v[1]}};
}

/// Each element has a block of its own, whose counter is its index. For `kFirstWord`, see
/// `KernelSpec::takes_first_word`.
template <bool kFirstWord = false>
SHARDINIT_PORTABLE std::uint32_t threefry_word(Key key, Counter index) {
  const Key block = threefry(key, index);
  return kFirstWord ? block.words[0] : block.words[0] ^ block.words[1];
}

/// `first` is the index of the quad's first element.
template <bool kFirstWord = false>
SHARDINIT_PORTABLE void threefry_quad(Key key, Counter first, std::uint32_t* words) {
  SHARDINIT_UNROLL
  for (unsigned i = 0; i < kQuad; ++i)
    words[i] = threefry_word<kFirstWord>(key, {first.high, first.low + i});
}

}  // namespace shardinit::detail
