// The simulated chip, as a program that runs one call of one operator. running.py gives its arguments.
// It is one translation unit without the C++ library's containers, because it is compiled for each run.
#include <fcntl.h>
#include <float.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <unistd.h>

#include <math.h>

#include "register/op_def_registry.h"
#include "tiling/tiling_api.h"

#include "launching.h"
#include "vectors.h"

using namespace twin;

static char** words;
static const char* next_word() { return *++words; }
static int64_t next_number() { return atoll(next_word()); }

static void read_tensors(List<Tensor>& tensors, bool are_outputs) {
    for (int64_t left = next_number(); left > 0; left--) {
        Tensor& tensor = tensors.add();
        tensor.name = next_word();
        tensor.description.twin_type = ge::DataType(next_number());
        gert::Shape& shape = tensor.shape.twin_shape;
        for (int64_t rank = next_number(); rank > 0; rank--) shape.AppendDim(next_number());
        add_region(tensor.name, tensor.type(), shape.GetShapeSize() * size_of(tensor.type()), are_outputs);
    }
}

static const void* from_hex(const char* digits) {
    size_t size = strlen(digits) / 2;
    uint8_t* bytes = static_cast<uint8_t*>(malloc(size));
    for (size_t index = 0; index < size; index++) sscanf(digits + 2 * index, "%2hhx", bytes + index);
    return bytes;
}

int main(int, char** arguments) {
    words = arguments;
    fault_path = next_word();
    const char *input_path = next_word(), *output_path = next_word();
    watch_for_crashes(atof(next_word()));
    chip = {next_word(), Family(next_number()), next_number(), next_number(), next_number()};
    const char *type = next_word(), *kernel_file = next_word();
    read_tensors(inputs, false);
    read_tensors(outputs, true);
    for (int64_t left = next_number(); left > 0; left--) absent_inputs |= uint64_t(1) << next_number();
    for (int64_t left = next_number(); left > 0; left--) attributes.add() = {next_word(), next_word(), from_hex(next_word())};

    FILE* file = fopen(input_path, "rb");
    for (size_t index = 0; index < inputs.count; index++) {
        Region& input = regions[index];
        if (fread(input.bytes, 1, input.size, file) != size_t(input.size)) return 2;
        mprotect(input.bytes, input.size, PROT_READ);
    }

    check_definition(type);
    check_inference();
    run_tiling();
    run_cores(kernel_file);

    file = fopen(output_path, "wb");
    for (size_t index = 0; index < outputs.count; index++) {
        Region& output = regions[inputs.count + index];
        fwrite(output.bytes, 1, output.size, file);
    }
    return fclose(file) ? 2 : 0;
}
