// A stand-in for libcuda.so.1 that runs kernels on the CPU, so that the real bindings and the real runtime are tested.
// A module must be an ELF cubin, but what runs is the same source built by g++, found by the kernel's name.

#undef _FORTIFY_SOURCE  // which forbids a jump to another stack
#include <dlfcn.h>
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

enum { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, INVALID_IMAGE = 200, INVALID_CONTEXT, NOT_FOUND = 500, LAUNCH_FAILED = 719,
       CAPTURE_UNSUPPORTED = 900 };

using Kernel = void (*)(void*, void*, void*);
struct Function { std::string name; Kernel kernel; };
struct Launch { Kernel kernel; unsigned grid, threads; void* arguments[3]; };
using Graph = std::vector<Launch>;
struct Position { unsigned x; };
constexpr unsigned OFFER = 8;  // words, as in kernel.h

extern "C" {
Position threadIdx, blockIdx;
// Tests read and set these.
long long shim_kernel_launches, shim_graph_launches, shim_captures, shim_bytes_to_host, shim_bytes_to_device;
long long shim_bytes_held, shim_memory = 8ll << 30, shim_error, shim_kernel_threads = 1024, shim_version = 13000;
long long shim_waits;  // calls that block until the stream is idle
long long shim_fault;  // see kernel.h
char shim_folder[4096];
void (*shim_build)(const char* name);  // called at a kernel's first launch, since many are never launched
}

static thread_local int contexts;
static Graph* capture;
static std::map<void*, size_t> allocations, pinned;

// Threads. A warp runs to the workgroup's next barrier before the next warp starts, and its threads take turns between
// the instructions that they share. The last goes first. So a missing barrier tends to give a wrong answer.

constexpr size_t STACK = 256 << 10;
enum Wait { UNSTARTED, FOR_WARP, FOR_WORKGROUP, DONE };
struct Fiber { jmp_buf place; char* stack; Wait wait; unsigned offers; };
static Fiber fibers[1024];
static unsigned offered[2][1024][OFFER];  // twice, since a thread offers again before the others have read
static jmp_buf scheduler;
static const Launch* running;

static void call() { running->kernel(running->arguments[0], running->arguments[1], running->arguments[2]); }

static void wait(Wait reason) {
  fibers[threadIdx.x].wait = reason;
  if (!_setjmp(fibers[threadIdx.x].place)) _longjmp(scheduler, 1);
}

extern "C" void __syncthreads() { wait(FOR_WORKGROUP); }

extern "C" const unsigned* shim_offer(const void* words, unsigned bytes, unsigned lanes) {
  unsigned me = threadIdx.x, first = me / 32 * 32, turn = fibers[me].offers++ % 2;
  if (first + lanes > running->threads) shim_error = LAUNCH_FAILED;
  memcpy(offered[turn][me], words, bytes);
  wait(FOR_WARP);
  return offered[turn][first];
}

static void __attribute__((noinline)) resume(unsigned thread) {
  Fiber& fiber = fibers[threadIdx.x = thread];
  if (_setjmp(scheduler)) return;
  if (fiber.wait != UNSTARTED) _longjmp(fiber.place, 1);
  if (!fiber.stack) fiber.stack = (char*)malloc(STACK);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack, 0, STACK};
  makecontext(&context, [] { call(), wait(DONE); }, 0);
  setcontext(&context);
}

static Wait run_warp(unsigned first, unsigned end) {
  for (;;) {
    bool is_new = fibers[end - 1].wait == UNSTARTED;
    resume(end - 1);
    Wait reason = fibers[end - 1].wait;
    for (unsigned thread = end - 1; thread-- > first;) {
      if (is_new && reason == DONE) {
        threadIdx.x = thread, call();  // the first thread waited for nobody, so none will, and this is much faster
      } else if (resume(thread), fibers[thread].wait != reason) {
        return UNSTARTED;  // they have parted ways
      }
    }
    if (reason != FOR_WARP) return reason;
  }
}

static void run(const Launch& launch) {
  running = &launch;
  for (blockIdx.x = 0; blockIdx.x < launch.grid; blockIdx.x++) {
    for (unsigned thread = 0; thread < launch.threads; thread++) fibers[thread].wait = UNSTARTED, fibers[thread].offers = 0;
    for (Wait all = UNSTARTED; all != DONE;) {
      all = UNSTARTED;
      for (unsigned warp = (launch.threads + 31) / 32; warp-- > 0;) {
        Wait reason = run_warp(warp * 32, std::min(warp * 32 + 32, launch.threads));
        if (reason == UNSTARTED || (all != UNSTARTED && reason != all)) return (void)(shim_error = LAUNCH_FAILED);
        all = reason;
      }
    }
  }
}

// The driver's interface.

#define IN_CONTEXT if (shim_error || !contexts) return shim_error ? shim_error : INVALID_CONTEXT
#define NOT_CAPTURING IN_CONTEXT; if (capture) return CAPTURE_UNSUPPORTED

static int copy(void* target, const void* source, size_t bytes, const void* on_device) {
  NOT_CAPTURING;
  auto after = allocations.upper_bound((void*)on_device);
  if (after-- == allocations.begin() || (char*)on_device + bytes > (char*)after->first + after->second) return INVALID_VALUE;
  memcpy(target, source, bytes);
  return SUCCESS;
}

extern "C" {
int cuInit(unsigned) { return SUCCESS; }
int cuDriverGetVersion(int* version) { *version = shim_version; return SUCCESS; }
int cuDeviceGetCount(int* count) { *count = 1; return SUCCESS; }
int cuDeviceGet(int* device, int index) { *device = index; return SUCCESS; }
int cuDeviceGetName(char* name, int size, int) { strncpy(name, "CPU shim", size); return SUCCESS; }
int cuMemGetInfo(size_t* free, size_t* total) { *free = 6ll << 30; *total = 8ll << 30; return SUCCESS; }
int cuDeviceTotalMem(size_t* bytes, int) { *bytes = 8ll << 30; return SUCCESS; }
int cuDeviceGetAttribute(int* value, int attribute, int) {
  // Threads and shared bytes in a block, warp size, multiprocessors, integrated, compute capability.
  static std::map<int, int> known = {{1, 1024}, {8, 48 << 10}, {10, 32}, {16, 0}, {18, 0}, {75, 8}, {76, 0}};
  if (!known.count(attribute)) return INVALID_VALUE;
  *value = known[attribute];
  return SUCCESS;
}
int cuDevicePrimaryCtxRetain(void** context, int) { *context = &allocations; return SUCCESS; }
int cuCtxPushCurrent(void* context) { contexts++; return context == &allocations ? SUCCESS : INVALID_CONTEXT; }
int cuCtxPopCurrent(void**) { contexts--; return SUCCESS; }
int cuStreamCreate(void** stream, unsigned) { IN_CONTEXT; *stream = &capture; return SUCCESS; }
int cuStreamSynchronize(void*) { NOT_CAPTURING; shim_waits++; return SUCCESS; }

int cuMemAlloc(void** address, size_t bytes) {
  IN_CONTEXT;
  if (!bytes) return INVALID_VALUE;
  if (shim_bytes_held + (long long)bytes > shim_memory || posix_memalign(address, 256, bytes)) return OUT_OF_MEMORY;
  shim_bytes_held += allocations[*address] = bytes;
  return SUCCESS;
}
int cuMemFree(void* address) {
  if (!contexts || !allocations.count(address)) abort();
  shim_bytes_held -= allocations[address];
  allocations.erase(address);
  free(address);
  return SUCCESS;
}
int cuMemcpyHtoDAsync(void* to, void* from, size_t n, void*) { shim_bytes_to_device += n; return copy(to, from, n, to); }
int cuMemAllocHost(void** address, size_t bytes) { IN_CONTEXT; pinned[*address = malloc(bytes)] = bytes; return SUCCESS; }
int cuMemcpyDtoHAsync(void* to, void* from, size_t n, void*) {
  auto after = pinned.upper_bound(to);  // a copy to pageable memory returns only once it is done
  shim_waits += after == pinned.begin() || (char*)to + n > (char*)std::prev(after)->first + std::prev(after)->second;
  shim_bytes_to_host += n;
  return copy(to, from, n, from);
}
int cuMemcpyDtoDAsync(void* to, void* from, size_t n, void*) { return copy(to, from, n, to); }

int cuModuleLoadData(void** module, void* image) {
  IN_CONTEXT;
  *module = shim_folder;
  return memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : SUCCESS;
}
int cuModuleGetFunction(void** function, void*, const char* name) {
  *function = new Function{name};
  return SUCCESS;
}
int cuFuncGetAttribute(int* value, int attribute, void*) { *value = shim_kernel_threads; return attribute ? INVALID_VALUE : SUCCESS; }

int cuLaunchKernel(Function* function, unsigned grid, unsigned grid_y, unsigned grid_z, unsigned threads, unsigned threads_y,
                   unsigned threads_z, unsigned, void*, void*** parameters, void**) {
  IN_CONTEXT;
  if (!grid || !threads || threads > 1024 || grid_y * grid_z * threads_y * threads_z != 1) return INVALID_VALUE;
  if (!function->kernel) {
    shim_build(function->name.c_str());
    void* library = dlopen((std::string(shim_folder) + "/" + function->name + ".so").c_str(), RTLD_NOW);
    if (!library || !(function->kernel = (Kernel)dlsym(library, function->name.c_str()))) return NOT_FOUND;
  }
  Launch launch{function->kernel, grid, threads, {*parameters[0], *parameters[1], *parameters[2]}};
  if (capture) capture->push_back(launch);
  else shim_kernel_launches++, run(launch);
  return SUCCESS;
}
int cuStreamBeginCapture(void*, int) { NOT_CAPTURING; shim_captures++; capture = new Graph; return SUCCESS; }
int cuStreamEndCapture(void*, Graph** graph) { *graph = capture; capture = nullptr; return SUCCESS; }
int cuGraphInstantiateWithFlags(Graph** ready, Graph* graph, unsigned long long) { *ready = new Graph(*graph); return SUCCESS; }
int cuGraphDestroy(Graph* graph) { delete graph; return SUCCESS; }
int cuGraphExecDestroy(Graph* graph) { delete graph; return SUCCESS; }
int cuGraphLaunch(Graph* graph, void*) {
  NOT_CAPTURING;
  shim_graph_launches++;
  for (const Launch& launch : *graph) run(launch);
  return SUCCESS;
}

int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int*) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, name);
  return *function ? SUCCESS : NOT_FOUND;
}
}
