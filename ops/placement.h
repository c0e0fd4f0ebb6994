// Keeps the threads of a team on different cores while they sleep and wake each other. Linux would otherwise
// move a thread that wakes to its waker's core, where the two can only take turns.
#pragma once

#include <sched.h>

#include <mutex>

namespace ascend {

#if defined(__linux__)
class Placement {
 public:
  // Pins the calling thread to a core that no other has claimed: its present one, if it can.
  void claim() {
    if (is_pinned_ || sched_getaffinity(0, sizeof allowed_, &allowed_) != 0) return;
    const int core = next_free(sched_getcpu());
    cpu_set_t only{};
    if (core >= 0) CPU_SET(core, &only);
    is_pinned_ = core >= 0 && sched_setaffinity(0, sizeof only, &only) == 0;
  }

  // Gives the calling thread the cores that it had.
  static void release() {
    if (is_pinned_) sched_setaffinity(0, sizeof allowed_, &allowed_);
    is_pinned_ = false;
  }

 private:
  int next_free(int present) {
    const std::lock_guard lock(mutex_);
    for (int step = 0; present >= 0 && step < CPU_SETSIZE; ++step) {
      const int core = (present + step) % CPU_SETSIZE;
      if (!CPU_ISSET(core, &allowed_) || CPU_ISSET(core, &claimed_)) continue;
      CPU_SET(core, &claimed_);
      return core;
    }
    return -1;
  }

  static inline thread_local bool is_pinned_ = false;
  static inline thread_local cpu_set_t allowed_;
  std::mutex mutex_;
  cpu_set_t claimed_{};
};
#else
struct Placement {
  void claim() {}
  static void release() {}
};
#endif

}  // namespace ascend
