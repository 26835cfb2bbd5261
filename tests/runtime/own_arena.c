/* Two contexts take turns in one arena, which is scribbled on between runs. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "cnn.h"

static float x[2 * 3 * 48 * 48], wanted[4096], found[4096];

int main(void) {
  const nnkiln_model *model = nnkiln_model_cnn();
  for (size_t i = 0; i < sizeof x / sizeof *x; i++) x[i] = (float)(i % 17) / 17;
  nnkiln_input input = {x, sizeof x};
  nnkiln_output output = {found, sizeof found};
  nnkiln_context *contexts[2];
  size_t bytes;
  for (int i = 0; i < 2; i++) assert(!model->create(3, &contexts[i]));
  assert(!model->run(contexts[0], &input, &(nnkiln_output){wanted, sizeof wanted}));
  assert(!model->get_arena_bytes(contexts[1], &bytes) && bytes % 64 == 0);
  char *arena = aligned_alloc(64, bytes + 64);

  assert(model->set_arena(contexts[0], arena + 4, bytes) == NNKILN_INVALID_PARAMETER);
  assert(!model->set_arena(contexts[0], arena, bytes - 1));
  assert(model->run(contexts[0], &input, &output) == NNKILN_MEMORY_ERROR);
  assert(strstr(model->last_error(contexts[0]), "but a run needs"));

  for (int i = 0; i < 2; i++) assert(!model->set_arena(contexts[i], arena, bytes));
  for (int turn = 0; turn < 6; turn++) {
    memset(arena, 0xff, bytes + 64);
    memset(found, 0, sizeof found);
    assert(!model->run(contexts[turn % 2], &input, &output) && !memcmp(found, wanted, sizeof found));
    assert(arena[0] != (char)0xff || arena[1] != (char)0xff);
    for (int i = 0; i < 64; i++) assert(arena[bytes + i] == (char)0xff);
  }

  model->destroy(contexts[1]);
  assert(!model->set_arena(contexts[0], NULL, 0));
  free(arena);
  assert(!model->run(contexts[0], &input, &output) && !memcmp(found, wanted, sizeof found));
  model->destroy(contexts[0]);
}
