// opfuse's stand-in for the header of this name in Huawei's CANN. See docs/twin.md.
#pragma once
#include "tiling/platform/platform_ascendc.h"

namespace twin {
void query_tmp(Op, int64_t count, uint32_t type_size, bool has_scalar, uint32_t& most, uint32_t& least);
uint32_t broadcast_tmp(int64_t columns, int64_t type_size);
}  // namespace twin

namespace AscendC {

#define TWIN_QUERY(Name)                                                                                   \
    inline void Get##Name##MaxMinTmpSize(const ge::Shape& shape, uint32_t typeSize, bool, uint32_t& most,  \
                                         uint32_t& least) {                                                \
        twin::query_tmp(twin::Op::Name, shape.GetShapeSize(), typeSize, false, most, least);               \
    }
TWIN_QUERY(Sigmoid) TWIN_QUERY(Tanh) TWIN_QUERY(Erf) TWIN_QUERY(Sin) TWIN_QUERY(Cos) TWIN_QUERY(Floor) TWIN_QUERY(Ceil)

inline void GetGeluMaxMinTmpSize(const ge::Shape& shape, uint32_t typeSize, uint32_t& most, uint32_t& least) {
    twin::query_tmp(twin::Op::Gelu, shape.GetShapeSize(), typeSize, false, most, least);
}

inline void GetRoundMaxMinTmpSize(const platform_ascendc::PlatformAscendC&, const ge::Shape& shape,
                                  uint32_t typeSize, bool, uint32_t& most, uint32_t& least) {
    twin::query_tmp(twin::Op::Round, shape.GetShapeSize(), typeSize, false, most, least);
}

inline void GetPowerMaxMinTmpSize(const ge::Shape& base, const ge::Shape& exponent, bool, uint32_t typeSize, bool,
                                  uint32_t& most, uint32_t& least) {
    int64_t a = base.GetShapeSize(), b = exponent.GetShapeSize();
    twin::query_tmp(twin::Op::Power, a > b ? a : b, typeSize, a == 1 || b == 1, most, least);
}

inline void GetBroadCastMaxMinTmpSize(const platform_ascendc::PlatformAscendC&, const ge::Shape&,
                                      const ge::Shape& to, uint32_t typeSize, bool, uint32_t& most, uint32_t& least) {
    most = least = twin::broadcast_tmp(to.twin_last_dim(), typeSize);
}

}  // namespace AscendC
