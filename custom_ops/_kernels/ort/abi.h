// The part of ONNX Runtime's C ABI that opfuse uses. Its wheels ship no header, and the
// API table is append-only, so slot numbers are stable across releases.
#pragma once

#include <cstddef>
#include <cstdint>

namespace opfuse::ort {

constexpr uint32_t kApiVersion = 18;
constexpr int kInvalidArgument = 2;
constexpr int kRequired = 0;
constexpr int kOptional = 1;
constexpr int kVariadic = 2;

struct Status;
struct SessionOptions;
struct Domain;
struct KernelInfo;
struct KernelContext;
struct Value;
struct TypeAndShape;
struct CustomOp;

struct Api {
  template <class Signature>
  struct Slot {
    int index;
  };

  template <class Result, class... Params, class... Args>
  Result operator()(Slot<Result(Params...)> slot, Args... args) const {
    return reinterpret_cast<Result (*)(Params...)>(table[slot.index])(args...);
  }

  void (*const* table)();
};

struct ApiBase {
  void (*const* (*GetApi)(uint32_t version))();
  const char* (*GetVersionString)();
};

// clang-format off
constexpr Api::Slot<Status*(int, const char*)> CreateStatus{0};
constexpr Api::Slot<const char*(const Status*)> GetErrorMessage{2};
constexpr Api::Slot<Status*(const char*, Domain**)> CreateCustomOpDomain{26};
constexpr Api::Slot<Status*(Domain*, const CustomOp*)> CustomOpDomain_Add{27};
constexpr Api::Slot<Status*(SessionOptions*, Domain*)> AddCustomOpDomain{28};
constexpr Api::Slot<Status*(const Value*, void**)> GetTensorMutableData{51};
constexpr Api::Slot<Status*(const TypeAndShape*, int*)> GetTensorElementType{60};
constexpr Api::Slot<Status*(const TypeAndShape*, size_t*)> GetDimensionsCount{61};
constexpr Api::Slot<Status*(const TypeAndShape*, int64_t*, size_t)> GetDimensions{62};
constexpr Api::Slot<Status*(const Value*, TypeAndShape**)> GetTensorTypeAndShape{65};
constexpr Api::Slot<Status*(const KernelInfo*, const char*, float*)> KernelInfoGetAttribute_float{85};
constexpr Api::Slot<Status*(const KernelInfo*, const char*, int64_t*)> KernelInfoGetAttribute_int64{86};
constexpr Api::Slot<Status*(const KernelInfo*, const char*, char*, size_t*)> KernelInfoGetAttribute_string{87};
constexpr Api::Slot<Status*(const KernelContext*, size_t*)> KernelContext_GetInputCount{88};
constexpr Api::Slot<Status*(const KernelContext*, size_t*)> KernelContext_GetOutputCount{89};
constexpr Api::Slot<Status*(const KernelContext*, size_t, const Value**)> KernelContext_GetInput{90};
constexpr Api::Slot<Status*(KernelContext*, size_t, const int64_t*, size_t, Value**)> KernelContext_GetOutput{91};
constexpr Api::Slot<void(Status*)> ReleaseStatus{93};
constexpr Api::Slot<void(TypeAndShape*)> ReleaseTensorTypeAndShapeInfo{99};
constexpr Api::Slot<Status*(SessionOptions*, const char*, const char*)> AddSessionConfigEntry{130};
constexpr Api::Slot<Status*(const SessionOptions*, const char*, int*)> HasSessionConfigEntry{237};
constexpr Api::Slot<Status*(const KernelContext*, void (*)(void*, size_t), size_t, size_t, void*)> KernelContext_ParallelFor{274};
// clang-format on

struct CustomOp {
  uint32_t version;
  void* CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  int (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  int (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void* KernelCompute;
  void (*KernelDestroy)(void*);
  int (*GetInputCharacteristic)(const CustomOp*, size_t);
  int (*GetOutputCharacteristic)(const CustomOp*, size_t);
  int (*GetInputMemoryType)(const CustomOp*, size_t);
  int (*GetVariadicInputMinArity)(const CustomOp*);
  int (*GetVariadicInputHomogeneity)(const CustomOp*);
  int (*GetVariadicOutputMinArity)(const CustomOp*);
  int (*GetVariadicOutputHomogeneity)(const CustomOp*);
  Status* (*CreateKernelV2)(const CustomOp*, const void* api, const KernelInfo*, void** kernel);
  Status* (*KernelComputeV2)(void* kernel, KernelContext*);
  // Left null: ONNX Runtime turns unnamed dimensions into a literal -1 through this hook.
  // The rewriter writes value_info instead.
  void* InferOutputShapeFn;
  int (*GetStartVersion)(const CustomOp*);
  int (*GetEndVersion)(const CustomOp*);
  size_t (*GetMayInplace)(int** inputs, int** outputs);
  void (*ReleaseMayInplace)(int* inputs, int* outputs);
  void* GetAliasMap;
  void* ReleaseAliasMap;
};

}  // namespace opfuse::ort
