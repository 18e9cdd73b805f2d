
/* ---- Operators. An executor is an entry for a batch, less its stream: operator, line and arguments. ---- */

enum { LAUNCHES_PER_BATCH = 64, MAX_RANK = 16 };

int npu_cts_check_operator(uint64_t operator, const struct descriptor *arguments); /* Generated. */
int npu_cts_result_shape(const struct descriptor *tensor, uintptr_t shape, uintptr_t rank); /* Generated. */

static int prepare(uint64_t operator, bool checked, struct descriptor *arguments, struct descriptor **executor) {
    int status = checked ? npu_cts_check_operator(operator, arguments) : 0;
    if (status == 0) {
        *executor = new_descriptor(0);
        put_word(&(*executor)->content, operator);
        put_line(&(*executor)->content);
        put_descriptor(&(*executor)->content, arguments);
    }
    destroy(arguments);
    return status;
}

int aclDestroyAclOpExecutor(struct descriptor *executor) { return destroy(executor); }

static void put_launch(struct buffer *request, bool may_block, struct descriptor *executor, void *stream) {
    if (request->size == 0) {
        *request = new_request(BATCH);
        put_word(request, may_block);
    }
    put_word(request, (uintptr_t)stream);
    put(request, executor->content.bytes, executor->content.size);
    destroy(executor);
}

static int launch(const char *name, struct descriptor *executor, void *stream) {
    pthread_mutex_lock(&batch_lock);
    /* A launch that may block goes by itself, with no lock held. So does one for this thread's default stream. */
    bool alone = a_stream_is_full || !stream;
    a_stream_is_full = false;
    if (!alone) put_launch(&batch, false, executor, stream);
    bool is_due = !alone && ++batched_launches >= LAUNCHES_PER_BATCH;
    pthread_mutex_unlock(&batch_lock);
    if (!alone) return is_due ? send_batch(name) : 0;

    struct buffer request = {0};
    put_launch(&request, true, executor, stream);
    return call(name, &request);
}

int aclGetViewShape(const struct descriptor *tensor, int64_t **shape, uint64_t *rank) {
    *shape = malloc(MAX_RANK * sizeof **shape); /* The caller frees it. */
    if (!*shape) abort();
    return npu_cts_result_shape(tensor, (uintptr_t)*shape, (uintptr_t)rank);
}
