// A stack and a place in it to resume at.
#pragma once

#include <ucontext.h>

#include <memory>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#include <sanitizer/common_interface_defs.h>
#endif

namespace jaxlp::emulator {

class Fiber {
 public:
  // The calling thread's own stack.
  Fiber() = default;

  // `entry` starts at the first switch to this fiber, and must never return.
  explicit Fiber(void (*entry)())
      : entry_(entry), stack_(new char[kStackBytes]), bottom_(stack_.get()), bytes_(kStackBytes) {}

  // `this` must be the running fiber. Returns when another switches back.
  // ASan would take `Leave` for the end of this stack, and clear all of its poison at each switch.
  __attribute__((noinline, no_sanitize_address)) void SwitchTo(Fiber& next) {
    if (__builtin_setjmp(resume_) == 0) Leave(*this, next);
    Arrive();
  }

 private:
  static constexpr size_t kStackBytes = 128 << 10;
  static inline Fiber *left_, *running_;

  // Only the first switch uses ucontext, whose system calls would take most of the time.
  [[noreturn]] __attribute__((noinline, no_sanitize_address)) static void Leave(Fiber& from,
                                                                                Fiber& to) {
    left_ = &from, running_ = &to;
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_start_switch_fiber(&from.fake_stack_, to.bottom_, to.bytes_);
#endif
    if (to.entry_ == nullptr) __builtin_longjmp(to.resume_, 1);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {to.stack_.get(), 0, kStackBytes};
    makecontext(&context, Start, 0);
    setcontext(&context);
    __builtin_trap();
  }

  static void Start() {
    Arrive();
    const auto entry = running_->entry_;
    running_->entry_ = nullptr;
    entry();
  }

  static void Arrive() {
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_finish_switch_fiber(running_->fake_stack_, &left_->bottom_, &left_->bytes_);
#endif
  }

  void (*entry_)() = nullptr;
  std::unique_ptr<char[]> stack_;
  const void* bottom_ = nullptr;
  size_t bytes_ = 0;
  void* fake_stack_ = nullptr;
  void* resume_[5];
};

}  // namespace jaxlp::emulator
