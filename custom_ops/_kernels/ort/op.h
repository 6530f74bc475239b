// What a kernel sees of ONNX Runtime. A kernel reports bad input by throwing; op.cpp turns
// every exception into a status.
#pragma once

#include <algorithm>
#include <functional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "_kernels/dtype.h"
#include "_kernels/ort/abi.h"

#define OPFUSE_EXPORT extern "C" __attribute__((visibility("default")))

namespace opfuse {

using Shape = std::vector<int64_t>;

std::ostream& operator<<(std::ostream& out, const Shape& shape);

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Tensor {
  bool present = false;
  DType dtype{};
  Shape shape;
  void* data = nullptr;

  int64_t rank() const { return static_cast<int64_t>(shape.size()); }
  int64_t size() const { return size(0, rank()); }
  int64_t size(int64_t first_axis, int64_t end_axis) const;
  void* at(int64_t index) const { return static_cast<char*>(data) + index * byte_size(dtype); }
  float* floats() const { return static_cast<float*>(data); }
};

class Attributes {
 public:
  explicit Attributes(const ort::KernelInfo* info) : info_(info) {}
  int64_t integer(const char* name, int64_t fallback) const;
  float real(const char* name, float fallback) const;
  // Without a fallback, the attribute is required.
  std::string text(const char* name, const char* fallback = nullptr) const;

 private:
  const ort::KernelInfo* info_;
};

class Context {
 public:
  explicit Context(ort::KernelContext* context) : context_(context) {}
  size_t input_count() const;
  size_t output_count() const;
  // Neither is `present` where the node leaves an optional operand out.
  Tensor input(size_t index) const;
  Tensor output(size_t index, const Shape& shape) const;

  // The same for kernels that count nanoseconds. `index` must be below the count, and `tensor` keeps its shape's memory.
  void read_input(size_t index, Tensor& tensor) const;
  // Takes the tensor's shape. It asks for the dtype only if that is DType{}; an output has the same one in every run.
  void make_output(size_t index, Tensor& tensor) const;

  // Calls body(begin, end) for pieces of [0, count), `grain` long, on ONNX Runtime's pool.
  // The pieces do not depend on the thread count, so neither do results.
  void parallel_for(int64_t count, int64_t grain,
                    const std::function<void(int64_t, int64_t)>& body) const;

 private:
  ort::KernelContext* context_;
};

// One node's computation. Sessions call it from several threads at once.
using Kernel = std::function<void(const Context&)>;

struct Operand {
  DType dtype;
  bool optional = false;
  bool variadic = false;
};

// One operand or more, each of any dtype. The kernel checks them, and the model gives each output's dtype.
constexpr Operand kAnyOperands{DType{}, false, true};

// One dtype combination of an operator.
struct Signature {
  std::string name;
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
  std::function<Kernel(const Attributes&)> make_kernel;
  bool may_overwrite_first_input = false;
};

// Adds a signature to this library. An operator's file calls it from a static initialiser.
void define(Signature signature);

// Registers every signature defined so far under `domain`.
ort::Status* register_domain(const char* domain, ort::SessionOptions* options,
                             const ort::ApiBase* base) noexcept;

}  // namespace opfuse
