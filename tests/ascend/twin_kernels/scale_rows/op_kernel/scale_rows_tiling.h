#pragma once
#include <cstdint>

struct ScaleRowsTilingData {
    int64_t rows;
    int64_t columns;
    uint32_t tile;
};
