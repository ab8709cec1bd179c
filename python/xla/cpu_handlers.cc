#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "cpu/dispatch.h"
#include "cpu/task_queue.h"
#include "python/xla/handlers.h"
#include "python/xla/request.h"

namespace shardinit::xla {
namespace {

std::vector<detail::BoundPlan> on_this_device(std::vector<detail::BoundPlan> plans) {
  std::erase_if(plans, [](const detail::BoundPlan& bound) { return bound.is_elsewhere(); });
  return plans;
}

/// What the workers of one call share. It outlives the handler.
struct Work {
  explicit Work(std::vector<detail::BoundPlan> all) : plans(on_this_device(std::move(all))) {}

  std::vector<detail::BoundPlan> plans;
  cpu::CallSize size{plans};
  cpu::TaskQueue queue{plans, size, cpu::chosen_instruction_set()};
};

/// Returns a future instead of waiting. The handler itself may be on one of the pool's threads, and
/// with many devices every one of those would wait for tasks that none is free to run.
ffi::Future run(ffi::ThreadPool pool, const WordBuffer& keys, const WordBuffer* origin,
                const ffi::RemainingRets& out, const ffi::Dictionary& attributes) {
  std::shared_ptr<Work> work;
  const ffi::Error error =
      guarded([&] { work = std::make_shared<Work>(plans_of(keys, origin, out, attributes)); });
  const std::int64_t workers =
      work ? std::max<std::int64_t>(1,
                                    std::min(pool.num_threads(), work->size.threads_worth_using()))
           : 1;
  ffi::CountDownPromise done(workers);
  ffi::Future future(done);
  for (std::int64_t worker = 1; worker < workers; ++worker) {
    pool.Schedule([work, done]() mutable {
      work->queue.drain();
      done.CountDown();
    });
  }
  if (work) work->queue.drain();
  done.CountDown(error);
  return future;
}

ffi::Future fill(ffi::ThreadPool pool, WordBuffer keys, ffi::RemainingArgs /*ignored*/,
                 ffi::RemainingRets out, ffi::Dictionary attributes) {
  return run(pool, keys, nullptr, out, attributes);
}

ffi::Future fill_shard(ffi::ThreadPool pool, WordBuffer keys, WordBuffer origin,
                       ffi::RemainingArgs /*aliased*/, ffi::RemainingRets out,
                       ffi::Dictionary attributes) {
  return run(pool, keys, &origin, out, attributes);
}

ffi::Error fold_in(WordBuffer keys, WordBuffer numbers, ffi::Result<WordBuffer> out) {
  return guarded([&] { fold_in_batch_of(keys, numbers, *out).run(0, 1); });
}

auto with_pool() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<WordBuffer>(); }

XLA_FFI_DEFINE_HANDLER(kFill, fill, with_pool().RemainingArgs().RemainingRets().Attrs());
XLA_FFI_DEFINE_HANDLER(kFillShard, fill_shard,
                       with_pool().Arg<WordBuffer>().RemainingArgs().RemainingRets().Attrs());
XLA_FFI_DEFINE_HANDLER(kFoldIn, fold_in,
                       ffi::Ffi::Bind().Arg<WordBuffer>().Arg<WordBuffer>().Ret<WordBuffer>());

}  // namespace

Handlers cpu_handlers() { return {kFill, kFillShard, kFoldIn}; }

}  // namespace shardinit::xla
