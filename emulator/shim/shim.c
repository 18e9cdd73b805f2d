/* The base of the stand-in CANN library. building.py appends the other C files, and a function for each signature.
 *
 * Calls are served by another process, because torch_npu's task-queue thread makes them while the main
 * thread holds the GIL. wire.py describes the messages.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#ifndef MAP_FIXED_NOREPLACE
#define MAP_FIXED_NOREPLACE 0x100000
#endif

enum { HCCL_INTERNAL_ERROR = 4, NOT_MODELLED = 500000, TASK_FAILED = 507011 };
enum { TEXT_BYTES = 4096, ENTRIES_PER_BATCH = 64, LONG_SPOOL_BYTES = 1 << 18 };
enum { FIRST_ACL_ERROR = 100000, FIRST_RUNTIME_ERROR = 107000, OPERATOR_ERRORS = 61 };
enum { REPLY_DONE, REPLY_WRITE, REPLY_READ, REPLY_WATCH };
static const uint64_t ABSENT = UINT64_MAX, LAUNCH = UINT64_MAX - 1, SPOOL = UINT64_MAX - 2;

/* How a worker tells that it is not on a card. */
const int npu_cts_emulated_cann = 1;

/* ---- Growing buffers: requests, and the descriptors that travel in them ---- */

struct buffer {
    char *bytes;
    size_t size, capacity;
};

static void put(struct buffer *buffer, const void *bytes, size_t size) {
    if (size == 0) return;
    if (buffer->size + size > buffer->capacity) {
        buffer->capacity = 2 * (buffer->size + size) + 128;
        buffer->bytes = realloc(buffer->bytes, buffer->capacity);
        if (!buffer->bytes) abort();
    }
    memcpy(buffer->bytes + buffer->size, bytes, size);
    buffer->size += size;
}

static void put_word(struct buffer *buffer, uint64_t word) { put(buffer, &word, sizeof word); }
static void put_real(struct buffer *buffer, double real) { put(buffer, &real, sizeof real); }

static void put_blob(struct buffer *buffer, const void *bytes, uint64_t size) {
    put_word(buffer, size);
    if (size != ABSENT) put(buffer, bytes, size);
}

static void put_string(struct buffer *buffer, const char *text) {
    put_blob(buffer, text, text ? strlen(text) : ABSENT);
}

struct descriptor {
    uint64_t tag; /* Its kind, by which the declaration of a plugin's operator is checked. */
    struct buffer content;
    uint64_t member_count;
    struct descriptor *members[]; /* A list owns its tensors. */
};

static void put_descriptor(struct buffer *buffer, const struct descriptor *descriptor) {
    if (descriptor) put_blob(buffer, descriptor->content.bytes, descriptor->content.size);
    else put_blob(buffer, NULL, ABSENT);
}

static struct descriptor *new_descriptor(uint64_t member_count) {
    struct descriptor *made = calloc(1, sizeof *made + member_count * sizeof made);
    if (!made) abort();
    made->member_count = member_count;
    return made;
}

#define TAG_OF(letter) (0x6E70752D63747300 | (letter))

static struct descriptor *tagged(char letter, struct descriptor *descriptor) {
    descriptor->tag = TAG_OF(letter);
    return descriptor;
}

static int destroy(struct descriptor *descriptor) {
    if (!descriptor) return 0;
    for (uint64_t i = 0; i < descriptor->member_count; i++) destroy(descriptor->members[i]);
    free(descriptor->content.bytes);
    free(descriptor);
    return 0;
}

void *aclCreateTensor(const int64_t *shape, uint64_t rank, int32_t dtype, const int64_t *strides, int64_t offset,
                      int32_t format, const int64_t *storage_shape, uint64_t storage_rank, void *data) {
    struct descriptor *made = tagged('t', new_descriptor(0));
    int64_t head[] = {dtype, format, (int64_t)data, offset};
    put(&made->content, head, sizeof head);
    put(&made->content, shape, rank * sizeof *shape);
    put(&made->content, strides, rank * sizeof *strides);
    return made;
}

void *aclCreateTensorList(struct descriptor *const *tensors, uint64_t count) {
    struct descriptor *made = tagged('l', new_descriptor(count));
    for (uint64_t i = 0; i < count; i++) put_descriptor(&made->content, made->members[i] = tensors[i]);
    return made;
}

static size_t scalar_bytes(int32_t dtype); /* Generated. */

void *aclCreateScalar(const void *value, int32_t dtype) {
    struct descriptor *made = tagged('c', new_descriptor(0));
    put_word(&made->content, dtype);
    put(&made->content, value, scalar_bytes(dtype));
    return made;
}

void *aclCreateIntArray(const int64_t *values, uint64_t count) {
    struct descriptor *made = tagged('i', new_descriptor(0));
    put(&made->content, values, count * sizeof *values);
    return made;
}

void *aclCreateBoolArray(const bool *values, uint64_t count) {
    struct descriptor *made = tagged('b', new_descriptor(0));
    for (uint64_t i = 0; i < count; i++) put_word(&made->content, values[i]);
    return made;
}

int aclDestroyBoolArray(struct descriptor *array) { return destroy(array); }
int aclDestroyTensor(struct descriptor *tensor) { return destroy(tensor); }
int aclDestroyTensorList(struct descriptor *list) { return destroy(list); }
int aclDestroyScalar(struct descriptor *scalar) { return destroy(scalar); }
int aclDestroyIntArray(struct descriptor *array) { return destroy(array); }

/* ---- Connections: one for each thread, and one that lasts as long as the process ---- */

static pthread_mutex_t attach_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_key_t thread_exit;
static int lifeline = -1;
static struct sockaddr_un server;
static socklen_t server_size;
static bool mapped, machine_is_checked, shares_memory;
static bool machine_watches_calls; /* The server must then answer every call and launch, as it may fail any. */
static uint64_t memory_start, memory_size;
static int memory_file = -1;
static __thread int connection = -1;
static __thread char last_text[TEXT_BYTES];
static __thread int last_error;
static __thread bool heard_of_a_failure;

/* Launches wait in the spool for the next call that needs a reply. All threads share it, which keeps their order.
 * The server maps it too, and so still has them if this process is killed. spool.py has the same layout. */
enum area { JOURNAL_AREA, LAUNCH_AREA };
static struct spool {
    _Atomic uint64_t used[2];
    _Atomic uint64_t permit, a_stream_is_full; /* The server sets these. shim_posting.c uses the permit. */
    char areas[];
} *spool;
static uint64_t area_bytes;
static pthread_mutex_t batch_lock = PTHREAD_MUTEX_INITIALIZER;
static int batched_entries;

static bool is_in_checked_memory(uint64_t address) { return machine_is_checked && address - memory_start < memory_size; }

/* Once a call of torch_npu's task queue has failed, it raises once and then drops all work in silence. */
static atomic_bool a_gap_stopped_the_queue;
static bool is_queue_thread(void), is_programs_own_call(void);

/* What only a checked machine needs is in the files that building.py lists as the checker's. */
static void observe_threads(void), observe_signals(void), observe_transfers(void), forget_parents_threads(void);
static void put_thread(struct buffer *buffer, bool is_wait), count_wait(void), close_open_watches(void);
static void observe_torch_npu(void), before_checked_call(const char *name), put_line_of_task(struct buffer *buffer);
static void queue_call_begins(void), queue_call_ended(bool was_batch, int status);
static void forget_parents_queue(void), forget_parents_journal(void), forget_parents_watches(void);
static void spool_journal(void), forget_parents_events(void);
static bool notes_places, is_dropped_at_its_place(const char *name);
static void look_for_places_file(void);
static bool receive_watches(int fd, uint64_t count);
static uint64_t lend(uint64_t address, uint64_t size);
static void give_back(uint64_t lent, uint64_t address, uint64_t size), dispatch_raw_calls(void);
static int register_memory(const char *name, struct buffer *request, uint64_t address, uint64_t size, uint32_t flags);
static int unregister_memory(const char *name, struct buffer *request, uint64_t address);

/* The size grows last, so the server never sees half an entry. The caller holds batch_lock. */
static void put_in_spool(enum area area, const void *head, size_t head_size, const struct buffer *rest) {
    const uint64_t used = spool->used[area];
    char *end = spool->areas + area * area_bytes + used;
    if (used + head_size + rest->size > area_bytes) abort();
    if (head_size) memcpy(end, head, head_size);
    memcpy(end + head_size, rest->bytes, rest->size);
    spool->used[area] = used + head_size + rest->size;
}

static bool transfer(int fd, void *bytes, size_t size, bool sending) {
    for (char *at = bytes; size > 0;) {
        ssize_t moved = sending ? send(fd, at, size, MSG_NOSIGNAL) : recv(fd, at, size, 0);
        if (moved < 0 && errno == EINTR) continue;
        if (moved <= 0) return false;
        at += moved;
        size -= moved;
    }
    return true;
}

static struct buffer new_request(uint64_t index) {
    struct buffer request = {0};
    put_word(&request, index);
    put_word(&request, 0);
    return request;
}

static bool send_request(int fd, struct buffer *request) {
    ((uint64_t *)request->bytes)[1] = request->size - 2 * sizeof(uint64_t);
    bool sent = fd >= 0 && transfer(fd, request->bytes, request->size, true);
    free(request->bytes);
    return sent;
}

static int dial(void) {
    struct ucred peer;
    socklen_t peer_size = sizeof peer;
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), result;
    if (fd < 0) return -1;
    do result = connect(fd, (struct sockaddr *)&server, server_size);
    while (result != 0 && errno == EINTR);
    /* The server may read and write our memory, and an abstract socket has no permissions. */
    if (result == 0 && getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &peer_size) == 0 && peer.uid == geteuid())
        return fd;
    close(fd);
    return -1;
}

static bool map_device_memory(int fd) {
    uint64_t range[5]; /* Address, size, whether lines are wanted, the spool's size, and whether calls are watched. */
    int files[2];      /* The machine's memory, and the spool. */
    union { struct cmsghdr align; char bytes[CMSG_SPACE(sizeof files)]; } control;
    struct iovec data = {range, sizeof range};
    struct msghdr message = {
        .msg_iov = &data, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    ssize_t received;
    do received = recvmsg(fd, &message, MSG_CMSG_CLOEXEC | MSG_WAITALL);
    while (received < 0 && errno == EINTR);
    if (received != sizeof range || !CMSG_FIRSTHDR(&message)) return false;

    memcpy(files, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof files);
    /* A forked child replaces the mapping that it inherited. */
    int flags = MAP_SHARED | MAP_NORESERVE | (mapped ? MAP_FIXED : MAP_FIXED_NOREPLACE);
    void *at = mmap((void *)range[0], range[1], PROT_READ | PROT_WRITE, flags, files[0], 0);
    const size_t spool_bytes = sizeof *spool + 2 * (area_bytes = range[3]);
    void *spool_at = mmap(NULL, spool_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, files[1], 0);
    if (memory_file >= 0) close(memory_file);
    memory_file = files[0];
    close(files[1]);
    if (at != (void *)range[0] || spool_at == MAP_FAILED) {
        fprintf(stderr, "npu-cts emulator: cannot map %llu bytes of device memory at %p (is ulimit -v set?)\n",
                (unsigned long long)range[1], (void *)range[0]);
        return false;
    }
    madvise(at, range[1], MADV_DONTDUMP);
    madvise(spool_at, spool_bytes, MADV_DONTDUMP);
    madvise(spool_at, spool_bytes, MADV_DONTFORK);
    spool = spool_at;
    memory_start = range[0], memory_size = range[1], machine_is_checked = range[2], machine_watches_calls = range[4];
    return mapped = true;
}

/* CANN reads this variable once. So do we, as a getenv on one of torch_npu's threads can crash beside a setenv. */
static _Atomic(struct buffer *) first_visible;

static void put_visible(struct buffer *buffer) {
    if (!first_visible) {
        struct buffer *now = calloc(1, sizeof *now);
        if (!now) abort();
        put_string(now, getenv("ASCEND_RT_VISIBLE_DEVICES"));
        first_visible = now;
    }
    put(buffer, first_visible->bytes, first_visible->size);
}

static bool attach_process(void) {
    const char *name = getenv("NPU_CTS_EMULATOR");
    if (!name || strlen(name) + 1 > sizeof server.sun_path) return false;
    server = (struct sockaddr_un){.sun_family = AF_UNIX};
    memcpy(server.sun_path + 1, name, strlen(name));
    server_size = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name);

    look_for_places_file();
    int fd = dial();
    struct buffer hello = new_request(ABSENT);
    put_string(&hello, getenv("ASCEND_RT_VISIBLE_DEVICES"));
    put_string(&hello, getenv("RANK"));
    if (send_request(fd, &hello) && map_device_memory(fd)) lifeline = fd;
    else if (fd >= 0) close(fd);
    return lifeline >= 0;
}

static void hang_up(void *unused) {
    if (connection >= 0) close(connection);
    connection = -1;
}

static int thread_connection(void) {
    if (connection >= 0) return connection;
    pthread_mutex_lock(&attach_lock);
    bool is_first = lifeline < 0;
    if (!is_first || attach_process()) connection = dial();
    pthread_mutex_unlock(&attach_lock);
    if (is_first && connection >= 0 && machine_is_checked) observe_torch_npu();
    if (connection >= 0 && machine_is_checked) dispatch_raw_calls();
    pthread_setspecific(thread_exit, &connection);
    return connection;
}

/* A forked child is a new host. Sharing its parent's sockets would corrupt them. */
static void forget_parent(void) {
    hang_up(NULL);
    if (lifeline >= 0) close(lifeline);
    lifeline = -1;
    spool = NULL;
    first_visible = NULL;
    pthread_mutex_init(&attach_lock, NULL);
    pthread_mutex_init(&batch_lock, NULL);
    shares_memory = a_gap_stopped_the_queue = false;
    forget_parents_events();
    forget_parents_queue();
    forget_parents_journal();
    forget_parents_watches();
    forget_parents_threads();
}

__attribute__((constructor)) static void on_load(void) {
    pthread_key_create(&thread_exit, hang_up);
    pthread_atfork(NULL, NULL, forget_parent);
    /* torch_npu's release thread polls with sleeps of a microsecond, and takes the cores from the server and the
     * other ranks. Threads that start later inherit this leave to wake up to a millisecond late. */
    prctl(PR_SET_TIMERSLACK, 1000000UL);
    /* Only the first call tells whether the machine is checked, and threads may have started by then. */
    observe_threads();
    observe_signals();
    observe_transfers();
}

/* ---- Calls ---- */

static bool receive_text(int fd, uint64_t size) {
    if (size >= TEXT_BYTES || !transfer(fd, last_text, size, false)) return false;
    if (size > 0) last_text[size] = 0;
    return true;
}

/* Until the call is done, read and write our memory as the server asks. */
static bool converse(int fd, struct buffer *request, int *status) {
    struct { uint64_t kind, value, size; } reply;
    if (!send_request(fd, request)) return false;
    while (transfer(fd, &reply, sizeof reply, false)) {
        if (reply.kind == REPLY_DONE) {
            *status = (int)reply.value;
            return receive_text(fd, reply.size);
        }
        if (reply.kind == REPLY_WATCH) {
            if (!receive_watches(fd, reply.size)) break;
            continue;
        }
        const uint64_t lent = lend(reply.value, reply.size);
        const bool is_moved = transfer(fd, (void *)lent, reply.size, reply.kind == REPLY_READ);
        give_back(lent, reply.value, reply.size);
        if (!is_moved) break;
    }
    return false;
}

static int exchange(const char *name, struct buffer *request) {
    int status;
    uint64_t index = *(uint64_t *)request->bytes;
    bool has_launches = index == LAUNCH || (index == SPOOL && spool->used[LAUNCH_AREA]);
    bool is_counted = machine_is_checked && (index != SPOOL || has_launches);
    if (is_counted) queue_call_begins();
    if (!converse(thread_connection(), request, &status)) {
        hang_up(NULL);
        snprintf(last_text, TEXT_BYTES, "npu-cts emulator: %s: the server is lost or was never started", name);
        status = NOT_MODELLED;
    }
    if (is_counted) queue_call_ended(has_launches, status);
    heard_of_a_failure = status == TASK_FAILED || status == NOT_MODELLED;
    if (status == NOT_MODELLED && is_queue_thread()) a_gap_stopped_the_queue = true;
    /* torch_npu drops some error texts, and HCCL has no call that returns one. */
    if (status == NOT_MODELLED || (status != 0 && name[0] == 'H')) fprintf(stderr, "%s\n", last_text);
    /* On a card that is broken, it is HCCL's own call of the runtime that fails. */
    bool is_from_the_runtime = name[0] == 'H' ? status > NOT_MODELLED : status / 1000 % 100 != OPERATOR_ERRORS;
    if (status >= FIRST_RUNTIME_ERROR && is_from_the_runtime) last_error = status;
    return name[0] == 'H' && status >= FIRST_ACL_ERROR ? HCCL_INTERNAL_ERROR : status;
}

/* Tell whether the batch is now due. Processes that share memory must hear of each entry at once. The caller holds batch_lock. */
static bool add_to_batch(const void *head, size_t head_size, const struct buffer *rest) {
    if (machine_is_checked) spool_journal();
    put_in_spool(LAUNCH_AREA, head, head_size, rest);
    return ++batched_entries >= ENTRIES_PER_BATCH || shares_memory;
}

/* The server rewinds the spool at this request, so nothing may be added until it has replied. */
static int send_batch(const char *name) {
    pthread_mutex_lock(&batch_lock);
    int status = 0;
    if (spool->used[JOURNAL_AREA] || spool->used[LAUNCH_AREA]) {
        struct buffer request = new_request(SPOOL);
        status = exchange(name, &request);
    }
    batched_entries = 0;
    pthread_mutex_unlock(&batch_lock);
    return status;
}

/* The server takes what is in the spool before it carries out a call, so that needs no request of its own. */
static int prepare_spool_for(const char *name) {
    if (!spool) return 0;
    pthread_mutex_lock(&batch_lock);
    if (machine_is_checked) spool_journal();
    batched_entries = 0;
    const bool is_long = spool->used[JOURNAL_AREA] + spool->used[LAUNCH_AREA] > LONG_SPOOL_BYTES;
    pthread_mutex_unlock(&batch_lock);
    return is_long || shares_memory ? send_batch(name) : 0;
}

int npu_cts_error_arrived(bool is_programs_call); /* Generated. */

static int call(const char *name, struct buffer *request) {
    /* Another thread may hold the batch while it waits for room in a stream, and that stream for this callback. */
    if (strncmp(name, "npu_cts_callback", 16) == 0 || strcmp(name, "npu_cts_error_arrived") == 0) return exchange(name, request);
    if (thread_connection() >= 0 && machine_is_checked) before_checked_call(name);
    if (notes_places && is_dropped_at_its_place(name)) return free(request->bytes), 0;
    int status = prepare_spool_for(name);
    /* A card would have done that work, so the program must not go on to read its results. */
    if (a_gap_stopped_the_queue && strncmp(name, "aclrtSynchronizeStream", 22) == 0) {
        snprintf(last_text, TEXT_BYTES, "npu-cts emulator: torch_npu has dropped all work since a call that is not emulated");
        status = NOT_MODELLED;
    }
    if (status == 0) status = exchange(name, request);
    else free(request->bytes);
    if (machine_is_checked) count_wait(), close_open_watches();
    if (heard_of_a_failure && connection >= 0) npu_cts_error_arrived(is_programs_own_call());
    return status;
}

int npu_cts_open_event(uint64_t key, uintptr_t event); /* Generated. */

/* No other call takes a structure by value. */
struct event_handle { uint64_t key, unused[7]; };
int aclrtIpcOpenEventHandle(struct event_handle handle, void **event) { return npu_cts_open_event(handle.key, (uintptr_t)event); }

const char *aclGetRecentErrMsg(void) { return last_text; }

/* The runtime remembers a thread's last error until it is fetched. torch_npu shows that in place of a call's own. */
int aclrtPeekAtLastError(int32_t level) { return last_error; }

int aclrtGetLastError(int32_t level) {
    int error = last_error;
    last_error = 0;
    return error;
}

/* These are infinities and NaN, bfloat16, and compilation at run time. */
int aclGetCannAttributeList(const int32_t **list, size_t *count) {
    static const int32_t attributes[] = {0, 1, 2};
    *list = attributes;
    *count = sizeof attributes / sizeof *attributes;
    return 0;
}

static void put_connect_timeout(struct buffer *buffer) { put_string(buffer, getenv("HCCL_CONNECT_TIMEOUT")); }
static void put_exec_timeout(struct buffer *buffer) { put_string(buffer, getenv("HCCL_EXEC_TIMEOUT")); }

/* This is how many fields of an HcclCommConfig the library knows. Only the name and the time-out matter here. */
uint32_t HcclGetCommConfigCapability(void) { return 12; }
