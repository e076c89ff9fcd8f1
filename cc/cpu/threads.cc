#include "cc/cpu/threads.h"

#include <atomic>
#include <exception>
#include <memory>
#include <thread>

#ifdef __linux__
#include <sched.h>
#endif
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace jaxlp::cpu {
namespace {

// A smaller task costs less than waking a thread.
constexpr int64_t kMinTaskBytes = 128 << 10;

// Results must not depend on the mode that a thread happens to be in.
class FlushSubnormals {
 public:
  FlushSubnormals() : saved_(Mode()) { SetMode(saved_ | kFlush); }
  ~FlushSubnormals() { SetMode(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 0x8040;
  static uint64_t Mode() { return _mm_getcsr(); }
  static void SetMode(uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;
  static uint64_t Mode() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void SetMode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr uint64_t kFlush = 0;
  static uint64_t Mode() { return 0; }
  static void SetMode(uint64_t) {}
#endif
  uint64_t saved_;
};

struct Loop {
  int64_t count, min_task, workers;
  RangeFunction function;
  const void* closure;
  std::atomic<int64_t> taken{0}, done{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure;  // The first.

  // Tasks shrink as the loop drains. The early, long ones keep threads off each other's huge pages,
  // and the late, short ones let them finish together.
  void Work(int worker) {
    const FlushSubnormals flush;
    for (int64_t begin = taken.load(); begin < count;) {
      const int64_t end = Min(count, begin + Max(min_task, (count - begin) / (2 * workers)));
      if (!taken.compare_exchange_weak(begin, end)) continue;
      try {
        function(closure, begin, end, worker);
      } catch (...) {  // On a thread of the pool, it would end the process.
        if (!failed.exchange(true)) failure = std::current_exception();
      }
      done += end - begin;
      begin = taken.load();
    }
  }
};

}  // namespace

LimitedPool::LimitedPool(Pool& pool, int64_t threads)
    : pool_(pool), threads_(Max<int64_t>(Min(pool.Threads(), threads), 1)) {}

int64_t LimitedPool::Threads() const { return threads_; }

void LimitedPool::Schedule(std::function<void()> task) { pool_.Schedule(std::move(task)); }

int64_t AvailableCpus() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return Max(std::thread::hardware_concurrency(), 1u);
}

// The caller works too, and waits only for tasks that are already running. Waiting for queued ones
// would deadlock when every thread of the pool is itself inside a kernel. A helper that starts late
// finds nothing left, and touches only the shared `Loop`.
void ParallelFor(Pool& pool, int64_t count, int64_t item_bytes, RangeFunction function,
                 const void* closure) {
  const int64_t min_task = CeilDiv(kMinTaskBytes, Max<int64_t>(item_bytes, 1));
  const int64_t workers =
      Max<int64_t>(Min(Min<int64_t>(pool.Threads(), kMaxWorkers), count / min_task), 1);
  const std::shared_ptr<Loop> loop(new Loop{count, min_task, workers, function, closure});
  try {
    for (int helper = 1; helper < workers; ++helper) {
      pool.Schedule([loop, helper] { loop->Work(helper); });
    }
  } catch (const std::bad_alloc&) {
    // Helpers may have started, so the loop has to finish, with those there are.
  }
  loop->Work(0);
  while (loop->done.load() < count) std::this_thread::yield();
  if (loop->failure) std::rethrow_exception(loop->failure);
}

}  // namespace jaxlp::cpu
