#pragma once

// The whole public interface.

#include "shardinit/cpu.h"      // IWYU pragma: export
#include "shardinit/cuda.h"     // IWYU pragma: export
#include "shardinit/summary.h"  // IWYU pragma: export
#include "shardinit/version.h"  // IWYU pragma: export
