#pragma once

/// Marks a function that the shared library exports. All else in it is hidden.
#define SHARDINIT_EXPORT __attribute__((visibility("default")))
