// What a sync must leave alone.
#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <spillway/comm/detail/together.hpp>
#include <spillway/tree/detail/agree.hpp>
#include <spillway/tree/detail/ties.hpp>
#include <spillway/tree/state_dict.hpp>

namespace spillway::detail {

/// The tensors at or under some paths, and their memory, whatever other names it has.
class Ignored {
 public:
  Ignored(const StateDict& state, std::span<const std::string> paths) {
    if (paths.empty()) return;
    for (const std::string& path : paths) matched_.emplace(path, false);
    std::vector<std::pair<std::uintptr_t, std::uintptr_t>> ranges;
    for (const auto& [name, entry] : state) {
      if (!match(name)) continue;
      names_.insert(name);
      if (entry.view.size_bytes() == 0) continue;
      ranges.emplace_back(start_of(entry.view), end_of(entry.view));
    }
    std::sort(ranges.begin(), ranges.end());
    for (const auto& [start, end] : ranges) {
      if (memory_.empty() || memory_.rbegin()->second < start) memory_.emplace(start, end);
      memory_.rbegin()->second = std::max(memory_.rbegin()->second, end);
    }
  }

  /// Throws if only a part of the tensor is ignored.
  bool spares(std::string_view name, const TensorView& tensor) const {
    if (names_.contains(name)) return true;
    const auto after = memory_.lower_bound(end_of(tensor));
    if (tensor.size_bytes() == 0 || after == memory_.begin()) return false;
    const auto [start, end] = *std::prev(after);
    if (end <= start_of(tensor)) return false;
    if (start <= start_of(tensor) && end_of(tensor) <= end) return true;
    fail(Errc::invalid_argument, "sync_module_states: '", name,
         "' shares some of its memory with a tensor that is ignored; ignore both, or neither");
  }

  /// The paths that matched no tensor, each ended by a zero.
  std::string unmatched() const {
    std::string text;
    for (const auto& [path, matched] : matched_) {
      if (!matched) text += concat(path, '\0');
    }
    return text;
  }

 private:
  /// "a.b.c" lies under "a", "a.", "a.b" and "a.b.".
  bool match(std::string_view name) {
    bool any = false;
    for (std::size_t size = 0; size <= name.size(); ++size) {
      if (size != name.size() && name[size] != '.' && (size == 0 || name[size - 1] != '.'))
        continue;
      const auto found = matched_.find(name.substr(0, size));
      if (found != matched_.end()) any = found->second = true;
    }
    return any;
  }

  std::map<std::string_view, bool> matched_;
  std::set<std::string_view> names_;
  std::map<std::uintptr_t, std::uintptr_t> memory_;  ///< From start to end. None touches another.
};

/// Collective. `unmatched` has each rank's `Ignored::unmatched`. One rank may lack a path, as when
/// each has experts of its own, but a path that all lack is a mistake.
template <Communicator Comm>
void require_paths_somewhere(const Comm& comm, const StateDict& state,
                             const std::vector<std::string>& unmatched) {
  std::set<std::string_view> doubted;
  for (const std::string& text : unmatched) {
    for (const std::string_view path : split_at_zeros(text)) doubted.insert(path);
  }
  if (doubted.empty()) return;
  const std::vector<std::string> paths(doubted.begin(), doubted.end());
  const std::vector<std::string> answers =
      together(comm, "sync_module_states", [&] { return Ignored(state, paths).unmatched(); });
  std::map<std::string_view, int> lacking;
  for (const std::string& text : answers) {
    for (const std::string_view path : split_at_zeros(text)) {
      if (++lacking[path] < comm.size()) continue;
      fail(Errc::invalid_argument, "sync_module_states: no rank has a tensor at or under ",
           shown(path), "; correct it, or take it out of ignore");
    }
  }
}

}  // namespace spillway::detail
