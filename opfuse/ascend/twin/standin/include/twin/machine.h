// What the stand-in's headers ask of the simulated chip. They only forward to it, so kernels compile quickly.
#pragma once
#include <cstddef>
#include <cstdint>

namespace twin {

// As a default argument, this is the caller's file and line.
struct Site {
    const char* file;
    int line;
    explicit Site(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
};

// running.py names these by number.
enum Type { Half, Float, BFloat16, Bool, UInt8, Int32, Int64, Int8, Int16, UInt16, UInt32, UInt64, Double, Other };
enum Pipe { ScalarPipe, VectorPipe, CopyInPipe, CopyOutPipe, PipeCount };
enum class Op {
    Add, Sub, Mul, Div, Max, Min, Adds, Muls, Maxs, Mins, LeakyRelu, Abs, Sqrt, Exp, Ln, Relu, Reciprocal, Rsqrt,
    Sigmoid, Tanh, Erf, Gelu, Sin, Cos, Power, Floor, Ceil, Round,
};
enum class Position { VECIN, VECOUT, VECCALC };
enum class Rounding { CAST_NONE, CAST_RINT, CAST_FLOOR, CAST_CEIL, CAST_ROUND, CAST_TRUNC, CAST_ODD };
enum class Comparison { LT, GT, EQ, LE, GE, NE };
enum class Selection { VSEL_TENSOR_SCALAR_MODE, VSEL_TENSOR_TENSOR_MODE };

// A view of one buffer in the unified buffer (UB). `start` and `end` are bytes from the buffer's start.
struct Local {
    Type type = Other;
    int buffer = -1;
    uint32_t lease = 0;
    int64_t start = 0, end = 0;
};

// A place in global memory (GM).
struct Global {
    Type type = Other;
    uintptr_t address = 0;
};

// A tensor, or else a scalar.
struct Operand {
    const Local* tensor;
    Type type;
    double value;
};

// The pieces of a copy, in bytes. A gap runs from one piece's end to the next one's start.
struct Pieces {
    int64_t count, length, source_gap, destination_gap;
};

struct Padding {
    bool is_given;
    int left, right;
    const void* value;
};

double decode_float(Type, uint16_t bits);
uint16_t encode_float(Type, double value);
void convert_bfloat16(const char* call, Site);

int64_t core_index();
int64_t core_count();
uint64_t tiling_key();
void read_tiling(void* into, const void* tiling, size_t size, Site);
uint8_t* user_workspace(uint8_t* workspace);
void check_assertion(bool holds, const char* text, Site);

void open_pipe(Site);
void close_pipe();
void init_queue(int& queue, Position, int depth, int64_t count, int64_t bytes, Site);
void init_scratch(int& buffer, int64_t bytes, Site);
Local view_scratch(int buffer, Type, int64_t start, int64_t count, Site);  // A count of -1 takes it all.
Local allocate(int queue, Type, Site);
void enqueue(int queue, const Local&, Site);
Local dequeue(int queue, Type, Site);
void release(int queue, const Local&, Site);

void set_flag(Pipe from, Pipe to, int id, Site);
void wait_flag(Pipe from, Pipe to, int id, Site);
void barrier(Pipe, Site);  // PipeCount waits for them all.

void get_value(const Local&, int64_t index, void* into, Site);
void set_value(const Local&, int64_t index, const void* from, Site);
void get_value(Global, void* into, Site);
void set_value(Global, const void* from, Site);

// Without padding, or with `is_padded` false, these are DataCopy.
void copy(const Local& to, Global from, Pieces, const Padding*, Site);
void copy(Global to, const Local& from, Pieces, bool is_padded, Site);
void copy(const Local& to, const Local& from, Pieces, Site);
void duplicate(const Local& to, Operand value, int64_t count, Site);
void spread_blocks(const Local& to, const Local& from, int repeats, int block_stride, int repeat_stride, Site);
void broadcast(const Local& to, const Local& from, int rank, int axis, const uint32_t* to_shape,
               const uint32_t* from_shape, const Local* tmp, Site);

void basic(Op, const Local& to, const Local& a, const Operand* b, int64_t count, Site);
void library(Op, const Local& to, Operand a, const Operand* b, const Local* tmp, int64_t count, Site);
void compare(const Local& mask, const Local& a, Operand b, Comparison, int64_t count, Site);
void select(const Local& to, const Local& mask, const Local& a, Operand b, Selection, int64_t count, Site);
void cast(const Local& to, const Local& from, Rounding, int64_t count, Site);

// entry.cpp defines these for each kernel.
int entry_argument_count();
void call_entry(uint8_t** arguments);

}  // namespace twin
