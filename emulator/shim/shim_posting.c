
/* ---- Calls that need no reply. posted.py carries them out. ----
 *
 * A collective comes with about ten calls on events, and a round trip costs more than any of them. So such a call is
 * put in the spool if the server is certain to accept it. Every other call goes to the server, which alone refuses.
 */

enum action { MAKE_EVENT, DESTROY_EVENT, RECORD_EVENT, WAIT_FOR_EVENT };
enum { AWAITABLE_EVENT = 0x01 | 0x04, SPECIAL_EVENT = 0x20 | 0x40, KNOWN_EVENTS = 1 << 13, KNOWN_HANDLES = 61 };
enum { EVENT_STEP = 0x10, IS_AWAITABLE = 0x08, WORDS_BEFORE_LINE = 4 };
enum use { FOR_EVENTS, FOR_QUESTIONS };
static const uint64_t FIRST_OWN_EVENT = 0x7B0000000000;

/* These are the latest events that we have named ourselves, until they are destroyed. */
static _Atomic uint64_t live_events[KNOWN_EVENTS];
/* The server has accepted such a call on each of these streams or communicators from this thread, under that permit. */
static __thread struct accepted { uint64_t handle_and_use, permit; } accepted_handles[KNOWN_HANDLES];

static _Atomic uint64_t *slot_of_event(uint64_t event) { return &live_events[event / EVENT_STEP % KNOWN_EVENTS]; }
static struct accepted *slot_of_handle(uint64_t handle, enum use use) { return &accepted_handles[(handle + use) % KNOWN_HANDLES]; }
static uint64_t current_permit(void) { return spool && connection >= 0 && !shares_memory && !notes_places ? spool->permit : 0; }

static bool is_accepted(uint64_t handle, enum use use) {
    const struct accepted *known = slot_of_handle(handle, use);
    return known->permit && known->permit == current_permit() && known->handle_and_use == handle + use;
}

/* A permit that changes during the call is never given again. A null stream means another with each device. */
static int call_and_remember(const char *name, struct buffer *request, uint64_t handle, enum use use) {
    const uint64_t permit = current_permit();
    const int status = call(name, request);
    if (status == 0 && handle) *slot_of_handle(handle, use) = (struct accepted){handle + use, permit};
    return status;
}

/* An entry is laid out like a launch with no call. `line` is a blob, and `other` is a stream or an event's flags. */
static int post(const char *name, enum action action, uint64_t event, uint64_t other, const void *line, size_t line_size) {
    const uint64_t head[] = {other, event, action};
    struct buffer rest = {0};
    put(&rest, line, line_size);
    put_blob(&rest, NULL, ABSENT);
    pthread_mutex_lock(&batch_lock);
    const bool is_due = add_to_batch(head, sizeof head, &rest);
    pthread_mutex_unlock(&batch_lock);
    free(rest.bytes);
    if (machine_is_checked) close_open_watches();
    return is_due ? send_batch(name) : 0;
}

static int make_event(const char *name, struct buffer *request, uintptr_t result, uint32_t flags) {
    static _Atomic uint64_t made;
    if (!current_permit() || !result || flags & SPECIAL_EVENT) return call(name, request);
    free(request->bytes);
    const uint64_t event = FIRST_OWN_EVENT + made++ * EVENT_STEP + (flags & AWAITABLE_EVENT ? IS_AWAITABLE : 0);
    *slot_of_event(event) = *(uint64_t *)result = event;
    return post(name, MAKE_EVENT, event, flags, &ABSENT, sizeof ABSENT);
}

static int destroy_event(const char *name, struct buffer *request, uint64_t event) {
    const bool was_live = event && atomic_compare_exchange_strong(slot_of_event(event), &(uint64_t){event}, 0);
    if (!was_live || !current_permit()) return call(name, request);
    free(request->bytes);
    return post(name, DESTROY_EVENT, event, 0, &ABSENT, sizeof ABSENT);
}

/* Once a stream is full, the call must block, as a launch does. */
static int use_event(const char *name, struct buffer *request, enum action action, uint64_t event, uint64_t stream) {
    const bool fits = event && *slot_of_event(event) == event && (action == RECORD_EVENT || event & IS_AWAITABLE);
    if (!fits || !is_accepted(stream, FOR_EVENTS) || atomic_exchange(&spool->a_stream_is_full, 0))
        return call_and_remember(name, request, stream, FOR_EVENTS);
    const size_t line_at = WORDS_BEFORE_LINE * sizeof(uint64_t);
    const int status = post(name, action, event, stream, request->bytes + line_at, request->size - line_at);
    free(request->bytes);
    return status;
}

/* While there is a permit no stream is capturing, and a communicator never has an error of its own. */
static int answer_with_zero(const char *name, struct buffer *request, uint64_t handle, uintptr_t answer) {
    if (!answer || !is_accepted(handle, FOR_QUESTIONS)) return call_and_remember(name, request, handle, FOR_QUESTIONS);
    free(request->bytes);
    return *(int32_t *)answer = 0;
}

static void forget_parents_events(void) {
    for (int slot = 0; slot < KNOWN_EVENTS; slot++)
        if (live_events[slot]) live_events[slot] = 0;
    memset(accepted_handles, 0, sizeof accepted_handles);
}
