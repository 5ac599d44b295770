// Compares a list of descriptions across ranks.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <spillway/comm/gather_values.hpp>
#include <spillway/core/detail/checksum.hpp>
#include <spillway/core/tensor_view.hpp>

namespace spillway::detail {

struct Described {
  std::string name;
  std::string facts;
};

/// By place, names are only for the message. By name, the items are sorted by it.
enum class Matched { by_place, by_name };

/// Says where a tensor is, so that ranks compare that before any of them tries to read it.
inline std::string facts_of(const ConstTensorView& tensor) {
  return concat(tensor.dtype().name(), ' ', to_string(tensor.shape()),
                tensor.device().kind == DeviceKind::cpu ? "" : " in device memory");
}

/// One field of every item, each ended by a zero.
inline std::string serialise(const std::vector<Described>& items, std::string Described::* field) {
  std::string text;
  for (const Described& item : items) text.append((item.*field).c_str()).push_back('\0');
  return text;
}

inline std::vector<std::string_view> split_at_zeros(std::string_view text) {
  std::vector<std::string_view> parts;
  for (std::size_t end = 0; (end = text.find('\0')) != std::string_view::npos;) {
    parts.push_back(text.substr(0, end));
    text.remove_prefix(end + 1);
  }
  return parts;
}

/// Both texts hold their items' facts and then their names.
[[noreturn]] inline void report_difference(std::string_view operation, std::string_view first_text,
                                           std::size_t rank, std::string_view other_text,
                                           Matched matched) {
  const auto first = split_at_zeros(first_text);
  const auto other = split_at_zeros(other_text);
  const std::size_t first_count = first.size() / 2;
  const std::size_t other_count = other.size() / 2;
  std::size_t at = 0;
  const auto named_alike = [&] {
    return matched == Matched::by_place || first[first_count + at] == other[other_count + at];
  };
  const std::size_t common = std::min(first_count, other_count);
  while (at < common && first[at] == other[at] && named_alike()) ++at;
  if (matched == Matched::by_name && (at == common || !named_alike())) {
    const bool on_first =
        at == other_count || (at < common && first[first_count + at] < other[other_count + at]);
    fail(Errc::mismatch, operation, ": tensor '",
         on_first ? first[first_count + at] : other[other_count + at], "' is missing on rank ",
         on_first ? rank : 0, ", but rank ", on_first ? 0 : rank,
         " has it; build the same model on every rank");
  }
  const std::string_view name =
      at < other_count ? other[other_count + at] : first[first_count + at];
  fail(Errc::mismatch, operation, ": tensor", matched == Matched::by_place ? concat(' ', at) : "",
       name.empty() ? "" : concat(" '", name, '\''), " is ",
       at < other_count ? other[at] : "missing", " on rank ", rank, ", but ",
       at < first_count ? first[at] : "missing", " on rank 0",
       first_count == other_count
           ? ""
           : concat(", and they have ", other_count, " and ", first_count, " tensors"),
       "; build the same model on every rank");
}

/// Unless every rank has the same facts, every rank throws the same `mismatch`.
template <Communicator Comm>
void require_agreement(const Comm& comm, std::string_view operation,
                       const std::vector<Described>& items, Matched matched = Matched::by_place) {
  struct Summary {
    std::uint64_t hash;
    std::uint64_t text_bytes;
  };
  const std::string facts = serialise(items, &Described::facts);
  const std::string text = facts + serialise(items, &Described::name);
  const std::vector<Summary> summaries = gather_values(
      comm, Summary{checksum(matched == Matched::by_name ? text : facts), text.size()}, operation);
  std::size_t odd = 0;
  while (odd < summaries.size() && summaries[odd].hash == summaries[0].hash) ++odd;
  if (odd == summaries.size()) return;

  std::vector<std::size_t> parts(summaries.size());
  parts[0] = summaries[0].text_bytes;
  parts[odd] = summaries[odd].text_bytes;
  std::string both(parts[0] + parts[odd], '\0');
  if (comm.rank() == 0) text.copy(both.data(), parts[0]);
  if (comm.rank() == static_cast<int>(odd)) text.copy(both.data() + parts[0], parts[odd]);
  const GatherBuffer buffer{std::as_writable_bytes(std::span(both)), parts};
  comm.wait(comm.all_gather({.buffers = {&buffer, 1}, .label = operation}));
  const std::string_view view = both;
  report_difference(operation, view.substr(0, parts[0]), odd, view.substr(parts[0]), matched);
}

}  // namespace spillway::detail
