
/* ---- The program's own memory that it has registered with CANN, which is watched as pinned memory is ----
 *
 * Only whole pages count. The rest of the last page may hold anything of the program's, such as a lock.
 */

enum { MOST_REGISTRATIONS = 4096, FOR_IO_OR_READING = 0x4 | 0x8 };

/* A signal handler reads these, so they need no lock. A free slot has no end. */
static struct { _Atomic uint64_t start, end; } registrations[MOST_REGISTRATIONS];
static atomic_int registration_slots;
static pthread_mutex_t registration_lock = PTHREAD_MUTEX_INITIALIZER;
static void end_watches_within(uint64_t start, uint64_t end); /* In shim_pinned.c. */

/* Return the end of the registered pages that the range meets, or 0 if it meets none. */
static uint64_t end_of_registration(uint64_t address, uint64_t size) {
    for (int slot = 0; slot < registration_slots; slot++) {
        const uint64_t end = registrations[slot].end;
        if (address < end && registrations[slot].start < address + size) return end;
    }
    return 0;
}

static bool may_be_watched(uint64_t address, uint64_t size) { return is_in_checked_memory(address) || end_of_registration(address, size); }

static int register_memory(const char *name, struct buffer *request, uint64_t address, uint64_t size, uint32_t flags) {
    const int status = call(name, request);
    if (status != 0 || !machine_is_checked || is_in_checked_memory(address) || flags & FOR_IO_OR_READING) return status;
    const uint64_t start = page_of(address + getpagesize() - 1), end = page_of(address + size);
    int slot = 0;
    pthread_mutex_lock(&registration_lock);
    while (slot < registration_slots && registrations[slot].end) slot++;
    if (slot == MOST_REGISTRATIONS) {
        dprintf(STDERR_FILENO, "npu-cts emulator: only %d registered ranges are watched at a time\n", MOST_REGISTRATIONS);
    } else if (start < end) {
        registrations[slot].start = start, registrations[slot].end = end;
        registration_slots += slot == registration_slots;
    }
    pthread_mutex_unlock(&registration_lock);
    return status;
}

static int unregister_memory(const char *name, struct buffer *request, uint64_t address) {
    const int status = call(name, request);
    pthread_mutex_lock(&registration_lock);
    for (int slot = 0; status == 0 && slot < registration_slots; slot++) {
        if (!registrations[slot].end || registrations[slot].start != page_of(address + getpagesize() - 1)) continue;
        end_watches_within(registrations[slot].start, registrations[slot].end);
        registrations[slot].end = 0;
    }
    pthread_mutex_unlock(&registration_lock);
    return status;
}

static void forget_parents_registrations(void) {
    pthread_mutex_init(&registration_lock, NULL);
    while (registration_slots) registrations[--registration_slots].end = 0;
}
