// y = tanh(x * gain) - 0.25 * x, for x [rows, columns] and gain [rows, 1]
#include "kernel_operator.h"
#include "scale_rows_tiling.h"

using namespace AscendC;

class ScaleRows {
public:
    __aicore__ inline ScaleRows(GM_ADDR x, GM_ADDR gain, GM_ADDR y, uint32_t tile) : tile{tile}
    {
        xGm.SetGlobalBuffer((__gm__ DTYPE_X*)x);
        gainGm.SetGlobalBuffer((__gm__ float*)gain);
        yGm.SetGlobalBuffer((__gm__ float*)y);
        pipe.InitBuffer(in, 2, tile * sizeof(half));
        pipe.InitBuffer(out, 2, tile * sizeof(float));
        pipe.InitBuffer(scratch, 2 * tile * sizeof(float));
        pipe.InitBuffer(tmp, 256);
    }

    __aicore__ inline void Row(int64_t row, int64_t columns)
    {
        for (int64_t done = 0; done < columns; done += tile) {
            uint32_t count = columns - done < tile ? columns - done : tile;
            Tile(row * columns + done, count, gainGm.GetValue(row));
        }
    }

private:
    __aicore__ inline void Tile(int64_t start, uint32_t count, float gain)
    {
        LocalTensor<half> x = in.AllocTensor<half>();
        DataCopyPad(x, xGm[start], {1, count * 2, 0, 0, 0}, {false, 0, 0, 0});
        in.EnQue(x);
        x = in.DeQue<half>();
        LocalTensor<float> wide = scratch.Get<float>(), scaled = wide[tile], y = out.AllocTensor<float>();
        Cast(wide, x, RoundMode::CAST_NONE, count);
        in.FreeTensor(x);
        Muls(scaled, wide, gain, count);
        Tanh(y, scaled, tmp.Get<uint8_t>(), count);
        Muls(wide, wide, 0.25f, count);
        Sub(y, y, wide, count);
        out.EnQue(y);
        y = out.DeQue<float>();
        DataCopyPad(yGm[start], y, {1, count * 4, 0, 0, 0});
        out.FreeTensor(y);
    }

    uint32_t tile;
    TPipe pipe;
    TQue<TPosition::VECIN, 1> in;
    TQue<TPosition::VECOUT, 1> out;
    TBuf<TPosition::VECCALC> scratch, tmp;
    GlobalTensor<half> xGm;
    GlobalTensor<float> gainGm, yGm;
};

extern "C" __global__ __aicore__ void scale_rows(GM_ADDR x, GM_ADDR gain, GM_ADDR y, GM_ADDR workspace, GM_ADDR tiling)
{
    REGISTER_TILING_DEFAULT(ScaleRowsTilingData);
    GET_TILING_DATA(t, tiling);
    ScaleRows op(x, gain, y, t.tile);
    for (int64_t row = GetBlockIdx(); row < t.rows; row += GetBlockNum()) {
        op.Row(row, t.columns);
    }
}

#ifndef ASCENDC_CPU_DEBUG
void launch(uint32_t cores, void* stream, uint8_t* x, uint8_t* gain, uint8_t* y, uint8_t* space, uint8_t* tiling)
{
    scale_rows<<<cores, nullptr, stream>>>(x, gain, y, space, tiling);
}
#endif
