#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <functional>
#include <optional>
#include <ostream>
#include <span>
#include <string>
#include <vector>

#include "core/plan.h"
#include "shardinit/shardinit.h"

namespace shardinit::test {

/// The arguments of one fill.
struct Request {
  View out;
  Key key;
  Distribution distribution;
  Shard shard;
  Algorithm algorithm = Algorithm::kPhilox;
  std::optional<detail::FinishSteps> finish{};

  [[nodiscard]] detail::Plan plan() const;
};

/// One way to carry out a request whose output lies in `buffer`.
struct Backend {
  std::string name;
  std::function<void(const Request&, std::span<std::byte> buffer)> fill;

  friend std::ostream& operator<<(std::ostream& out, const Backend& backend) {
    return out << backend.name;
  }
};

/// Each instruction set that runs here, the CUDA thread body on the host, and the GPU.
std::vector<Backend> backends();

/// Skips on the GPU back end where there is no GPU.
class EachBackend : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override {
    if (GetParam().name == "gpu" && cuda::device_count() == 0) GTEST_SKIP() << "needs a GPU";
  }
};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a type's name.
#define SHARDINIT_ON_EACH_BACKEND(Suite)                               \
  using Suite = EachBackend;                                           \
  INSTANTIATE_TEST_SUITE_P(Each, Suite, testing::ValuesIn(backends()), \
                           testing::PrintToStringParamName())
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace shardinit::test
