#pragma once

#include "shardinit/distribution.h"
#include "shardinit/key.h"
#include "shardinit/shard.h"
#include "shardinit/view.h"

namespace shardinit {

/// The arguments of one fill in a batch.
struct Fill {
  View out;
  Key key;
  Distribution distribution;
  Shard shard;
};

}  // namespace shardinit
