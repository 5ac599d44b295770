// Work that each rank does alone, with an outcome that all of them share.
#pragma once

#include <exception>
#include <string>
#include <utility>
#include <vector>

#include <spillway/comm/gather_values.hpp>
#include <spillway/core/error.hpp>

namespace spillway::detail {

/// Runs `work` on every rank and returns the texts that it returned, in rank order. If it throws on
/// any rank, every rank throws: its own error, or else that of the first rank that has one.
template <Communicator Comm, class Work>
std::vector<std::string> together(const Comm& comm, std::string_view label, Work work) {
  struct Outcome {
    std::size_t text_bytes = 0;
    int code = 0;
    int os_error = 0;
  } own;
  std::string text;
  std::exception_ptr failure;
  try {
    if constexpr (std::is_void_v<decltype(work())>) {
      work();
    } else {
      text = work();
    }
  } catch (const Error& error) {
    own = {.code = static_cast<int>(error.code()), .os_error = error.os_error()};
    text = error.what();
    failure = std::current_exception();
  } catch (const std::exception& thrown) {
    own.code = static_cast<int>(Errc::communication);
    text = thrown.what();
    failure = std::current_exception();
  }
  own.text_bytes = text.size();

  std::vector<Outcome> outcomes;
  std::vector<std::size_t> sizes;
  std::string all;
  try {
    outcomes = gather_values(comm, own, label);
    for (int rank = 0; const Outcome& outcome : outcomes) {
      sizes.push_back(outcome.text_bytes);
      all += rank++ == comm.rank() ? text : std::string(outcome.text_bytes, '\0');
    }
    const GatherBuffer buffer{std::as_writable_bytes(std::span(all)), sizes};
    comm.wait(comm.all_gather({.buffers = {&buffer, 1}, .label = label}));
  } catch (const Error&) {
    if (!failure) throw;
  }
  if (failure) std::rethrow_exception(failure);

  std::vector<std::string> texts;
  for (std::size_t at = 0; const Outcome& outcome : outcomes) {
    texts.push_back(all.substr(std::exchange(at, at + outcome.text_bytes), outcome.text_bytes));
    if (outcome.code == 0) continue;
    throw Error(static_cast<Errc>(outcome.code),
                concat("rank ", texts.size() - 1, ": ", texts.back()), outcome.os_error);
  }
  return texts;
}

}  // namespace spillway::detail
