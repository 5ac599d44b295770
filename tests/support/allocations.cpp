// Replaces the global allocator. That hides mismatched deletes from ASan, so only the tests that
// need it are linked with it.
#include "support/allocations.hpp"

#include <cstdlib>
#include <new>

void* operator new(std::size_t bytes, const std::nothrow_t&) noexcept {
  using namespace spillway::test;
  if (on_test_thread == counting_test_thread) {
    const std::size_t nth = allocations++;
    if (nth >= first_refused && nth < end_of_refused) return nullptr;
  }
  return std::malloc(bytes);
}
void* operator new(std::size_t bytes) {
  void* const memory = operator new(bytes, std::nothrow);
  return memory != nullptr ? memory : throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t) noexcept { operator delete(memory); }
