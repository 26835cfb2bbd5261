/* How many cores and how much memory this process may use. The .py has the same rules. */
#include "runtime.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysinfo.h>

#define CGROUPS "/sys/fs/cgroup"
#ifndef KILN_CPUS
#define KILN_CPUS "/sys/devices/system/cpu"
#endif

enum {
  /* Linux supports up to 8,192 processors, and refuses a mask that is too small for its own. */
  CPU_SETS = 8192 / CPU_SETSIZE,
  /* Reading the limits takes about as long as touching a megabyte, so only large requests do. */
  CHECKED_FROM_BYTES = 64 << 20
};

/* Returns a positive number, or 0 if the file is absent or says "max" or -1. */
static int64_t read_limit(const char *folder, const char *name, int word) {
  char path[PATH_MAX], text[64], *rest = text;
  if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path) return 0;
  FILE *file = fopen(path, "re");
  if (!file) return 0;
  if (!fgets(text, sizeof text, file)) text[0] = 0;
  fclose(file);
  int64_t number = 0;
  for (int i = 0; i <= word; i++) number = strtoll(rest, &rest, 10);
  return kiln_max(number, 0);
}

static int64_t cores_of_group(const char *folder, bool unified) {
  int64_t quota = read_limit(folder, unified ? "cpu.max" : "cpu.cfs_quota_us", 0);
  int64_t period = quota ? read_limit(folder, unified ? "cpu.max" : "cpu.cfs_period_us", unified) : 0;
  /* Rounded down: a thread that is throttled in mid-step stalls the whole run. */
  return period ? kiln_max(1, quota / period) : 0;
}

static int64_t memory_of_group(const char *folder, bool unified) {
  return read_limit(folder, unified ? "memory.max" : "memory.limit_in_bytes", 0);
}

static bool is_listed(const char *name, char *list) {
  for (const char *item; (item = strsep(&list, ","));)
    if (!strcmp(item, name)) return true;
  return false;
}

/* Lowers `least` to the limit of this process's group, and of each above it. */
static int64_t within_cgroups(int64_t least, const char *controller,
                              int64_t limit_of(const char *folder, bool unified)) {
  FILE *membership = fopen("/proc/self/cgroup", "re");
  if (!membership) return least;
  char line[PATH_MAX], folder[PATH_MAX];
  while (fgets(line, sizeof line, membership)) {
    char *rest = line;
    strsep(&rest, ":");
    char *controllers = strsep(&rest, ":"), *group = strsep(&rest, "\n");
    if (!group) continue;
    bool unified = !*controllers;
    if (!unified && !is_listed(controller, controllers)) continue;
    snprintf(folder, sizeof folder, CGROUPS "/%s%s", unified ? "" : controller, group);
    for (char *end = folder + strlen(folder); end >= folder + sizeof CGROUPS;
         end = strrchr(folder, '/')) {
      *end = 0;
      int64_t limit = limit_of(folder, unified);
      if (limit) least = kiln_min(least, limit);
    }
  }
  fclose(membership);
  return least;
}

int32_t kiln_usable_cores(void) {
  cpu_set_t cpus[CPU_SETS];
  int64_t count = sched_getaffinity(0, sizeof cpus, cpus) ? 1 : CPU_COUNT_S(sizeof cpus, cpus);
  return (int32_t)within_cgroups(count, "cpu", cores_of_group);
}

bool kiln_cores_differ(void) {
  int64_t first = 0, capacity;
  for (int cpu = 0;; cpu++) {
    char name[32];
    snprintf(name, sizeof name, "cpu%d/cpu_capacity", cpu);
    if (!(capacity = read_limit(KILN_CPUS, name, 0))) return false;
    if (first && capacity != first) return true;
    first = capacity;
  }
}

bool kiln_could_fill(size_t bytes) {
  struct sysinfo machine;
  if (bytes < CHECKED_FROM_BYTES || sysinfo(&machine)) return true;
  int64_t memory = (int64_t)machine.totalram * machine.mem_unit;
  uint64_t swap = (uint64_t)machine.totalswap * machine.mem_unit;
  return bytes <= (uint64_t)within_cgroups(memory, "memory", memory_of_group) + swap;
}
