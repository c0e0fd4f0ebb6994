// The Python module: launches one kernel, or replays a recorded list of kernels and ATen calls in one call.
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/core/InferenceMode.h>
#include <pthread.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include "kernel.h"

namespace ascend {
namespace {

using Destinations = std::vector<std::optional<at::Tensor>>;

DType dtype_of(const at::Tensor& tensor) {
  static const std::map<at::ScalarType, DType> kDTypes = {
      {at::kFloat, DType::kFloat}, {at::kBFloat16, DType::kBFloat16}, {at::kHalf, DType::kHalf},
      {at::kInt, DType::kInt32},   {at::kLong, DType::kInt64},        {at::kBool, DType::kBool},
      {at::kChar, DType::kInt8},   {at::kByte, DType::kUInt8}};
  const auto found = kDTypes.find(tensor.scalar_type());
  TORCH_CHECK_TYPE(found != kDTypes.end(), "the CPU kernels do not take ", tensor.scalar_type());
  return found->second;
}

Tensor describe(const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(tensor.is_cpu() && !tensor.is_neg(), "the CPU kernels take plain CPU tensors");
  Tensor described{true, static_cast<char*>(tensor.data_ptr()), dtype_of(tensor), tensor.sizes().vec(),
                   tensor.strides().vec()};
  for (int64_t& stride : described.strides) stride *= tensor.element_size();
  return described;
}

struct Prepared {
  Task task;
  int64_t bytes;
  std::vector<c10::IValue> tensors;
};

// Each operand is a tensor, a number or None.
Prepared prepare(const std::string& kernel, const py::dict& operands) {
  Arguments arguments;
  int64_t bytes = 0;
  std::vector<c10::IValue> tensors;
  for (const auto& [name, value] : operands) {
    if (THPVariable_Check(value.ptr())) {
      const at::Tensor& tensor = THPVariable_Unpack(value.ptr());
      arguments.add(name.cast<std::string>(), describe(tensor));
      bytes += tensor.nbytes();
      tensors.emplace_back(tensor);
    } else if (!value.is_none()) {
      arguments.add(name.cast<std::string>(), value.cast<double>());
    }
  }
  Task task = find_kernel(kernel)(arguments);
  arguments.require_all_read();
  return {std::move(task), bytes, std::move(tensors)};
}

// OpenMP's threads do not survive a fork, and the child would wait for them for ever.
bool forked = false;

// Waking a second thread takes longer than a small kernel does.
int threads_for(int64_t bytes) { return forked || bytes < (48 << 10) ? 1 : at::get_num_threads(); }

void launch(const std::string& kernel, const py::dict& operands) {
  const Prepared prepared = prepare(kernel, operands);
  RECORD_FUNCTION("ascend::" + kernel, prepared.tensors);
  py::gil_scoped_release released;
  run(&prepared.task, 1, threads_for(prepared.bytes));
}

// A call through the dispatcher. Its results, if any are wanted, are copied to where the recording had them.
struct OperatorCall {
  c10::OperatorHandle op;
  torch::jit::Stack arguments;
  Destinations destinations;

  void operator()() const {
    torch::jit::Stack stack = arguments;
    op.callBoxed(stack);
    if (destinations.empty()) return;
    size_t index = 0;
    for (const c10::IValue& result : stack) {
      if (!result.isList()) {
        deliver(result, index++);
        continue;
      }
      for (const c10::IValue& element : result.toListRef()) deliver(element, index++);
    }
  }

  void deliver(const c10::IValue& result, size_t index) const {
    const auto& destination = destinations.at(index);
    if (!destination) return;
    const at::Tensor& tensor = result.toTensor();
    TORCH_CHECK(tensor.sizes() == destination->sizes(), op.operator_name(), " gave a result of shape ",
                tensor.sizes(), ", but ", destination->sizes(), " when it was captured");
    destination->copy_(tensor);
  }
};

class Tape {
 public:
  // A profile shows the steps that are added from now on under this module's name.
  void enter_module(std::string module) { module_ = std::move(module); }

  void add_kernel(const std::string& kernel, const py::dict& operands, const std::string& op) {
    add_task(op, prepare(kernel, operands));
  }

  // Each replay will return copies of these, which fill their storages. A thread copies the part that it is
  // likely to have written, which is still in its core's cache.
  void add_outputs(std::vector<at::Tensor> outputs) {
    outputs_ = std::move(outputs);
    int64_t bytes = 0;
    for (const at::Tensor& output : outputs_) bytes += output.nbytes();
    const auto copy = [this](Team& team) {
      for (size_t index = 0; index < outputs_.size(); ++index) {
        const Range share = team.share(outputs_[index].nbytes(), 64);
        std::copy_n(static_cast<const char*>(outputs_[index].const_data_ptr()) + share.begin,
                    share.end - share.begin,
                    static_cast<char*>(copies_[index].mutable_data_ptr()) + share.begin);
      }
    };
    module_.clear();
    add_task("copy_outputs", {copy, bytes, {outputs_.begin(), outputs_.end()}});
  }

  void add_operator(const std::string& name, const std::string& overload, const py::args& args,
                    const py::kwargs& kwargs, Destinations destinations) {
    const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
    const torch::jit::ToIValueAllowNumbersAsTensors numbers_are_tensors(true);
    auto stack = torch::jit::createStackForSchema(op.schema(), args, kwargs, std::nullopt);
    add_call(OperatorCall{op, std::move(stack), std::move(destinations)});
  }

  void add_callback(const py::function& callback) {
    add_call([callback] {
      RECORD_FUNCTION("ascend::python_callback", c10::ArrayRef<const c10::IValue>());
      const py::gil_scoped_acquire acquired;
      callback();
    });
  }

  std::vector<at::Tensor> replay() {
    copies_.clear();
    for (const at::Tensor& like : outputs_)
      copies_.emplace_back(at::detail::empty_strided_cpu(like.sizes(), like.strides(), like.scalar_type()));
    const c10::InferenceMode no_autograd;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    at::hasCallbacks() ? run_with_events() : run_segments();
    return std::move(copies_);
  }

 private:
  // Kernels that follow each other share one parallel region.
  struct Segment {
    std::vector<Task> tasks;
    int64_t bytes = 0;
    std::vector<std::function<void()>> calls;
  };

  // What a profiler is told of a step. The dispatcher reports an operator's call itself, so that has no name.
  struct Event {
    std::string name, module;
    std::vector<c10::IValue> tensors;
  };

  void add_task(const std::string& op, Prepared prepared) {
    if (segments_.empty() || !segments_.back().calls.empty()) segments_.emplace_back();
    segments_.back().tasks.push_back(std::move(prepared.task));
    segments_.back().bytes += prepared.bytes;
    events_.push_back({"ascend::" + op, module_, std::move(prepared.tensors)});
  }

  void add_call(std::function<void()> call) {
    if (segments_.empty()) segments_.emplace_back();
    segments_.back().calls.push_back(std::move(call));
    events_.push_back({"", module_, {}});
  }

  void run_segments() const {
    for (const Segment& segment : segments_) {
      if (!segment.tasks.empty()) run(segment.tasks.data(), segment.tasks.size(), threads_for(segment.bytes));
      for (const auto& call : segment.calls) call();
    }
  }

  // Each kernel has a parallel region of its own here, with as many threads as its segment would have.
  void run_with_events() const {
    auto event = events_.begin();
    const auto record = [&](const auto& step) {
      const c10::ArrayRef<const c10::IValue> tensors(event->tensors.data(), event->tensors.size());
      const std::unordered_map<std::string, c10::IValue> keywords{{"module", event->module}};
      at::RecordFunction module(at::RecordScope::USER_SCOPE), op(at::RecordScope::FUNCTION);
      if (!event->module.empty()) module.before(event->module);
      if (!event->name.empty()) op.before(event->name, tensors, &keywords);
      step();
      ++event;
    };
    for (const Segment& segment : segments_) {
      for (const Task& task : segment.tasks) record([&] { run(&task, 1, threads_for(segment.bytes)); });
      for (const auto& call : segment.calls) record(call);
    }
  }

  std::vector<Segment> segments_;
  std::vector<Event> events_;
  std::string module_;
  std::vector<at::Tensor> outputs_, copies_;
};

}  // namespace
}  // namespace ascend

PYBIND11_MODULE(ascend_kernels, module) {
  using ascend::Tape;
  pthread_atfork(nullptr, nullptr, [] { ascend::forked = true; });
  py::register_local_exception_translator([](std::exception_ptr error) {
    // torch's own errors keep their Python types; pybind11 translates the rest.
    try {
      std::rethrow_exception(error);
    } catch (const c10::Error&) {
      torch::translate_exception_to_python(error);
    } catch (const python_error&) {
      torch::translate_exception_to_python(error);
    }
  });
  module.def("launch", &ascend::launch);
  py::class_<Tape>(module, "Tape", py::module_local())
      .def(py::init())
      .def("enter_module", &Tape::enter_module)
      .def("add_kernel", &Tape::add_kernel)
      .def("add_operator",
           [](Tape& tape, const std::string& name, const std::string& overload, const py::tuple& args,
              const py::dict& kwargs, ascend::Destinations destinations) {
             tape.add_operator(name, overload, py::args(args), py::kwargs(kwargs), std::move(destinations));
           })
      .def("add_outputs", &Tape::add_outputs)
      .def("add_callback", &Tape::add_callback)
      .def("replay", &Tape::replay, py::call_guard<py::gil_scoped_release>());
}
