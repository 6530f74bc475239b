#include "_kernels/ort/op.h"

#include <climits>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>

namespace opfuse {
namespace {

ort::Api api{};

[[noreturn]] void throw_status(ort::Status* status) {
  const std::string message = api(ort::GetErrorMessage, status);
  api(ort::ReleaseStatus, status);
  throw std::runtime_error(message);
}

void check(ort::Status* status) {
  if (status) throw_status(status);
}

bool succeeded(ort::Status* status) {
  if (status) api(ort::ReleaseStatus, status);
  return !status;
}

template <class Action>
ort::Status* as_status(const Action& action) noexcept {
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    return api(ort::CreateStatus, ort::kInvalidArgument, error.what());
  } catch (...) {
    return api(ort::CreateStatus, ort::kInvalidArgument, "opfuse: unknown error in a kernel");
  }
}

void describe(const ort::Value* value, Tensor& tensor) {
  tensor.present = value != nullptr;
  if (!value) return;
  ort::TypeAndShape* info = nullptr;
  check(api(ort::GetTensorTypeAndShape, value, &info));
  const std::unique_ptr<ort::TypeAndShape, void (*)(ort::TypeAndShape*)> owner(
      info, [](ort::TypeAndShape* owned) { api(ort::ReleaseTensorTypeAndShapeInfo, owned); });
  int dtype = 0;
  size_t rank = 0;
  check(api(ort::GetTensorElementType, info, &dtype));
  check(api(ort::GetDimensionsCount, info, &rank));
  tensor.shape.resize(rank);
  check(api(ort::GetDimensions, info, tensor.shape.data(), rank));
  check(api(ort::GetTensorMutableData, value, &tensor.data));
  tensor.dtype = static_cast<DType>(dtype);
}

struct DefinedOp : ort::CustomOp {
  Signature signature;
};

const Signature& of(const ort::CustomOp* op) { return static_cast<const DefinedOp*>(op)->signature; }

int characteristic(const Operand& operand) {
  return operand.variadic ? ort::kVariadic : operand.optional ? ort::kOptional : ort::kRequired;
}

ort::CustomOp callbacks(bool in_place) {
  using Op = const ort::CustomOp*;
  ort::CustomOp op{};
  op.version = ort::kApiVersion;
  op.GetName = [](Op self) { return of(self).name.c_str(); };
  op.GetExecutionProviderType = [](Op) -> const char* { return "CPUExecutionProvider"; };
  op.GetInputTypeCount = [](Op self) { return of(self).inputs.size(); };
  op.GetOutputTypeCount = [](Op self) { return of(self).outputs.size(); };
  op.GetInputType = [](Op self, size_t i) { return static_cast<int>(of(self).inputs[i].dtype); };
  op.GetOutputType = [](Op self, size_t i) { return static_cast<int>(of(self).outputs[i].dtype); };
  op.GetInputCharacteristic = [](Op self, size_t i) { return characteristic(of(self).inputs[i]); };
  op.GetOutputCharacteristic = [](Op self, size_t i) { return characteristic(of(self).outputs[i]); };
  op.GetInputMemoryType = [](Op, size_t) { return 0; };
  op.GetVariadicInputMinArity = op.GetVariadicOutputMinArity = [](Op) { return 1; };
  op.GetVariadicInputHomogeneity = op.GetVariadicOutputHomogeneity = [](Op) { return 0; };
  op.GetStartVersion = [](Op) { return 1; };
  op.GetEndVersion = [](Op) { return INT_MAX; };
  op.CreateKernelV2 = [](Op self, const void*, const ort::KernelInfo* info, void** kernel) {
    return as_status([&] { *kernel = new Kernel(of(self).make_kernel(Attributes(info))); });
  };
  op.KernelComputeV2 = [](void* kernel, ort::KernelContext* context) {
    return as_status([&] { (*static_cast<Kernel*>(kernel))(Context(context)); });
  };
  op.KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  if (in_place) {
    op.GetMayInplace = [](int** inputs, int** outputs) -> size_t {
      static int first = 0;
      *inputs = *outputs = &first;
      return 1;
    };
    op.ReleaseMayInplace = [](int*, int*) {};
  }
  return op;
}

struct Registry {
  std::mutex mutex;
  std::deque<DefinedOp> ops;
  std::deque<ort::Domain*> domains;  // the last one is current, unless `stale`
  bool stale = true;
};

// Never destroyed: sessions point into it, and may outlive static destructors.
Registry& registry() {
  static Registry* instance = new Registry;
  return *instance;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (size_t i = 0; i < shape.size(); ++i) out << (i ? ", " : "") << shape[i];
  return out << ']';
}

int64_t Tensor::size(int64_t first_axis, int64_t end_axis) const {
  int64_t product = 1;
  for (int64_t axis = first_axis; axis < end_axis; ++axis) product *= shape[axis];
  return product;
}

int64_t Attributes::integer(const char* name, int64_t fallback) const {
  int64_t value = 0;
  return succeeded(api(ort::KernelInfoGetAttribute_int64, info_, name, &value)) ? value : fallback;
}

float Attributes::real(const char* name, float fallback) const {
  float value = 0;
  return succeeded(api(ort::KernelInfoGetAttribute_float, info_, name, &value)) ? value : fallback;
}

std::string Attributes::text(const char* name, const char* fallback) const {
  size_t size = 0;
  if (!succeeded(api(ort::KernelInfoGetAttribute_string, info_, name, nullptr, &size))) {
    require(fallback != nullptr, "the attribute ", name, " is required");
    return fallback;
  }
  std::string value(size, '\0');
  check(api(ort::KernelInfoGetAttribute_string, info_, name, value.data(), &size));
  value.pop_back();  // the terminator
  return value;
}

size_t Context::input_count() const {
  size_t count = 0;
  check(api(ort::KernelContext_GetInputCount, context_, &count));
  return count;
}

size_t Context::output_count() const {
  size_t count = 0;
  check(api(ort::KernelContext_GetOutputCount, context_, &count));
  return count;
}

Tensor Context::input(size_t index) const {
  Tensor tensor;
  if (index < input_count()) read_input(index, tensor);
  return tensor;
}

Tensor Context::output(size_t index, const Shape& shape) const {
  Tensor tensor{false, DType{}, shape};
  if (index < output_count()) make_output(index, tensor);
  return tensor.present ? std::move(tensor) : Tensor{};
}

void Context::read_input(size_t index, Tensor& tensor) const {
  const ort::Value* value = nullptr;
  check(api(ort::KernelContext_GetInput, context_, index, &value));
  describe(value, tensor);
}

void Context::make_output(size_t index, Tensor& tensor) const {
  ort::Value* value = nullptr;
  check(api(ort::KernelContext_GetOutput, context_, index, tensor.shape.data(), tensor.shape.size(), &value));
  if (!value || tensor.dtype == DType{}) return describe(value, tensor);
  check(api(ort::GetTensorMutableData, value, &tensor.data));
  tensor.present = true;
}

void Context::parallel_for(int64_t count, int64_t grain,
                           const std::function<void(int64_t, int64_t)>& body) const {
  grain = std::max<int64_t>(grain, 1);
  if (count <= grain) {
    if (count > 0) body(0, count);
    return;
  }
  std::mutex mutex;
  std::exception_ptr failure;
  // An exception that left a pool thread would end the process.
  auto piece = [&](size_t index) noexcept {
    try {
      const int64_t begin = static_cast<int64_t>(index) * grain;
      body(begin, std::min(begin + grain, count));
    } catch (...) {
      const std::lock_guard lock(mutex);
      failure = std::current_exception();
    }
  };
  void (*run)(void*, size_t) = [](void* state, size_t index) {
    (*static_cast<decltype(piece)*>(state))(index);
  };
  check(api(ort::KernelContext_ParallelFor, context_, run, ceil_div(count, grain), 0, &piece));
  if (failure) std::rethrow_exception(failure);
}

void define(Signature signature) {
  Registry& all = registry();
  const std::lock_guard lock(all.mutex);
  all.ops.push_back({callbacks(signature.may_overwrite_first_input), std::move(signature)});
  all.stale = true;
}

ort::Status* register_domain(const char* name, ort::SessionOptions* options,
                             const ort::ApiBase* base) noexcept {
  Registry& all = registry();
  const std::lock_guard lock(all.mutex);
  if (!api.table) api.table = base->GetApi(ort::kApiVersion);
  if (!api.table) {
    return ort::Api{base->GetApi(1)}(ort::CreateStatus, ort::kInvalidArgument,
                                     "opfuse's kernels need ONNX Runtime 1.18 or newer");
  }
  return as_status([&] {
    // ONNX Runtime refuses options that have a domain twice, so leave a mark on them. A session's copy of
    // its options has their marks but not their domains, so the latest mark also says whose it is.
    const auto has = [&](const std::string& key) {
      int found = 0;
      check(api(ort::HasSessionConfigEntry, options, key.c_str(), &found));
      return found != 0;
    };
    const std::string owner = "@" + std::to_string(reinterpret_cast<uintptr_t>(options));
    const auto mark = [&](int index) {
      return std::string(name) + ".registered" + (index ? "." + std::to_string(index) : "");
    };
    int marks = 0;
    while (has(mark(marks))) ++marks;
    if (marks && has(mark(marks - 1) + owner)) return;
    if (all.stale) {
      ort::Domain* domain = nullptr;
      check(api(ort::CreateCustomOpDomain, name, &domain));
      all.domains.push_back(domain);
      for (const DefinedOp& op : all.ops) check(api(ort::CustomOpDomain_Add, domain, &op));
      all.stale = false;
    }
    check(api(ort::AddCustomOpDomain, options, all.domains.back()));
    for (const std::string& key : {mark(marks), mark(marks) + owner}) {
      check(api(ort::AddSessionConfigEntry, options, key.c_str(), "1"));
    }
  });
}

}  // namespace opfuse
