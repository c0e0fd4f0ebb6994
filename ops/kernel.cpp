#include "kernel.h"

#include <omp.h>

#include <chrono>
#include <condition_variable>
#include <exception>
#include <map>
#include <mutex>
#include <utility>

#include "placement.h"

namespace ascend {
namespace {

std::map<std::string, Kernel>& kernels() {
  static std::map<std::string, Kernel> by_name;
  return by_name;
}

// Unwinds the threads that wait for one that has failed.
struct Abandoned {};

thread_local std::vector<Scratch*> large_scratches;

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

void Scratch::grow(size_t lines) {
  constexpr size_t kMostKeptBytes = 16 << 20;
  lines_.resize(lines);
  if (lines * sizeof(Line) > kMostKeptBytes) large_scratches.push_back(this);
}

void Scratch::release_large_ones() {
  for (Scratch* each : large_scratches) each->lines_ = std::vector<Line>();
  large_scratches.clear();
}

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
  std::atomic<int> sleepers{0};
  std::atomic<bool> failed{false};
  alignas(64) std::atomic<int64_t> cursor{0};
  std::exception_ptr error;
  Scratch* scratch = nullptr;
  float* floats = nullptr;
  std::mutex mutex;
  std::condition_variable released;
  Placement placement;

  void sleep(int until_not) {
    placement.claim();
    std::unique_lock lock(mutex);
    sleepers.fetch_add(1);
    released.wait(lock, [&] { return generation.load() != until_not; });
    sleepers.fetch_sub(1);
  }

  void release() {
    generation.fetch_add(1);
    if (sleepers.load() == 0) return;
    const std::lock_guard lock(mutex);
    released.notify_all();
  }
};

// A decode step meets hundreds of barriers, and OpenMP's own makes a system call at each. A wait that lasts
// means that a thread has lost its core to another process, so the others then give up theirs.
void Team::barrier() {
  constexpr auto kLongestSpin = std::chrono::microseconds(100);
  if (size == 1) return;
  const int generation = shared_.generation.load(std::memory_order_acquire);
  if (shared_.failed.load()) throw Abandoned();
  if (shared_.arrived.fetch_add(1, std::memory_order_acq_rel) == size - 1) {
    shared_.arrived.store(0, std::memory_order_relaxed);
    return shared_.release();
  }
  const auto start = std::chrono::steady_clock::now();
  for (int spins = 1; shared_.generation.load(std::memory_order_acquire) == generation; ++spins) {
    relax();
    if (spins % 64 == 0 && std::chrono::steady_clock::now() - start > kLongestSpin) shared_.sleep(generation);
  }
  if (shared_.failed.load()) throw Abandoned();
}

Pieces Team::pieces(int64_t count, int64_t grain, int64_t cost) {
  // A smaller piece than the least does not pay for its cold start. Beyond the most, a share only unbalances.
  constexpr int64_t kLeastCost = 256 << 10, kMostOwnCost = 32 << 20;
  const int64_t grains = ceil_div(count, grain), grain_cost = std::max<int64_t>(grain * cost, 1);
  const int64_t fewest = ceil_div(kLeastCost, grain_cost);
  if (size == 1 || grains < 4 * size * fewest) return Pieces(share(count, grain));
  const int64_t own = std::min(grains / size * 7 / 8, ceil_div(kMostOwnCost, grain_cost));
  Pieces pieces({rank * own * grain, (rank + 1) * own * grain});
  pieces.cursor_ = &shared_.cursor, pieces.rest_ = {size * own * grain, count};
  pieces.span_ = {grains_offered_, grains_offered_ + grains - size * own};
  pieces.grain_ = grain, pieces.fewest_grains_ = fewest, pieces.takers_ = size;
  grains_offered_ = pieces.span_.end;
  return pieces;
}

std::optional<Range> Pieces::take() {
  if (first_) return std::exchange(first_, std::nullopt);
  if (!cursor_) return {};
  for (int64_t at = cursor_->load(std::memory_order_relaxed); at < span_.end;) {
    const int64_t end = std::min(span_.end, at + std::max(fewest_grains_, (span_.end - at) / (2 * takers_)));
    if (!cursor_->compare_exchange_weak(at, end, std::memory_order_relaxed)) continue;
    const auto item = [&](int64_t index) {
      return std::min(rest_.end, rest_.begin + (index - span_.begin) * grain_);
    };
    return Range{item(at), item(end)};
  }
  return {};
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
      shared.release();
    }
    Placement::release();
    // The others may still be reading the shared floats, which are the first thread's.
    if (team.rank > 0) Scratch::release_large_ones();
  };
  if (threads == 1) {
    work(Team(0, 1, shared));
  } else {
#pragma omp parallel num_threads(threads)
    work(Team(omp_get_thread_num(), omp_get_num_threads(), shared));
  }
  Scratch::release_large_ones();
  if (shared.error) std::rethrow_exception(shared.error);
}

}  // namespace ascend
