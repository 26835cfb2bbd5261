/* Reasons for failures, which are kept until it is known that they matter. */
#include "core.h"

#include <stdarg.h>

nn_status nn_explain(nn_why *why, nn_status status, const char *format, ...) {
  nn_why written; /* apart, since an argument may be the old text */
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(written.text, sizeof written.text, format, arguments);
  va_end(arguments);
  *why = written;
  return status;
}

nn_status nn_blame(nn_why *why, nn_status status, const char *subject) {
  return status ? nn_explain(why, status, "cannot use %s: %s", subject, why->text) : status;
}
