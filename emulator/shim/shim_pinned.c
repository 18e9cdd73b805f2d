
/* ---- The host's own accesses to pinned memory ----
 *
 * The server names the spans whose copies the host has not waited for, and we protect their pages. An access to such a
 * span faults and is reported. The span then stays open while that call of Python lasts, and is closed for the next.
 */

int npu_cts_host_touched(uint64_t address, uint64_t size, bool writes); /* Generated. */
static void look_for_liburing(void); /* In shim_rings.c. */
static void on_raw_call(int number, siginfo_t *info, void *context); /* In shim_raw_calls.c. */

enum { HELPER_DELAY_MICROSECONDS = 20000, KEPT_SETTLED_WATCHES = 256, MOST_OPENINGS = 16 };
static const uintptr_t NOBODY = 0, ANYBODY = 1;

/* wire.py has the same layout. A watch that ends with one thread's wait is settled: it still holds for the others. */
struct watch_change { uint64_t address, size, bars_reads, begins, slot, wait; };

struct watch {
    uint64_t address, size;
    bool bars_reads;
    uint32_t slot, wait; /* These name the wait that has settled it, if one has. */
    uint32_t openings;
    uintptr_t open_for;
};

static pthread_mutex_t watch_lock = PTHREAD_MUTEX_INITIALIZER;
static struct buffer watch_table;
static struct buffer loans; /* These ranges of registered memory stay open for a call that is under way. */
static _Atomic uintptr_t watches_are_open_for;
static atomic_bool spares_shared_pages;
static const char *_Atomic unfollowed_transfers; /* Why shared pages are spared, until that has been said. */
static struct sigaction earlier_handlers[NSIG];
static volatile char dispatches_raw_calls; /* The kernel reads this at each system call of a thread that has asked. */
static __thread bool has_asked_for_dispatch;
static pid_t handlers_are_in;

#define FOR_EACH_WATCH(watch) \
    for (struct watch *watch = (struct watch *)watch_table.bytes; (char *)watch < watch_table.bytes + watch_table.size; watch++)

#define FOR_EACH_LOAN(loan) \
    for (struct range *loan = (struct range *)loans.bytes; (char *)loan < loans.bytes + loans.size; loan++)

static bool meets(const struct watch *watch, uint64_t start, uint64_t end) { return start < watch->address + watch->size && watch->address < end; }
static bool is_known_to_be_over(const struct watch *watch) { return watch->wait && knows_of_wait(watch->slot, watch->wait); }

static void protect(uint64_t start, uint64_t end, int protection) {
    static atomic_flag has_said = ATOMIC_FLAG_INIT;
    if (start < end && mprotect((void *)page_of(start), end - page_of(start), protection) != 0 && !atomic_flag_test_and_set(&has_said))
        dprintf(STDERR_FILENO, "npu-cts emulator: cannot watch all pinned memory (%m): raise vm.max_map_count\n");
}

static void protect_unless_lent(uint64_t start, uint64_t end, int protection) {
    FOR_EACH_LOAN(loan) {
        if (start >= end || loan->end <= start || end <= loan->start) continue;
        protect_unless_lent(start, loan->start, protection);
        return protect_unless_lent(loan->end, end, protection);
    }
    protect(start, end, protection);
}

/* Give the pages of this range what the watches on them ask for. The caller holds watch_lock. */
static void renew_protection(uint64_t start, uint64_t end) {
    start = page_of(start), end = page_of(end - 1) + getpagesize();
    protect(start, end, PROT_READ | PROT_WRITE);
    for (int bars_reads = 0; bars_reads <= 1; bars_reads++) FOR_EACH_WATCH(watch) {
        if (watch->bars_reads != bars_reads || watch->open_for != NOBODY || !meets(watch, start, end)) continue;
        uint64_t from = watch->address, to = watch->address + watch->size;
        if (!is_in_checked_memory(from) && to > end_of_registration(from, 1)) to = end_of_registration(from, 1);
        if (spares_shared_pages) from = page_of(from + getpagesize() - 1), to = watch->wait ? from : page_of(to);
        protect_unless_lent(from > start ? from : start, to < end ? to : end, bars_reads ? PROT_NONE : PROT_READ);
    }
}

static void remove_watch(struct watch *watch) {
    const struct watch removed = *watch;
    watch_table.size -= sizeof *watch;
    memmove(watch, watch + 1, watch_table.bytes + watch_table.size - (char *)watch);
    renew_protection(removed.address, removed.address + removed.size);
}

static void forget_settled_watches(uint64_t start, uint64_t end) {
    FOR_EACH_WATCH(watch) if (watch->wait && meets(watch, start, end)) remove_watch(watch--);
}

static void pinned_block_was_freed(uint64_t address, uint64_t size) {
    pthread_mutex_lock(&watch_lock);
    forget_settled_watches(address, address + size);
    pthread_mutex_unlock(&watch_lock);
}

static void end_watches_within(uint64_t start, uint64_t end) {
    pthread_mutex_lock(&watch_lock);
    FOR_EACH_WATCH(watch) if (meets(watch, start, end)) remove_watch(watch--);
    pthread_mutex_unlock(&watch_lock);
}

/* The kernel is about to use memory in a way that we cannot follow, and a protected page would make that fail. */
static void spare_shared_pages(const char *cause) {
    if (atomic_exchange(&spares_shared_pages, true)) return;
    unfollowed_transfers = cause;
    pthread_mutex_lock(&watch_lock);
    FOR_EACH_WATCH(watch) renew_protection(watch->address, watch->address + watch->size);
    pthread_mutex_unlock(&watch_lock);
}

/* This is called whenever the GIL changes hands, and after each call of CANN. */
static void close_open_watches(void) {
    if (dispatches_raw_calls) dispatch_raw_calls(); /* This thread may be older than the shim. */
    if (watches_are_open_for == NOBODY || watches_are_open_for == pthread_self()) return;
    const int saved_errno = errno;
    pthread_mutex_lock(&watch_lock);
    watches_are_open_for = NOBODY;
    FOR_EACH_WATCH(watch) {
        if (watch->open_for == pthread_self()) watches_are_open_for = watch->open_for;
        else if (watch->open_for == NOBODY) continue;
        /* Threads that take turns on a buffer which is settled would otherwise pay for it at every turn. */
        else if (watch->wait && watch->openings >= MOST_OPENINGS) remove_watch(watch--);
        else watch->open_for = NOBODY, renew_protection(watch->address, watch->address + watch->size);
    }
    pthread_mutex_unlock(&watch_lock);
    errno = saved_errno;
}

static int close_between_bytecodes(void *unused) { return close_open_watches(), 0; }

/* A thread that knows of the wait keeps the watch open until another thread runs. The caller holds watch_lock. */
static void open_watch(struct watch *watch) {
    watch->open_for = is_known_to_be_over(watch) ? pthread_self() : ANYBODY;
    watch->openings++;
    watches_are_open_for = watches_are_open_for == NOBODY || watches_are_open_for == watch->open_for ? watch->open_for : ANYBODY;
    renew_protection(watch->address, watch->address + watch->size);
}

static bool is_broken_by(const struct watch *watch, uint64_t start, uint64_t end, bool writes) {
    return meets(watch, start, end) && (writes || watch->bars_reads) && !is_known_to_be_over(watch);
}

static bool breaks_a_watch(uint64_t start, uint64_t end, bool writes, bool unless_open) {
    bool found = false;
    pthread_mutex_lock(&watch_lock);
    FOR_EACH_WATCH(watch) found |= is_broken_by(watch, start, end, writes) && !(unless_open && watch->open_for != NOBODY);
    pthread_mutex_unlock(&watch_lock);
    return found;
}

/* This is for an access whose bytes are all known, such as a system call's. */
static void declare_access(uint64_t address, uint64_t size, bool writes) {
    if (size && may_be_watched(address, size) && breaks_a_watch(address, address + size, writes, false)) npu_cts_host_touched(address, size, writes);
}

/* The program's own memory has no second address, so its pages stay open for as long as they are lent. */
static void change_loan(uint64_t address, uint64_t size, bool begins) {
    const struct range pages = {page_of(address), page_of(address + size - 1) + getpagesize()};
    pthread_mutex_lock(&watch_lock);
    if (begins) put(&loans, &pages, sizeof pages);
    else FOR_EACH_LOAN(loan) {
        if (loan->start != pages.start || loan->end != pages.end) continue;
        *loan = *(struct range *)(loans.bytes + (loans.size -= sizeof *loan));
        break;
    }
    FOR_EACH_WATCH(watch) if (meets(watch, pages.start, pages.end)) renew_protection(watch->address, watch->address + watch->size);
    pthread_mutex_unlock(&watch_lock);
}

/* Return an address at which the same bytes are not protected. Give it to give_back afterwards. */
static uint64_t lend(uint64_t address, uint64_t size) {
    if (size && end_of_registration(address, size)) change_loan(address, size, true);
    if (!size || !is_in_checked_memory(address) || size > memory_start + memory_size - address) return address;
    const uint64_t offset = address - page_of(address);
    char *at = mmap(NULL, offset + size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, memory_file, page_of(address) - memory_start);
    return at == MAP_FAILED ? address : (uintptr_t)at + offset;
}

static void give_back(uint64_t lent, uint64_t address, uint64_t size) {
    if (lent != address) munmap((void *)page_of(lent), lent - page_of(lent) + size);
    else if (size && loans.size && !is_in_checked_memory(address)) change_loan(address, size, false);
}

/* ---- Faults ---- */

/* The signal is not ours. If it comes back, the earlier handler has passed it on to the one before itself: us. */
static void pass_on(int number, const siginfo_t *info) {
    static int times;
    handlers_are_in = dispatches_raw_calls = 0;
    if (times++) signal(number, SIG_DFL);
    else sigaction(number, &earlier_handlers[number], NULL);
    if (number != SIGSEGV || info->si_code <= 0) raise(number);
}

enum { PAGES_OF_AN_INSTRUCTION = 32 };
static __thread uint64_t stepped_pages[PAGES_OF_AN_INSTRUCTION];
static __thread int stepped_count;

/* Open the watches that the access is to, and tell whether it can go ahead now. The caller holds watch_lock. */
static bool open_watches_at(uint64_t address, bool writes, bool opens_whole_page) {
    bool is_free = true;
    FOR_EACH_WATCH(watch) {
        const bool is_in_the_way = meets(watch, page_of(address), page_of(address) + getpagesize()) && (writes || watch->bars_reads);
        if (!is_in_the_way || watch->open_for != NOBODY) continue;
        if (opens_whole_page || meets(watch, address, address + 1) || is_known_to_be_over(watch)) open_watch(watch);
        else is_free = false;
    }
    return is_free;
}

/* An access to other bytes of a watched page gets the page for one instruction. */
static void let_through(uint64_t address, bool writes, ucontext_t *context) {
    pthread_mutex_lock(&watch_lock);
    if (open_watches_at(address, writes, false)) {
        renew_protection(address, address + 1); /* Another thread's step may have closed it. */
    } else if (stepped_count < PAGES_OF_AN_INSTRUCTION && begin_step(context)) {
        stepped_pages[stepped_count++] = address;
        protect(address, address + 1, PROT_READ | PROT_WRITE);
    } else {
        open_watches_at(address, writes, true);
    }
    const bool must_close_soon = watches_are_open_for == ANYBODY;
    pthread_mutex_unlock(&watch_lock);
    if (must_close_soon && own_slot == MAIN_SLOT && is_python_thread()) Py_AddPendingCall(close_between_bytecodes, NULL);
}

static void on_step(int number, siginfo_t *info, void *context) {
    if (stepped_count == 0) return pass_on(number, info);
    const int saved_errno = errno;
    end_step(context);
    pthread_mutex_lock(&watch_lock);
    while (stepped_count--) renew_protection(stepped_pages[stepped_count], stepped_pages[stepped_count] + 1);
    stepped_count = 0;
    pthread_mutex_unlock(&watch_lock);
    errno = saved_errno;
}

/* One instruction can copy a whole buffer, and would then take a step for each byte. */
static bool carry_out_string_instruction(ucontext_t *context) {
    struct string_instruction string;
    if (!decode_string_instruction(context, &string)) return false;
    if (string.source) declare_access(string.source, string.size, false);
    declare_access(string.target, string.size, true);
    const uint64_t source = lend(string.source, string.size), target = lend(string.target, string.size);
    const bool is_lent = !is_in_checked_memory(source) && !is_in_checked_memory(target);
    if (is_lent && source) memcpy((void *)target, (void *)source, string.size);
    else if (is_lent) memset((void *)target, string.byte, string.size);
    if (is_lent) finish_string_instruction(context, &string);
    give_back(source, string.source, string.size);
    give_back(target, string.target, string.size);
    return is_lent;
}

/* Where the processor does not say, only a write can fault on a page that may be read. */
static bool is_write(uint64_t address, const ucontext_t *context) {
    const enum direction direction = direction_of_fault(context);
    if (direction != UNKNOWN_DIRECTION) return direction == STORE;
    bool may_read = true;
    pthread_mutex_lock(&watch_lock);
    FOR_EACH_WATCH(watch)
        may_read &= !watch->bars_reads || watch->open_for != NOBODY || !meets(watch, page_of(address), page_of(address) + getpagesize());
    pthread_mutex_unlock(&watch_lock);
    return may_read;
}

static void on_fault(int number, siginfo_t *info, void *context) {
    const uint64_t address = (uintptr_t)info->si_addr;
    if (info->si_code != SEGV_ACCERR || !may_be_watched(address, 1)) return pass_on(number, info);
    const int saved_errno = errno;
    const bool writes = is_write(address, context), is_hit = breaks_a_watch(address, address + 1, writes, true);
    /* The threads of a parallel operator have no line. The thread that called it works on it too, so it goes first. */
    if (is_hit && Py_IsInitialized && !is_python_thread()) usleep(HELPER_DELAY_MICROSECONDS);
    if (is_hit && breaks_a_watch(address, address + 1, writes, true)) npu_cts_host_touched(address, 0, writes);
    if (is_hit || stepped_count || !carry_out_string_instruction(context)) let_through(address, writes, context);
    errno = saved_errno;
}

static void install_handler(int number, void (*handler)(int, siginfo_t *, void *)) {
    struct sigaction ours = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO | SA_RESTART | (number == SIGSYS ? SA_NODEFER : 0)}, before;
    if (sigaction(number, &ours, &before) == 0 && before.sa_sigaction != handler) earlier_handlers[number] = before;
}

/* A handler that the program installs, such as faulthandler's, goes behind ours. It would take our faults for crashes. */
static int our_sigaction(int number, const struct sigaction *action, struct sigaction *old) {
    if ((number != SIGSEGV && number != SIGTRAP && number != SIGSYS) || handlers_are_in != getpid()) return sigaction(number, action, old);
    const struct sigaction before = earlier_handlers[number];
    if (action) earlier_handlers[number] = *action;
    if (old) *old = before;
    return 0;
}

/* A fault kills a thread that blocks its signal, and the threads of ZeroMQ and others block them all. */
static const sigset_t *sparing_faults(int how, const sigset_t *signals, sigset_t *room) {
    if (!signals || how == SIG_UNBLOCK) return signals;
    *room = *signals;
    sigdelset(room, SIGSEGV);
    sigdelset(room, SIGTRAP);
    sigdelset(room, SIGSYS);
    return room;
}

static int our_pthread_sigmask(int how, const sigset_t *signals, sigset_t *old) {
    return pthread_sigmask(how, sparing_faults(how, signals, &(sigset_t){0}), old);
}

static int our_sigprocmask(int how, const sigset_t *signals, sigset_t *old) {
    return sigprocmask(how, sparing_faults(how, signals, &(sigset_t){0}), old);
}

static void observe_signals(void) {
    const struct hook hooks[] = {{sigaction, our_sigaction}, {pthread_sigmask, our_pthread_sigmask}, {sigprocmask, our_sigprocmask}};
    install_hooks(hooks, sizeof hooks / sizeof *hooks);
}

/* ---- What the server asks for ---- */

static void end_watch(const struct watch_change *change) {
    struct watch *ended = NULL, *oldest_settled = NULL;
    int settled_count = 0;
    FOR_EACH_WATCH(watch) {
        if (watch->wait && settled_count++ == 0) oldest_settled = watch;
        if (!watch->wait && watch->address == change->address && watch->size == change->size && watch->bars_reads == change->bars_reads)
            ended = watch;
    }
    if (!ended) return;
    /* A program may unmap its own memory without a word to CANN, so no watch of that outlasts its copy. */
    if (!change->wait || spares_shared_pages || !is_in_checked_memory(change->address)) return remove_watch(ended);
    ended->slot = change->slot, ended->wait = change->wait, ended->openings = 0;
    if (settled_count >= KEPT_SETTLED_WATCHES) remove_watch(oldest_settled);
}

static void change_watch(const struct watch_change *change) {
    if (!change->begins) return end_watch(change);
    if (!may_be_watched(change->address, 1)) return;
    forget_settled_watches(change->address, change->address + change->size);
    put(&watch_table, &(struct watch){change->address, change->size, change->bars_reads}, sizeof(struct watch));
    renew_protection(change->address, change->address + change->size);
}

static bool receive_watches(int fd, uint64_t count) {
    struct watch_change change;
    char done = 0;
    bool received = true;
    look_for_liburing();
    const char *cause = atomic_exchange(&unfollowed_transfers, NULL);
    if (cause) dprintf(STDERR_FILENO, "npu-cts emulator: as %s, only the pages that a copy fills are watched\n", cause);
    pthread_mutex_lock(&watch_lock);
    install_handler(SIGSEGV, on_fault);
    install_handler(SIGTRAP, on_step);
    install_handler(SIGSYS, on_raw_call);
    handlers_are_in = getpid();
    dispatches_raw_calls = 1;
    while (count-- && (received = transfer(fd, &change, sizeof change, false))) change_watch(&change);
    pthread_mutex_unlock(&watch_lock);
    return received && transfer(fd, &done, sizeof done, true);
}

static void forget_parents_watches(void) {
    pthread_mutex_init(&watch_lock, NULL);
    FOR_EACH_WATCH(watch) protect(watch->address, watch->address + watch->size, PROT_READ | PROT_WRITE);
    watch_table.size = loans.size = 0;
    has_asked_for_dispatch = dispatches_raw_calls = 0;
    forget_parents_registrations();
    watches_are_open_for = NOBODY;
}
