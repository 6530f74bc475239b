// The chip that is simulated, and how a run ends when a rule is broken.
#pragma once

namespace twin {

// running.py names these by number. A3 has A2's calls.
enum Family { A2, A3, Chip310P, Chip310B };

static struct {
    const char* name;
    Family family;
    int64_t ub_bytes, usable_ub_bytes, cores;
    bool is_a2_or_a3() const { return family == A2 || family == A3; }
} chip;

static const char* fault_path;
static const char* current_call = "";
static Site current_site("", 0);
static int64_t current_core = -1;

static void enter(const char* call, Site at) {
    current_call = call;
    current_site = at;
}

// One field a line, for running.py.
[[noreturn]] __attribute__((format(printf, 2, 3))) static void fail(const char* rule, const char* format, ...) {
    int file = open(fault_path, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    dprintf(file, "%s\n%s\n%s\n%d\n%ld\n", rule, current_call, current_site.file, current_site.line,
            long(current_core));
    va_list values;
    va_start(values, format);
    vdprintf(file, format, values);
    _exit(1);
}

// A macro, so that the message costs nothing while the rule holds.
#define REQUIRE(condition, ...) ((condition) ? void() : twin::fail(__VA_ARGS__))

static void on_signal(int number) {
    const char* when = current_site.line ? ", at or after this call" : "";
    if (number == SIGPROF) fail("hang", "it ran past the time limit%s", when);
    fail("crash", "%s%s", strsignal(number), when);
}

// The limit is on processor time, so a busy machine does not fail a kernel.
static void watch_for_crashes(double seconds) {
    static char spare_stack[1 << 17];
    stack_t stack = {};
    stack.ss_sp = spare_stack;
    stack.ss_size = sizeof(spare_stack);
    sigaltstack(&stack, nullptr);
    struct sigaction action = {};
    action.sa_handler = on_signal;
    action.sa_flags = SA_ONSTACK;
    for (int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP, SIGPROF}) sigaction(number, &action, nullptr);
    itimerval limit = {};
    limit.it_value.tv_sec = long(seconds);
    limit.it_value.tv_usec = long(fmod(seconds, 1) * 1e6);
    setitimer(ITIMER_PROF, &limit, nullptr);
}

static void require_on_chip(bool has_it) { REQUIRE(has_it, "calls", "%s does not have this call", chip.name); }

void check_assertion(bool holds, const char* text, Site at) {
    enter("ASSERT", at);
    REQUIRE(holds, "assertion", "%s is false", text);
}

void set_task_type(int, Site at) {
    enter("KERNEL_TASK_TYPE_DEFAULT", at);
    require_on_chip(chip.is_a2_or_a3());
}

}  // namespace twin
