// A libcuda.so.1 with no GPU behind it. It runs edgedet's kernels, compiled for the host, so that
// they are tested through the real cuda-bindings and the real launch code.
//
// It is strict where a GPU may be forgiving: a stream does nothing until it is waited for, new
// memory holds junk, and the page after each allocation faults.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <deque>
#include <map>
#include <mutex>
#include <string>

#include "device.h"
#include "kernels.cu"  // What `kernel_source()` returns.

namespace {

enum Status {
  OK = 0, INVALID_VALUE = 1, NO_MEMORY = 2, INVALID_IMAGE = 200, INVALID_CONTEXT = 201,
  ILLEGAL_STATE = 401, NOT_FOUND = 500, LAUNCH_FAILED = 719, CAPTURE_UNSUPPORTED = 900,
};

using Work = std::function<void()>;
using Graph = std::vector<Work>;
using Kernel = std::function<Work(void*)>;
struct Stream {
  std::deque<Work> queue;
  size_t done = 0;
  Graph* capture = nullptr;
};
struct Event {
  Stream* stream = nullptr;
  size_t position = 0;
  double ms = -1;
};
struct Allocation {
  size_t size, mapped;
  char* pages;
  void* context;  // Null for pinned memory, which every context can use.
};

constexpr size_t TOTAL_BYTES = 8ull << 30;
std::recursive_mutex mutex;
std::map<char*, Allocation> allocations;
size_t used_bytes;  // Each handle counts as 1, so that a leak of one shows too.
bool launch_failed;
char primary_contexts[] = {0, 1};  // A context holds the number of its GPU.
Stream default_stream;
thread_local std::vector<void*> contexts;

template <typename Job>
Kernel kernel(void (*function)(Job)) {
  return [=](void* job) -> Work { return [=, copy = *(Job*)job] { function(copy); }; };
}
#define KERNEL(name) {#name, kernel(name)}
std::map<std::string, Kernel> kernels = {
    KERNEL(letterbox),     KERNEL(clear_counters), KERNEL(count_scores), KERNEL(choose_bins),
    KERNEL(gather_scores), KERNEL(select_best),    KERNEL(suppress),     KERNEL(roi_align)};

Stream& resolve(Stream* handle) { return (size_t)handle > 2 ? *handle : default_stream; }

int enqueue(Stream* handle, Work work) {
  Stream& stream = resolve(handle);
  stream.capture ? stream.capture->push_back(work) : stream.queue.push_back(work);
  return OK;
}

void drain(Stream& stream, size_t position = -1) {
  while (stream.done < position && !stream.queue.empty()) {
    const Work work = stream.queue.front();
    stream.queue.pop_front(), ++stream.done;
    work();
  }
}

const Allocation* find(const void* address, size_t size) {
  auto after = allocations.upper_bound((char*)address);
  if (after == allocations.begin()) return nullptr;
  const auto& [start, allocation] = *--after;
  const bool visible = !allocation.context || allocation.context == contexts.back();
  return visible && (char*)address + size <= start + allocation.size ? &allocation : nullptr;
}

int allocate(char** address, size_t size, void* context) {
  if (size == 0 || size > TOTAL_BYTES - used_bytes) return size ? NO_MEMORY : INVALID_VALUE;
  const size_t page = getpagesize(), usable = (size + page - 1) / page * page;
  char* pages = (char*)mmap(0, usable + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(pages, usable, PROT_READ | PROT_WRITE);
  memset(pages, 0x45, usable);
  *address = pages + (usable - size) / 256 * 256;
  allocations[*address] = {size, usable + page, pages, context};
  used_bytes += size;
  return OK;
}

int release(char* address) {
  const auto found = allocations.find(address);
  if (found == allocations.end()) return INVALID_VALUE;
  munmap(found->second.pages, found->second.mapped);
  used_bytes -= found->second.size;
  allocations.erase(found);
  return OK;
}

template <typename Handle>
int create(Handle** handle, Handle value = {}) { return *handle = new Handle(value), ++used_bytes, OK; }
template <typename Handle>
int destroy(Handle* handle) { return delete handle, --used_bytes, OK; }

int record(Event* event, Stream* handle, unsigned external) {
  Stream& stream = resolve(handle);
  if (external && !stream.capture) return ILLEGAL_STATE;
  if (stream.capture && !external) return CAPTURE_UNSUPPORTED;  // It would fork the capture.
  enqueue(handle, [=] { event->ms = clock() * 1000.0 / CLOCKS_PER_SEC; });
  event->stream = &stream, event->position = stream.done + stream.queue.size();
  return OK;
}

int synchronize(Stream* handle) {
  if (resolve(handle).capture) return CAPTURE_UNSUPPORTED;
  drain(resolve(handle));
  return launch_failed ? LAUNCH_FAILED : OK;
}

std::map<std::string, void*> functions;
#define DEFINE(name, parameters, ...)                                                 \
  const void* name = functions[#name] = (void*)+[] parameters -> int {                \
    std::lock_guard lock(mutex);                                                      \
    __VA_ARGS__;                                                                      \
    return OK;                                                                        \
  };
#define IN_CONTEXT(name, parameters, ...) \
  DEFINE(name, parameters, if (contexts.empty()) return INVALID_CONTEXT; __VA_ARGS__)

DEFINE(cuInit, (unsigned), )
DEFINE(cuDeviceGetCount, (int* count), *count = sizeof primary_contexts)
DEFINE(cuDeviceGet, (int* device, int ordinal), *device = ordinal)
DEFINE(cuDeviceGetName, (char* name, int size, int), strncpy(name, "Host shim", size))
// sm_87, not integrated, with 8 multiprocessors.
DEFINE(cuDeviceGetAttribute, (int* value, int attribute, int),
       const std::map<int, int> values = {{75, 8}, {76, 7}, {18, 0}, {16, 8}};
       if (!values.count(attribute)) return INVALID_VALUE;
       *value = values.at(attribute))
DEFINE(cuDevicePrimaryCtxRetain, (void** context, int device), *context = &primary_contexts[device])
DEFINE(cuCtxCreate, (char** context), contexts.push_back(*context = new char(0)))
DEFINE(cuCtxDestroy, (char* context), delete context)
DEFINE(cuCtxPushCurrent, (void* context), contexts.push_back(context))
DEFINE(cuCtxGetCurrent, (void** context), *context = contexts.empty() ? nullptr : contexts.back())
IN_CONTEXT(cuCtxPopCurrent, (void** context), *context = contexts.back(), contexts.pop_back())
IN_CONTEXT(cuCtxGetDevice, (int* device), *device = *(char*)contexts.back())

IN_CONTEXT(cuMemGetInfo, (size_t* free, size_t* total), *free = (*total = TOTAL_BYTES) - used_bytes)
IN_CONTEXT(cuMemAlloc, (char** address, size_t size), return allocate(address, size, contexts.back()))
IN_CONTEXT(cuMemHostAlloc, (char** address, size_t size), return allocate(address, size, nullptr))
IN_CONTEXT(cuMemFree, (char* address), return release(address))
IN_CONTEXT(cuMemFreeHost, (char* address), return release(address))
IN_CONTEXT(cuMemHostGetDevicePointer, (void** device, void* host),
           if (!find(*device = host, 1)) return INVALID_VALUE)
IN_CONTEXT(cuPointerGetAttribute, (void** device, int attribute, void* address),
           if (attribute != 3 || !find(*device = address, 1)) return INVALID_VALUE)
IN_CONTEXT(cuMemcpyHtoDAsync, (void* to, void* from, size_t size, Stream* stream),
           return find(to, size) ? enqueue(stream, [=] { memcpy(to, from, size); }) : INVALID_VALUE)
IN_CONTEXT(cuMemcpyDtoHAsync, (void* to, void* from, size_t size, Stream* stream),
           return find(from, size) ? enqueue(stream, [=] { memcpy(to, from, size); }) : INVALID_VALUE)

IN_CONTEXT(cuStreamCreate, (Stream** stream), return create(stream))
IN_CONTEXT(cuStreamDestroy, (Stream* stream), drain(*stream); return destroy(stream))
IN_CONTEXT(cuStreamSynchronize, (Stream* stream), return synchronize(stream))
IN_CONTEXT(cuStreamWaitEvent, (Stream* stream, Event* event),
           return enqueue(stream, [mark = *event] { drain(*mark.stream, mark.position); }))
IN_CONTEXT(cuEventCreate, (Event** event), return create(event))
IN_CONTEXT(cuEventDestroy, (Event* event), return destroy(event))
IN_CONTEXT(cuEventRecord, (Event* event, Stream* stream), return record(event, stream, 0))
IN_CONTEXT(cuEventRecordWithFlags, (Event* event, Stream* stream, unsigned flags),
           return record(event, stream, flags))
IN_CONTEXT(cuEventElapsedTime, (float* ms, Event* start, Event* end),
           if (start->ms < 0 || end->ms < 0) return ILLEGAL_STATE;
           *ms = end->ms - start->ms)

IN_CONTEXT(cuStreamIsCapturing, (Stream* stream, int* status), *status = !!resolve(stream).capture)
IN_CONTEXT(cuStreamBeginCapture, (Stream* stream),
           return (size_t)stream > 2 ? create(&stream->capture) : CAPTURE_UNSUPPORTED)
IN_CONTEXT(cuStreamEndCapture, (Stream* stream, Graph** graph),
           *graph = stream->capture, stream->capture = nullptr)
IN_CONTEXT(cuGraphInstantiateWithFlags, (Graph** runnable, Graph* graph), return create(runnable, *graph))
IN_CONTEXT(cuGraphDestroy, (Graph* graph), return destroy(graph))
IN_CONTEXT(cuGraphExecDestroy, (Graph* graph), return destroy(graph))
IN_CONTEXT(cuGraphLaunch, (Graph* graph, Stream* stream), for (Work& work : *graph) enqueue(stream, work))

IN_CONTEXT(cuModuleLoadData, (char** module, const char* image),
           return memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : create(module))
IN_CONTEXT(cuModuleUnload, (char* module), return destroy(module))
IN_CONTEXT(cuModuleGetFunction, (Kernel** function, char*, const char* name),
           if (!kernels.count(name)) return NOT_FOUND;
           *function = &kernels[name])
IN_CONTEXT(cuLaunchKernel,
           (Kernel* function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned, unsigned,
            unsigned, Stream* stream, void** arguments),
           if (!x || !y || !z || max(y, z) > 65535 || threads > fibers::MAX_THREADS) return INVALID_VALUE;
           return enqueue(stream, [=, body = (*function)(arguments[0])] {
             launch_failed = launch_failed || !fibers::run_grid({x, y, z}, threads, body);
           }))

}  // namespace

extern "C" int cuDriverGetVersion(int* version) { return *version = CUDA_VERSION, OK; }

extern "C" int cuGetProcAddress_v2(const char* name, void** function, int, u64, int* status) {
  const auto found = functions.find(name);
  *function = found == functions.end() ? nullptr : found->second;
  if (status) *status = !*function;
  return OK;
}
