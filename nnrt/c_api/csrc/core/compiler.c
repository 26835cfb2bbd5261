/* Runs the installed compiler as a child process. serving.py is the other side. */
#include "core.h"

#include <errno.h>
#include <limits.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

/* The library follows, or else the text of the refusal. */
typedef struct reply_header {
  uint64_t status;
  uint64_t bytes;
} reply_header;

static bool search_path(char program[PATH_MAX]) {
  const char *folders = getenv("PATH");
  while (folders && *folders) {
    int length = (int)strcspn(folders, ":");
    bool fits = snprintf(program, PATH_MAX, "%.*s/nnkiln", length, folders) < PATH_MAX;
    if (length && fits && !access(program, X_OK)) return true;
    folders += length + (folders[length] == ':');
  }
  return false;
}

/* Fills in the first words of the command, and returns how many: 0 if there is no compiler. */
static int find_compiler(const char *words[], char on_path[PATH_MAX], nn_why *why) {
  const char *chosen = getenv("NNKILN_COMPILER");
  if (chosen && *chosen) {
    words[0] = chosen;
    if (strcmp(chosen, "none") && !access(chosen, X_OK)) return 1;
    nn_explain(why, OH_NN_UNSUPPORTED, "NNKILN_COMPILER is \"%s\", not a program's path", chosen);
    return 0;
  }
  if (nn_own_python && !access(nn_own_python, X_OK)) {
    /* -P keeps the working directory off Python's path. */
    const char *module[] = {nn_own_python, "-P", "-m", "nnkiln.cli"};
    memcpy(words, module, sizeof module);
    return sizeof module / sizeof *module;
  }
  words[0] = on_path;
  if (search_path(on_path)) return 1;
  nn_explain(why, OH_NN_UNSUPPORTED, "nnkiln is not on PATH");
  return 0;
}

/* Returns an errno. `ending` is left alone if the program reaps its children itself. */
static int run_child(const char *words[], int input, int output, int *ending) {
  posix_spawn_file_actions_t actions;
  pid_t child;
  int error = posix_spawn_file_actions_init(&actions);
  if (error) return error;
  error = posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
  if (!error) error = posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  if (!error) error = posix_spawn(&child, words[0], &actions, NULL, (char *const *)words, environ);
  posix_spawn_file_actions_destroy(&actions);
  while (!error && waitpid(child, ending, 0) < 0 && errno == EINTR) continue;
  return error;
}

static nn_status read_reply(nn_bytes reply, const char *program, int ending, nn_bytes *library,
                            nn_why *why) {
  reply_header header = {0};
  if (reply.size > sizeof header) memcpy(&header, reply.data, sizeof header);
  if (!header.bytes || header.bytes != reply.size - sizeof header) {
    if (WIFSIGNALED(ending))
      return nn_explain(why, OH_NN_FAILED, "the compiler was ended by signal %d", WTERMSIG(ending));
    return nn_explain(why, OH_NN_UNSUPPORTED,
                      "%s gave no answer; set NNKILN_COMPILER to an nnkiln that has `ndk`",
                      program);
  }
  *library = (nn_bytes){reply.data + sizeof header, reply.size - sizeof header};
  if (!header.status) return OH_NN_SUCCESS;
  int shown = (int)(library->size < sizeof why->text ? library->size : sizeof why->text);
  return nn_explain(why, (nn_status)header.status, "%.*s", shown, (const char *)library->data);
}

nn_status nn_run_compiler(const nn_record *record, const char *target, nn_bytes *reply,
                          nn_bytes *library, nn_why *why) {
  const char *words[8] = {0};
  char on_path[PATH_MAX];
  *reply = (nn_bytes){0};
  int count = find_compiler(words, on_path, why);
  if (!count)
    return nn_explain(why, OH_NN_UNSUPPORTED,
                      "there is no compiler here (%s); run this program with NNKILN_TARGET=%s "
                      "where nnkiln is installed, and bring the cache that it makes",
                      why->text, target);
  words[count++] = "ndk-compile";
  words[count++] = "--";
  words[count++] = target;

  int input = nn_memory_file((nn_bytes){record->data, record->bytes});
  int output = input < 0 ? -1 : nn_memory_file((nn_bytes){0});
  int ending = 0;
  int error = output < 0 ? errno : run_child(words, input, output, &ending);
  if (!error && !nn_map(output, reply)) error = errno;
  if (input >= 0) close(input);
  if (output >= 0) close(output);
  if (error) return nn_explain(why, OH_NN_FAILED, "cannot run %s: %s", words[0], strerror(error));
  return read_reply(*reply, words[0], ending, library, why);
}
