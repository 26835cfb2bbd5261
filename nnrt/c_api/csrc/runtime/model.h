/* What the files of libneural_network_runtime.so share. */
#ifndef NN_MODEL_H
#define NN_MODEL_H

#include "../shared.h"

/* The operator table, which tables.py generates from the builders' declarations. */

/* Inclusive, in the ordinals of intervals.py. */
typedef struct nn_interval {
  int64_t low;
  int64_t high;
} nn_interval;

typedef struct nn_condition {
  const char *text; /* follows "must be"; null if any value will do */
  const nn_interval *intervals;
  size_t count;
} nn_condition;

enum { NN_ANY_LENGTH = -1, NN_MAX_PARAMETERS = 16 };

typedef struct nn_parameter {
  const char *name;
  OH_NN_DataType dtype;
  int32_t length; /* in elements */
  uint32_t rank;
  bool is_required;
  bool counts_outputs;
  const char *excludes; /* the name of one that must not be given with it, or null */
  nn_condition allowed;
  nn_condition supported;
} nn_parameter;

/* A tensor of this kind stands for this parameter, unless a later spelling has its dtype. */
typedef struct nn_spelling {
  OH_NN_TensorType kind;
  size_t parameter;
} nn_spelling;

/* Inclusive. */
typedef struct nn_arity {
  uint32_t least;
  uint32_t most;
} nn_arity;

typedef struct nn_operator {
  const char *name; /* null where no operator has the number */
  nn_arity inputs;
  nn_arity outputs;
  const nn_parameter *parameters;
  size_t parameter_count;
  const nn_spelling *spellings;
  size_t spelling_count;
} nn_operator;

/* By OH_NN_OperationType, and by OH_NN_TensorType. */
extern const nn_operator nn_operators[];
extern const uint32_t nn_operator_count;
extern const char *const nn_kinds[];
extern const uint32_t nn_kind_count;

/* The model. */

struct NN_QuantParam {
  double *scales;
  int32_t *zero_points;
  uint32_t *bits;
  size_t scale_count;
  size_t zero_point_count;
  size_t bits_count;
};

typedef struct nn_operand {
  nn_type type;
  OH_NN_TensorType kind;
  char *name;    /* may be null */
  uint8_t *data; /* null unless it is a constant or a parameter */
  uint32_t quant_count;
  double *scales;
  int32_t *zero_points;
  bool is_in_use;
  bool is_written;
} nn_operand;

typedef struct nn_operation {
  OH_NN_OperationType op;
  OH_NN_UInt32Array parameters;
  OH_NN_UInt32Array inputs;
  OH_NN_UInt32Array outputs;
} nn_operation;

/* Once it is finished, only the record and `available` are kept. */
struct OH_NNModel {
  nn_model_head head;
  nn_operand *tensors;
  uint32_t tensor_count;
  nn_operation *operations;
  uint32_t operation_count;
  OH_NN_UInt32Array inputs;
  OH_NN_UInt32Array outputs;
  bool *available;
  uint32_t available_count;
};

/* model.c */
nn_status nn_check_open(const OH_NNModel *model);
/* Returns the array with room for one more than `count`, or null, which leaves it as it was. */
void *nn_grow(void *items, uint32_t count, size_t size);

/* operands.c and quant_param.c */
nn_status nn_add_operand(OH_NNModel *model, const nn_type *type, const char *name,
                         OH_NN_TensorType kind, const OH_NN_QuantParam *quant);
nn_status nn_set_quantisation(nn_operand *tensor, uint32_t index, const OH_NN_QuantParam *quant);
void nn_clear_operand(nn_operand *tensor);

/* parameters.c. `where` names the operation. */
nn_status nn_check_parameters(const OH_NNModel *model, const nn_operator *op, const char *where,
                              OH_NN_UInt32Array indices, uint32_t output_count);

/* record.c */
nn_status nn_write_record(const OH_NNModel *model, nn_record *record);

#endif
