// A stand-in for libcuda.so.1 that runs kernels on the CPU, so that the real bindings and the real runtime are tested.
// A module must be an ELF cubin, but what runs is the same source built by g++, found by the kernel's name.

#include <dlfcn.h>
#include <ucontext.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

enum { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, INVALID_IMAGE = 200, INVALID_CONTEXT, NOT_FOUND = 500, LAUNCH_FAILED = 719,
       CAPTURE_UNSUPPORTED = 900 };

using Kernel = void (*)(void*, void*, void*);
struct Launch { Kernel kernel; unsigned grid, threads; void* arguments[3]; };
using Graph = std::vector<Launch>;
struct Position { unsigned x; };

extern "C" {
Position threadIdx, blockIdx;
// Tests read and set these.
long long shim_kernel_launches, shim_graph_launches, shim_captures, shim_bytes_to_host, shim_bytes_to_device;
long long shim_bytes_held, shim_memory = 8ll << 30, shim_error, shim_kernel_threads = 1024, shim_version = 13000;
char shim_folder[4096];
}

static thread_local int contexts;
static Graph* capture;
static std::map<void*, size_t> allocations;

// Threads. Each runs to its next barrier in turn, last first, so that a missing barrier tends to give a wrong answer.

constexpr size_t STACK = 256 << 10;
struct Fiber { ucontext_t context; char* stack; bool done; unsigned long long offered[2]; unsigned exchanges; };
static Fiber fibers[1024];
static ucontext_t scheduler;
static const Launch* running;
static bool has_barriers;

static void enter() {
  running->kernel(running->arguments[0], running->arguments[1], running->arguments[2]);
  fibers[threadIdx.x].done = true;
}

extern "C" void __syncthreads() {
  has_barriers = true;
  swapcontext(&fibers[threadIdx.x].context, &scheduler);
}

extern "C" unsigned long long shim_exchange(unsigned members, unsigned long long bits, int mask) {
  unsigned me = threadIdx.x, partner = me ^ mask, turn = fibers[me].exchanges++ % 2;
  if (mask >= 32 || partner >= running->threads || !(members >> partner % 32 & 1)) shim_error = LAUNCH_FAILED;
  fibers[me].offered[turn] = bits;
  __syncthreads();
  return fibers[partner % running->threads].offered[turn];
}

static void start(unsigned thread) {
  Fiber& fiber = fibers[thread];
  if (!fiber.stack) fiber.stack = (char*)malloc(STACK);
  getcontext(&fiber.context);
  fiber.context.uc_stack = {fiber.stack, 0, STACK};
  fiber.context.uc_link = &scheduler;
  fiber.done = false, fiber.exchanges = 0;
  makecontext(&fiber.context, enter, 0);
}

static void run(const Launch& launch) {
  running = &launch;
  for (blockIdx.x = 0; blockIdx.x < launch.grid; blockIdx.x++) {
    has_barriers = false;
    for (unsigned round = 0, done = 0; done == 0; round++) {
      for (unsigned thread = launch.threads; thread-- > 0;) {
        threadIdx.x = thread;
        if (round == 0 && thread + 1 < launch.threads && !has_barriers) {
          enter();  // the first thread met no barrier, so none will, and a plain call is much faster
        } else {
          if (round == 0) start(thread);
          swapcontext(&scheduler, &fibers[thread].context);
        }
        done += fibers[thread].done;
      }
      if (done && done != launch.threads) shim_error = LAUNCH_FAILED;  // some left while others wait at a barrier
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
int cuStreamSynchronize(void*) { NOT_CAPTURING; return SUCCESS; }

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
int cuMemcpyDtoHAsync(void* to, void* from, size_t n, void*) { shim_bytes_to_host += n; return copy(to, from, n, from); }
int cuMemcpyDtoDAsync(void* to, void* from, size_t n, void*) { return copy(to, from, n, to); }

int cuModuleLoadData(void** module, void* image) {
  IN_CONTEXT;
  *module = shim_folder;
  return memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : SUCCESS;
}
int cuModuleGetFunction(void** function, void*, const char* name) {
  void* library = dlopen((std::string(shim_folder) + "/" + name + ".so").c_str(), RTLD_NOW);
  return library && (*function = dlsym(library, name)) ? SUCCESS : NOT_FOUND;
}
int cuFuncGetAttribute(int* value, int attribute, void*) { *value = shim_kernel_threads; return attribute ? INVALID_VALUE : SUCCESS; }

int cuLaunchKernel(void* function, unsigned grid, unsigned grid_y, unsigned grid_z, unsigned threads, unsigned threads_y,
                   unsigned threads_z, unsigned, void*, void*** parameters, void**) {
  IN_CONTEXT;
  if (!grid || !threads || threads > 1024 || grid_y * grid_z * threads_y * threads_z != 1) return INVALID_VALUE;
  Launch launch{(Kernel)function, grid, threads, {*parameters[0], *parameters[1], *parameters[2]}};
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
