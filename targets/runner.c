/* Runs a library once, for emulation.py: runner LIBRARY THREADS REQUEST REPLY.
 *
 * The request has each input, and the reply each output, as int64s and data: the rank, the
 * extents, the count of bytes, then the bytes. A failure's text is the whole reply, and the exit
 * status is then FAILURE plus its return code.
 */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "nnkiln.h"

enum { FAILURE = 64, INVALID_FILE = 6 };

static const nnkiln_model *model;
static nnkiln_context *context;
static FILE *request, *reply;

static void fail(nnkiln_status status, const char *text) {
  rewind(reply);
  fputs(text, reply);
  exit(FAILURE + status);
}

static void check(nnkiln_status status) {
  if (status) fail(status, model->last_error(context));
}

static void *allocate(size_t bytes) {
  void *memory = malloc(bytes + 1);
  if (!memory) fail(NNKILN_MEMORY_ERROR, "there is no memory for the inputs");
  return memory;
}

static void *receive(size_t bytes) {
  void *data = allocate(bytes);
  if (fread(data, 1, bytes, request) != bytes) fail(NNKILN_FAILED, "the inputs are cut short");
  return data;
}

static int64_t receive_number(void) { return *(int64_t *)receive(sizeof(int64_t)); }

static void send(const void *data, size_t bytes) {
  if (bytes && fwrite(data, 1, bytes, reply) != bytes) exit(1);
}

static void send_number(int64_t number) { send(&number, sizeof number); }

int main(int count, char **arguments) {
  if (count != 5 || !(request = fopen(arguments[3], "rb")) || !(reply = fopen(arguments[4], "wb")))
    return 2;
  void *library = dlopen(arguments[1], RTLD_NOW);
  const nnkiln_model *(*get_model)(void) = library ? dlsym(library, "nnkiln_get_model") : NULL;
  if (!get_model) fail(INVALID_FILE, dlerror());
  model = get_model();
  check(model->create(atoi(arguments[2]), &context));

  nnkiln_input *inputs = allocate(model->input_count * sizeof *inputs);
  for (int32_t i = 0; i < model->input_count; i++) {
    int32_t rank = receive_number();
    check(model->set_input_shape(context, i, receive(rank * sizeof(int64_t)), rank));
    inputs[i].bytes = receive_number();
    inputs[i].data = receive(inputs[i].bytes);
  }
  check(model->run(context, inputs, NULL));

  for (int32_t i = 0; i < model->output_count; i++) {
    const nnkiln_tensor *tensor;
    nnkiln_output output;
    check(model->describe_output(i, &tensor));
    int64_t *shape = allocate(tensor->rank * sizeof *shape);
    check(model->get_output_shape(context, i, shape, tensor->rank));
    check(model->get_output(context, i, &output));
    send_number(tensor->rank);
    send(shape, tensor->rank * sizeof *shape);
    send_number(output.bytes);
    send(output.data, output.bytes);
  }
  model->destroy(context);
  return fclose(reply) != 0;
}
