// opfuse's stand-in for the header of this name in Huawei's CANN. See docs/twin.md.
#pragma once

// The check of a kernel's text must see these names unexpanded.
#ifndef TWIN_TEXT_ONLY
#include "twin/calls.h"

#define __aicore__
#define __global__
#define __gm__
#define GM_ADDR __gm__ uint8_t*

#define REGISTER_TILING_DEFAULT(Struct) using TwinTilingData [[maybe_unused]] = Struct
#define GET_TILING_DATA(name, tiling) \
    TwinTilingData name;              \
    twin::read_tiling(&name, tiling, sizeof(name), twin::Site())
#define TILING_KEY_IS(key) (twin::tiling_key() == (key))
#define KERNEL_TASK_TYPE_DEFAULT(type) twin::set_task_type(type, twin::Site())
#define ASSERT(condition) twin::check_assertion(bool(condition), #condition, twin::Site())
#define ascendc_assert(condition, ...) ASSERT(condition)

enum KernelMetaType { KERNEL_TYPE_AIV_ONLY };

namespace twin {
void set_task_type(int type, Site);
}

namespace AscendC {

inline int64_t GetBlockIdx() { return twin::core_index(); }
inline int64_t GetBlockNum() { return twin::core_count(); }
inline void SetSysWorkspace(GM_ADDR) {}
inline GM_ADDR GetUserWorkspace(GM_ADDR workspace) { return twin::user_workspace(workspace); }

// This core's part of a tensor that is split evenly.
template <class T>
GM_ADDR ParamOffset(GM_ADDR tensor, uint64_t count) {
    return tensor + GetBlockIdx() * count * sizeof(T);
}

}  // namespace AscendC

namespace tik2 = AscendC;
#endif
