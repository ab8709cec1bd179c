#pragma once

#include "core/bound_plan.h"

namespace shardinit::cpu {

/// Asks Linux to back a large output with huge pages, unless SHARDINIT_HUGE_PAGES is 0. In fresh
/// memory, faults on small pages take longer than the values do.
void advise_huge_pages(const detail::BoundPlan& bound);

/// The same for any memory that is about to be written in full.
void advise_huge_pages(std::uintptr_t begin, std::int64_t bytes);

}  // namespace shardinit::cpu
