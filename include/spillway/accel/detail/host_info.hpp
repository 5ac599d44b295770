// What Linux says about this machine and process. Each function reads under `root`, the folder
// that holds proc/ and sys/, which is empty for the real ones.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <spillway/core/detail/pages.hpp>

namespace spillway::detail {

struct HostMemory {
  std::size_t total_bytes = unlimited;
  std::size_t available_bytes = unlimited;
};

namespace procfs {

/// Empty if the file cannot be read: every caller has a fallback.
inline std::string read(const std::string& path) {
  std::ifstream file(path);
  std::string text;
  std::getline(file, text, '\0');
  return text;
}

/// Removes the text up to the first `separator`, and that too, and returns the former.
inline std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view head = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), head.size() + 1));
  return head;
}

inline std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  while (!text.empty()) {
    if (const auto part = take_until(text, separator); !part.empty()) parts.push_back(part);
  }
  return parts;
}

inline bool list_has(std::string_view list, std::string_view item) {
  return concat(',', list, ',').find(concat(',', item, ',')) != std::string::npos;
}

/// The number that starts `text`. Nothing from 10^18 up, where cgroup v1 puts "no limit".
inline std::optional<std::size_t> number(std::string_view text) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(" \t")));
  const std::string_view digits = text.substr(0, text.find_first_not_of("0123456789"));
  if (digits.empty() || digits.size() > 18) return std::nullopt;
  std::size_t value = 0;
  for (const char digit : digits) value = value * 10 + static_cast<std::size_t>(digit - '0');
  return value;
}

/// The number on the line that starts with `label`.
inline std::optional<std::size_t> field(std::string_view text, std::string_view label) {
  for (const std::string_view line : split(text, '\n')) {
    if (line.starts_with(label)) return number(line.substr(label.size()));
  }
  return std::nullopt;
}

/// mountinfo writes a blank or a backslash in a path as three octal digits.
inline std::string unescape(std::string_view path) {
  std::string plain;
  for (std::size_t i = 0; i < path.size(); ++i) {
    if (path[i] == '\\' && i + 3 < path.size()) {
      plain +=
          static_cast<char>((path[i + 1] & 7) * 64 + (path[i + 2] & 7) * 8 + (path[i + 3] & 7));
      i += 3;
    } else {
      plain += path[i];
    }
  }
  return plain;
}

/// The process's place in the v2 hierarchy or in v1's memory hierarchy.
inline std::string cgroup_path(const std::string& root, bool v2) {
  const std::string groups = read(root + "/proc/self/cgroup");
  for (std::string_view line : split(groups, '\n')) {
    take_until(line, ':');
    const std::string_view controllers = take_until(line, ':');
    if (v2 ? controllers.empty() : list_has(controllers, "memory")) return std::string(line);
  }
  return {};
}

/// The folders of the process's cgroup and of each ancestor that some mount shows.
inline std::vector<std::string> cgroup_folders(const std::string& root, bool v2) {
  const std::string path = cgroup_path(root, v2);
  const auto steps = split(path, '/');
  // A cgroup outside the namespace shows as "/../x", and nothing below a mount leads to it.
  const bool reachable = !steps.empty() && steps.front() != "..";
  std::vector<std::string> folders;
  const auto descend = [&](const std::string& mount_point, std::size_t first_step) {
    folders.push_back(root + mount_point);
    for (std::size_t i = first_step; reachable && i < steps.size(); ++i) {
      folders.push_back(concat(folders.back(), '/', steps[i]));
    }
  };

  std::string fallback = v2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory";
  const std::string mounts = read(root + "/proc/self/mountinfo");
  for (const std::string_view line : split(mounts, '\n')) {
    // "id parent device subtree mount-point options [tags] - type source options"
    const auto fields = split(line, ' ');
    if (fields.size() < 10) continue;
    const std::string_view type = fields[fields.size() - 3];
    if (v2 ? type != "cgroup2" : type != "cgroup" || !list_has(fields.back(), "memory")) continue;
    fallback = unescape(fields[4]);
    const std::string subtree = unescape(fields[3]);
    const auto above = split(subtree, '/');
    if (above.size() <= steps.size() && std::equal(above.begin(), above.end(), steps.begin())) {
      descend(fallback, above.size());
    }
  }
  if (folders.empty()) descend(fallback, 0);
  return folders;
}

/// One cgroup's limit and headroom. What the kernel can reclaim counts as free, as in MemAvailable:
/// the page cache, however often it was read, but not tmpfs, which is on neither list of files.
inline HostMemory cgroup_level(const std::string& folder, bool v2) {
  const auto value = [&](const char* file) { return number(read(concat(folder, '/', file))); };
  const std::string stat = read(folder + "/memory.stat");
  // v2 throttles a process above memory.high. v1 sums up ancestors that no mount may show.
  const auto soft = v2 ? value("memory.high") : field(stat, "hierarchical_memory_limit ");
  const auto hard = value(v2 ? "memory.max" : "memory.limit_in_bytes");
  const std::size_t limit = std::min(soft.value_or(unlimited), hard.value_or(unlimited));
  if (limit == unlimited) return {};
  const std::size_t used = value(v2 ? "memory.current" : "memory.usage_in_bytes").value_or(0);
  std::size_t cache = 0;
  for (const char* kind : {"inactive_file ", "active_file ", "slab_reclaimable "}) {
    cache += field(stat, concat(v2 ? "" : "total_", kind)).value_or(0);
  }
  return {limit, limit - std::min(limit, used - std::min(used, cache))};
}

inline HostMemory tighter(const HostMemory& a, const HostMemory& b) {
  return {std::min(a.total_bytes, b.total_bytes), std::min(a.available_bytes, b.available_bytes)};
}

}  // namespace procfs

/// The least limit and the least headroom over the process's cgroups, v1 and v2, ancestors
/// included. Both are `unlimited` where there is no limit.
inline HostMemory cgroup_memory(const std::string& root = {}) {
  HostMemory memory;
  for (const bool v2 : {true, false}) {
    for (const std::string& folder : procfs::cgroup_folders(root, v2)) {
      memory = procfs::tighter(memory, procfs::cgroup_level(folder, v2));
    }
  }
  return memory;
}

/// The machine's memory, lowered to what the process's cgroups allow.
inline HostMemory host_memory(const std::string& root = {}) {
  const std::string info = procfs::read(root + "/proc/meminfo");
  const auto bytes = [&](std::string_view label, int fallback) {
    const auto kib = procfs::field(info, label);
    return kib ? *kib * 1_KiB : static_cast<std::size_t>(::sysconf(fallback)) * page_bytes();
  };
  return procfs::tighter(
      {bytes("MemTotal:", _SC_PHYS_PAGES), bytes("MemAvailable:", _SC_AVPHYS_PAGES)},
      cgroup_memory(root));
}

/// The process's resident set, or 0 without /proc.
inline std::size_t resident_bytes(const std::string& root = {}) {
  return procfs::field(procfs::read(root + "/proc/self/status"), "VmRSS:").value_or(0) * 1_KiB;
}

/// NUMA nodes that have cores of their own, at least 1. Nodes of memory alone (HBM, CXL) have
/// none, and emulated nodes repeat their neighbour's.
inline int numa_node_count(const std::string& root = {}) {
  const std::string nodes = root + "/sys/devices/system/node/";
  const std::string online = procfs::read(nodes + "online");  // Such as "0-3,8".
  int count = 0;
  std::string previous_cores;
  for (std::string_view range : procfs::split(online, ',')) {
    const std::size_t first = procfs::number(procfs::take_until(range, '-')).value_or(0);
    const std::size_t last = procfs::number(range).value_or(first);
    for (std::size_t node = first; node <= last; ++node) {
      const std::string cores = procfs::read(concat(nodes, "node", node, "/cpulist"));
      if (!procfs::number(cores) || cores == previous_cores) continue;
      previous_cores = cores;
      ++count;
    }
  }
  return std::max(count, 1);
}

}  // namespace spillway::detail
