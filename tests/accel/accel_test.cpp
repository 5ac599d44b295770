#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <optional>
#include <string>
#include <type_traits>

#include <spillway/accel/cpu_accelerator.hpp>

#include "accel/accelerator_suite.hpp"

using namespace spillway;
using test::check_error;

static_assert(!Accelerator<int>);
static_assert(std::is_empty_v<CpuAccelerator::Stream>);
static_assert(std::uniform_random_bit_generator<Generator>);

namespace {

/// Sets a variable, or unsets it for null, until the end of the scope.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    set(value);
  }
  ~ScopedVariable() { set(old_ ? old_->c_str() : nullptr); }
  void set(const char* value) const { value ? ::setenv(name_, value, 1) : ::unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> old_;
};

/// Lowers the locked-memory limit, and lays down the capability that exempts root from it.
class ScopedLockLimit {
 public:
  explicit ScopedLockLimit(std::size_t bytes) {
    REQUIRE(::getrlimit(RLIMIT_MEMLOCK, &limit_) == 0);
    const rlimit lowered{std::min<rlim_t>(bytes, limit_.rlim_max), limit_.rlim_max};
    REQUIRE(::setrlimit(RLIMIT_MEMLOCK, &lowered) == 0);
    REQUIRE(::syscall(SYS_capget, &header_, capabilities_.data()) == 0);
    auto fewer = capabilities_;
    fewer[0].effective &= ~(1U << CAP_IPC_LOCK);
    REQUIRE(::syscall(SYS_capset, &header_, fewer.data()) == 0);
  }
  ~ScopedLockLimit() {
    ::syscall(SYS_capset, &header_, capabilities_.data());
    ::setrlimit(RLIMIT_MEMLOCK, &limit_);
  }

 private:
  rlimit limit_{};
  __user_cap_header_struct header_{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> capabilities_{};
};

/// A made-up /proc and /sys.
struct FakeRoot : test::TempDir {
  void process(std::string_view cgroups, std::string_view mounts) const {
    write("proc/self/cgroup", cgroups);
    write("proc/self/mountinfo", mounts);
  }
  void v2(const std::string& folder, std::size_t limit, std::size_t used, std::size_t cache) const {
    write(folder + "/memory.max", limit == unlimited ? "max\n" : detail::concat(limit, '\n'));
    write(folder + "/memory.current", detail::concat(used, '\n'));
    write(folder + "/memory.stat", detail::concat("anon 1\nactive_file 0\ninactive_file ", cache));
  }
  void v1(const std::string& folder, std::size_t limit, std::size_t used, std::size_t cache) const {
    write(folder + "/memory.limit_in_bytes",
          limit == unlimited ? "9223372036854771712\n" : detail::concat(limit, '\n'));
    write(folder + "/memory.usage_in_bytes", detail::concat(used, '\n'));
    write(folder + "/memory.stat", detail::concat("inactive_file 1\ntotal_inactive_file ", cache));
  }
  void expect(std::size_t total, std::size_t available) const {
    const auto memory = detail::cgroup_memory(path());
    CHECK(memory.total_bytes == total);
    CHECK(memory.available_bytes == available);
  }
};

constexpr std::string_view v2_mount = "3 2 0:9 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n";

}  // namespace

TEST_CASE("CpuAccelerator keeps the Accelerator contract") {
  test::run_accelerator_suite([] { return CpuAccelerator(); });
}

TEST_CASE("the generator is SplitMix64, and can be drawn from out of order") {
  Generator generator(1234567);
  CHECK(generator() == 6457827717110365317U);
  CHECK(generator.take(2) == GeneratorState{1234567, 1});
  CHECK(generator() == 4593380528125082431U);
  static_assert(Generator::value_at({1234567, 1}) == 3203168211198807973U);
}

TEST_CASE("the launcher's variables choose the device") {
  const CpuAccelerator acc;
  const ScopedVariable rank("LOCAL_RANK", nullptr);
  const ScopedVariable size("LOCAL_SIZE", "0");
  CHECK(acc.current_device() == 0);
  CHECK(acc.device_count() == detail::numa_node_count());
  rank.set("3");
  size.set("12");
  CHECK(acc.current_device() == 3);
  CHECK(acc.device_count() == 12);
  CHECK(acc.device() == Device{});
  rank.set("-1");
  size.set("-1");
  CHECK(acc.current_device() == 0);
  CHECK(acc.device_count() == detail::numa_node_count());
  for (const char* bad : {"-", "-1x", "two", "1.5", "99999999999"}) {
    rank.set(bad);
    check_error(Errc::invalid_argument, [&] { acc.current_device(); }, "LOCAL_RANK", bad);
  }
  acc.set_device(1);
  CHECK(acc.current_device() == 1);

  const auto environment = visible_devices_environment<CpuAccelerator>(std::array{0, 2, 11});
  CHECK(environment == decltype(environment){{"CUDA_VISIBLE_DEVICES", "0,2,11"}});
}

TEST_CASE("a profiler range closes when its scope throws") {
  struct Logging : CpuAccelerator {
    std::string* log = nullptr;
    void push_range(std::string_view name) const { *log += detail::concat(name, '('); }
    void pop_range() const noexcept { *log += ')'; }
  };
  std::string log;
  Logging acc;
  acc.log = &log;
  test::error_of([&] {
    const ProfilerRange step(acc, "step");
    const ProfilerRange layer(acc, "layer");
    acc.set_device(-1);
  });
  CHECK(log == "step(layer())");
}

TEST_CASE("large buffers are recycled, and the cache does not raise the peak") {
  const CpuAccelerator acc;
  const std::byte* const first = acc.allocate({.bytes = 4_MiB}).data();
  CHECK(detail::is_aligned(first, detail::huge_page_bytes));
  CHECK(acc.memory_stats().reserved_bytes == 4_MiB);
  CHECK(acc.allocate({.bytes = 4_MiB - 1}).data() == first);
  for (std::size_t bytes = 1_MiB; bytes <= 8_MiB; bytes += 1_MiB) {
    (void)acc.allocate({.bytes = bytes});
  }
  CHECK(acc.memory_stats().peak_reserved_bytes == 8_MiB);

  std::vector<CpuAccelerator::Buffer> many(100);
  for (auto& buffer : many) buffer = acc.allocate({.bytes = 1_MiB});
  many.clear();
  CHECK(acc.memory_stats().reserved_bytes == detail::HostAllocator::max_cached_blocks * 1_MiB);
}

TEST_CASE("emptying the cache gives memory back to the system") {
  const CpuAccelerator acc;
  std::memset(acc.allocate({.bytes = 32_MiB}).data(), 1, 32_MiB);
  const std::size_t cached = acc.resident_bytes();
  acc.empty_cache();
  CHECK(acc.resident_bytes() + 16_MiB < cached);
}

TEST_CASE("a 64 MiB pinned pool works under a 64 KiB locked-memory limit") {
  const CpuAccelerator acc;
  const ScopedLockLimit limit(64_KiB);
  auto small = acc.allocate({.bytes = 100, .kind = MemoryKind::pinned});
  const auto pool = acc.allocate({.bytes = 64_MiB, .kind = MemoryKind::pinned});
  std::memset(pool.data(), 7, pool.size());
  CHECK(pool.data()[64_MiB - 1] == std::byte{7});
  CHECK(acc.is_pinned(pool.data()));
  CHECK(acc.memory_stats().pinned_bytes == 64_MiB + 100);
  CHECK(acc.memory_stats().locked_bytes == 100);

  const std::byte* const address = small.data();
  CHECK(!acc.is_pinned(address + 100));
  small = {};
  CHECK(!acc.is_pinned(address));
  CHECK(acc.memory_stats().locked_bytes == 0);
}

TEST_CASE("cgroup v2 limits") {
  const FakeRoot root;
  root.process("0::/pod/job\n", v2_mount);
  root.v2("sys/fs/cgroup/pod/job", 512_MiB, 400_MiB, 300_MiB);

  SECTION("reclaimable memory is available") { root.expect(512_MiB, 412_MiB); }
  SECTION("a file that was read again is still cache, and tmpfs is not") {
    root.v2("sys/fs/cgroup/pod/job", 128_MiB, 112_MiB, 0);
    root.write("sys/fs/cgroup/pod/job/memory.stat",
               detail::concat("file ", 104_MiB, "\nshmem ", 8_MiB, "\ninactive_file ", 1_MiB,
                              "\nactive_file ", 95_MiB, "\nslab_reclaimable ", 3_MiB));
    root.expect(128_MiB, 115_MiB);
  }
  SECTION("a parent that siblings have filled") {
    root.v2("sys/fs/cgroup/pod", 1_GiB, 1000_MiB, 0);
    root.expect(512_MiB, 24_MiB);
  }
  SECTION("only a parent has a limit") {
    root.v2("sys/fs/cgroup/pod/job", unlimited, 400_MiB, 0);
    root.expect(unlimited, unlimited);
    root.v2("sys/fs/cgroup/pod", 1_GiB, 424_MiB, 0);
    root.expect(1_GiB, 600_MiB);
  }
  SECTION("memory.high, which usage can pass") {
    root.write("sys/fs/cgroup/pod/job/memory.high", "67108864\n");
    root.expect(64_MiB, 0);
  }
  SECTION("a cache figure that raced ahead of the usage") {
    root.v2("sys/fs/cgroup/pod/job", 512_MiB, 1_MiB, 2_MiB);
    root.expect(512_MiB, 512_MiB);
  }
  SECTION("no mountinfo") {
    root.process("0::/pod/job\n", "");
    root.expect(512_MiB, 412_MiB);
  }
  SECTION("a namespace, seen from inside and from outside") {
    root.v2("sys/fs/cgroup", 2_GiB, 1_GiB, 0);
    root.process(GENERATE("0::/\n", "0::/../cgroup/pod/job\n"), v2_mount);
    root.expect(2_GiB, 1_GiB);
  }
  SECTION("the machine may be tighter than the cgroup") {
    root.write("proc/meminfo", "MemTotal:  1048576 kB\nMemFree: 1 kB\nMemAvailable:  2048 kB\n");
    CHECK(detail::host_memory(root.path()).total_bytes == 512_MiB);
    CHECK(detail::host_memory(root.path()).available_bytes == 2_MiB);
  }
}

TEST_CASE("cgroup v1 limits") {
  const FakeRoot root;
  constexpr std::string_view groups = "5:pids:/other\n4:cpu,memory:/docker/a:b\n0::/\n";
  root.expect(unlimited, unlimited);

  SECTION("beside an empty v2 hierarchy") {
    root.process(groups,
                 "1 0 0:1 / /cg/unified rw - cgroup2 cgroup2 rw\n"
                 "2 0 0:2 / /cg/pids rw - cgroup cgroup rw,pids\n"
                 "3 0 0:3 / /cg/cpu\\040mem rw - cgroup cgroup rw,cpu,memory\n");
    root.v1("cg/pids", 1_MiB, 0, 0);
    root.v1("cg/cpu mem", unlimited, 9_GiB, 0);
    root.v1("cg/cpu mem/docker/a:b", 512_MiB, 400_MiB, 300_MiB);
    root.expect(512_MiB, 412_MiB);
  }
  SECTION("a container that mounts only its own subtree") {
    root.process(groups,
                 "2 0 0:3 /docker/other /other rw - cgroup cgroup rw,memory\n"
                 "3 0 0:3 /docker/a:b /mine ro - cgroup cgroup rw,memory\n");
    root.v1("other", 1_MiB, 0, 0);
    root.v1("mine", 512_MiB, 100_MiB, 0);
    root.expect(512_MiB, 412_MiB);
    root.write("mine/memory.stat", "hierarchical_memory_limit 268435456\n");
    root.expect(256_MiB, 156_MiB);
    root.write("mine/memory.stat", detail::concat("active_file 1\ntotal_active_file ", 96_MiB));
    root.expect(512_MiB, 508_MiB);
  }
}

TEST_CASE("NUMA nodes count when they have cores of their own") {
  const FakeRoot root;
  CHECK(detail::numa_node_count(root.path()) == 1);
  const std::string nodes = "sys/devices/system/node/";
  root.write(nodes + "online", "0-3,8\n");
  root.write(nodes + "node0/cpulist", "0-7\n");
  root.write(nodes + "node1/cpulist", "0-7\n");
  root.write(nodes + "node2/cpulist", "\n");
  root.write(nodes + "node3/cpulist", "8-15\n");
  root.write(nodes + "node8/cpulist", "16\n");
  CHECK(detail::numa_node_count(root.path()) == 3);
}
