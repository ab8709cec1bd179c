// Initializes one rank of a 70B Llama on the CPU: its bfloat16 weights, and its ZeRO partition of
// the float32 master weights. llama.h describes the model, and llama_command.h the arguments.

#include "llama_command.h"

namespace si = shardinit;

namespace {

void initialize(const llama::Command& command) {
  const si::Mesh mesh = command.ranks.mesh();
  const std::vector<si::Weight> model = llama::describe(command.config, command.ranks);

  std::vector<std::vector<std::uint16_t>> weights(model.size());
  std::vector<si::View> buffers(model.size());
  for (std::size_t i = 0; i < model.size(); ++i) {
    weights[i].resize(static_cast<std::size_t>(si::local_size(model[i], mesh, command.rank)));
    buffers[i] = si::view(weights[i], si::DType::kBfloat16);
  }
  si::cpu::fill(buffers, si::key(42), model, mesh, command.rank);

  const std::vector<si::Weight> zero{llama::master_weights(model)};
  std::vector<float> master(static_cast<std::size_t>(si::local_size(zero[0], mesh, command.rank)));
  si::cpu::fill(std::vector{si::view(master)}, si::key(42), zero, mesh, command.rank);

  if (command.directory.empty()) return;
  for (std::size_t i = 0; i < model.size(); ++i)
    command.save(std::to_string(i), std::as_bytes(std::span(weights[i])));
  command.save("master", std::as_bytes(std::span(master)));
}

}  // namespace

int main(int argc, char** argv) { return llama::run(initialize, argc, argv); }
