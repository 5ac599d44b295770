#include "shared/ledger.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>

#include "shared/messages.hpp"

namespace spillway_llama {
namespace {

/// Byte 0 of the file is the lock, and each member locks a byte after it. The kernel lets go of
/// them when a process dies.
struct flock byte_lock(std::size_t byte, short type) {
  struct flock lock{};
  lock.l_type = type;
  lock.l_start = static_cast<off_t>(byte);
  lock.l_len = 1;
  return lock;
}

bool is_ledger(const char* path) {
  std::error_code gone;
  return std::filesystem::read_symlink(path, gone).native().starts_with("/memfd:spillway-llama ");
}

}  // namespace

Ledger::Ledger(const char* path) {
  if (path != nullptr && is_ledger(path)) fd_ = ::open(path, O_RDWR | O_CLOEXEC);
  is_shared_ = fd_ >= 0;
  if (!is_shared_) {
    fd_ = ::memfd_create("spillway-llama", MFD_CLOEXEC);
    check_call(fd_ >= 0 && ::ftruncate(fd_, sizeof(Page)) == 0, "cannot make shared memory");
  }
  void* const page = ::mmap(nullptr, sizeof(Page), PROT_READ | PROT_WRITE, MAP_SHARED, fd_, 0);
  check_call(page != MAP_FAILED, "cannot map shared memory");
  page_ = static_cast<Page*>(page);
}

Ledger::~Ledger() {
  ::munmap(page_, sizeof(Page));
  ::close(fd_);
}

std::string Ledger::path() const { return path_of_descriptor(fd_); }

void Ledger::lock() {
  auto lock = byte_lock(0, F_WRLCK);
  while (::fcntl(fd_, F_SETLKW, &lock) != 0) check_call(errno == EINTR, "cannot lock the budget");
}

void Ledger::unlock() noexcept {
  auto lock = byte_lock(0, F_UNLCK);
  ::fcntl(fd_, F_SETLK, &lock);
}

std::size_t Ledger::join() {
  for (std::size_t place = 0; place < page_->members.size(); ++place) {
    auto lock = byte_lock(1 + place, F_WRLCK);
    if (::fcntl(fd_, F_SETLK, &lock) != 0) continue;
    page_->members[place] = {.taken = true};
    return own_ = place;
  }
  throw std::runtime_error(std::to_string(page_->members.size()) +
                           " processes share this budget already; end some of them first");
}

void Ledger::sweep() {
  for (std::size_t place = 0; place < page_->members.size(); ++place) {
    if (place == own_ || !page_->members[place].taken) continue;
    auto lock = byte_lock(1 + place, F_WRLCK);
    if (::fcntl(fd_, F_GETLK, &lock) == 0 && lock.l_type == F_UNLCK) page_->members[place] = {};
  }
}

std::string path_of_descriptor(int fd) {
  return std::filesystem::canonical("/proc/self") / "fd" / std::to_string(fd);
}

}  // namespace spillway_llama
