// The host's side: the operator's definition, and the contexts of its three functions.
#pragma once
#include "numbers.h"

namespace twin {

// One tensor of the call that is being run.
struct Tensor {
    const char* name;
    gert::StorageShape shape;
    gert::CompileTimeTensorDesc description;
    // What the inference functions make of an output.
    gert::Shape inferred_shape;
    ge::DataType inferred_type = ge::DT_UNDEFINED;

    Type type() const { return Type(description.twin_type); }
};

template <class T>
struct List {
    T items[kMaxTensors];
    size_t count = 0;

    T& add() {
        REQUIRE(count < kMaxTensors, "definition", "the twin takes at most %zu operands", kMaxTensors);
        return items[count++];
    }
    T* find(size_t index) { return index < count ? &items[index] : nullptr; }
};

struct Attribute {
    const char *name, *kind;
    const void* value;
};

static List<Tensor> inputs, outputs;
static List<Attribute> attributes;
// A bit for each slot of the prototype whose input the call leaves out.
static uint64_t absent_inputs;
static bool is_absent(size_t slot) { return slot < kMaxTensors && absent_inputs >> slot & 1; }
static void (*define_operator)();

static struct {
    const char* type;
    Site site{"", 0};
    List<ops::OpParamDef> inputs, outputs;
    List<ops::OpAttrDef> attributes;
    gert::RuntimeAttrs values;
    ge::graphStatus (*infer_shape)(gert::InferShapeContext*);
    ge::graphStatus (*infer_type)(gert::InferDataTypeContext*);
    ge::graphStatus (*tile)(gert::TilingContext*);
    bool has_chip;
} definition;

static struct {
    gert::TilingData data;
    uint32_t cores;
    uint64_t key;
    size_t workspace;
} launch;

static const char* chip_config() {
    static const char* const names[] = {"ascend910b", "ascend910_93", "ascend310p", "ascend310b"};
    return names[chip.family];
}

static uint32_t system_workspace() { return (chip.is_a2_or_a3() ? 16 : 2) << 20; }

bool add_operator(void (*define)()) { return define_operator = define, true; }

static void require_axis(const char* call, size_t axis, size_t limit, Site at) {
    if (axis < limit) return;
    enter(call, at);
    fail("bounds", "axis %ld is outside a shape of %zu dimensions", long(axis), limit);
}

}  // namespace twin

namespace ops {

using twin::definition;

OpParamDef& OpParamDef::DataType(std::initializer_list<ge::DataType> types) {
    REQUIRE(types.size() <= twin::kMaxTensors, "definition", "%s has too many dtypes for the twin", twin_name);
    twin_type_count = 0;
    for (ge::DataType each : types) twin_types[twin_type_count++] = each;
    return *this;
}

OpParamDef& OpParamDef::Format(std::initializer_list<ge::Format> formats) {
    twin_format_count = formats.size();
    return *this;
}

OpParamDef& OpParamDef::UnknownShapeFormat(std::initializer_list<ge::Format> formats) {
    twin_unknown_format_count = formats.size();
    return *this;
}

OpAICoreDef& OpAICoreDef::SetTiling(ge::graphStatus (*function)(gert::TilingContext*)) {
    definition.tile = function;
    return *this;
}

OpAICoreDef& OpAICoreDef::AddConfig(const char* chip) {
    definition.has_chip |= !strcmp(chip, twin::chip_config());
    return *this;
}

OpDef::OpDef(const char* type, twin::Site at) {
    twin::enter("OpDef", at);
    definition.type = type;
    definition.site = at;
}

OpParamDef& OpDef::Input(const char* name) { return definition.inputs.add() = {name}; }
OpParamDef& OpDef::Output(const char* name) { return definition.outputs.add() = {name}; }

OpAttrDef& OpDef::Attr(const char* name) { return definition.attributes.add() = {name}; }

OpDef& OpDef::SetInferShape(ge::graphStatus (*function)(gert::InferShapeContext*)) {
    definition.infer_shape = function;
    return *this;
}

OpDef& OpDef::SetInferDataType(ge::graphStatus (*function)(gert::InferDataTypeContext*)) {
    definition.infer_type = function;
    return *this;
}

}  // namespace ops

namespace gert {

using twin::inputs;
using twin::launch;
using twin::outputs;

int64_t Shape::GetDim(size_t axis, twin::Site at) const {
    twin::require_axis("GetDim", axis, rank, at);
    return dims[axis];
}

int64_t Shape::GetShapeSize() const {
    int64_t size = 1;
    for (size_t axis = 0; axis < rank; axis++) size *= dims[axis];
    return size;
}

void Shape::SetDimNum(size_t count, twin::Site at) {
    if (count) twin::require_axis("SetDimNum", count - 1, twin::kMaxRank, at);
    rank = count;
}

void Shape::SetDim(size_t axis, int64_t size, twin::Site at) {
    twin::require_axis("SetDim", axis, twin::kMaxRank, at);
    dims[axis] = size;
}

Shape& Shape::AppendDim(int64_t size, twin::Site at) {
    SetDim(rank, size, at);
    rank++;
    return *this;
}

bool Shape::operator==(const Shape& other) const {
    return rank == other.rank && !memcmp(dims, other.dims, rank * sizeof(int64_t));
}

#define FIELD_OR_NULL(list, field) (list.find(index) ? &list.items[index].field : nullptr)

const RuntimeAttrs* ExtendedKernelContext::GetAttrs() const { return &twin::definition.values; }

const CompileTimeTensorDesc* ExtendedKernelContext::GetOptionalInputDesc(size_t slot) const {
    if (slot >= twin::kMaxTensors || twin::is_absent(slot)) return nullptr;
    size_t index = slot - __builtin_popcountll(twin::absent_inputs & ((uint64_t(1) << slot) - 1));
    return FIELD_OR_NULL(inputs, description);
}

ge::DataType InferDataTypeContext::GetOptionalInputDataType(size_t slot) const {
    return GetOptionalInputDesc(slot) ? GetOptionalInputDesc(slot)->twin_type : ge::DT_UNDEFINED;
}

const Shape* InferShapeContext::GetInputShape(size_t index) const { return FIELD_OR_NULL(inputs, shape.twin_shape); }
Shape* InferShapeContext::GetOutputShape(size_t index) { return FIELD_OR_NULL(outputs, inferred_shape); }

ge::DataType InferDataTypeContext::GetInputDataType(size_t index) const {
    return inputs.find(index) ? inputs.items[index].description.twin_type : ge::DT_UNDEFINED;
}

ge::graphStatus InferDataTypeContext::SetOutputDataType(size_t index, ge::DataType type) {
    if (!outputs.find(index)) return GRAPH_FAILED;
    outputs.items[index].inferred_type = type;
    return GRAPH_SUCCESS;
}

const StorageShape* TilingContext::GetInputShape(size_t index) const { return FIELD_OR_NULL(inputs, shape); }
const StorageShape* TilingContext::GetOutputShape(size_t index) const { return FIELD_OR_NULL(outputs, shape); }
const CompileTimeTensorDesc* TilingContext::GetInputDesc(size_t index) const { return FIELD_OR_NULL(inputs, description); }
const CompileTimeTensorDesc* TilingContext::GetOutputDesc(size_t index) const { return FIELD_OR_NULL(outputs, description); }
TilingData* TilingContext::GetRawTilingData() { return &launch.data; }
size_t* TilingContext::GetWorkspaceSizes(size_t count) { return count == 1 ? &launch.workspace : nullptr; }
ge::graphStatus TilingContext::SetTilingKey(uint64_t key) { return launch.key = key, GRAPH_SUCCESS; }

fe::PlatFormInfos* TilingContext::GetPlatformInfo() const {
    static fe::PlatFormInfos platform;
    return &platform;
}

ge::graphStatus TilingContext::SetBlockDim(uint32_t count, twin::Site at) {
    twin::enter("SetBlockDim", at);
    REQUIRE(count >= 1 && count <= 65535, "alignment", "%u is not from 1 to 65535", count);
    launch.cores = count;
    return GRAPH_SUCCESS;
}

}  // namespace gert

namespace platform_ascendc {

using twin::chip;

uint32_t PlatformAscendC::GetCoreNumAiv() const { return chip.cores; }
void PlatformAscendC::GetCoreMemSize(CoreMemType, uint64_t& bytes) const { bytes = chip.usable_ub_bytes; }
uint32_t PlatformAscendC::GetLibApiWorkSpaceSize() const { return twin::system_workspace(); }

SocVersion PlatformAscendC::GetSocVersion() const {
    if (chip.is_a2_or_a3()) return SocVersion::ASCEND910B;
    return chip.family == twin::Chip310P ? SocVersion::ASCEND310P : SocVersion::ASCEND310B;
}

}  // namespace platform_ascendc
