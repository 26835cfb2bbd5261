/* Memory for tensors, straight from the kernel. */
#include "runtime.h"

#include <string.h>
#include <sys/mman.h>

enum {
  HUGE_PAGE = 2 << 20,
  /* Beyond this, small pages overflow the first TLB, and cost more to fault in than a huge one. */
  HUGE_PAGES_FROM = 256 << 10
};

static char *map(size_t bytes) {
  void *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return data == MAP_FAILED ? NULL : data;
}

static char *map_huge(size_t bytes) {
  char *padded = map(bytes + HUGE_PAGE);
  if (!padded) return NULL;
  size_t lead = -(uintptr_t)padded % HUGE_PAGE;
  if (lead) munmap(padded, lead);
  munmap(padded + lead + bytes, HUGE_PAGE - lead);
  madvise(padded + lead, bytes, MADV_HUGEPAGE); /* only a hint */
  return padded + lead;
}

static kiln_region map_region(size_t bytes, size_t huge_from) {
  if (bytes > huge_from) {
    bytes = (bytes + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
    return (kiln_region){map_huge(bytes), bytes};
  }
  /* Pages that are never touched cost nothing, so a small region is mapped only once. */
  return (kiln_region){map(huge_from), huge_from};
}

/* A region at least doubles if it can, so one that grows in every run is seldom mapped again. */
static bool enlarge(kiln_region *region, size_t bytes, size_t saved, size_t huge_from) {
  if (bytes > SIZE_MAX / 2) return false;
  kiln_region larger = {0};
  if (region->bytes * 2 > bytes) larger = map_region(region->bytes * 2, huge_from);
  if (!larger.data) larger = map_region(bytes, huge_from);
  if (!larger.data) return false;
  if (saved) memcpy(larger.data, region->data, saved);
  kiln_release(region);
  *region = larger;
  return true;
}

bool kiln_reserve(kiln_region *region, size_t bytes, size_t touched) {
  if (region->data && bytes <= region->bytes) return true;
  return kiln_could_fill(touched) && enlarge(region, bytes, 0, HUGE_PAGES_FROM);
}

/* A model has many states, and a huge page for each small one would be mostly waste. */
bool kiln_reserve_state(kiln_region *region, size_t bytes, size_t saved) {
  if (region->data && bytes <= region->bytes) return true;
  return kiln_could_fill(bytes) && enlarge(region, bytes, saved, HUGE_PAGE / 2);
}

void kiln_release(kiln_region *region) {
  if (region->data) munmap(region->data, region->bytes);
  *region = (kiln_region){0};
}
