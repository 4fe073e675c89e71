#include "cpu/team.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>
#include <vector>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace l1sel::cpu {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

struct Job {
  const void* body;
  void (*call)(const void*, int);
  int count, depth;
  int next = 0;
  std::atomic<int> finished{0};
};

thread_local int current_depth = 0;

}  // namespace

struct Team::Shared {
  void (*poll)();
  std::thread::id caller = std::this_thread::get_id();
  Clock::time_point next_poll = Clock::now() + 50ms;
  int size;
  std::atomic<int> joined{1};

  std::mutex mutex;
  std::condition_variable changed;
  std::vector<Job*> open;  // jobs with tasks that nobody has taken
  std::exception_ptr failure;
  std::atomic<unsigned> events{0};
  std::atomic<int> idle_count{0};
  std::atomic<bool> failed{false}, closing{false};

  template <class Action> void run_guarded(Action action) {
    try {
      if (!failed) action();
    } catch (...) {
      std::lock_guard lock(mutex);
      if (!failure) failure = std::current_exception();
      failed = true;
    }
  }

  void poll_if_due() {
    if (!poll || std::this_thread::get_id() != caller || Clock::now() < next_poll) return;
    run_guarded(poll);
    next_poll = Clock::now() + 50ms;
  }

  void notify_workers() {
    {
      std::lock_guard lock(mutex);
      ++events;
    }
    changed.notify_all();
  }

  // Runs one task, of `own` or else of the shallowest job deeper than `depth`.
  bool work(Job* own, int depth) {
    Job* job = nullptr;
    int task;
    {
      std::lock_guard lock(mutex);
      if (own && own->next < own->count)
        job = own;
      else
        for (Job* other : open)
          if (other->depth > depth && (!job || other->depth < job->depth)) job = other;
      if (!job) return false;
      task = job->next++;
      if (job->next == job->count) open.erase(std::find(open.begin(), open.end(), job));
    }
    const int count = job->count, outer = current_depth;
    current_depth = job->depth;
    run_guarded([&] { job->call(job->body, task); });
    current_depth = outer;
    if (++job->finished == count && job != own) notify_workers();
    return true;
  }

  // Tasks follow each other within microseconds, so spin a little before sleeping.
  template <class Done> void work_until(Done done, Job* own, int depth) {
    for (;;) {
      const unsigned last_event = events;
      if (done()) return;
      poll_if_due();
      if (work(own, depth)) continue;
      ++idle_count;
      const auto deadline = Clock::now() + 300us;
      while (events == last_event && Clock::now() < deadline) std::this_thread::yield();
      if (events == last_event) {
        std::unique_lock lock(mutex);
        changed.wait_for(lock, 20ms, [&] { return events != last_event; });
      }
      --idle_count;
    }
  }
};

void Team::gather(const Threads& threads, int useful, void (*lead)(Team&, void*), void* data) {
  Shared s;
  s.poll = threads.poll, s.size = useful;
  Team team(&s);
  auto participate = [&] {
    if (std::this_thread::get_id() == s.caller) {
      s.run_guarded([&] { lead(team, data); });
      s.closing = true;
      s.notify_workers();
    } else if (s.joined++ < useful) {
      s.work_until([&] { return s.closing.load(); }, nullptr, 0);
    }
  };
  if (useful > 1 && threads.borrow) {
    // All of them, since OpenMP would end the rest and start them again for torch.
    const auto enter = [](void* part) { (*static_cast<decltype(participate)*>(part))(); };
    threads.borrow(enter, &participate, threads.count, 0);
  } else {
    std::vector<std::thread> workers;
    workers.reserve(useful);
    try {
      for (int i = 1; i < useful; ++i) workers.emplace_back(participate);
    } catch (const std::system_error&) {
      // The system allows no more threads; results do not depend on their number.
    }
    participate();
    for (std::thread& worker : workers) worker.join();
  }
  if (s.failure) std::rethrow_exception(s.failure);
}

void Team::checkpoint() {
  shared_->poll_if_due();
  if (shared_->failed) std::rethrow_exception(shared_->failure);
}

void Team::run(int count, const void* body, void (*call)(const void*, int)) {
  Shared& s = *shared_;
  const bool is_serial = s.size == 1 || (current_depth > 0 && s.idle_count == 0);
  if (count <= 1 || is_serial) {
    for (int i = 0; i < count; ++i) call(body, i);
    return;
  }
  Job job{body, call, count, current_depth + 1};
  {
    std::lock_guard lock(s.mutex);
    s.open.push_back(&job);
  }
  s.notify_workers();
  s.work_until([&] { return job.finished == count; }, &job, job.depth);
  checkpoint();
}

Memory::Memory(size_t bytes, [[maybe_unused]] bool all_used) : raw_(std::malloc(bytes + 64)) {
  if (!raw_) throw std::bad_alloc();
  aligned_ = reinterpret_cast<void*>((reinterpret_cast<uintptr_t>(raw_) + 63) & ~uintptr_t(63));
#ifdef MADV_HUGEPAGE
  // Faulting in small pages would cost as much as several passes over the rows.
  constexpr uintptr_t kHuge = 2 << 20;
  const uintptr_t first = (reinterpret_cast<uintptr_t>(raw_) + kHuge - 1) & ~(kHuge - 1);
  if (all_used && bytes >= 4 * kHuge)
    madvise(reinterpret_cast<void*>(first), (bytes - kHuge) & ~(kHuge - 1), MADV_HUGEPAGE);
#endif
}

Memory::~Memory() { std::free(raw_); }

}  // namespace l1sel::cpu
