// An exception in a parallel loop reaches its caller, whichever thread throws it.
#include "cc/cpu/threads.h"

#include <atomic>
#include <cstdio>
#include <new>
#include <thread>
#include <vector>

namespace jaxlp::cpu {
namespace {

class NewThreads final : public Pool {
 public:
  ~NewThreads() {
    for (std::thread& thread : threads_) thread.join();
  }
  int64_t Threads() const override { return 2; }
  void Schedule(std::function<void()> task) override { threads_.emplace_back(std::move(task)); }

 private:
  std::vector<std::thread> threads_;
};

// Whether the loop ends on both workers and then throws.
bool Survives(int failing_worker) {
  NewThreads pool;
  std::atomic<int> started = 0, ended = 0;
  try {
    ParallelFor(pool, /*count=*/2, /*item_bytes=*/1 << 20, [&](int64_t, int64_t, int worker) {
      ++started;
      while (started < 2) std::this_thread::yield();  // So that each worker takes one item.
      if (worker == failing_worker) throw std::bad_alloc();
      ++ended;
    });
  } catch (const std::bad_alloc&) {
    return ended == 1;
  }
  return false;
}

}  // namespace
}  // namespace jaxlp::cpu

int main() {
  for (const int worker : {0, 1}) {
    if (jaxlp::cpu::Survives(worker)) continue;
    fprintf(stderr, "the exception of worker %d did not reach the caller in time\n", worker);
    return 1;
  }
}
