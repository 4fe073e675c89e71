// The threads of one call. They take whole problems first, and help inside those that are left.
// Nothing outlives the call, so concurrent calls need no care.
#pragma once

#include <stddef.h>

namespace l1sel::cpu {

// GOMP_parallel of the OpenMP runtime that torch has loaded. Its threads spin for milliseconds
// after each of torch's operations, so threads of our own would have to share the cores with them.
using Parallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

struct Threads {
  int count;
  Parallel borrow;  // null to start threads for this call
  void (*poll)();   // runs now and then on the calling thread, to stop by throwing; or null
};

class Team {
 public:
  // Calls lead(team, data) on this thread, with up to `useful` threads in the team.
  static void gather(const Threads& threads, int useful, void (*lead)(Team&, void*), void* data);
  Team(const Team&) = delete;

  // body(i) for each i < count. May be nested. Rethrows the first exception of any thread.
  template <class Body> void run(int count, const Body& body) {
    run(count, &body, [](const void* erased, int i) { (*static_cast<const Body*>(erased))(i); });
  }

  // Throws if the work was interrupted or has failed elsewhere.
  void checkpoint();

 private:
  void run(int count, const void* body, void (*call)(const void*, int));

  struct Shared;
  explicit Team(Shared* shared) : shared_(shared) {}
  Shared* shared_;
};

// Uninitialised memory, aligned for any vector.
class Memory {
 public:
  // Unless `all_used`, the pages that are never touched take no memory.
  explicit Memory(size_t bytes, bool all_used = true);
  ~Memory();
  Memory(const Memory&) = delete;

  template <class T> T* as() const { return static_cast<T*>(aligned_); }

 private:
  void *raw_, *aligned_;
};

}  // namespace l1sel::cpu
