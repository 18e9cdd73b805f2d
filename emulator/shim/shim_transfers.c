
/* ---- System calls and C's streams on pinned memory ----
 *
 * The kernel does not fault on a protected page: its call fails, or comes up short. So each such call is lent other
 * addresses for the same bytes, and what it has moved is declared like any other access.
 */

#include <linux/aio_abi.h>
#include <linux/futex.h>
#include <sys/stat.h>
#include <sys/uio.h>

enum { ARGUMENTS = 6, MOST_PIECES = 1024 };
enum { READS_MEMORY, WRITES_MEMORY };
enum buffer_form { BYTES, ITEMS, PIECES, MESSAGE, UNFOLLOWED };
typedef long transfer_function(long, long, long, long, long, long);

/* Each has its name, its system call, the form of its buffer, the arguments that give that and its size, and its access.
 * The size of ITEMS is that argument times the next. */
#define TRANSFERS(X) \
    X(read, SYS_read, BYTES, 1, 2, WRITES_MEMORY) X(write, SYS_write, BYTES, 1, 2, READS_MEMORY) \
    X(pread, SYS_pread64, BYTES, 1, 2, WRITES_MEMORY) X(pwrite, SYS_pwrite64, BYTES, 1, 2, READS_MEMORY) \
    X(recv, -1, BYTES, 1, 2, WRITES_MEMORY) X(send, -1, BYTES, 1, 2, READS_MEMORY) \
    X(recvfrom, SYS_recvfrom, BYTES, 1, 2, WRITES_MEMORY) X(sendto, SYS_sendto, BYTES, 1, 2, READS_MEMORY) \
    X(__read_chk, -1, BYTES, 1, 2, WRITES_MEMORY) X(__pread_chk, -1, BYTES, 1, 2, WRITES_MEMORY) \
    X(__pread64_chk, -1, BYTES, 1, 2, WRITES_MEMORY) X(__recv_chk, -1, BYTES, 1, 2, WRITES_MEMORY) \
    X(__recvfrom_chk, -1, BYTES, 1, 2, WRITES_MEMORY) X(getrandom, SYS_getrandom, BYTES, 0, 1, WRITES_MEMORY) \
    X(fread, -1, ITEMS, 0, 1, WRITES_MEMORY) X(fwrite, -1, ITEMS, 0, 1, READS_MEMORY) \
    X(fread_unlocked, -1, ITEMS, 0, 1, WRITES_MEMORY) X(fwrite_unlocked, -1, ITEMS, 0, 1, READS_MEMORY) \
    X(__fread_chk, -1, ITEMS, 0, 2, WRITES_MEMORY) X(__fread_unlocked_chk, -1, ITEMS, 0, 2, WRITES_MEMORY) \
    X(readv, SYS_readv, PIECES, 1, 2, WRITES_MEMORY) X(writev, SYS_writev, PIECES, 1, 2, READS_MEMORY) \
    X(preadv, SYS_preadv, PIECES, 1, 2, WRITES_MEMORY) X(pwritev, SYS_pwritev, PIECES, 1, 2, READS_MEMORY) \
    X(preadv2, -1, PIECES, 1, 2, WRITES_MEMORY) X(pwritev2, -1, PIECES, 1, 2, READS_MEMORY) \
    X(process_vm_readv, SYS_process_vm_readv, PIECES, 1, 2, WRITES_MEMORY) \
    X(process_vm_writev, SYS_process_vm_writev, PIECES, 1, 2, READS_MEMORY) \
    X(vmsplice, SYS_vmsplice, PIECES, 1, 2, READS_MEMORY) \
    X(recvmsg, SYS_recvmsg, MESSAGE, 1, 0, WRITES_MEMORY) X(sendmsg, SYS_sendmsg, MESSAGE, 1, 0, READS_MEMORY) \
    X(recvmmsg, SYS_recvmmsg, UNFOLLOWED, 0, 0, 0) X(sendmmsg, SYS_sendmmsg, UNFOLLOWED, 0, 0, 0) \
    X(aio_read, -1, UNFOLLOWED, 0, 0, 0) X(aio_write, -1, UNFOLLOWED, 0, 0, 0) X(lio_listio, -1, UNFOLLOWED, 0, 0, 0)

struct transfer { const char *name; long number; enum buffer_form form; int buffer, size; bool writes; transfer_function *real; };

#define NUMBER_TRANSFER(name, ...) TRANSFER_##name,
enum { TRANSFERS(NUMBER_TRANSFER) TRANSFER_COUNT };
#define DESCRIBE_TRANSFER(name, ...) {#name, __VA_ARGS__},
static struct transfer transfers[] = {TRANSFERS(DESCRIBE_TRANSFER)};

static long make_call(const struct transfer *transfer, bool is_raw, const long *given) {
    if (is_raw) return syscall(transfer->number, given[0], given[1], given[2], given[3], given[4], given[5]);
    return transfer->real(given[0], given[1], given[2], given[3], given[4], given[5]);
}

static bool has_pinned_piece(const struct iovec *pieces, size_t count) {
    for (size_t at = 0; pieces && count <= MOST_PIECES && at < count; at++)
        if (may_be_watched((uintptr_t)pieces[at].iov_base, pieces[at].iov_len)) return true;
    return false;
}

/* The caller has put `lent` among the arguments. */
static long call_on_lent_pieces(const struct transfer *transfer, bool is_raw, const long *given, const struct iovec *pieces,
                                struct iovec *lent, size_t count) {
    for (size_t at = 0; at < count; at++)
        lent[at] = (struct iovec){(void *)lend((uintptr_t)pieces[at].iov_base, pieces[at].iov_len), pieces[at].iov_len};
    const long result = make_call(transfer, is_raw, given);
    const int its_errno = errno;
    size_t left = result > 0 ? result : 0;
    for (size_t at = 0; at < count; at++) {
        const size_t moved = left < pieces[at].iov_len ? left : pieces[at].iov_len;
        give_back((uintptr_t)lent[at].iov_base, (uintptr_t)pieces[at].iov_base, pieces[at].iov_len);
        declare_access((uintptr_t)pieces[at].iov_base, moved, transfer->writes);
        left -= moved;
    }
    errno = its_errno;
    return result;
}

static long call_on_buffer(const struct transfer *transfer, bool is_raw, long *given) {
    const uint64_t address = given[transfer->buffer], unit = transfer->form == ITEMS ? given[transfer->size] : 1;
    const uint64_t size = unit * given[transfer->size + (transfer->form == ITEMS)], lent = lend(address, size);
    given[transfer->buffer] = lent;
    const long result = make_call(transfer, is_raw, given);
    const int its_errno = errno;
    give_back(lent, address, size);
    if (result > 0) declare_access(address, result * unit < size ? result * unit : size, transfer->writes);
    errno = its_errno;
    return result;
}

static long call_on_pieces(const struct transfer *transfer, bool is_raw, long *given) {
    struct msghdr *theirs = transfer->form == MESSAGE ? (struct msghdr *)given[transfer->buffer] : NULL, ours;
    struct iovec *pieces = theirs ? theirs->msg_iov : (struct iovec *)given[transfer->buffer];
    const size_t count = theirs ? theirs->msg_iovlen : (unsigned)given[transfer->size];
    if (!has_pinned_piece(pieces, count)) return make_call(transfer, is_raw, given);
    struct iovec lent[count];
    if (theirs) ours = *theirs, ours.msg_iov = lent;
    given[transfer->buffer] = theirs ? (long)&ours : (long)lent;
    const long result = call_on_lent_pieces(transfer, is_raw, given, pieces, lent, count);
    if (theirs && transfer->writes) ours.msg_iov = pieces, *theirs = ours;
    return result;
}

/* Another thread may be at the other end of a pipe or a socket. What is printed, or goes to a file, is for people. */
static void note_message(int fd) {
    struct stat file;
    const int saved_errno = errno;
    if (fd > STDERR_FILENO && has_news_for_others() && fstat(fd, &file) == 0 && !S_ISREG(file.st_mode) && !S_ISCHR(file.st_mode))
        tell_all_threads();
    errno = saved_errno;
}

static long carry_out_transfer(const struct transfer *transfer, bool is_raw, long *given) {
    if (transfer->form == UNFOLLOWED) spare_shared_pages("the program uses POSIX AIO or batches of messages");
    if (transfer->form == UNFOLLOWED || !machine_is_checked) return make_call(transfer, is_raw, given);
    if (!transfer->writes && transfer->form != ITEMS) note_message(given[0]);
    if (transfer->form == PIECES || transfer->form == MESSAGE) return call_on_pieces(transfer, is_raw, given);
    return call_on_buffer(transfer, is_raw, given);
}

#define DEFINE_TRANSFER(name, ...) \
    static long our_##name(long a, long b, long c, long d, long e, long f) { \
        return carry_out_transfer(&transfers[TRANSFER_##name], false, (long[ARGUMENTS]){a, b, c, d, e, f}); \
    }
TRANSFERS(DEFINE_TRANSFER)

/* The kernel takes hold of the pages when a request is submitted, so they need be lent only for this call. */
static long submit_requests(long context, long count, struct iocb **requests) {
    long submitted = 0;
    for (; submitted < count; submitted++) {
        struct iocb *request = requests[submitted];
        const uint64_t address = request->aio_buf, size = request->aio_nbytes;
        const int kind = request->aio_lio_opcode;
        const bool is_plain = kind == IOCB_CMD_PREAD || kind == IOCB_CMD_PWRITE;
        if ((kind == IOCB_CMD_PREADV || kind == IOCB_CMD_PWRITEV) && has_pinned_piece((struct iovec *)address, size))
            spare_shared_pages("the program submits vectors of pinned memory to Linux's AIO");
        const uint64_t lent = is_plain ? lend(address, size) : address;
        if (lent != address) request->aio_buf = lent;
        const long result = syscall(SYS_io_submit, context, 1L, &request);
        const int its_errno = errno;
        /* Another thread may have reaped the request and used it again by now. */
        __atomic_compare_exchange_n(&request->aio_buf, &(__u64){lent}, address, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
        give_back(lent, address, size);
        if (result == 1 && is_plain) declare_access(address, size, kind == IOCB_CMD_PREAD);
        errno = its_errno;
        if (result != 1) return submitted ?: result;
    }
    return submitted;
}

static long our_syscall(long number, long a, long b, long c, long d, long e, long f) {
    for (const struct transfer *transfer = transfers; number >= 0 && transfer < transfers + TRANSFER_COUNT; transfer++)
        if (transfer->number == number) return carry_out_transfer(transfer, true, (long[ARGUMENTS]){a, b, c, d, e, f});
    if (number == SYS_futex && (b & FUTEX_CMD_MASK) == FUTEX_WAKE) tell_all_threads();
    if (number == SYS_IO_URING_ENTER && machine_is_checked) ring_is_entered(a);
    if (number == SYS_io_submit && machine_is_checked && b > 0 && c) return submit_requests(a, b, (struct iocb **)c);
    const long result = syscall(number, a, b, c, d, e, f);
    if (number == SYS_IO_URING_SETUP && result >= 0) ring_was_set_up(result, (const struct ring_parameters *)b);
    return result;
}

static void observe_transfers(void) {
#define LIST_TRANSFER(name, ...) {NULL, our_##name},
    struct hook hooks[] = {TRANSFERS(LIST_TRANSFER){syscall, our_syscall}};
    for (int at = 0; at < TRANSFER_COUNT; at++) hooks[at].real = transfers[at].real = dlsym(RTLD_DEFAULT, transfers[at].name);
    if (!install_hooks(hooks, sizeof hooks / sizeof *hooks)) spare_shared_pages("the C library's calls cannot be followed here");
}
