/* Asynchronous runs. One thread computes them in order, and another calls back, so that a timeout
 * is reported on time while its run finishes a step.
 */
#include "core.h"

#include <signal.h>
#include <time.h>

enum { NANOSECONDS_PER_SECOND = 1000000000, NANOSECONDS_PER_MILLISECOND = 1000000 };

/* A job can time out until its results are being copied. */
typedef enum { WAITING, RUNNING, DELIVERING, ENDED } job_stage;

typedef struct job {
  struct job *next;
  job_stage stage;
  bool is_reported;
  nn_status status;
  int64_t deadline;
  NN_OnRunDone on_done;
  void *user_data;
  nn_binding *bindings;
  NN_Tensor **tensors; /* each with a reference, since after a timeout the caller may destroy it */
  void **outputs;      /* the callback's copy */
} job;

/* Whoever needs both locks takes the executor's first. */
typedef struct nn_queue {
  pthread_mutex_t lock;
  pthread_cond_t changed;
  NN_OnRunDone on_done;
  job *jobs;
  pthread_t runner;
  pthread_t reporter;
  bool has_runner;
  bool has_reporter;
  bool is_closing;
  bool is_orphan; /* a callback has destroyed the executor, so the reporter must free it */
} nn_queue;

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (int64_t)time.tv_sec * NANOSECONDS_PER_SECOND + time.tv_nsec;
}

static void free_job(job *done, size_t references) {
  for (size_t i = 0; i < references; i++) nn_release_tensor(done->tensors[i]);
  free(done->bindings);
  free(done->tensors);
  free(done->outputs);
  free(done);
}

nn_queue *nn_create_queue(void) {
  nn_queue *queue = nn_allocate(1, sizeof *queue);
  if (!queue) return NULL;
  pthread_condattr_t attributes;
  pthread_condattr_init(&attributes);
  pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
  pthread_cond_init(&queue->changed, &attributes);
  pthread_condattr_destroy(&attributes);
  pthread_mutex_init(&queue->lock, NULL);
  return queue;
}

static void free_with_executor(OH_NNExecutor *executor) {
  nn_queue *queue = executor->queue;
  if (queue->has_runner) pthread_join(queue->runner, NULL);
  pthread_cond_destroy(&queue->changed);
  pthread_mutex_destroy(&queue->lock);
  free(queue);
  nn_free_executor(executor);
}

static bool begin_delivery(nn_queue *queue, job *current) {
  pthread_mutex_lock(&queue->lock);
  bool is_in_time = now() < current->deadline;
  if (is_in_time) current->stage = DELIVERING;
  pthread_mutex_unlock(&queue->lock);
  return is_in_time;
}

static nn_status run_job(OH_NNExecutor *executor, job *current) {
  pthread_mutex_lock(&executor->lock);
  nn_status status = OH_NN_TIMEOUT;
  int64_t left = current->deadline - now();
  if (left > 0) status = nn_run_aside(executor, current->bindings, left);
  if (!begin_delivery(executor->queue, current)) status = OH_NN_TIMEOUT;
  if (!status) status = nn_deliver(executor, current->tensors + executor->input_count);
  pthread_mutex_unlock(&executor->lock);
  return status;
}

static void *run_jobs(void *argument) {
  OH_NNExecutor *executor = argument;
  nn_queue *queue = executor->queue;
  pthread_mutex_lock(&queue->lock);
  while (queue->jobs || !queue->is_closing) {
    job *current = queue->jobs;
    while (current && current->stage != WAITING) current = current->next;
    if (!current) {
      pthread_cond_wait(&queue->changed, &queue->lock);
      continue;
    }
    current->stage = RUNNING;
    pthread_mutex_unlock(&queue->lock);
    nn_status status = run_job(executor, current);
    pthread_mutex_lock(&queue->lock);
    current->status = status;
    current->stage = ENDED;
    pthread_cond_broadcast(&queue->changed);
  }
  pthread_mutex_unlock(&queue->lock);
  return NULL;
}

static void drop_finished_jobs(OH_NNExecutor *executor) {
  for (job **link = &executor->queue->jobs; *link;) {
    job *current = *link;
    if (current->is_reported && current->stage == ENDED) {
      *link = current->next;
      free_job(current, executor->input_count + executor->output_count);
      pthread_cond_broadcast(&executor->queue->changed);
    } else {
      link = &current->next;
    }
  }
}

/* Returns the first job that has ended or is late, or else finds when one will be late. */
static job *find_due_job(const nn_queue *queue, int64_t *earliest) {
  int64_t time = now();
  *earliest = INT64_MAX;
  for (job *current = queue->jobs; current; current = current->next) {
    if (current->is_reported || current->stage == DELIVERING) continue;
    if (current->stage == ENDED || current->deadline <= time) return current;
    if (current->deadline < *earliest) *earliest = current->deadline;
  }
  return NULL;
}

static void wait_until(nn_queue *queue, int64_t deadline) {
  if (deadline == INT64_MAX) {
    pthread_cond_wait(&queue->changed, &queue->lock);
    return;
  }
  struct timespec time = {.tv_sec = (time_t)(deadline / NANOSECONDS_PER_SECOND),
                          .tv_nsec = (long)(deadline % NANOSECONDS_PER_SECOND)};
  pthread_cond_timedwait(&queue->changed, &queue->lock, &time);
}

static void *report_jobs(void *argument) {
  OH_NNExecutor *executor = argument;
  nn_queue *queue = executor->queue;
  pthread_mutex_lock(&queue->lock);
  while (queue->jobs || !queue->is_closing) {
    int64_t earliest;
    job *due = find_due_job(queue, &earliest);
    if (due) {
      nn_status status = due->stage == ENDED ? due->status : OH_NN_TIMEOUT;
      due->is_reported = true;
      if (due->stage == WAITING) due->stage = ENDED;
      pthread_mutex_unlock(&queue->lock);
      due->on_done(due->user_data, status, due->outputs, (int32_t)executor->output_count);
      pthread_mutex_lock(&queue->lock);
    } else {
      wait_until(queue, earliest);
    }
    drop_finished_jobs(executor);
  }
  bool is_orphan = queue->is_orphan;
  pthread_mutex_unlock(&queue->lock);
  if (is_orphan) {
    pthread_detach(pthread_self());
    free_with_executor(executor);
  }
  return NULL;
}

void nn_close_queue(OH_NNExecutor *executor) {
  nn_queue *queue = executor->queue;
  pthread_mutex_lock(&queue->lock);
  bool is_callback = queue->has_reporter && pthread_equal(queue->reporter, pthread_self());
  queue->is_closing = true;
  queue->is_orphan = is_callback;
  pthread_cond_broadcast(&queue->changed);
  pthread_mutex_unlock(&queue->lock);
  if (is_callback) return;
  if (queue->has_reporter) pthread_join(queue->reporter, NULL);
  free_with_executor(executor);
}

/* The threads block all signals, which are for the program's own threads. */
static bool start_threads(OH_NNExecutor *executor) {
  nn_queue *queue = executor->queue;
  if (queue->has_runner && queue->has_reporter) return true;
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  if (!queue->has_runner)
    queue->has_runner = !pthread_create(&queue->runner, NULL, run_jobs, executor);
  if (!queue->has_reporter)
    queue->has_reporter = !pthread_create(&queue->reporter, NULL, report_jobs, executor);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return queue->has_runner && queue->has_reporter;
}

static nn_status enqueue(OH_NNExecutor *executor, job *added) {
  nn_queue *queue = executor->queue;
  if (!queue->on_done)
    return nn_fail(OH_NN_OPERATION_FORBIDDEN,
                   "nothing could tell when the run ends; call OH_NNExecutor_SetOnRunDone first");
  if (!start_threads(executor))
    return nn_fail(OH_NN_MEMORY_ERROR, "cannot start the threads for asynchronous runs");
  for (size_t i = 0; i < executor->input_count + executor->output_count; i++)
    atomic_fetch_add(&added->tensors[i]->references, 1);
  added->on_done = queue->on_done;
  job **link = &queue->jobs;
  while (*link) link = &(*link)->next;
  *link = added;
  pthread_cond_broadcast(&queue->changed);
  return OH_NN_SUCCESS;
}

static nn_status fill_job(const OH_NNExecutor *executor, job *added, nn_tensors inputs,
                          nn_tensors outputs) {
  size_t count = executor->input_count + executor->output_count;
  added->bindings = nn_allocate(count, sizeof *added->bindings);
  added->tensors = nn_allocate(count, sizeof *added->tensors);
  added->outputs = nn_allocate(executor->output_count, sizeof *added->outputs);
  if (!added->bindings || !added->tensors || !added->outputs) return OH_NN_MEMORY_ERROR;
  NN_TRY(nn_bind(executor, inputs, outputs, added->bindings));
  for (size_t i = 0; i < inputs.count; i++) added->tensors[i] = inputs.items[i];
  for (size_t i = 0; i < outputs.count; i++)
    added->outputs[i] = added->tensors[inputs.count + i] = outputs.items[i];
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNExecutor_RunAsync(OH_NNExecutor *executor, NN_Tensor *inputTensor[],
                                        size_t inputCount, NN_Tensor *outputTensor[],
                                        size_t outputCount, int32_t timeout, void *userData) {
  NN_NEED(executor);
  NN_CHECK_OR(OH_NN_INVALID_PARAMETER, timeout >= 0, "timeout", "must not be negative");
  job *added = nn_allocate(1, sizeof *added);
  if (!added) return OH_NN_MEMORY_ERROR;
  added->deadline = now() + (int64_t)timeout * NANOSECONDS_PER_MILLISECOND;
  added->user_data = userData;
  nn_tensors inputs = {inputTensor, inputCount}, outputs = {outputTensor, outputCount};
  nn_status status = fill_job(executor, added, inputs, outputs);
  if (!status) {
    nn_queue *queue = executor->queue;
    pthread_mutex_lock(&queue->lock);
    status = enqueue(executor, added);
    pthread_mutex_unlock(&queue->lock);
  }
  if (status) free_job(added, 0);
  return status;
}

OH_NN_ReturnCode OH_NNExecutor_SetOnRunDone(OH_NNExecutor *executor, NN_OnRunDone onRunDone) {
  NN_NEED(executor);
  NN_NEED(onRunDone);
  pthread_mutex_lock(&executor->queue->lock);
  executor->queue->on_done = onRunDone;
  pthread_mutex_unlock(&executor->queue->lock);
  return OH_NN_SUCCESS;
}

/* The model runs in this process, so there is no service that could die. */
OH_NN_ReturnCode OH_NNExecutor_SetOnServiceDied(OH_NNExecutor *executor,
                                                NN_OnServiceDied onServiceDied) {
  NN_NEED(executor);
  NN_NEED(onServiceDied);
  return OH_NN_SUCCESS;
}
