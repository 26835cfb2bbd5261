/* The work-stealing thread pool.
 *
 * A launch cuts its tasks into units, and gives each thread a contiguous share of them. A thread
 * claims half of what is left of its share at a time, from the front, and then steals halves
 * of the others' from the back; on big.LITTLE, eighths. The caller is thread 0, and waits only for
 * claimed units: a worker that is asleep, was never started or was lost in a fork costs speed and
 * nothing else.
 */
#include "runtime.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef __GLIBC__
#define CAN_STEER true
#else /* a phone's C library may not export these */
__attribute__((weak)) int pthread_getaffinity_np(pthread_t, size_t, cpu_set_t *);
__attribute__((weak)) int pthread_setaffinity_np(pthread_t, size_t, const cpu_set_t *);
#define CAN_STEER (pthread_getaffinity_np && pthread_setaffinity_np)
#endif

#ifndef MADV_WIPEONFORK
#define MADV_WIPEONFORK 18
#endif

enum {
  /* Bridges uneven steps and the caller's own code between runs. A wake-up takes 50 us or more. */
  SPIN_NANOSECONDS = 1000000,
  /* About 20 us, so that a thread which needs the core gets it, and few launches meet a yield. */
  SPINS_PER_YIELD = 1024,
  /* As much as a main thread has; musl's default is only 128 KB. */
  STACK_BYTES = 8 << 20,
  /* A little core may be four times as slow, so its eighth takes as long as a big core's half. */
  CLAIM_SHIFT = 1,
  CLAIM_SHIFT_IF_CORES_DIFFER = 3,
  UNIT_BITS = 24,
  MAX_UNITS = (1 << UNIT_BITS) - 1
};

enum { AWAKE, ASLEEP, WAKING };

typedef struct {
  nnkiln_work work;
  void *job;
  int64_t tasks, units;
} Launch;

typedef struct Pool Pool;

typedef struct {
  /* The size of the team, then the end and the start of the unclaimed units. With the team in the
   * same word, a thread that is still looking for work cannot join a later, smaller team. */
  _Alignas(KILN_PADDING) _Atomic uint64_t share;
  Launch launch; /* may be read only while holding a claim on this share */

  _Alignas(KILN_PADDING) _Atomic uint32_t sleep;
  Pool *pool;
  pthread_t thread;
  bool steered;
  cpu_set_t cpus; /* to go back to after being steered */
} Member;

/* All zeros is a pool without workers, which is what the child of a fork finds. */
struct Pool {
  _Alignas(KILN_PADDING) _Atomic bool busy;
  int32_t worker_count;
  pid_t process;
  uint64_t awaited; /* what `finished` will be when the launch is over */

  _Alignas(KILN_PADDING) _Atomic uint64_t finished; /* units that workers have ever done */

  _Alignas(KILN_PADDING) _Atomic int caller_cpu;
  _Atomic bool stopping;
  int claim_shift;

  Member members[KILN_MAX_THREADS];
};

static uint64_t share_begin(uint64_t share) { return share & MAX_UNITS; }
static uint64_t share_end(uint64_t share) { return share >> UNIT_BITS & MAX_UNITS; }
static int32_t share_team(uint64_t share) { return (int32_t)(share >> 2 * UNIT_BITS); }

static bool has_work(Member *member) {
  uint64_t share = atomic_load_explicit(&member->share, memory_order_relaxed);
  return share_begin(share) < share_end(share);
}

static void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb"); /* `yield` takes no time on most cores */
#elif defined(__arm__)
  __asm__ volatile("yield");
#endif
}

static int64_t first_task(const Launch *launch, uint64_t unit) {
  int64_t whole = launch->tasks / launch->units, rest = launch->tasks % launch->units;
  return (int64_t)unit * whole + (int64_t)unit * rest / launch->units;
}

/* Claims and computes part of `owner`'s share. Returns how many units: 0 if none was left. */
static uint64_t take(Pool *pool, int32_t self, int32_t owner) {
  Member *member = &pool->members[owner];
  uint64_t share = atomic_load_explicit(&member->share, memory_order_relaxed), count, rest;
  int shift = pool->claim_shift;
  do {
    count = (share_end(share) - share_begin(share) + (1u << shift) - 1) >> shift;
    if (!count || self >= share_team(share)) return 0;
    rest = self == owner ? share + count : share - (count << UNIT_BITS);
  } while (!atomic_compare_exchange_weak_explicit(&member->share, &share, rest,
                                                  memory_order_acquire, memory_order_relaxed));
  uint64_t first = self == owner ? share_begin(share) : share_end(rest);
  const Launch *launch = &member->launch;
  launch->work(launch->job, self, first_task(launch, first), first_task(launch, first + count));
  return count;
}

static uint64_t take_all(Pool *pool, int32_t self, int32_t owner) {
  uint64_t total = 0;
  for (uint64_t count; (count = take(pool, self, owner));) total += count;
  return total;
}

/* Linux often puts a woken thread on the core that woke it, above all in a virtual machine, and
 * takes milliseconds to part the two. Forbidding that core for a moment parts them at once. */
static void steer_away(Member *member, pthread_t thread, int cpu) {
  if (!CAN_STEER) return;
  if (cpu < 0 || pthread_getaffinity_np(thread, sizeof member->cpus, &member->cpus)) return;
  cpu_set_t others = member->cpus;
  CPU_CLR(cpu, &others);
  member->steered = CPU_COUNT(&others) && !pthread_setaffinity_np(thread, sizeof others, &others);
}

static void stop_steering(Member *member) {
  if (member->steered) pthread_setaffinity_np(pthread_self(), sizeof member->cpus, &member->cpus);
  member->steered = false;
}

static void leave_callers_core(Member *member) {
  int cpu = sched_getcpu();
  if (cpu != atomic_load_explicit(&member->pool->caller_cpu, memory_order_relaxed)) return;
  steer_away(member, pthread_self(), cpu);
  stop_steering(member);
}

static void wait_until_woken(Member *member) {
  for (uint32_t state; (state = atomic_load(&member->sleep)) != AWAKE;)
    syscall(SYS_futex, &member->sleep, FUTEX_WAIT_PRIVATE, state, NULL, NULL, 0);
  stop_steering(member);
}

static void wake(Member *member) {
  atomic_store(&member->sleep, AWAKE);
  syscall(SYS_futex, &member->sleep, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

static void fall_asleep(Member *member) {
  uint32_t asleep = ASLEEP;
  atomic_store(&member->sleep, ASLEEP);
  if (has_work(member) || atomic_load(&member->pool->stopping))
    atomic_compare_exchange_strong(&member->sleep, &asleep, AWAKE);
  wait_until_woken(member);
}

/* Returns the member's share, once the caller has written a new one, or 0 when the pool stops. */
static uint64_t wait_for_share(Member *member, uint64_t spent) {
  for (int64_t deadline = 0;;) {
    for (int spin = 0; spin < SPINS_PER_YIELD; spin++) {
      uint64_t share = atomic_load_explicit(&member->share, memory_order_relaxed);
      if (share != spent) return share;
      relax();
    }
    if (atomic_load(&member->pool->stopping)) return 0;
    int64_t now = kiln_nanoseconds();
    if (!deadline) deadline = now + SPIN_NANOSECONDS;
    if (now < deadline) {
      leave_callers_core(member);
      sched_yield();
    } else {
      fall_asleep(member);
      deadline = 0;
    }
  }
}

static void report(Pool *pool, uint64_t units) {
  if (units) atomic_fetch_add_explicit(&pool->finished, units, memory_order_release);
}

static void *serve(void *argument) {
  Member *member = argument;
  Pool *pool = member->pool;
  int32_t self = (int32_t)(member - pool->members);
  prctl(PR_SET_NAME, "nnkiln");
  wait_until_woken(member);
  for (uint64_t share = 0; (share = wait_for_share(member, share));) {
    int32_t team = share_team(share);
    report(pool, take_all(pool, self, self));
    /* New work of its own means that the next launch has begun. */
    for (int32_t other = 1; other < team && !has_work(member);) {
      uint64_t units = take(pool, self, (self + other) % team);
      report(pool, units);
      if (!units) other++;
    }
    share = atomic_load_explicit(&member->share, memory_order_relaxed);
    if (share_begin(share) < share_end(share)) share = 0;
  }
  return NULL;
}

/* Returns how large a team the pool can now field. */
static int32_t start_workers(Pool *pool, int32_t team) {
  pthread_attr_t attributes;
  if (pthread_attr_init(&attributes)) return pool->worker_count + 1;
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  /* The program's signal handlers do not expect our threads. */
  sigset_t all, previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  if (!pool->worker_count) {
    pool->process = getpid();
    pool->claim_shift = kiln_cores_differ() ? CLAIM_SHIFT_IF_CORES_DIFFER : CLAIM_SHIFT;
  }
  while (pool->worker_count + 1 < team) {
    Member *member = &pool->members[pool->worker_count + 1];
    member->pool = pool;
    atomic_store(&member->sleep, ASLEEP);
    if (pthread_create(&member->thread, &attributes, serve, member)) break;
    pool->worker_count++;
  }
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
  pthread_attr_destroy(&attributes);
  return pool->worker_count + 1;
}

static void wake_team(Pool *pool, int32_t team) {
  int cpu = sched_getcpu();
  if (cpu != atomic_load_explicit(&pool->caller_cpu, memory_order_relaxed))
    atomic_store_explicit(&pool->caller_cpu, cpu, memory_order_relaxed);
  for (int32_t i = 1; i < team; i++) {
    Member *member = &pool->members[i];
    uint32_t asleep = ASLEEP;
    if (atomic_load_explicit(&member->sleep, memory_order_relaxed) == ASLEEP &&
        atomic_compare_exchange_strong(&member->sleep, &asleep, WAKING)) {
      if (pool->process == getpid()) steer_away(member, member->thread, cpu);
      wake(member);
    }
  }
}

static void parallel_for(void *state, nnkiln_work work, void *job, int64_t tasks, int64_t grain,
                         int32_t workers) {
  Pool *pool = state;
  int32_t team = (int32_t)kiln_min(kiln_min(workers, KILN_MAX_THREADS), tasks);
  /* While another caller has the workers, working alone beats waiting for them. */
  if (team < 2 || atomic_exchange_explicit(&pool->busy, true, memory_order_acquire)) {
    if (tasks > 0) work(job, 0, 0, tasks);
    return;
  }
  if (pool->worker_count + 1 < team) team = start_workers(pool, team);

  int64_t units = kiln_min(tasks / kiln_max(grain, 1), MAX_UNITS);
  if (units < tasks) units = kiln_max(units - units % team, team); /* for equal shares */
  /* The caller's share comes last, so that no worker steals before it sees its own. Any odd unit
   * goes to the caller, who starts first. */
  for (int32_t i = team - 1; i >= 0; i--) {
    uint64_t begin = (uint64_t)((units * i + team - 1) / team);
    uint64_t end = (uint64_t)((units * (i + 1) + team - 1) / team);
    pool->members[i].launch = (Launch){work, job, tasks, units};
    atomic_store_explicit(&pool->members[i].share,
                          (uint64_t)team << 2 * UNIT_BITS | end << UNIT_BITS | begin,
                          memory_order_release);
  }
  wake_team(pool, team);

  pool->awaited += (uint64_t)units;
  for (int32_t owner = 0; owner < team; owner++) pool->awaited -= take_all(pool, 0, owner);
  for (unsigned spin = 1;
       atomic_load_explicit(&pool->finished, memory_order_acquire) != pool->awaited; spin++) {
    if (spin % SPINS_PER_YIELD) relax();
    else sched_yield();
  }
  atomic_store_explicit(&pool->busy, false, memory_order_release);
}

nnkiln_status kiln_create_pool(int32_t threads, nnkiln_executor *executor) {
  if (!executor || threads < 0)
    return kiln_fail_without_context(
        NNKILN_INVALID_PARAMETER,
        executor ? "the thread count is negative; give 1 or more, or 0 for every core"
                 : "the place for the executor is null");
  if (!threads) threads = kiln_usable_cores();
  void *pool = mmap(NULL, sizeof(Pool), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pool == MAP_FAILED)
    return kiln_fail_without_context(NNKILN_MEMORY_ERROR, "there is no memory for a thread pool");
  /* Unlike a fork handler, this cannot outlive the library. Before Linux 4.14 it fails, and the
   * child of a fork computes alone. */
  madvise(pool, sizeof(Pool), MADV_WIPEONFORK);
  *executor = (nnkiln_executor){parallel_for, pool, (int32_t)kiln_min(threads, KILN_MAX_THREADS)};
  return NNKILN_SUCCESS;
}

void kiln_destroy_pool(nnkiln_executor *executor) {
  if (!executor || !executor->state) return;
  Pool *pool = executor->state;
  if (pool->process == getpid()) {
    atomic_store(&pool->stopping, true);
    for (int32_t i = 1; i <= pool->worker_count; i++) wake(&pool->members[i]);
    for (int32_t i = 1; i <= pool->worker_count; i++) pthread_join(pool->members[i].thread, NULL);
  }
  munmap(pool, sizeof(Pool));
  *executor = (nnkiln_executor){0};
}
