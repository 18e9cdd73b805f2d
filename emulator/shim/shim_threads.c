
/* ---- What each thread has been told of the others' waits. checker/threads.py has the rules. ----
 *
 * Each thread that Python starts has a slot, in which its waits for the device are counted. A clock holds a count for
 * each slot, and passes from thread to thread at a hand-over. Python's locks are semaphores, and the GIL is not.
 */

#include <semaphore.h>

FROM_PYTHON void *PyImport_ImportModule(const char *name), *PyDescr_NewMethod(void *type, void *method);
FROM_PYTHON void *PyType_GetSlot(void *type, int slot);
FROM_PYTHON int PyObject_SetAttrString(void *object, const char *name, void *value), PyObject_IsTrue(void *object);

enum { SLOTS = 32, NO_SLOT = 0, MAIN_SLOT = 1, MEETING_POINTS = 1 << 14, KEPT_ITEMS = 251 };
enum { SHARED_BY_SEVERAL = 1, PY_TP_METHODS = 64, METH_NOARGS = 4, SEMAPHORE_OFFSET = 16 };

struct clock { _Atomic uint32_t waits[SLOTS]; };
static struct clock latest, told_to_all;
static struct meeting_point { _Atomic uintptr_t object; struct clock clock; } meeting_points[MEETING_POINTS];
static atomic_bool has_counted_a_wait, follows_hand_overs;
static atomic_int python_threads = 1;
static struct range python_itself;
static pthread_key_t python_thread_exit;
static __thread struct clock own_clock;
static __thread uint32_t own_slot;
static __thread bool is_in_counted_wait;

static void learn(struct clock *clock, const struct clock *news) {
    for (int slot = 0; slot < SLOTS; slot++)
        for (uint32_t old = clock->waits[slot], count = news->waits[slot]; old < count;)
            if (atomic_compare_exchange_weak(&clock->waits[slot], &old, count)) break;
}

static bool has_news_for_others(void) {
    for (int slot = 0; has_counted_a_wait && slot < SLOTS; slot++)
        if (own_clock.waits[slot] > told_to_all.waits[slot]) return true;
    return false;
}

/* A thread that C++ has started is taken to know of every wait, as its hand-overs need make no call. */
static bool knows_of_wait(uint32_t slot, uint32_t number) {
    return own_slot == NO_SLOT || own_clock.waits[slot] >= number || told_to_all.waits[slot] >= number;
}

static struct meeting_point *meeting_point_of(const void *object) {
    return &meeting_points[((uintptr_t)object * 0x9E3779B97F4A7C15 >> 40) % MEETING_POINTS];
}

/* Objects that fall on one meeting point hand over to each other. That can hide a race, and never makes one. */
static void hand_over(const void *object) {
    if (!has_news_for_others()) return;
    struct meeting_point *point = meeting_point_of(object);
    uintptr_t holder = 0;
    if (!atomic_compare_exchange_strong(&point->object, &holder, (uintptr_t)object) && holder != (uintptr_t)object)
        point->object = SHARED_BY_SEVERAL;
    learn(&point->clock, &own_clock);
}

static bool take_over(const void *object) {
    if (!has_counted_a_wait) return false;
    const struct meeting_point *point = meeting_point_of(object);
    const uintptr_t holder = point->object;
    if (holder != (uintptr_t)object && holder != SHARED_BY_SEVERAL) return false;
    learn(&own_clock, &point->clock);
    return true;
}

/* This is for a hand-over whose receiver cannot be seen, such as a message in a pipe. */
static void tell_all_threads(void) {
    if (has_news_for_others()) learn(&told_to_all, &own_clock);
}

/* Add what thread_in decodes: the slot, the number of this wait, and the clock unless it is up to date. */
static void put_thread(struct buffer *buffer, bool is_wait) {
    is_in_counted_wait = is_wait && own_slot != NO_SLOT && python_threads > 1 && follows_hand_overs;
    uint32_t words[2 + SLOTS] = {own_slot, is_in_counted_wait ? latest.waits[own_slot] + 1 : 0};
    bool is_behind = false;
    for (int slot = 0; has_counted_a_wait && follows_hand_overs && slot < SLOTS; slot++) {
        const uint32_t own = own_clock.waits[slot], told = told_to_all.waits[slot];
        words[2 + slot] = own > told ? own : told;
        is_behind |= !knows_of_wait(slot, latest.waits[slot]);
    }
    put_blob(buffer, words, is_behind ? sizeof words : is_in_counted_wait ? 2 * sizeof *words : 0);
}

static void count_wait(void) {
    if (!is_in_counted_wait) return;
    is_in_counted_wait = false;
    has_counted_a_wait = true;
    own_clock.waits[own_slot] = ++latest.waits[own_slot];
}

/* ---- Hand-overs that take no lock: a SimpleQueue that is not empty, and Event.is_set. These hold the GIL. ---- */

/* Each calling convention of a method has at most this many arguments, and the first is the object. */
typedef void *method(void *self, void *second, void *third, void *fourth, void *fifth);
struct method_definition { const char *name; method *function; int flags; const char *doc; };
static struct { const void *item; struct line line; } queued_items[KEPT_ITEMS];

/* A pool's thread may have no frame of the user's, so each item takes along the line that queued it. */
static void *queue_put(method *real, void *queue, void *arguments, void *count, void *keywords, void *unused) {
    hand_over(queue);
    const void *item = machine_is_checked && count ? *(void **)arguments : NULL;
    if (item) queued_items[(uintptr_t)item % KEPT_ITEMS].item = item, note_own_line(&queued_items[(uintptr_t)item % KEPT_ITEMS].line);
    return real(queue, arguments, count, keywords, unused);
}

static void *queue_get(method *real, void *queue, void *second, void *third, void *fourth, void *fifth) {
    void *item = real(queue, second, third, fourth, fifth);
    take_over(queue);
    if (item && queued_items[(uintptr_t)item % KEPT_ITEMS].item == item) work_came_from = queued_items[(uintptr_t)item % KEPT_ITEMS].line;
    return item;
}

#define QUEUE_METHODS(X) \
    X(put, queue_put) X(put_nowait, queue_put) X(get, queue_get) X(get_nowait, queue_get) X(empty, queue_get) X(qsize, queue_get)
#define DEFINE_QUEUE_METHOD(name, through) \
    static method *real_queue_##name; \
    static void *our_queue_##name(void *a, void *b, void *c, void *d, void *e) { return through(real_queue_##name, a, b, c, d, e); }
QUEUE_METHODS(DEFINE_QUEUE_METHOD)

static void *attribute_in_module(const char *module_name, const char *name) {
    void *module = PyImport_ImportModule(module_name), *value = module ? PyObject_GetAttrString(module, name) : NULL;
    Py_DecRef(module);
    return value;
}

static bool hook_simple_queue(void) {
    void *type = attribute_in_module("_queue", "SimpleQueue");
    struct method_definition *definition = type ? PyType_GetSlot(type, PY_TP_METHODS) : NULL;
    for (; definition && definition->name; definition++) {
#define HOOK_QUEUE_METHOD(its_name, through) \
        if (strcmp(definition->name, #its_name) == 0) real_queue_##its_name = definition->function, definition->function = our_queue_##its_name;
        QUEUE_METHODS(HOOK_QUEUE_METHOD)
    }
    return real_queue_put && real_queue_get;
}

static void *real_is_set;

/* The flag is set before the event's lock is released. So this waits for no lock, and takes all waits if it is held. */
static void *event_is_set(void *event, void *second, void *third, void *fourth, void *fifth) {
    void *answer = PyObject_CallFunction(real_is_set, "(O)", event);
    if (!answer || !has_counted_a_wait || PyObject_IsTrue(answer) != 1) return answer;
    void *condition = PyObject_GetAttrString(event, "_cond"), *lock = condition ? PyObject_GetAttrString(condition, "_lock") : NULL;
    const char *type_name = lock ? field(field(lock, TYPE_OFFSET), TYPE_NAME_OFFSET) : "";
    sem_t *semaphore = strcmp(type_name, "_thread.lock") == 0 ? (sem_t *)field(lock, SEMAPHORE_OFFSET) : NULL;
    int is_free = 0;
    if (semaphore) sem_getvalue(semaphore, &is_free);
    if (is_free) take_over(semaphore);
    else learn(&own_clock, &latest);
    PyErr_Clear();
    Py_DecRef(lock);
    Py_DecRef(condition);
    return answer;
}

static bool hook_event(void) {
    static struct method_definition ours = {"is_set", event_is_set, METH_NOARGS, "is_set($self, /)\n--\n\n"};
    void *type = attribute_in_module("threading", "Event"), *descriptor = type ? PyDescr_NewMethod(type, &ours) : NULL;
    real_is_set = descriptor ? PyObject_GetAttrString(type, "is_set") : NULL;
    return real_is_set && PyObject_SetAttrString(type, "is_set", descriptor) == 0;
}

/* From 3.13 on, Python's locks and joins are not all semaphores. A process then has one clock. */
static void hook_python(void) {
    static bool has_tried;
    if (!layout || !layout->locks_are_semaphores || !PyGILState_Check() || has_tried) return;
    has_tried = true;
    follows_hand_overs = hook_simple_queue() && hook_event();
    PyErr_Clear();
}

/* ---- Hand-overs through the C library ---- */

static int (*real_sem_clockwait)(sem_t *semaphore, clockid_t clock, const struct timespec *until);

/* Only the first thread to join another takes its lock, so what that one learns must count for all. */
static int after_taking(sem_t *semaphore, int status) {
    if (status == 0 && take_over(semaphore) && layout && is_python_thread() &&
        is_named(innermost_frame(PyGILState_GetThisThreadState()), "_wait_for_tstate_lock"))
        learn(&told_to_all, &meeting_point_of(semaphore)->clock);
    return status;
}

static int our_sem_post(sem_t *semaphore) { return hand_over(semaphore), sem_post(semaphore); }
static int our_sem_wait(sem_t *semaphore) { return after_taking(semaphore, sem_wait(semaphore)); }
static int our_sem_trywait(sem_t *semaphore) { return after_taking(semaphore, sem_trywait(semaphore)); }
static int our_sem_timedwait(sem_t *semaphore, const struct timespec *until) { return after_taking(semaphore, sem_timedwait(semaphore, until)); }

static int our_sem_clockwait(sem_t *semaphore, clockid_t clock, const struct timespec *until) {
    return after_taking(semaphore, real_sem_clockwait(semaphore, clock, until));
}

/* The next lock at this address starts afresh. An object that comes to the meeting point meanwhile makes it shared. */
static int our_sem_destroy(sem_t *semaphore) {
    struct meeting_point *point = meeting_point_of(semaphore);
    uintptr_t holder = (uintptr_t)semaphore;
    if (has_counted_a_wait && point->object == holder) {
        struct clock before = {0};
        for (int slot = 0; slot < SLOTS; slot++) before.waits[slot] = atomic_exchange(&point->clock.waits[slot], 0);
        if (!atomic_compare_exchange_strong(&point->object, &holder, 0)) learn(&point->clock, &before);
    }
    return sem_destroy(semaphore);
}

/* Python itself signals a condition only to pass on the GIL. Any other caller may be completing a future of C++. */
static void condition_signalled(const void *caller) {
    if (is_within(python_itself, caller)) close_open_watches();
    else tell_all_threads();
}

static int our_cond_signal(pthread_cond_t *condition) {
    return condition_signalled(__builtin_return_address(0)), pthread_cond_signal(condition);
}

static int our_cond_broadcast(pthread_cond_t *condition) {
    return condition_signalled(__builtin_return_address(0)), pthread_cond_broadcast(condition);
}

struct thread_start { void *(*routine)(void *), *argument; uint32_t slot; struct clock clock; struct line line; };

static void python_thread_ended(void *unused) { python_threads--; }

static void *start_thread(void *data) {
    struct thread_start *start = data;
    void *(*routine)(void *) = start->routine, *argument = start->argument;
    own_slot = start->slot, work_came_from = start->line;
    learn(&own_clock, &start->clock);
    if (own_slot != NO_SLOT) pthread_setspecific(python_thread_exit, &own_slot);
    free(start);
    dispatch_raw_calls();
    return routine(argument);
}

/* When the slots run out, threads share them, and so know of each other's waits. */
static int our_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*routine)(void *), void *argument) {
    static atomic_uint started;
    const bool may_be_checked = machine_is_checked || lifeline < 0;
    const bool is_pythons = may_be_checked && is_within(python_itself, __builtin_return_address(0)) && is_python_thread();
    struct thread_start *start = may_be_checked ? calloc(1, sizeof *start) : NULL;
    if (!start) return pthread_create(thread, attributes, routine, argument);
    start->routine = routine, start->argument = argument;
    learn(&start->clock, is_pythons && own_slot == NO_SLOT ? &latest : &own_clock);
    if (is_pythons) {
        hook_python();
        start->slot = MAIN_SLOT + 1 + started++ % (SLOTS - MAIN_SLOT - 1);
        note_own_line(&start->line);
    }
    python_threads += is_pythons;
    const int status = pthread_create(thread, attributes, start_thread, start);
    if (status == 0) return 0;
    python_threads -= is_pythons;
    free(start);
    return status;
}

static void observe_threads(void) {
    if (!Py_IsInitialized) return;
    find_layout();
    python_itself = object_around(Py_IsInitialized);
    real_sem_clockwait = dlsym(RTLD_DEFAULT, "sem_clockwait");
    pthread_key_create(&python_thread_exit, python_thread_ended);
    const struct hook hooks[] = {
        {sem_post, our_sem_post}, {sem_wait, our_sem_wait}, {sem_trywait, our_sem_trywait},
        {sem_timedwait, our_sem_timedwait}, {real_sem_clockwait, our_sem_clockwait}, {sem_destroy, our_sem_destroy},
        {pthread_cond_signal, our_cond_signal}, {pthread_cond_broadcast, our_cond_broadcast}};
    /* No thread gets a slot unless all of its hand-overs will be seen. */
    if (install_hooks(hooks, sizeof hooks / sizeof *hooks)) install_hooks(&(struct hook){pthread_create, our_pthread_create}, 1);
    if (syscall(SYS_gettid) == getpid()) own_slot = MAIN_SLOT;
}

/* The child is a new host, whose server knows none of the waits so far. */
static void forget_parents_threads(void) {
    learn(&told_to_all, &latest);
    python_threads = 1;
    own_slot = MAIN_SLOT;
}
