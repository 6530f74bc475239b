// opfuse's stand-in for the header of this name in Huawei's CANN. See docs/twin.md.
#pragma once
#include "twin/contexts.h"

namespace platform_ascendc {

enum class CoreMemType { UB };
enum class SocVersion { ASCEND910B, ASCEND310P, ASCEND310B };

class PlatformAscendC {
public:
    explicit PlatformAscendC(fe::PlatFormInfos*) {}
    uint32_t GetCoreNumAiv() const;
    void GetCoreMemSize(CoreMemType, uint64_t& bytes) const;
    SocVersion GetSocVersion() const;
    uint32_t GetLibApiWorkSpaceSize() const;
};

}  // namespace platform_ascendc
