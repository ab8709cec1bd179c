#pragma once

#include <charconv>
#include <concepts>
#include <stdexcept>
#include <string>
#include <string_view>

#include "shardinit/shape.h"

namespace shardinit::detail {

inline void append(std::string& message, std::string_view text) { message += text; }

template <class Number>
requires std::integral<Number> || std::floating_point<Number>
void append(std::string& message, Number number) {
  char digits[32];
  message.append(digits, std::to_chars(digits, digits + sizeof digits, number).ptr);
}

inline void append(std::string& message, const Shape& shape) {
  message += '(';
  for (const std::int64_t& size : shape) {
    if (&size != shape.data()) message += ", ";
    append(message, size);
  }
  message += shape.size() == 1 ? ",)" : ")";
}

/// Rejects a request, with a message made of text, numbers and shapes.
template <class... Parts>
[[noreturn, gnu::cold]] void refuse(const Parts&... parts) {
  std::string message;
  (append(message, parts), ...);
  throw std::invalid_argument(message);
}

/// Runs `body`, and starts the message of any refusal with the parts that say where it arose.
template <class Body, class... Parts>
auto in_context(Body body, const Parts&... where) {
  try {
    return body();
  } catch (const std::invalid_argument& error) {
    refuse(where..., ": ", error.what());
  }
}

}  // namespace shardinit::detail
