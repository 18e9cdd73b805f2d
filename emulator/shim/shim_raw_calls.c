
/* ---- System calls that are made without the C library ----
 *
 * Linux's syscall user dispatch turns each into a signal, and we then make the call as the C library's would be made.
 * A thread must ask for that itself, and a kernel that lacks it refuses.
 */

enum { SET_DISPATCH = 59, DISPATCH_OFF = 0, DISPATCH_ON = 1, BY_DISPATCH = 2, SYS_CLONE3 = 435 };

/* A handler cannot make these for its thread, as they depend on the thread's own stack or signals. */
static bool needs_own_context(long number) {
#ifdef SYS_vfork
    if (number == SYS_vfork || number == SYS_fork) return true;
#endif
    return number == SYS_clone || number == SYS_CLONE3 || number == SYS_rt_sigreturn || number == SYS_rt_sigprocmask ||
           number == SYS_rt_sigaction || number == SYS_sigaltstack;
}

static void dispatch_raw_calls(void) {
    static struct range c_library;
    if (has_asked_for_dispatch) return;
    has_asked_for_dispatch = true;
    if (!c_library.end) c_library = object_around(syscall);
    /* Only one library can be let through. Before glibc 2.34, threads and the return from a signal are in another. */
    if (!can_make_raw_calls || !is_within(c_library, pthread_create)) return;
    sigset_t ours;
    sigemptyset(&ours);
    sigaddset(&ours, SIGSYS);
    pthread_sigmask(SIG_UNBLOCK, &ours, NULL);
    prctl(SET_DISPATCH, DISPATCH_ON, c_library.start, c_library.end - c_library.start, &dispatches_raw_calls);
}

static void on_raw_call(int signal_number, siginfo_t *info, void *context) {
    if (info->si_code != BY_DISPATCH) return pass_on(signal_number, info);
    const int saved_errno = errno;
    const long number = info->si_syscall;
    if (needs_own_context(number)) {
        prctl(SET_DISPATCH, DISPATCH_OFF, 0, 0, 0);
        repeat_raw_call(context);
    } else {
        long given[ARGUMENTS];
        arguments_of_raw_call(context, given);
        /* OpenMP wakes its threads in this way, which hands nothing over to the program's. */
        const long result = number == SYS_futex ? syscall(number, given[0], given[1], given[2], given[3], given[4], given[5])
                                                : our_syscall(number, given[0], given[1], given[2], given[3], given[4], given[5]);
        finish_raw_call(context, result == -1 ? -errno : result);
    }
    errno = saved_errno;
}
