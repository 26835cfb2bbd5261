/* Memory for tensors, straight from the kernel. */
#include "runtime.h"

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

bool kiln_reserve(kiln_region *region, size_t bytes, size_t touched) {
  if (region->data && bytes <= region->bytes) return true;
  if (bytes > SIZE_MAX / 2 || !kiln_could_fill(touched)) return false;
  bool huge = bytes > HUGE_PAGES_FROM;
  /* Pages that are never touched cost nothing, so a small region is mapped only once. */
  bytes = huge ? (bytes + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE : HUGE_PAGES_FROM;
  char *data = huge ? map_huge(bytes) : map(bytes);
  if (!data) return false;
  kiln_release(region);
  *region = (kiln_region){data, bytes};
  return true;
}

void kiln_release(kiln_region *region) {
  if (region->data) munmap(region->data, region->bytes);
  *region = (kiln_region){0};
}
