// Parallel loops on a pool that belongs to someone else.
#pragma once

#include <functional>
#include <type_traits>

#include "cc/base/portable.h"

namespace jaxlp::cpu {

class Pool {
 public:
  virtual int64_t Threads() const = 0;
  virtual void Schedule(std::function<void()> task) = 0;

 protected:
  ~Pool() = default;
};

// At most `threads` of another pool's threads, for a loop whose workers each need scratch.
class LimitedPool final : public Pool {
 public:
  LimitedPool(Pool& pool, int64_t threads);
  int64_t Threads() const override;
  void Schedule(std::function<void()> task) override;

 private:
  Pool& pool_;
  int64_t threads_;
};

// How many CPUs this process may run on, which is what XLA sizes its pool by.
int64_t AvailableCpus();

using RangeFunction = void (*)(const void* closure, int64_t begin, int64_t end, int worker);
void ParallelFor(Pool& pool, int64_t count, int64_t item_bytes, RangeFunction function,
                 const void* closure);

inline constexpr int kMaxWorkers = 64;

// Calls `body(begin, end)` on ranges that cover [0, count), and returns when all are done. An item
// costs about as much as moving `item_bytes`. The ranges depend on the number of threads, so no
// result may depend on them. Subnormal floats are flushed to zero, as in XLA's own CPU code.
// An exception in any call reaches the caller, after all the calls have ended.
//
// A body with a third argument gets a number that no other running call has. It is below both
// kMaxWorkers and the pool's number of threads.
template <typename Body>
void ParallelFor(Pool& pool, int64_t count, int64_t item_bytes, const Body& body) {
  const RangeFunction call = [](const void* closure, int64_t begin, int64_t end, int worker) {
    if constexpr (std::is_invocable_v<Body, int64_t, int64_t>) {
      (*static_cast<const Body*>(closure))(begin, end);
    } else {
      (*static_cast<const Body*>(closure))(begin, end, worker);
    }
  };
  ParallelFor(pool, count, item_bytes, call, &body);
}

}  // namespace jaxlp::cpu
