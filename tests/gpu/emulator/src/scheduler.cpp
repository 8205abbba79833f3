// Runs a grid one block at a time, with a fiber for each thread.
//
// A thread runs until it must wait, and a warp until all its lanes have reached a barrier or exited. Code that
// counts on any other thread having kept up therefore fails in one of the two orders.
// Built without sanitizers, since it changes stacks.
#include "scheduler.h"

#include <sanitizer/asan_interface.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <unistd.h>

#include "hopper.h"
#include "memory.h"

emulator::Index threadIdx, blockIdx, blockDim, gridDim;

extern "C" void switch_stacks(void** save, void* resume);
asm(R"(
  .pushsection .text
switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace emulator {
namespace {

constexpr unsigned kMaxThreads = 1024, kMaxCopies = 256;
constexpr size_t kStackBytes = 512 << 10, kPage = 4096;
constexpr int kSavedRegisters = 6, kWatchdogSeconds = 30;

enum State { kReady, kSuspended, kAtWarpOperation, kAtBarrier, kExited };

struct Thread {
  void* stack;
  Operation operation;
  Condition condition;
  const void* context;
  const char* waits_for;
  State state;
  int line;
  unsigned copy_count;
  bool must_wait;  // for earlier kernels
};

struct Copy {
  Bytes16* target;
  Bytes16 value;
};

Thread threads[kMaxThreads];
void* operands[kMaxThreads];
Copy copies[kMaxThreads][kMaxCopies];
void* main_stack;

Module module;
const unsigned long long* slots;
bool reverse;
unsigned warp_turn, lane_turn;
volatile sig_atomic_t progressed;

bool can_run(Thread& thread) {
  if (thread.state == kSuspended && thread.condition(thread.context)) thread.state = kReady;
  return thread.state == kReady;
}

// With every lane stopped: runs the operation that they wait for, if there is one.
bool finish_warp_operation(unsigned first) {
  unsigned leader = first;
  while (threads[leader].state != kAtWarpOperation)
    if (++leader == first + kLanes) return false;
  for (unsigned t = first; t < first + kLanes; t++)
    if (threads[t].state == kReady || threads[t].state == kSuspended) return false;
  const int line = threads[leader].line;
  const Operation operation = threads[leader].operation;
  for (unsigned t = first; t < first + kLanes; t++) {
    Thread& thread = threads[t];
    if (thread.state == kExited)
      fail("thread %u has exited, but the warp operation on line %d needs all 32 lanes", t, line);
    if (thread.state == kAtBarrier)
      fail("deadlock: thread %u waits at the barrier on line %d, and thread %u at the warp operation on line %d",
           t, thread.line, leader, line);
    if (thread.line != line || thread.operation != operation)
      fail("divergent warp: thread %u is at the warp operation on line %d, and thread %u at that on line %d",
           leader, line, t, thread.line);
    thread.state = kReady;
  }
  threadIdx.x = first;
  operation(operands + first);
  return true;
}

// With every warp stopped: lets the threads past their barrier, unless all have exited.
bool open_barrier() {
  int leader = -1;
  for (unsigned t = 0; t < blockDim.x; t++) {
    if (threads[t].state == kExited) continue;
    if (leader < 0) leader = t;
    if (threads[t].line != threads[leader].line)
      fail("divergent barrier: thread %d waits on line %d, and thread %u on line %d", leader,
           threads[leader].line, t, threads[t].line);
    threads[t].state = kReady;
  }
  return leader >= 0;
}

[[noreturn]] void report_deadlock() {
  for (unsigned t = 0; t < blockDim.x; t++) {
    const Thread& thread = threads[t];
    if (thread.state == kExited || (t && thread.state == threads[t - 1].state && thread.line == threads[t - 1].line))
      continue;
    const char* what = thread.state == kSuspended ? thread.waits_for : thread.state == kAtBarrier ? "its block" : "its warp";
    fprintf(stderr, "Thread %u waits for %s on line %d.\n", t, what, thread.line);
  }
  fail("deadlock: every thread waits or has exited");
}

// After a turn of every warp: whether some are to have another before the block's barrier opens.
bool resume_suspended() {
  bool suspended = false;
  for (unsigned t = 0; t < blockDim.x; t++) {
    if (can_run(threads[t])) return true;
    suspended |= threads[t].state == kSuspended;
  }
  if (suspended && !land_awaited_copies() && !finish_awaited_products() && !lift_guards()) report_deadlock();
  return suspended;
}

// Where the stack to run next is saved.
void** next_stack() {
  const unsigned warps = (blockDim.x + kLanes - 1) / kLanes;
  for (;;) {
    const unsigned first = kLanes * in_order(warp_turn, warps);
    while (lane_turn < kLanes) {
      const unsigned t = first + in_order(lane_turn++, kLanes);
      if (can_run(threads[t])) return &threads[threadIdx.x = t].stack;
    }
    lane_turn = 0;
    if (finish_warp_operation(first) || ++warp_turn < warps) continue;
    warp_turn = 0;
    if (!resume_suspended() && !open_barrier()) return &main_stack;
  }
}

// Straight from one lane to the next: their calls match, so the CPU predicts the returns.
void pass_on(void** own) {
  void** next = next_stack();
  if (next != own) switch_stacks(own, *next);
}

void stop(State state, int line) {
  Thread& thread = threads[threadIdx.x];
  thread.state = state, thread.line = line;
  pass_on(&thread.stack);
}

void fiber() {
  for (;;) {
    module.run(slots);
    if (threads[threadIdx.x].must_wait)
      fail("the launch overlaps earlier ones, but a thread has ended without wait_for_earlier_kernels()");
    stop(kExited, 0);
  }
}

void* new_stack(unsigned thread) {
  char* low = (char*)mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (low == MAP_FAILED || mprotect(low, kPage, PROT_NONE)) fail("no memory for a thread's stack");
  // Staggered, or the tops of all stacks would compete for the same cache sets.
  void** top = (void**)(low + kStackBytes - thread % kLanes * 448);
  top[-2] = (void*)fiber;  // top[-1] is its own return address: null, which ends stack traces
  return top - 2 - kSavedRegisters;
}

void watch(int) {
  if (!progressed) fail("a block has run for %d seconds, and probably never ends", kWatchdogSeconds);
  progressed = false;
}

void start_watchdog() {
  signal(SIGVTALRM, watch);
  const itimerval period{{kWatchdogSeconds, 0}, {kWatchdogSeconds, 0}};
  setitimer(ITIMER_VIRTUAL, &period, nullptr);
}

void require_full(unsigned mask, int line) {
  if (mask != ~0u) fail("the mask on line %d is %#x, and only full masks are emulated", line, mask);
}

struct Shuffle {
  unsigned long long value, result;
  unsigned source;
};

void exchange(void* const* lanes) {
  for (unsigned lane = 0; lane < kLanes; lane++) {
    Shuffle& own = *(Shuffle*)lanes[lane];
    own.result = ((Shuffle*)lanes[own.source])->value;
  }
}

void print_position() {
  fprintf(stderr, "Stopped in block %u, thread %u.\n", blockIdx.x, threadIdx.x);
  if (guards_are_up())
    fputs("No thread is past wait_for_earlier_kernels(): none may write global memory yet, or read an allocation "
          "that an earlier launch can write.\n", stderr);
}

}  // namespace

void fail(const char* format, ...) {
  va_list values;
  va_start(values, format);
  fputs("ERROR: ", stderr), vfprintf(stderr, format, values), fputs("\n", stderr);
  va_end(values);
  __sanitizer_print_stack_trace();
  print_position();
  _exit(1);
}

void launch(const Module& launched, const Grid& grid, const unsigned long long* arguments) {
  [[maybe_unused]] static const bool started =
      (start_watchdog(), __sanitizer_set_death_callback(print_position), true);
  const unsigned blocks = gridDim.x = grid.blocks, count = blockDim.x = grid.threads;
  module = launched, slots = arguments, reverse = grid.reverse;
  lay_out_shared(module, grid.dynamic_bytes);
  for (unsigned t = 0; t < count; t++)
    if (!threads[t].stack) threads[t].stack = new_stack(t);
  for (unsigned t = count; t % kLanes; t++) threads[t].state = kExited;
  for (unsigned turn = 0; turn < blocks; turn++) {
    blockIdx.x = in_order(turn, blocks), progressed = true;
    clear_shared();
    for (unsigned t = 0; t < count; t++)
      threads[t].state = kReady, threads[t].copy_count = 0, threads[t].must_wait = grid.overlaps;
    // Guards are slow, and make the wait a barrier, which could hide a missing one. So only two blocks have them.
    if (grid.overlaps && (turn == 0 || (turn > 1 && turn == blocks - 1))) raise_guards();
    pass_on(&main_stack);
    lift_guards(), close_barriers(), close_products();
  }
  forget_guards();
}

unsigned in_order(unsigned turn, unsigned count) { return reverse ? count - 1 - turn : turn; }

void suspend(const char* what, int line, Condition condition, const void* context) {
  Thread& thread = threads[threadIdx.x];
  thread.waits_for = what, thread.condition = condition, thread.context = context;
  stop(kSuspended, line);
}

void give_way() { lane_turn = kLanes, stop(kReady, 0); }

void collective(Operation operation, void* own, int line) {
  threads[threadIdx.x].operation = operation, operands[threadIdx.x] = own;
  stop(kAtWarpOperation, line);
}

void barrier(int line) { stop(kAtBarrier, line); }

void wait_for_earlier(int line) {
  threads[threadIdx.x].must_wait = false;
  wait_until("earlier kernels", line, [] { return !guards_are_up(); });
}

void join_warp(unsigned mask, int line) {
  require_full(mask, line);
  collective([](void* const*) {}, nullptr, line);
}

unsigned long long shuffle(unsigned mask, unsigned long long value, unsigned source_lane, int line) {
  require_full(mask, line);
  Shuffle own{value, 0, source_lane % kLanes};
  collective(exchange, &own, line);
  return own.result;
}

void copy_at_wait(void* shared, Bytes16 value) {
  unsigned& count = threads[threadIdx.x].copy_count;
  address_in_shared(shared, "copy_async's target");
  if (count == kMaxCopies) fail("a thread has started more than %u copies without waiting", kMaxCopies);
  copies[threadIdx.x][count++] = {(Bytes16*)shared, value};
}

void land_copies() {
  unsigned& count = threads[threadIdx.x].copy_count;
  for (unsigned i = 0; i < count; i++) *copies[threadIdx.x][i].target = copies[threadIdx.x][i].value;
  count = 0;
}

}  // namespace emulator
