/* What the benchmark asks of llama.cpp, in calls that take no structure, for ctypes. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ggml-cpu.h"
#include "llama.h"

struct decoder {
    struct llama_context *context;
    struct llama_batch_ext *batch;
    struct ggml_threadpool *pool;
    llama_pos length;
};

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

void start(void) {
    llama_log_set(log_errors, NULL);
    llama_backend_init();
}

/* Q4_0 or Q8_0 throughout: by default a tied embedding would keep more bits. Returns 0 if done. */
int quantise(const char *source, const char *destination, int bits) {
    struct llama_model_quantize_params options = llama_model_quantize_default_params();
    options.ftype = bits == 4 ? LLAMA_FTYPE_MOSTLY_Q4_0 : LLAMA_FTYPE_MOSTLY_Q8_0;
    options.token_embedding_type = bits == 4 ? GGML_TYPE_Q4_0 : GGML_TYPE_Q8_0;
    options.pure = true;
    return llama_model_quantize(source, destination, &options);
}

struct llama_model *load_model(const char *path) {
    return llama_model_load_from_file(path, llama_model_default_params());
}

int vocabulary_size(const struct llama_model *model) {
    return llama_vocab_n_tokens(llama_model_get_vocab(model));
}

/* With llama-bench's settings, which include a pool of threads that outlives a step. */
struct decoder *open_decoder(struct llama_model *model, int capacity, int threads, int flash) {
    struct llama_context_params options = llama_context_default_params();
    options.n_ctx = capacity;
    options.n_threads = options.n_threads_batch = threads;
    options.flash_attn_type =
        flash ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    struct llama_context *context = llama_init_from_model(model, options);
    if (!context) return NULL;

    struct ggml_threadpool_params pool_options = ggml_threadpool_params_default(threads);
    struct decoder *decoder = calloc(1, sizeof *decoder);
    decoder->context = context;
    decoder->batch = llama_batch_ext_init(context);
    decoder->pool = ggml_threadpool_new(&pool_options);
    llama_attach_threadpool(context, decoder->pool, NULL);
    return decoder;
}

void reset_decoder(struct decoder *decoder) {
    llama_memory_clear(llama_get_memory(decoder->context), false);
    decoder->length = 0;
}

/* Writes the last token's logits. Returns 0 if done. */
int feed(struct decoder *decoder, const int64_t *tokens, int count, float *logits) {
    llama_batch_ext_clear(decoder->batch);
    for (int i = 0; i < count; i++) {
        llama_pos position = decoder->length + i;
        int index = llama_batch_ext_add_token(decoder->batch, 0, tokens[i]);
        if (index < 0) return index;
        llama_batch_ext_set_pos(decoder->batch, index, &position);
        llama_batch_ext_set_output_logits(decoder->batch, index, i == count - 1);
    }
    int status = llama_process(decoder->context, LLAMA_PROCESS_TYPE_DECODE, decoder->batch);
    if (status) return status;
    decoder->length += count;
    size_t size = vocabulary_size(llama_get_model(decoder->context)) * sizeof *logits;
    memcpy(logits, llama_get_logits_ith(decoder->context, -1), size);
    return 0;
}

void close_decoder(struct decoder *decoder) {
    llama_batch_ext_free(decoder->batch);
    llama_free(decoder->context);
    ggml_threadpool_free(decoder->pool);
    free(decoder);
}

void free_model(struct llama_model *model) { llama_model_free(model); }
