#pragma once

// The one place that sets the version. CMake and pyproject.toml read these three lines.
#define SHARDINIT_VERSION_MAJOR 0
#define SHARDINIT_VERSION_MINOR 4
#define SHARDINIT_VERSION_PATCH 0

/// For comparing in `#if`: 0.4.0 is 400, and 1.12.3 would be 11203.
#define SHARDINIT_VERSION_NUMBER \
  (SHARDINIT_VERSION_MAJOR * 10000 + SHARDINIT_VERSION_MINOR * 100 + SHARDINIT_VERSION_PATCH)
