#include "core/batch.h"
#include "core/model.h"
#include "core/refuse.h"
#include "cpu/schedule.h"
#include "shardinit/cpu.h"

namespace shardinit::cpu {
namespace {

int threads_of(const Options& options) {
  if (options.threads < 0) detail::refuse("threads must not be negative, but is ", options.threads);
  return options.threads;
}

}  // namespace

void fill(const View& out, Key key, const Distribution& distribution, const Shard& shard,
          const Options& options) {
  const detail::BoundPlan bound{
      detail::plan_fill(out, key, distribution, shard, options.algorithm)};
  run_plans({&bound, 1}, threads_of(options));
}

void fill(std::span<const Fill> batch, const Options& options) {
  run_plans(detail::plan_batch(batch, options.algorithm), threads_of(options));
}

template <class>
void fill(std::span<const View> buffers, Key key, std::span<const Weight> model, const Mesh& mesh,
          std::int64_t rank, const Options& options) {
  run_plans(detail::plan_model(buffers, key, model, mesh, rank, options.algorithm),
            threads_of(options));
}

template void fill(std::span<const View>, Key, std::span<const Weight>, const Mesh&, std::int64_t,
                   const Options&);

void fill(std::span<const View> buffers, Key key, std::span<const Parameter> parameters,
          const Mesh& mesh, std::int64_t rank, const Options& options) {
  run_plans(detail::plan_model(buffers, key, parameters, mesh, rank, options.algorithm),
            threads_of(options));
}

}  // namespace shardinit::cpu
