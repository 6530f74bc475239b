// opfuse's stand-in for the header of this name in Huawei's CANN. See docs/twin.md.
#pragma once
#include "twin/contexts.h"

namespace ops {

enum Option { OPTIONAL, REQUIRED };

struct OpParamDef {
    const char* twin_name = "";
    ge::DataType twin_types[twin::kMaxTensors] = {};
    size_t twin_type_count = 0, twin_format_count = 0, twin_unknown_format_count = 0;

    OpParamDef& ParamType(Option) { return *this; }
    OpParamDef& DataType(std::initializer_list<ge::DataType> types);
    OpParamDef& Format(std::initializer_list<ge::Format> formats);
    OpParamDef& UnknownShapeFormat(std::initializer_list<ge::Format> formats);
};

struct OpAttrDef {
    union {
        float number;
        int64_t integer;
        bool truth;
    } twin_default = {};

    OpAttrDef& AttrType(Option) { return *this; }
    OpAttrDef& Float(float value = 0) { return twin_default.number = value, *this; }
    OpAttrDef& Int(int64_t value = 0) { return twin_default.integer = value, *this; }
    OpAttrDef& Bool(bool value = false) { return twin_default.truth = value, *this; }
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
