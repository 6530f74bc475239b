// opfuse's stand-in for the header of this name in Huawei's CANN. See docs/twin.md.
#pragma once
#include "twin/contexts.h"

namespace ops {

enum Option { OPTIONAL, REQUIRED };

struct OpParamDef {
    const char* twin_name = "";
    ge::DataType twin_types[twin::kMaxTensors] = {};
    size_t twin_type_count = 0, twin_format_count = 0, twin_unknown_format_count = 0;
    bool twin_is_optional = false;

    OpParamDef& ParamType(Option option) { return twin_is_optional = option == OPTIONAL, *this; }
    OpParamDef& DataType(std::initializer_list<ge::DataType> types);
    OpParamDef& Format(std::initializer_list<ge::Format> formats);
    OpParamDef& UnknownShapeFormat(std::initializer_list<ge::Format> formats);
};

struct OpAttrDef {
    const char *twin_name = "", *twin_kind = "";
    const void* twin_default = nullptr;
    union {
        float number;
        int64_t integer;
        bool truth;
    } twin_scalar = {};

    OpAttrDef& AttrType(Option) { return *this; }
    OpAttrDef& Float(float value = 0) { return twin_set("float", &(twin_scalar.number = value)); }
    OpAttrDef& Int(int64_t value = 0) { return twin_set("int", &(twin_scalar.integer = value)); }
    OpAttrDef& Bool(bool value = false) { return twin_set("bool", &(twin_scalar.truth = value)); }
    OpAttrDef& String(const char* value = "") { return twin_set("string", value); }
    template <class Vector = std::initializer_list<int64_t>>
    OpAttrDef& ListInt(const Vector& = {}) { return twin_set("list_int", nullptr); }
    template <class Vector = std::initializer_list<float>>
    OpAttrDef& ListFloat(const Vector& = {}) { return twin_set("list_float", nullptr); }

    OpAttrDef& twin_set(const char* kind, const void* value) { return twin_kind = kind, twin_default = value, *this; }
};

struct OpAICoreDef {
    OpAICoreDef& SetTiling(ge::graphStatus (*function)(gert::TilingContext*));
    OpAICoreDef& AddConfig(const char* chip);
};

// A program has one operator, so the machine keeps what is declared.
class OpDef {
public:
    explicit OpDef(const char* type, twin::Site at = twin::Site());
    OpParamDef& Input(const char* name);
    OpParamDef& Output(const char* name);
    OpAttrDef& Attr(const char* name);
    OpDef& SetInferShape(ge::graphStatus (*function)(gert::InferShapeContext*));
    OpDef& SetInferDataType(ge::graphStatus (*function)(gert::InferDataTypeContext*));
    OpAICoreDef& AICore() { return core; }

private:
    OpAICoreDef core;
};

}  // namespace ops

namespace twin {
bool add_operator(void (*define)());
}

#define OP_ADD(Class) static const bool twin_added_##Class = twin::add_operator([] { Class definition(#Class); })
