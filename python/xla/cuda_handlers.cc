// XLA makes the buffers' device current before it calls a handler.

#include "cuda/launch.h"
#include "cuda/spot_check.h"
#include "python/xla/first_contact.h"
#include "python/xla/handlers.h"
#include "python/xla/request.h"

namespace shardinit::xla {
namespace {

ffi::Error run(cuda::Stream stream, const WordBuffer& keys, const WordBuffer* origin,
               const ffi::RemainingRets& out, const ffi::Dictionary& attributes) {
  return guarded([&] {
    for (const detail::BoundPlan& bound : plans_of(keys, origin, out, attributes))
      cuda::launch(bound, stream);
  });
}

ffi::Error fill(cuda::Stream stream, WordBuffer keys, ffi::RemainingArgs /*ignored*/,
                ffi::RemainingRets out, ffi::Dictionary attributes) {
  return run(stream, keys, nullptr, out, attributes);
}

ffi::Error fill_shard(cuda::Stream stream, WordBuffer keys, WordBuffer origin,
                      ffi::RemainingArgs /*aliased*/, ffi::RemainingRets out,
                      ffi::Dictionary attributes) {
  return run(stream, keys, &origin, out, attributes);
}

ffi::Error fold_in(cuda::Stream stream, WordBuffer keys, WordBuffer numbers,
                   ffi::Result<WordBuffer> out) {
  return guarded([&] { cuda::launch(fold_in_batch_of(keys, numbers, *out), stream); });
}

/// Loading a kernel may wait for the whole device, and so for ever if a collective is in flight.
/// XLA starts none of a program's collectives until all its devices have passed this stage.
/// Lowering has usually loaded and checked the kernels already, but an exported program was lowered
/// elsewhere. A check would allocate and wait, while another device may be capturing its graph.
ffi::Error initialize() {
  return guarded([] { load_kernels_once(cuda::device_of_thread()); });
}

auto with_stream() {
  return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cuda::Stream>>().Arg<WordBuffer>();
}

// The handlers only launch kernels, chosen by attributes and shapes alone: the kernel itself reads
// the keys and the origin. So XLA may record them in a CUDA graph.
constexpr ffi::Traits kRecordable = ffi::Traits::kCmdBufferCompatible;

XLA_FFI_DEFINE_HANDLER(kFill, fill, with_stream().RemainingArgs().RemainingRets().Attrs(),
                       {kRecordable});
XLA_FFI_DEFINE_HANDLER(kFillShard, fill_shard,
                       with_stream().Arg<WordBuffer>().RemainingArgs().RemainingRets().Attrs(),
                       {kRecordable});
XLA_FFI_DEFINE_HANDLER(kFoldIn, fold_in, with_stream().Arg<WordBuffer>().Ret<WordBuffer>(),
                       {kRecordable});
XLA_FFI_DEFINE_HANDLER(kInitialize, initialize, ffi::Ffi::BindInitialize(), {kRecordable});

}  // namespace

Handlers cuda_handlers() { return {kFill, kFillShard, kFoldIn, kInitialize}; }

}  // namespace shardinit::xla
