
#include <sys/syscall.h>

/* ---- Operators. An executor is an entry for a batch, less its stream and workspace: the line and the call. ---- */

enum { MAX_RANK = 16, KEPT_CHECKS = 4096 };

int npu_cts_check_operator(const struct descriptor *call, uintptr_t size); /* Generated, as are the next three. */
int npu_cts_result_shape(const struct descriptor *tensor, uintptr_t shape, uintptr_t rank);
int npu_cts_refuse_legacy_operator(void);
int npu_cts_launch_legacy_operator(const char *name, uint64_t source, uint64_t target, uint64_t size, uintptr_t stream);

void *aclCreateFloatArray(const float *values, uint64_t count) {
    struct descriptor *made = tagged('f', new_descriptor(0));
    put(&made->content, values, count * sizeof *values);
    return made;
}

void *aclCreateScalarList(struct descriptor *const *scalars, uint64_t count) {
    return tagged('C', aclCreateTensorList(scalars, count));
}

int aclDestroyFloatArray(struct descriptor *array) { return destroy(array); }
int aclDestroyScalarList(struct descriptor *list) { return destroy(list); }
int aclDestroyAclOpExecutor(struct descriptor *executor) { return destroy(executor); }

/* The generated functions only pass their arguments on, and optimising them would double the time of the build. */
#ifdef __clang__
#define UNOPTIMISED __attribute__((optnone))
#else
#define UNOPTIMISED __attribute__((optimize("O0")))
#endif

union argument {
    uint64_t word;
    double real;
    const void *pointer;
};

/* With TASK_QUEUE_ENABLE=2 operators are prepared on torch_npu's own thread. After an error there it drops later work
 * in silence. So what we lack is then launched all the same, and fails its stream, where every wait reports it. */
static bool must_fail_later(int status) {
    char thread[16] = "";
    if (status != NOT_MODELLED || prctl(PR_GET_NAME, thread) != 0 || strcmp(thread, "acl_thread") != 0) return false;
    /* torch_npu never sees this error. After one that it had seen, its thread would not be preparing an operator. */
    a_gap_stopped_the_queue = false;
    return true;
}

static struct descriptor *new_call(const char *name) {
    struct descriptor *call = new_descriptor(0);
    put_string(&call->content, name);
    return call;
}

static struct descriptor *new_executor(const struct descriptor *call) {
    struct descriptor *executor = new_descriptor(0);
    put_line(&executor->content);
    put_descriptor(&executor->content, call);
    return executor;
}

/* When the server is asked to judge a call. registry.py has the same numbers. */
enum asking { FOR_NEW_TYPES, FOR_NEW_SHAPES, ALWAYS };
enum { TENSOR_HEAD_WORDS = 4, KNOWN_SIZES = 32 };

/* A hash of all that the server's verdict on a call can depend on. */
struct likeness {
    uint64_t hash;
    bool with_shapes;
    int size_count;
    int64_t sizes[KNOWN_SIZES];
};

static void mix_in(struct likeness *likeness, uint64_t word) {
    likeness->hash = (likeness->hash ^ likeness->hash >> 32 ^ word) * 0x9E3779B97F4A7C15;
}

/* A size above 1 counts only as the first one that it equals. So a sequence that grows at each step asks only once. */
static void mix_in_size(struct likeness *likeness, int64_t size) {
    int at = 0;
    while (at < likeness->size_count && likeness->sizes[at] != size) at++;
    if (at == likeness->size_count && at < KNOWN_SIZES) likeness->sizes[likeness->size_count++] = size;
    mix_in(likeness, size > 1 && at < KNOWN_SIZES ? ~at : size);
}

/* A tensor's description is its type, format, storage and offset, and then its sizes and its strides. */
static void mix_in_tensor(struct likeness *likeness, const struct descriptor *tensor) {
    if (!tensor) return mix_in(likeness, 0);
    const int64_t *head = (const int64_t *)tensor->content.bytes;
    const uint64_t rank = likeness->with_shapes ? (tensor->content.size / sizeof *head - TENSOR_HEAD_WORDS) / 2 : 0;
    mix_in(likeness, 1 + head[0] + (head[1] << 8) + (rank << 16));
    for (uint64_t axis = 0; axis < rank; axis++) mix_in_size(likeness, head[TENSOR_HEAD_WORDS + axis]);
}

static void mix_in_list(struct likeness *likeness, const struct descriptor *list) {
    for (uint64_t at = 0; list && at < list->member_count && (at == 0 || likeness->with_shapes); at++)
        mix_in_tensor(likeness, list->members[at]);
}

/* `kinds` has a letter for each argument: word, real or string, or the one in its descriptor's tag.
 * Asking the server costs more than a small kernel. So unless it must always judge the arguments, it is asked only
 * about a call that is unlike those which it has accepted. */
static int prepare(const char *name, enum asking asking, const char *kinds, const union argument *given,
                   uint64_t *size, struct descriptor **executor) {
    static _Atomic uint64_t accepted[KEPT_CHECKS];
    struct descriptor *call = new_call(name);
    struct likeness likeness = {.with_shapes = asking == FOR_NEW_SHAPES};
    mix_in(&likeness, (uintptr_t)name);
    for (; *kinds; kinds++, given++) {
        const struct descriptor *described = given->pointer;
        if (*kinds == 'w') put_word(&call->content, given->word);
        else if (*kinds == 'r') put_real(&call->content, given->real);
        else if (*kinds == 's') put_string(&call->content, given->pointer);
        else put_descriptor(&call->content, described);
        if (*kinds == 't') mix_in_tensor(&likeness, described);
        else if (*kinds == 'l') mix_in_list(&likeness, described);
        else if (*kinds == 'w' && likeness.with_shapes) mix_in(&likeness, given->word);
    }
    _Atomic uint64_t *slot = &accepted[(likeness.hash >> 32) % KEPT_CHECKS];
    int status = *size = 0;
    if (asking == ALWAYS || machine_watches_calls || *slot != likeness.hash) {
        status = npu_cts_check_operator(call, (uintptr_t)size);
        if (status == 0 && *size == 0) *slot = likeness.hash; /* A slot cannot tell a workspace's size. */
    }
    if (must_fail_later(status)) status = 0;
    if (status == 0 && strncmp(name, "Atb", 3) == 0) return *executor = call, 0; /* atb_launch adds its line. */
    if (status == 0) *executor = new_executor(call);
    destroy(call);
    return status;
}

/* The parameters of a missing operator are unknown, so it cannot be given an executor. Its launch comes with none. */
static __thread const char *missing_operator = "an operator with no executor";

static int prepare_missing(const char *name) {
    struct descriptor *call = new_call(missing_operator = name);
    int status = npu_cts_check_operator(call, 0);
    destroy(call);
    return must_fail_later(status) ? 0 : status;
}

/* The kernel reads the new mask before it refuses the operation, and so tells us without a signal. */
static bool is_readable(const void *pointer) {
    const uintptr_t word = (uintptr_t)pointer & ~(uintptr_t)7;
    return word && syscall(SYS_rt_sigprocmask, -1, word, NULL, sizeof word) != 0 && errno != EFAULT;
}

static char letter_of(const void *pointer) {
    if ((uintptr_t)pointer % sizeof(uint64_t) || !is_readable(pointer)) return 0;
    const uint64_t tag = ((const struct descriptor *)pointer)->tag;
    return tag >> 8 == TAG_OF(0) >> 8 ? (char)tag : 0;
}

/* A C call carries no types. With a parameter too few or of a wrong kind, we would write over the program's memory. */
__attribute__((unused)) static int prepare_for_plugin(const char *name, enum asking asking, const char *kinds,
                                                      const union argument *given, uint64_t *size,
                                                      struct descriptor **executor) {
    bool fits = is_readable(size) && !letter_of(size) && is_readable(executor) && !letter_of(executor);
    for (int at = 0; kinds[at]; at++) {
        const void *pointer = given[at].pointer;
        if (kinds[at] == 'r' || !pointer) continue;
        if (kinds[at] == 'w') fits &= !letter_of(pointer) && pointer != size && pointer != executor;
        else if (kinds[at] == 's') fits &= is_readable(pointer) && !letter_of(pointer);
        else fits &= letter_of(pointer) == kinds[at];
    }
    return fits ? prepare(name, asking, kinds, given, size, executor) : prepare_missing(name);
}

/* Every operator's second function is an alias of this. */
static int launch(void *workspace, uint64_t size, struct descriptor *executor, void *stream) {
    const char *name = "the launch of an operator";
    const uint64_t place[] = {(uintptr_t)stream, (uintptr_t)workspace, size};
    if (!executor) {
        struct descriptor *missing = new_call(missing_operator);
        executor = new_executor(missing);
        destroy(missing);
    }
    pthread_mutex_lock(&batch_lock);
    /* A launch that may block goes by itself, with no lock held. So does one for this thread's default stream. */
    const bool alone = !stream || !spool || machine_watches_calls || atomic_exchange(&spool->a_stream_is_full, 0);
    const bool is_due = !alone && add_to_batch(place, sizeof place, &executor->content);
    pthread_mutex_unlock(&batch_lock);

    struct buffer request = {0};
    if (alone) {
        request = new_request(LAUNCH);
        put(&request, place, sizeof place);
        put(&request, executor->content.bytes, executor->content.size);
    }
    destroy(executor);
    return alone ? call(name, &request) : is_due ? send_batch(name) : 0;
}

int aclGetViewShape(const struct descriptor *tensor, int64_t **shape, uint64_t *rank) {
    *shape = malloc(MAX_RANK * sizeof **shape); /* The caller frees it. */
    if (!*shape) abort();
    return npu_cts_result_shape(tensor, (uintptr_t)*shape, (uintptr_t)rank);
}

/* ---- The NZ format, whose tiles have 16 rows of 32 bytes. Its storage has their size, and the plain order. ---- */

enum { FORMAT_ND = 2, FORMAT_NZ = 29, NZ_ROWS = 16, NZ_ROW_BYTES = 32 };

enum { ACLNN_ERR_RUNTIME_ERROR = 361001 };

int aclnnNpuFormatCastCalculateSizeAndFormat(const struct descriptor *tensor, int format, int dtype, int64_t **shape,
                                             uint64_t *rank, int *actual_format) {
    const int64_t *head = (const int64_t *)tensor->content.bytes, *sizes = head + TENSOR_HEAD_WORDS;
    size_t count = (tensor->content.size / sizeof *head - TENSOR_HEAD_WORDS) / 2, bytes = scalar_bytes(dtype);
    if (format != FORMAT_ND && (format != FORMAT_NZ || count < 2 || bytes == 0))
        return prepare_missing("aclnnNpuFormatCastCalculateSizeAndFormat");
    /* CANN has no cast from a format to itself. torch_npu's copy into NZ asks for one, and is right only if refused. */
    if (head[1] == format) return ACLNN_ERR_RUNTIME_ERROR;
    int64_t *stored = *shape = malloc((count + 2) * sizeof *stored); /* The caller frees it. */
    if (!stored) abort();
    memcpy(stored, sizes, count * sizeof *stored);
    *rank = count;
    *actual_format = format;
    if (format == FORMAT_NZ) {
        int64_t columns = NZ_ROW_BYTES / bytes;
        stored[count - 2] = (sizes[count - 1] + columns - 1) / columns;
        stored[count - 1] = (sizes[count - 2] + NZ_ROWS - 1) / NZ_ROWS;
        stored[count] = NZ_ROWS;
        stored[count + 1] = columns;
        *rank += 2;
    }
    return 0;
}

/* ---- The legacy interface, of which only the cast to and from the NZ format is emulated ---- */

enum { OPTION_JIT_COMPILE = 10 };

/* Of the operator that this thread is describing. */
static __thread int legacy_tensors, legacy_tensors_in_nz;

static uint64_t *new_pair(uint64_t first, uint64_t second) {
    uint64_t *pair = malloc(2 * sizeof *pair);
    if (!pair) abort();
    pair[0] = first, pair[1] = second;
    return pair;
}

void *aclCreateTensorDesc(int32_t dtype, int rank, const int64_t *shape, int32_t format) {
    uint64_t bytes = scalar_bytes(dtype);
    for (int axis = 0; axis < rank; axis++) bytes *= shape[axis];
    legacy_tensors++;
    return new_pair(bytes, 0);
}

int aclSetTensorFormat(void *description, int32_t format) {
    if (format == FORMAT_NZ) legacy_tensors_in_nz++;
    return 0;
}

void *aclCreateDataBuffer(void *data, size_t size) { return new_pair((uintptr_t)data, size); }
void aclDestroyTensorDesc(void *description) { free(description); }
int aclDestroyDataBuffer(void *buffer) { return free(buffer), 0; }

/* torch_npu sets this option for each legacy operator, just before it hands that to its own thread. So this is the
 * last chance to refuse one at the user's line, although its name is not known yet. */
int aclSetCompileopt(int32_t option, const char *value) {
    if (option != OPTION_JIT_COMPILE) return 0;
    bool is_accepted = legacy_tensors == 0 || (legacy_tensors == 2 && legacy_tensors_in_nz == 1);
    legacy_tensors = legacy_tensors_in_nz = 0;
    return is_accepted ? 0 : npu_cts_refuse_legacy_operator();
}

int aclopCompileAndExecute(const char *name, int input_count, uint64_t **inputs, uint64_t **sources, int output_count,
                           uint64_t **outputs, uint64_t **targets, void *attributes, int32_t engine, int32_t compiler,
                           const char *path, uintptr_t stream) {
    if (input_count != 1 || output_count != 1) return npu_cts_launch_legacy_operator(name, 0, 0, 0, stream);
    uint64_t size = inputs[0][0] < outputs[0][0] ? inputs[0][0] : outputs[0][0];
    return npu_cts_launch_legacy_operator(name, sources[0][0], targets[0][0], size, stream);
}

extern __typeof__(aclopCompileAndExecute) aclopCompileAndExecuteV2 __attribute__((alias("aclopCompileAndExecute")));

/* ---- The profiler ---- */

void *aclprofCreateConfig(void) {
    static char configuration;
    return &configuration;
}

extern __typeof__(aclprofCreateConfig) aclprofCreateStepInfo __attribute__((alias("aclprofCreateConfig")));

int aclprofStart(void) {
    fputs("npu-cts emulator: the profile will hold no timings of the device, as no card runs\n", stderr);
    return 0;
}

/* torch's own profiler starts through this, and torch_npu's through the other. */
extern __typeof__(aclprofStart) msptiSubscribe __attribute__((alias("aclprofStart")));

/* ---- Stand-ins for torch.library operators and for Triton's compiler, which Python must put in ---- */

__attribute__((weak)) int PyRun_SimpleStringFlags(const char *code, void *flags);

static void run_python(const char *code) {
    if (!is_python_thread()) return;
    int state = PyGILState_Ensure();
    PyRun_SimpleStringFlags(code, NULL);
    PyGILState_Release(state);
}

__attribute__((weak)) int Py_AddPendingCall(int (*function)(void *), void *argument);

static int watch_imports(void *unused) {
    run_python("__import__('importlib.util').util.find_spec('npu_cts') and "
               "__import__('importlib').import_module('npu_cts.emulator.triton.imports').watch()");
    return 0;
}

/* The loader holds its lock here, so Python is only asked to make the call once it goes on. */
__attribute__((constructor)) static void watch_imports_soon(void) {
    if (Py_AddPendingCall && is_python_thread()) Py_AddPendingCall(watch_imports, NULL);
}

void npu_cts_interpret_triton_kernels(void) {
    run_python("__import__('importlib').import_module('npu_cts.emulator.triton.compiler').install()");
}
