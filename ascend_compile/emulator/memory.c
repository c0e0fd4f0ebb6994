// The card's memory, in host memory. A page costs the host nothing until it is written, so a program may take
// all 64 GiB for a KV cache, as vLLM does. Unwritten memory reads as NaN, or as -1.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "runtime.h"

static const size_t POISON_BYTES = 32 << 20, GRANULE_BYTES = 2 << 20;
static const int UNBACKED = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

typedef struct Region {
  char* start;
  size_t size;
  struct Region* next;
} Region;

static Region* regions;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static size_t used;
static int poison_file = -1;

// A card that keeps shapes only holds a model of any size, and its unwritten memory reads as zeros.
static int keeps_shapes_only(void) { return getenv("ASCEND_COMPILE_EMULATOR_SHAPES_ONLY") != NULL; }

static size_t card_bytes(void) { return (size_t)(keeps_shapes_only() ? 4096 : 64) << 30; }

static void remember(char* start, size_t size) {
  Region* region = malloc(sizeof(Region));
  pthread_mutex_lock(&lock);
  *region = (Region){start, size, regions};
  regions = region;
  pthread_mutex_unlock(&lock);
}

// Returns the size of the newest region that starts there.
static size_t forget(char* start) {
  pthread_mutex_lock(&lock);
  Region** link = &regions;
  while (*link && (*link)->start != start) link = &(*link)->next;
  Region* region = *link;
  if (region) *link = region->next;
  pthread_mutex_unlock(&lock);
  size_t size = region ? region->size : 0;
  free(region);
  return size;
}

static void make_poison_file(void) {
  poison_file = memfd_create("ascend-emulator-poison", MFD_CLOEXEC);
  if (ftruncate(poison_file, POISON_BYTES)) abort();
  void* bytes = mmap(NULL, POISON_BYTES, PROT_WRITE, MAP_SHARED, poison_file, 0);
  munmap(memset(bytes, 0xff, POISON_BYTES), POISON_BYTES);
}

// Every page is a copy-on-write view of one small file of NaN.
static int map_poison(char* start, size_t size) {
  if (keeps_shapes_only()) return size && mprotect(start, size, PROT_READ | PROT_WRITE) ? OUT_OF_MEMORY : OK;
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, make_poison_file);
  for (size_t done = 0; done < size; done += POISON_BYTES) {
    size_t part = size - done < POISON_BYTES ? size - done : POISON_BYTES;
    int flags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
    if (mmap(start + done, part, PROT_READ | PROT_WRITE, flags, poison_file, 0) == MAP_FAILED)
      return emulator_fail(OUT_OF_MEMORY, "The host could not map the emulated card's memory.");
  }
  return OK;
}

static int charge(size_t size) {
  if (__atomic_add_fetch(&used, size, __ATOMIC_RELAXED) <= card_bytes()) return OK;
  __atomic_sub_fetch(&used, size, __ATOMIC_RELAXED);
  return emulator_fail(OUT_OF_MEMORY, "The emulated card is out of memory.");
}

int aclrtGetMemInfo(int kind, size_t* available, size_t* total) {
  *total = card_bytes();
  *available = card_bytes() - used;
  return OK;
}

// Expandable segments reserve addresses, and map physical memory there piece by piece.
int aclrtReserveMemAddress(void** start, size_t size, size_t alignment, void* hint, uint64_t flags) {
  *start = mmap(NULL, size, PROT_NONE, UNBACKED, -1, 0);
  if (*start == MAP_FAILED)
    return emulator_fail(OUT_OF_MEMORY, "The host has no addresses left for the card.");
  remember(*start, size);
  return OK;
}

int aclrtReleaseMemAddress(void* start) { return munmap(start, forget(start)) ? NOT_EMULATED : OK; }

int aclrtMemGetAllocationGranularity(void* properties, int option, size_t* granularity) {
  *granularity = GRANULE_BYTES;
  return OK;
}

// Physical memory is only a size: what it held is lost when it is unmapped.
int aclrtMallocPhysical(handle* physical, size_t size, const void* properties, uint64_t flags) {
  *physical = size;
  return charge(size);
}

int aclrtFreePhysical(handle physical) {
  __atomic_sub_fetch(&used, physical, __ATOMIC_RELAXED);
  return OK;
}

int aclrtMapMem(void* start, size_t size, size_t offset, handle physical, uint64_t flags) {
  remember(start, size);
  return map_poison(start, size);
}

int aclrtUnmapMem(void* start) { return map_poison(start, forget(start)); }

int aclrtMalloc(void** start, size_t size, int policy) {
  if (charge(size)) return OUT_OF_MEMORY;
  return aclrtReserveMemAddress(start, size, 0, NULL, 0) ?: map_poison(*start, size);
}

int aclrtMallocAlign32(void** start, size_t size, int policy) { return aclrtMalloc(start, size, policy); }

// Freed addresses stay mapped and are never given out again, so that a stale one reads NaN and crashes
// nothing.
int aclrtFree(void* start) {
  size_t size = forget(start);
  aclrtFreePhysical(size);
  return map_poison(start, size);
}

int aclrtMallocHost(void** start, size_t size) {
  return posix_memalign(start, 512, size) ? OUT_OF_MEMORY : OK;
}

int aclrtFreeHost(void* start) {
  free(start);
  return OK;
}

// Whole pages are replaced by untouched ones, so that zeroing a cache commits none of it.
void emulator_zero(char* start, size_t size) {
  size_t page = getpagesize(), head = -(uintptr_t)start % page;
  size_t body = size > head ? (size - head) / page * page : 0;
  if (!body || mmap(start + head, body, PROT_READ | PROT_WRITE, UNBACKED | MAP_FIXED, -1, 0) == MAP_FAILED) {
    memset(start, 0, size);
    return;
  }
  memset(start, 0, head);
  memset(start + head + body, 0, size - head - body);
}
