// The twin of csrc/cuda/platform.cuh, which runs the kernels' real source on the host.
//
// Each thread is a fiber that runs until it meets a barrier. The order of fibers flips from round
// to round and shared memory starts as NaN, so that a missing barrier or store gives a wrong
// result. A barrier that some thread never reaches is reported, not waited for.
#pragma once

#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include <functional>
#include <memory>
#include <new>
#include <stdexcept>
#include <vector>

namespace l1sel::cuda {

constexpr int kWarp = EMULATED_WARP, kBlock = EMULATED_BLOCK, kResidentBlocks = 4;

#define L1SEL_KERNEL
#define L1SEL_DEVICE inline
#define L1SEL_OUTLINED

namespace emulator {

constexpr size_t kStackBytes = 1 << 16;

struct Barrier {
  int waiting = 0;
  unsigned generation = 0;
};

struct Warp {
  Barrier barrier;
  double slots[2][kWarp];  // alternate, so that one barrier an exchange is enough
};

struct Block {
  Barrier barrier;
  Warp warps[kBlock / kWarp];
};

struct Fiber {
  int thread, block;
  bool started = false, finished = false;
  const unsigned* watched = nullptr;  // it sleeps until this reaches `target`
  unsigned target = 0;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  jmp_buf resume;
};

inline Fiber* current;
inline std::vector<Block> blocks;
inline jmp_buf scheduler;
inline std::function<void()> body;
inline unsigned launches;

inline void sleep_until(const unsigned* counter, unsigned target) {
  current->watched = counter, current->target = target;
  if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

inline void meet(Barrier& barrier, int count) {
  const unsigned target = barrier.generation + 1;
  if (++barrier.waiting == count) barrier = {0, target};
  sleep_until(&barrier.generation, target);
}

inline Warp& own_warp() { return blocks[current->block].warps[current->thread / kWarp]; }

// Every lane's value.
inline const double* exchange(double value) {
  Warp& warp = own_warp();
  double* slots = warp.slots[warp.barrier.generation % 2];
  slots[current->thread % kWarp] = value;
  meet(warp.barrier, kWarp);
  return slots;
}

// ucontext only starts a fiber: its switches make a system call, and _longjmp does not.
__attribute__((noinline)) inline void resume(Fiber& fiber) {
  current = &fiber;
  if (_setjmp(scheduler)) return;
  if (current->started) _longjmp(current->resume, 1);
  current->started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {};
  context.uc_stack.ss_sp = current->stack.get();
  context.uc_stack.ss_size = kStackBytes;
  makecontext(
      &context,
      +[] {
        body();
        current->finished = true;
        _longjmp(scheduler, 1);
      },
      0);
  setcontext(&context);
}

inline void run(int count) {
  ++launches;
  blocks.assign(count, Block{});
  std::vector<Fiber> fibers(count * kBlock);
  for (int i = 0; i < count * kBlock; ++i)
    fibers[i].thread = i % kBlock, fibers[i].block = i / kBlock;
  const auto ready = [](const Fiber& f) {
    return !f.finished && (!f.watched || *f.watched >= f.target);
  };

  // One warp runs as far as it can before the next, which is what exposes a missing block barrier.
  const int warps = count * kBlock / kWarp;
  unsigned flips = 0;
  for (bool moved = true, backwards = false; moved; backwards = !backwards) {
    moved = false;
    for (int w = 0; w < warps; ++w) {
      Fiber* warp = &fibers[(backwards ? warps - 1 - w : w) * kWarp];
      for (bool again = true; again;) {
        again = false;
        const bool downwards = (flips = flips * 1664525u + 1013904223u) >> 31;
        for (int lane = 0; lane < kWarp; ++lane) {
          Fiber& fiber = warp[downwards ? kWarp - 1 - lane : lane];
          if (ready(fiber)) resume(fiber), moved = again = true;
        }
      }
    }
  }
  for (const Fiber& fiber : fibers)
    if (!fiber.finished) throw std::runtime_error("deadlock: some threads never reach a barrier");
}

}  // namespace emulator

inline int thread_index() { return emulator::current->thread; }
inline int block_index() { return emulator::current->block; }
inline void sync_block() { emulator::meet(emulator::blocks[block_index()].barrier, kBlock); }
inline void sync_warp() { emulator::meet(emulator::own_warp().barrier, kWarp); }

inline double shuffle_xor(double value, int by) {
  const double* values = emulator::exchange(value);
  return values[(thread_index() % kWarp) ^ by];
}

inline unsigned ballot(bool vote) {
  const double* votes = emulator::exchange(vote);
  unsigned bits = 0;
  for (int lane = 0; lane < kWarp; ++lane) bits |= unsigned(votes[lane] != 0) << lane;
  return bits;
}

inline int count_bits(unsigned bits) { return __builtin_popcount(bits); }
inline int lowest_bit(unsigned bits) { return __builtin_ctz(bits); }
template <class T> T fetch_add(T* to, T value) { return (*to += value) - value; }
inline void start_copy(void* to, const void* from) { memcpy(to, from, 16); }
inline void finish_copies() {}
inline void prefetch(const void*) {}
inline void fence() {}
inline void wait_for(const unsigned* counter, unsigned target) {
  emulator::sleep_until(counter, target);
}

template <class T> T& block_shared() {
  static T storage[kResidentBlocks];
  static unsigned poisoned;
  if (poisoned != emulator::launches)
    memset(storage, 0xff, sizeof storage), poisoned = emulator::launches;
  return storage[block_index()];
}

template <class Argument> int resident_blocks(void (*)(Argument), int) { return kResidentBlocks; }

template <class Argument>
void launch(void (*kernel)(Argument), int blocks, Argument argument, void*) {
  if (blocks > kResidentBlocks)
    throw std::runtime_error("too many blocks for a cooperative launch");
  emulator::body = [=] { kernel(argument); };
  emulator::run(blocks);
}

}  // namespace l1sel::cuda
