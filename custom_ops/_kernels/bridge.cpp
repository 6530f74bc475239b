// The library behind the `python` back end: custom ops whose kernels call back into Python
// with pointers to ONNX Runtime's own buffers. opfuse/runtime/bridge.py is the other half.
#include <atomic>

#include "_kernels/ort/op.h"

using namespace opfuse;

namespace {

struct TensorView {
  void* data;
  const int64_t* shape;
  int32_t rank;  // -1 for an absent operand
  int32_t dtype;
};

struct OperandView {
  int32_t dtype;
  int32_t optional;
};

struct Call {
  const Context& context;
  // Stays set unless the callback reports otherwise, as when it is interrupted.
  std::string error = "the Python operator did not finish";
};

using Callback = void (*)(Call*, const char* node, const TensorView* inputs, size_t count);

// Options cannot take a domain twice, so each set of definitions is a domain of its own.
std::atomic<int> definitions{0};

std::vector<Operand> operands(const OperandView* views, size_t count) {
  std::vector<Operand> result;
  for (size_t i = 0; i < count; ++i) {
    result.push_back({static_cast<DType>(views[i].dtype), views[i].optional != 0});
  }
  return result;
}

void call_python(Callback callback, const std::string& node, const Context& context) {
  std::vector<Tensor> inputs(context.input_count());
  std::vector<TensorView> views;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Tensor& input = inputs[i] = context.input(i);
    views.push_back({input.data, input.shape.data(), input.present ? int32_t(input.rank()) : -1,
                     static_cast<int32_t>(input.dtype)});
  }
  Call call{context};
  callback(&call, node.c_str(), views.data(), views.size());
  require(call.error.empty(), call.error);
}

}  // namespace

OPFUSE_EXPORT void opfuse_bridge_define(const char* name, const OperandView* inputs, size_t input_count,
                                        const OperandView* outputs, size_t output_count,
                                        Callback callback) {
  define({name, operands(inputs, input_count), operands(outputs, output_count),
          [callback](const Attributes& attributes) -> Kernel {
            return [callback, node = attributes.text("node")](const Context& context) {
              call_python(callback, node, context);
            };
          }});
  ++definitions;
}

// The domain that holds all the definitions so far. The text lasts until this thread's next call.
OPFUSE_EXPORT const char* opfuse_bridge_domain() {
  thread_local std::string name;
  name = "ai.opfuse.python." + std::to_string(definitions);
  return name.c_str();
}

// Returns 1 and sets `data`; 0 if the node has no such output; -1 on failure.
OPFUSE_EXPORT int opfuse_bridge_output(Call* call, size_t index, const int64_t* shape, size_t rank,
                                       void** data) {
  try {
    const Tensor output = call->context.output(index, Shape(shape, shape + rank));
    *data = output.data;
    return output.present;
  } catch (const std::exception&) {
    return -1;
  }
}

OPFUSE_EXPORT void opfuse_bridge_finish(Call* call, const char* error) { call->error = error; }

OPFUSE_EXPORT ort::Status* RegisterCustomOps(ort::SessionOptions* options, const ort::ApiBase* base) {
  return register_domain(opfuse_bridge_domain(), options, base);
}
