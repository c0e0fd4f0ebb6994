// What a kernel is: a function that checks its operands once and returns a task for a team of threads.
// Kernels know nothing of torch, so they compile in seconds.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace ascend {

enum class DType { kFloat, kBFloat16, kHalf, kInt32, kInt64, kBool, kInt8, kUInt8 };

constexpr int64_t size_of(DType dtype) {
  constexpr int64_t kBytes[] = {4, 2, 2, 4, 8, 1, 1, 1};
  return kBytes[static_cast<int>(dtype)];
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline void require_index(int64_t index, int64_t begin, int64_t end, const char* what) {
  if (index < begin || index >= end) {
    throw std::out_of_range(std::string(what) + " " + std::to_string(index) + " is out of range [" +
                            std::to_string(begin) + ", " + std::to_string(end) + ")");
  }
}

// A borrowed, strided array. Strides count bytes.
struct Tensor {
  bool given = false;
  char* data = nullptr;
  DType dtype = DType::kFloat;
  std::vector<int64_t> sizes, strides;

  explicit operator bool() const { return given; }
  int rank() const { return static_cast<int>(sizes.size()); }
  int64_t width() const { return sizes.back(); }

  int64_t rows() const {
    int64_t count = 1;
    for (int dim = 0; dim + 1 < rank(); ++dim) count *= sizes[dim];
    return count;
  }

  // Rows are numbered as if every dimension but the last were flattened.
  char* row(int64_t index) const {
    char* address = data;
    // A division takes as long as a short row's arithmetic, and the first dimension needs none.
    for (int dim = rank() - 2; dim > 0 && index > 0; --dim) {
      address += index % sizes[dim] * strides[dim];
      index /= sizes[dim];
    }
    return index > 0 ? address + index * strides[0] : address;
  }

  template <typename T>
  T* row_as(int64_t index) const {
    return reinterpret_cast<T*>(row(index));
  }

  template <typename... Index>
  char* at(Index... indices) const {
    char* address = data;
    int dim = 0;
    ((address += indices * strides[dim++]), ...);
    return address;
  }

  template <typename... Index>
  int64_t integer(Index... indices) const {
    const char* address = at(indices...);
    return dtype == DType::kInt32 ? *reinterpret_cast<const int32_t*>(address)
                                  : *reinterpret_cast<const int64_t*>(address);
  }

  bool holds_integers(int expected_rank) const {
    return given && rank() == expected_rank && (dtype == DType::kInt32 || dtype == DType::kInt64);
  }

  bool holds_rows() const {
    return given && rank() > 0 && (width() <= 1 || rows() == 0 || strides.back() == size_of(dtype));
  }

  bool holds_float_rows() const { return holds_rows() && dtype <= DType::kHalf; }

  // One entry of a dimension, without that dimension.
  Tensor select(int dim, int64_t index) const {
    Tensor entry = *this;
    if (!given) return entry;
    entry.data += index * strides[dim];
    entry.sizes.erase(entry.sizes.begin() + dim);
    entry.strides.erase(entry.strides.begin() + dim);
    return entry;
  }
};

template <typename... Tensors>
void require_float_rows(const Tensors&... tensors) {
  require((tensors.holds_float_rows() && ...), "expected floating-point tensors with contiguous rows");
}

struct Range {
  int64_t begin, end;
};

// Part `part` of [0, count) cut into `parts`, at multiples of `grain`.
inline Range split(int64_t count, int64_t part, int64_t parts, int64_t grain = 1) {
  const int64_t grains = ceil_div(count, grain);
  return {std::min(count, grains * part / parts * grain),
          std::min(count, grains * (part + 1) / parts * grain)};
}

// One thread's memory, which grows to the largest request and is aligned to a cache line.
class Scratch {
 public:
  template <typename T>
  T* get(int64_t count) {
    const size_t lines = ceil_div(count * sizeof(T), sizeof(Line)) + 1;
    if (lines > lines_.size()) grow(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

  // Frees what this thread's scratches hold for a request so large that it is unlikely to come again.
  static void release_large_ones();

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  void grow(size_t lines);

  std::vector<Line> lines_;
};

// The parts of a range that fall to one thread. The first is its own. Of what is left, each thread takes less
// and less as it becomes free, so that all finish together although one is slowed down.
class Pieces {
 public:
  explicit Pieces(Range only) : first_(only) {}
  std::optional<Range> take();

 private:
  friend class Team;
  std::optional<Range> first_;
  // The team's cursor only ever grows. While it is within `span_`, it counts grains of `rest_`.
  std::atomic<int64_t>* cursor_ = nullptr;
  Range span_{}, rest_{};
  int64_t grain_ = 1, fewest_grains_ = 1, takers_ = 1;
};

// One thread's view of the threads that run a task together.
class Team {
 public:
  struct Shared;
  Team(int rank, int size, Shared& shared) : rank(rank), size(size), shared_(shared) {}

  void barrier();
  // For work that this thread does by itself.
  Team alone() const { return Team(0, 1, shared_); }
  Range share(int64_t count, int64_t grain = 1) const { return split(count, rank, size, grain); }
  // Cuts [0, count) at multiples of `grain`. `cost` is an item's, in multiplications. Every thread must ask
  // alike, and take until nothing is left.
  Pieces pieces(int64_t count, int64_t grain, int64_t cost);
  // The same memory for every thread. All of them must ask.
  float* shared_floats(int64_t count);

  const int rank, size;

 private:
  Shared& shared_;
  int64_t grains_offered_ = 0;
};

using Task = std::function<void(Team&)>;

// Runs the tasks in order inside one parallel region, and rethrows the first error.
void run(const Task* tasks, size_t count, int threads);

// A launch's operands, by name. One that is None in Python is absent here.
class Arguments {
 public:
  void add(std::string name, Tensor tensor) { operands_.push_back({std::move(name), std::move(tensor)}); }
  void add(std::string name, double scalar) { operands_.push_back({std::move(name), {}, scalar}); }

  const Tensor& tensor(std::string_view name) const;
  // An absent one converts to false.
  const Tensor& optional_tensor(std::string_view name) const;
  double scalar(std::string_view name) const;
  double scalar_or(std::string_view name, double otherwise) const;
  // Without this, a misspelt optional operand would count as absent.
  void require_all_read() const;

 private:
  struct Operand {
    std::string name;
    Tensor tensor;
    double scalar = 0;
    mutable bool read = false;
  };
  const Operand* find(std::string_view name, bool is_tensor) const;

  std::vector<Operand> operands_;
};

using Kernel = Task (*)(const Arguments&);

Kernel find_kernel(const std::string& name);
bool register_kernel(const char* name, Kernel kernel);

#define ASCEND_KERNEL(name)                                                    \
  static Task name##_kernel(const Arguments& arguments);                       \
  static const bool name##_registered = register_kernel(#name, name##_kernel); \
  static Task name##_kernel(const Arguments& arguments)

}  // namespace ascend
