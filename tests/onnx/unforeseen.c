/* The C interface of a model whose second output has the elements of x that are above 0. */
#include <assert.h>
#include <string.h>

#include "model.h"

int main(void) {
  const nnkiln_model *model = nnkiln_model_model();
  nnkiln_context *context;
  float x[] = {1, -2, 3, 4}, doubled[4], found[3] = {0};
  int64_t length = 4, extent;
  nnkiln_input input = {x, sizeof x};
  nnkiln_output outputs[] = {{doubled, sizeof doubled}, {found, 2 * sizeof *found}}, held;
  assert(!model->create(1, &context) && !model->set_input_shape(context, 0, &length, 1));
  assert(!model->get_output_shape(context, 0, &extent, 1) && extent == 4);
  assert(!model->get_output_shape(context, 1, &extent, 1) && extent == -1);

  assert(model->run(context, &input, outputs) == NNKILN_INVALID_PARAMETER);
  assert(strstr(model->last_error(context), "given 8 bytes, but its shape needs 12"));
  assert(!model->get_output_shape(context, 1, &extent, 1) && extent == 3 && !found[2]);

  assert(!model->set_overflow(context, 1) && !model->run(context, &input, outputs) && !found[2]);
  assert(!model->get_output(context, 1, &held) && held.data != found && held.bytes == 12);
  assert(((float *)held.data)[2] == 4 && !model->set_overflow(context, 0));
  assert(model->run(context, &input, outputs) == NNKILN_INVALID_PARAMETER);

  outputs[1].bytes = sizeof found;
  assert(!model->run(context, &input, outputs) && found[2] == 4 && doubled[1] == -4);
  x[0] = 0;
  assert(!model->run(context, &input, outputs));
  assert(!model->get_output(context, 1, &held) && held.data == found && held.bytes == 8);

  outputs[1].data = doubled;
  assert(model->run(context, &input, outputs) == NNKILN_INVALID_PARAMETER);
  assert(strstr(model->last_error(context), "overlaps"));
  assert(!model->get_output_shape(context, 1, &extent, 1) && extent == -1);

  outputs[1].data = NULL;
  assert(!model->run(context, &input, outputs) && !model->get_output(context, 1, &held));
  assert(held.bytes == 8 && ((float *)held.data)[0] == 3);
  assert(!model->get_output_shape(context, 1, &extent, 1) && extent == 2);

  length = 2;
  assert(!model->set_input_shape(context, 0, &length, 1));
  assert(!model->get_output_shape(context, 1, &extent, 1) && extent == -1);
  input = (nnkiln_input){held.data, held.bytes};
  assert(model->run(context, &input, NULL) == NNKILN_INVALID_PARAMETER);
  assert(strstr(model->last_error(context), "copy it first"));
  model->destroy(context);
  return 0;
}
