// The kernels that stress a call. `stressor.py` puts the constants and `struct Parameter` before this text.

constexpr int NOISE_WORDS = 1024;  // Of shared memory.
constexpr int HOT_LINES = 8, ATOMIC_STEPS = 4, SHARED_STEPS = 2;
constexpr int LINGER_NS = 2200, WITNESS_PATIENCE_NS = 1000000;

// Not clock64: each multiprocessor counts its own cycles, and a block that another process has preempted may go on on
// one whose count is a minute behind.
__device__ long long now_ns() {
#ifdef __AMDGCN__
  return wall_clock64() * 10;  // It runs at 100 MHz, or slower on old chips. Time limits need not be exact.
#else
  long long time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
#endif
}

// Keeps its stream waiting until the host has queued the whole call, and the witness has run. On a GPU that processes
// take turns on, all that may be over before this starts, so it also waits for a time of its own.
__device__ void hold(const Parameter& given) {
  volatile int* signals = (volatile int*)given.signals;
  if (threadIdx.x != 0) return;
  const long long start = now_ns();
  while (signals[PHASE] == QUEUEING) {
    if (now_ns() - start > given.patience_ns) {
      signals[RAN_OUT] = 1;
      return;
    }
  }
  const long long queued = now_ns();
  while (signals[WITNESSED] != given.value) {
    if (now_ns() - queued > WITNESS_PATIENCE_NS) {
      signals[RAN_OUT] = 1;
      return;
    }
  }
  while (now_ns() - start < given.tail_ns) {
  }
}

// Runs on another stream during a hold, and so shows that a kernel on a wrong stream could have run too. When the
// driver loads a kernel for its first launch, it may make all later work wait for the hold, while the host goes on.
__device__ void witness(const Parameter& given) {
  if (threadIdx.x == 0) ((volatile int*)given.signals)[WITNESSED] = given.value;
}

// Each block has all the shared memory that a block can have, so a multiprocessor takes one at a time.
__device__ void fill_shared(const Parameter& given, volatile int* shared) {
  const long long start = now_ns();
  for (int word = threadIdx.x; word < given.words; word += THREADS) shared[word] = given.value >> word % 2 * 32;
  while (now_ns() - start < LINGER_NS) {
    // If blocks ended at once, a few multiprocessors could take them all.
  }
}

// Reading the host's memory is slow, so one thread does it for all. It ends the noise by writing this launch's `value`.
__device__ void time_noise(const Parameter& given, volatile int* ended) {
  volatile int* signals = (volatile int*)given.signals;
  const long long start = now_ns();
  while (signals[PHASE] == QUEUEING && now_ns() - start < given.patience_ns) {
  }
  const long long queued = now_ns();
  while (signals[PHASE] == QUEUED && now_ns() - queued < given.tail_ns) {
  }
  *ended = given.value;
}

// Warps that collide in shared memory's banks change when others get their turn, which shows a missing barrier. Atomic
// adds to a few cache lines jam the paths to those alone, so that one store overtakes another: that shows a missing fence.
__device__ void make_noise(const Parameter& given, volatile int* shared) {
  volatile int* memory = (volatile int*)given.memory;
  volatile int* ended = memory + given.words;
  if (blockIdx.x == 0) {
    if (threadIdx.x == 0) time_noise(given, ended);
    return;
  }
  unsigned state = (blockIdx.x * THREADS + threadIdx.x) * 2654435761u + (unsigned)now_ns();
  const long long end = now_ns() + given.patience_ns + given.tail_ns;
  const int slot = threadIdx.x * 32 % NOISE_WORDS;
  while (*ended != given.value && now_ns() < end) {
    for (int step = 0; step < ATOMIC_STEPS; ++step) {
      state = state * 1664525u + 1013904223u;
      const unsigned line = (state >> 8) % HOT_LINES * 1031u + (unsigned)given.value * 77777u;  // Others in each launch.
      atomicAdd((int*)memory + (line * 32 & (given.words - 1)), 1);
    }
    for (int step = 0; step < SHARED_STEPS; ++step) shared[slot] = shared[slot] | -1;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) kernelproof(const Parameter given) {
  extern __shared__ int shared[];
  if (given.job == HOLD) hold(given);
  if (given.job == WITNESS) witness(given);
  if (given.job == FILL_SHARED) fill_shared(given, shared);
  if (given.job == MAKE_NOISE) make_noise(given, shared);
}
