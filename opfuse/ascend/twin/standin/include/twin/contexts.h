// What the tiling and inference functions are given.
#pragma once
#include <initializer_list>

#include "twin/machine.h"

namespace ge {

using graphStatus = uint32_t;
constexpr graphStatus GRAPH_SUCCESS = 0, GRAPH_FAILED = 0xFFFFFFFF;

enum DataType {
    DT_FLOAT16 = twin::Half, DT_FLOAT = twin::Float, DT_BF16 = twin::BFloat16, DT_BOOL = twin::Bool,
    DT_INT8 = twin::Int8, DT_UINT8 = twin::UInt8, DT_INT16 = twin::Int16, DT_UINT16 = twin::UInt16,
    DT_INT32 = twin::Int32, DT_UINT32 = twin::UInt32, DT_INT64 = twin::Int64, DT_UINT64 = twin::UInt64,
    DT_DOUBLE = twin::Double, DT_UNDEFINED = twin::Other,
};
enum Format { FORMAT_ND };

// The queries for tmp sizes need only the number of elements.
class Shape {
public:
    explicit Shape(std::initializer_list<int64_t> dims) { multiply(dims); }
    template <class Vector, class = typename Vector::value_type>
    explicit Shape(const Vector& dims) { multiply(dims); }
    int64_t GetShapeSize() const { return size; }
    int64_t twin_last_dim() const { return last; }

private:
    template <class Dims>
    void multiply(const Dims& dims) {
        for (int64_t each : dims) size *= last = each;
    }
    int64_t size = 1, last = 1;
};

}  // namespace ge

using ge::GRAPH_FAILED;
using ge::GRAPH_SUCCESS;

namespace fe {
struct PlatFormInfos {};
}

namespace twin {
constexpr size_t kMaxRank = 25, kMaxTensors = 64, kTilingCapacity = 4096;
}

namespace gert {

class Shape {
public:
    Shape() = default;
    Shape(std::initializer_list<int64_t> sizes) {
        for (int64_t each : sizes) AppendDim(each);
    }
    size_t GetDimNum() const { return rank; }
    int64_t GetDim(size_t axis, twin::Site at = twin::Site()) const;
    int64_t GetShapeSize() const;
    void SetDimNum(size_t count, twin::Site at = twin::Site());
    void SetDim(size_t axis, int64_t size, twin::Site at = twin::Site());
    Shape& AppendDim(int64_t size, twin::Site at = twin::Site());
    bool operator==(const Shape& other) const;
    bool operator!=(const Shape& other) const { return !(*this == other); }

private:
    size_t rank = 0;
    int64_t dims[twin::kMaxRank] = {};
};

struct StorageShape {
    Shape twin_shape;
    const Shape& GetStorageShape() const { return twin_shape; }
    const Shape& GetOriginShape() const { return twin_shape; }
};

struct CompileTimeTensorDesc {
    ge::DataType twin_type = ge::DT_UNDEFINED;
    ge::DataType GetDataType() const { return twin_type; }
};

// The elements follow it in memory.
template <class T>
struct TypedContinuousVector {
    uint64_t twin_size;
    size_t GetSize() const { return twin_size; }
    const T* GetData() const { return reinterpret_cast<const T*>(this + 1); }
};

// The attributes have the values in operators.json. Any further number or string has the OpDef's default.
struct RuntimeAttrs {
    const void* twin_values[twin::kMaxTensors] = {};
    template <class T>
    const T* GetAttrPointer(size_t index) const {
        return index < twin::kMaxTensors ? static_cast<const T*>(twin_values[index]) : nullptr;
    }
    const bool* GetBool(size_t index) const { return GetAttrPointer<bool>(index); }
    const int64_t* GetInt(size_t index) const { return GetAttrPointer<int64_t>(index); }
    const float* GetFloat(size_t index) const { return GetAttrPointer<float>(index); }
    const char* GetStr(size_t index) const { return GetAttrPointer<char>(index); }
    auto GetListInt(size_t index) const { return GetAttrPointer<TypedContinuousVector<int64_t>>(index); }
    auto GetListFloat(size_t index) const { return GetAttrPointer<TypedContinuousVector<float>>(index); }
};

struct TilingData {
    alignas(8) uint8_t twin_bytes[twin::kTilingCapacity];
    size_t twin_size = 0;
    void* GetData() { return twin_bytes; }
    size_t GetCapacity() const { return sizeof(twin_bytes); }
    void SetDataSize(size_t size) { twin_size = size; }
};

// An index counts the tensors that the call has, and a slot those of the prototype. Past the last they give null.
struct ExtendedKernelContext {
    const CompileTimeTensorDesc* GetOptionalInputDesc(size_t slot) const;
    const RuntimeAttrs* GetAttrs() const;
};

struct InferShapeContext : ExtendedKernelContext {
    const Shape* GetInputShape(size_t index) const;
    Shape* GetOutputShape(size_t index);
};

struct InferDataTypeContext : ExtendedKernelContext {
    ge::DataType GetOptionalInputDataType(size_t slot) const;
    ge::DataType GetInputDataType(size_t index) const;
    ge::graphStatus SetOutputDataType(size_t index, ge::DataType type);
};

struct TilingContext : ExtendedKernelContext {
    const StorageShape* GetInputShape(size_t index) const;
    const StorageShape* GetOutputShape(size_t index) const;
    const CompileTimeTensorDesc* GetInputDesc(size_t index) const;
    const CompileTimeTensorDesc* GetOutputDesc(size_t index) const;
    fe::PlatFormInfos* GetPlatformInfo() const;
    TilingData* GetRawTilingData();
    size_t* GetWorkspaceSizes(size_t count);
    ge::graphStatus SetBlockDim(uint32_t count, twin::Site at = twin::Site());
    ge::graphStatus SetSimdNumBlocks(uint32_t count, twin::Site at = twin::Site()) { return SetBlockDim(count, at); }
    ge::graphStatus SetTilingKey(uint64_t key);

    template <class T>
    T* GetTilingData() {
        static_assert(__is_trivially_copyable(T), "tiling data is a plain struct");
        if (sizeof(T) > twin::kTilingCapacity) return nullptr;
        GetRawTilingData()->SetDataSize(sizeof(T));
        return static_cast<T*>(GetRawTilingData()->GetData());
    }
};

}  // namespace gert
