#include "cpu/huge_pages.h"

#include <sys/mman.h>

#include <cstdlib>
#include <string_view>

#include "core/overlap.h"

namespace shardinit::cpu {
namespace {

constexpr std::int64_t kHugePage = std::int64_t{2} << 20;
constexpr std::int64_t kLeastAdvisedBytes = 2 * kHugePage;

bool is_enabled() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): read once, under a static's guard.
  const char* setting = std::getenv("SHARDINIT_HUGE_PAGES");
  return setting == nullptr || std::string_view(setting) != "0";
}

}  // namespace

void advise_huge_pages(const detail::BoundPlan& bound) {
  const std::int64_t bytes = bound.bytes_in_copy() * bound.copies;
  if (bytes < kLeastAdvisedBytes) return;
  const auto [begin, end] = detail::byte_range(bound.plan.layout, size_of(bound.plan.spec.dtype));
  if (static_cast<std::int64_t>(end - begin) + bound.offset_of(bound.copies - 1) == bytes)
    advise_huge_pages(begin, bytes);
}

void advise_huge_pages(std::uintptr_t begin, std::int64_t bytes) {
  static const bool enabled = is_enabled();
  if (!enabled || bytes < kLeastAdvisedBytes) return;
  // Only pages that are covered whole, so that the advice never adds to resident memory.
  const auto skipped = static_cast<std::int64_t>(-begin % kHugePage);
#ifdef MADV_HUGEPAGE
  // A system without huge pages refuses, and the fill goes on without them.
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the address is only passed to the system.
  madvise(reinterpret_cast<std::byte*>(begin) + skipped,
          static_cast<std::size_t>((bytes - skipped) & -kHugePage), MADV_HUGEPAGE);
#endif
}

}  // namespace shardinit::cpu
