#include "kernel.h"

#include <omp.h>

#include <exception>
#include <map>
#include <thread>

namespace ascend {
namespace {

std::map<std::string, Kernel>& kernels() {
  static std::map<std::string, Kernel> by_name;
  return by_name;
}

// Unwinds the threads that wait for one that has failed.
struct Abandoned {};

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

bool register_kernel(const char* name, Kernel kernel) { return kernels().emplace(name, kernel).second; }

Kernel find_kernel(const std::string& name) {
  const auto found = kernels().find(name);
  if (found == kernels().end()) throw std::invalid_argument("no kernel is named " + name);
  return found->second;
}

const Arguments::Operand* Arguments::find(std::string_view name, bool is_tensor) const {
  for (const Operand& operand : operands_) {
    if (operand.name != name || bool(operand.tensor) != is_tensor) continue;
    operand.read = true;
    return &operand;
  }
  return nullptr;
}

const Tensor& Arguments::tensor(std::string_view name) const {
  if (const Operand* operand = find(name, true)) return operand->tensor;
  throw std::invalid_argument("the kernel needs a tensor named " + std::string(name));
}

const Tensor& Arguments::optional_tensor(std::string_view name) const {
  static const Tensor absent;
  const Operand* operand = find(name, true);
  return operand ? operand->tensor : absent;
}

double Arguments::scalar(std::string_view name) const {
  if (const Operand* operand = find(name, false)) return operand->scalar;
  throw std::invalid_argument("the kernel needs a number named " + std::string(name));
}

double Arguments::scalar_or(std::string_view name, double otherwise) const {
  const Operand* operand = find(name, false);
  return operand ? operand->scalar : otherwise;
}

void Arguments::require_all_read() const {
  for (const Operand& operand : operands_) {
    if (!operand.read) throw std::invalid_argument("the kernel has no operand named " + operand.name);
  }
}

struct Team::Shared {
  alignas(64) std::atomic<int> arrived{0};
  alignas(64) std::atomic<int> generation{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error;
  Scratch* scratch = nullptr;
  float* floats = nullptr;
};

// A decode step meets hundreds of barriers, and OpenMP's own makes a system call at each.
void Team::barrier() {
  constexpr int kSpinsBeforeYield = 2000;
  if (size == 1) return;
  const int generation = shared_.generation.load(std::memory_order_acquire);
  if (shared_.arrived.fetch_add(1, std::memory_order_acq_rel) == size - 1) {
    shared_.arrived.store(0, std::memory_order_relaxed);
    shared_.generation.store(generation + 1, std::memory_order_release);
    return;
  }
  for (int64_t spins = 0; shared_.generation.load(std::memory_order_acquire) == generation; ++spins) {
    if (shared_.failed.load(std::memory_order_relaxed)) throw Abandoned();
    spins < kSpinsBeforeYield ? relax() : std::this_thread::yield();
  }
}

float* Team::shared_floats(int64_t count) {
  if (rank == 0) shared_.floats = shared_.scratch->get<float>(count);
  barrier();
  return shared_.floats;
}

void run(const Task* tasks, size_t count, int threads) {
  static thread_local Scratch scratch;
  Team::Shared shared;
  shared.scratch = &scratch;
  const auto work = [&](Team team) {
    try {
      for (size_t index = 0; index < count; ++index) {
        if (index > 0) team.barrier();
        tasks[index](team);
      }
    } catch (...) {
      if (!shared.failed.exchange(true)) shared.error = std::current_exception();
    }
  };
  if (threads == 1) {
    work(Team(0, 1, shared));
  } else {
#pragma omp parallel num_threads(threads)
    work(Team(omp_get_thread_num(), omp_get_num_threads(), shared));
  }
  if (shared.error) std::rethrow_exception(shared.error);
}

}  // namespace ascend
