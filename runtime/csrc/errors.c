/* The text of errors. Names from a model are only ever arguments of a format. */
#include "runtime.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static const char *_Atomic error_without_context = "";

static void append(nnkiln_context *context, const char *format, va_list arguments) {
  size_t used = strlen(context->error);
  vsnprintf(context->error + used, sizeof context->error - used, format, arguments);
}

nnkiln_status kiln_fail(nnkiln_context *context, nnkiln_status status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  context->error[0] = 0;
  append(context, format, arguments);
  va_end(arguments);
  return status;
}

void kiln_append(nnkiln_context *context, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  append(context, format, arguments);
  va_end(arguments);
}

static bool has_room(const nnkiln_context *context) {
  return strlen(context->error) + 1 < sizeof context->error;
}

void kiln_append_shape(nnkiln_context *context, const int64_t *shape, const char *const *names,
                       int32_t rank) {
  kiln_append(context, "[");
  for (int32_t axis = 0; axis < rank && has_room(context); axis++) {
    if (axis) kiln_append(context, ", ");
    if (names && names[axis]) kiln_append(context, "%s", names[axis]);
    else kiln_append(context, "%" PRId64, shape[axis]);
  }
  kiln_append(context, "]");
}

static double from_float16(uint16_t bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  double size = exponent == 31 ? (fraction ? __builtin_nan("") : __builtin_inf())
                : exponent     ? (1024.0 + fraction) * (1 << exponent) / (1 << 25)
                               : (double)fraction / (1 << 24);
  return bits >> 15 ? -size : size;
}

static double from_bfloat16(uint16_t bits) {
  union {
    uint32_t bits;
    float number;
  } single = {(uint32_t)bits << 16};
  return single.number;
}

void kiln_append_elements(nnkiln_context *context, const void *data, int32_t dtype, int64_t count) {
#define ELEMENT(type) ((const type *)data)[i]
  for (int64_t i = 0; i < count && has_room(context); i++) {
    if (i) kiln_append(context, ", ");
    switch (dtype) {
      case NNKILN_INT8: kiln_append(context, "%d", ELEMENT(int8_t)); break;
      case NNKILN_INT16: kiln_append(context, "%d", ELEMENT(int16_t)); break;
      case NNKILN_INT32: kiln_append(context, "%" PRId32, ELEMENT(int32_t)); break;
      case NNKILN_INT64: kiln_append(context, "%" PRId64, ELEMENT(int64_t)); break;
      case NNKILN_UINT16: kiln_append(context, "%d", ELEMENT(uint16_t)); break;
      case NNKILN_UINT32: kiln_append(context, "%" PRIu32, ELEMENT(uint32_t)); break;
      case NNKILN_UINT64: kiln_append(context, "%" PRIu64, ELEMENT(uint64_t)); break;
      case NNKILN_FLOAT16: kiln_append(context, "%g", from_float16(ELEMENT(uint16_t))); break;
      case NNKILN_BFLOAT16: kiln_append(context, "%g", from_bfloat16(ELEMENT(uint16_t))); break;
      case NNKILN_FLOAT32: kiln_append(context, "%g", ELEMENT(float)); break;
      case NNKILN_FLOAT64: kiln_append(context, "%g", ELEMENT(double)); break;
      default: kiln_append(context, "%d", ELEMENT(uint8_t));
    }
  }
#undef ELEMENT
}

nnkiln_status kiln_fail_with_message(nnkiln_context *context, nnkiln_status status,
                                     int32_t phrase) {
  context->error[0] = 0;
  for (const kiln_phrase *next = &kiln_tables.phrases[phrase];; next++) {
    kiln_append(context, "%s", next->text);
    if (next->value == KILN_NONE) return status;
    kiln_append(context, "%" PRId64, context->values[next->value]);
  }
}

nnkiln_status kiln_fail_without_context(nnkiln_status status, const char *constant_text) {
  atomic_store(&error_without_context, constant_text);
  return status;
}

/* Keeps the error of a context that could not be made. */
nnkiln_status kiln_fail_after_context(nnkiln_status status, const nnkiln_context *failed) {
  static char saved[sizeof failed->error];
  static atomic_flag busy = ATOMIC_FLAG_INIT;
  if (!atomic_flag_test_and_set(&busy)) {
    /* Threads that fail alike may be reading it. */
    if (strcmp(saved, failed->error)) strcpy(saved, failed->error);
    atomic_flag_clear(&busy);
  }
  return kiln_fail_without_context(status, saved);
}

nnkiln_status kiln_fail_for_memory(nnkiln_context *context) {
  return kiln_fail(context, NNKILN_MEMORY_ERROR, "there is no memory for a context");
}

nnkiln_status kiln_check_index(nnkiln_context *context, const char *kind, int32_t index,
                               int32_t count) {
  if (index >= 0 && index < count) return NNKILN_SUCCESS;
  return kiln_fail(context, NNKILN_INVALID_PARAMETER,
                   "there is no %s %d: the model has %d, numbered from 0", kind, index, count);
}

const char *kiln_last_error(const nnkiln_context *context) {
  if (!context) return atomic_load(&error_without_context);
  return atomic_load(&context->was_contended)
             ? "another thread is using this context; give each thread one of its own"
             : context->error;
}
