/* Which kernels this CPU can run. The runtime itself uses only baseline instructions. */
#include "runtime.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { REQUEST_STATE = 0x1023, TILE_DATA = 18 };

static bool is_present(const kiln_feature *feature) {
  /* A hypervisor takes up to 100 us over each CPUID, so each leaf is asked for once. */
  static const kiln_feature *asked;
  static unsigned words[4];
  if (!asked || asked->leaf != feature->leaf || asked->subleaf != feature->subleaf) {
    if (!__get_cpuid_count(feature->leaf, feature->subleaf, words, words + 1, words + 2, words + 3))
      return false;
    asked = feature;
  }
  if (!(words[feature->word] >> feature->bit & 1)) return false;
  if (!feature->saved_state) return true;
  /* The table lists xsave, which XGETBV needs, before any feature with registers to save. */
  unsigned saved, high;
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  if ((saved & feature->saved_state) != feature->saved_state) return false;
  /* Linux lets a process use AMX only once it has asked. */
  if (!(feature->saved_state >> TILE_DATA & 1)) return true;
  return !syscall(SYS_arch_prctl, (long)REQUEST_STATE, (long)TILE_DATA);
}
#elif defined(__riscv)
#include <sys/auxv.h>
#include <unistd.h>

enum { LEAF_HWPROBE = 0x10000, LEAF_VECTOR_BYTES, BIT_V = 'v' - 'a' };

/* Some kernels report V for its draft 0.7.1, where `ta, ma` are reserved and set vtype's sign. */
static bool has_ratified_vectors(void) {
  long vtype;
  __asm__ volatile(".word 0x0c0072d7\n" /* vsetvli t0, zero, e8, m1, ta, ma */
                   "csrr %0, 0xc21"
                   : "=r"(vtype)
                   :
                   : "t0");
  return vtype >= 0;
}

static bool is_present(const kiln_feature *feature) {
  if (feature->leaf == LEAF_VECTOR_BYTES) {
    unsigned long bytes;
    __asm__ volatile("csrr %0, 0xc22" : "=r"(bytes)); /* vlenb; the table lists "v" first */
    return bytes >> feature->bit;
  }
  if (feature->leaf == LEAF_HWPROBE) {
    enum { RISCV_HWPROBE = 258, KEY_EXTENSIONS = 4 }; /* from Linux 6.4 on */
    int64_t pair[2] = {KEY_EXTENSIONS, 0};
    return !syscall(RISCV_HWPROBE, pair, 1L, 0L, NULL, 0L) && pair[1] >> feature->bit & 1;
  }
  if (!(getauxval(feature->leaf) >> feature->bit & 1)) return false;
  return feature->bit != BIT_V || has_ratified_vectors();
}
#else
#include <sys/auxv.h>

static bool is_present(const kiln_feature *feature) {
  return getauxval(feature->leaf) >> feature->bit & 1;
}
#endif

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static const char *message;

static const char *first_missing(const kiln_program *program) {
  for (int32_t i = 0; i < program->feature_count; i++)
    if (!is_present(&program->features[i])) return program->features[i].message;
  return NULL;
}

static void find_level(void) {
  const kiln_program *const *level = kiln_levels;
  const char *most = level[1] ? getenv("NNKILN_MAX_LEVEL") : NULL;
  while (most && *most && *level && strcmp((*level)->level, most)) level++;
  if (!*level) message = "NNKILN_MAX_LEVEL names no level; give x86-64-v2, x86-64-v3 or x86-64-v4";
  while (*level && (message = first_missing(*level))) level++;
  if (*level && level[1]) kiln_chosen = *level;
}

const char *kiln_missing_feature(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, find_level);
  return message;
}

const nnkiln_model *kiln_choose_level(void) {
  kiln_missing_feature();
  return kiln_tables.model;
}
