
/* ---- Operators. An executor is an entry for a batch, less its stream and workspace: operator, line and arguments. ---- */

enum { LAUNCHES_PER_BATCH = 64, MAX_RANK = 16 };

int npu_cts_check_operator(uint64_t operator, const struct descriptor *arguments, uintptr_t size); /* Generated. */
int npu_cts_result_shape(const struct descriptor *tensor, uintptr_t shape, uintptr_t rank); /* Generated. */

static int prepare(uint64_t operator, bool checked, struct descriptor *arguments, uint64_t *size,
                   struct descriptor **executor) {
    *size = 0;
    int status = checked ? npu_cts_check_operator(operator, arguments, (uintptr_t)size) : 0;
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

static void put_launch(struct buffer *request, bool may_block, struct descriptor *executor, const uint64_t place[3]) {
    if (request->size == 0) {
        *request = new_request(BATCH);
        put_word(request, may_block);
    }
    put(request, place, 3 * sizeof *place);
    put(request, executor->content.bytes, executor->content.size);
    destroy(executor);
}

static int launch(const char *name, void *workspace, uint64_t size, struct descriptor *executor, void *stream) {
    const uint64_t place[] = {(uintptr_t)stream, (uintptr_t)workspace, size};
    pthread_mutex_lock(&batch_lock);
    /* A launch that may block goes by itself, with no lock held. So does one for this thread's default stream. */
    bool alone = a_stream_is_full || !stream;
    a_stream_is_full = false;
    if (!alone) put_launch(&batch, false, executor, place);
    bool is_due = !alone && ++batched_launches >= LAUNCHES_PER_BATCH;
    pthread_mutex_unlock(&batch_lock);
    if (!alone) return is_due ? send_batch(name) : 0;

    struct buffer request = {0};
    put_launch(&request, true, executor, place);
    return call(name, &request);
}

int aclGetViewShape(const struct descriptor *tensor, int64_t **shape, uint64_t *rank) {
    *shape = malloc(MAX_RANK * sizeof **shape); /* The caller frees it. */
    if (!*shape) abort();
    return npu_cts_result_shape(tensor, (uintptr_t)*shape, (uintptr_t)rank);
}
