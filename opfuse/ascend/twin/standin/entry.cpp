// Compiled behind a kernel's source, so that the machine can call the entry TWIN_ENTRY.
#include "twin/machine.h"

namespace twin {
namespace {

template <class... Parameters>
constexpr int count_parameters(void (*)(Parameters...)) {
    return sizeof...(Parameters);
}

template <class... Taken>
void call_with(uint8_t** rest, Taken... taken) {
    if constexpr (sizeof...(Taken) == count_parameters(::TWIN_ENTRY)) {
        ::TWIN_ENTRY(taken...);
    } else {
        call_with(rest + 1, taken..., *rest);
    }
}

}  // namespace

int entry_argument_count() { return count_parameters(::TWIN_ENTRY); }
void call_entry(uint8_t** arguments) { call_with(arguments); }

}  // namespace twin

// The chip's build finds the entry by its plain name. This clashes with any other linkage.
extern "C" decltype(TWIN_ENTRY) TWIN_ENTRY;
