#pragma once

// The command line of the two programs that initialize one rank of a Llama:
//
//   PROGRAM [DATA PIPELINE TENSOR RANK [DIRECTORY]]
//
// By default that is rank 0 of the 70B model on 512 devices, which needs 3 GB. With a directory it
// is a small model, and each buffer is written there as raw bytes, under its number.

#include <exception>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <span>

#include "llama.h"

namespace llama {

struct Command {
  Config config;
  Parallelism ranks;
  std::int64_t rank = 0;
  std::filesystem::path directory;

  void save(const std::string& name, std::span<const std::byte> bytes) const {
    std::ofstream file;
    file.exceptions(std::ios::failbit | std::ios::badbit);
    file.open(directory / name, std::ios::binary);
    file.write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
  }
};

inline Command parse(const std::vector<std::string>& words) {
  if (words.empty()) return {};
  if (words.size() != 4 && words.size() != 5)
    throw std::invalid_argument("the arguments are: DATA PIPELINE TENSOR RANK [DIRECTORY]");
  const bool is_small = words.size() == 5;
  return {is_small ? kSmall : Config{},
          {std::stoll(words[0]), std::stoll(words[1]), std::stoll(words[2])},
          std::stoll(words[3]),
          is_small ? words[4] : ""};
}

/// The body of `main`.
inline int run(void (*initialize)(const Command&), int argc, char** argv) {
  try {
    const Command command = parse({argv + 1, argv + argc});
    initialize(command);
    std::cout << "rank " << command.rank << " is initialized\n";
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}

}  // namespace llama
