// opfuse's stand-in for the header of this name in Huawei's CANN. See docs/twin.md.
// building.py declares the same fields as a struct for the kernel.
#pragma once
#include "twin/machine.h"

#ifndef TWIN_TEXT_ONLY
#define BEGIN_TILING_DATA_DEF(Class)                                            \
    class Class {                                                               \
    public:                                                                     \
        size_t GetDataSize() const { return sizeof(*this); }                    \
        void SaveToBuffer(void* buffer, size_t capacity) const {                \
            if (sizeof(*this) <= capacity) __builtin_memcpy(buffer, this, sizeof(*this)); \
        }

#define TILING_DATA_FIELD_DEF(Type, name)            \
    void set_##name(Type value) { name##_ = value; } \
    Type get_##name() const { return name##_; }      \
    Type name##_ = 0

#define TILING_DATA_FIELD_DEF_ARR(Type, count, name)                                            \
    void set_##name(const Type* values) { __builtin_memcpy(name##_, values, sizeof(name##_)); } \
    Type* get_##name() { return name##_; }                                                      \
    Type name##_[count] = {}

#define END_TILING_DATA_DEF }
#define REGISTER_TILING_DATA_CLASS(Operator, Class) static_assert(sizeof(Class) > 0);
#endif
