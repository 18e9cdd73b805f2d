
/* ---- What depends on the processor: whether a fault was a store, running one instruction, and system calls ---- */

enum direction { UNKNOWN_DIRECTION, LOAD, STORE };

/* A fill has no source. */
struct string_instruction { uint64_t target, source, size; int byte; };

#if defined(__x86_64__)

enum { TRAP_FLAG = 0x100, DIRECTION_FLAG = 0x400, WRITE_FAULT = 2, REP = 0xF3, MOVSB = 0xA4, STOSB = 0xAA };

static enum direction direction_of_fault(const ucontext_t *context) { return context->uc_mcontext.gregs[REG_ERR] & WRITE_FAULT ? STORE : LOAD; }
static bool begin_step(ucontext_t *context) { return context->uc_mcontext.gregs[REG_EFL] |= TRAP_FLAG; }
static void end_step(ucontext_t *context) { context->uc_mcontext.gregs[REG_EFL] &= ~TRAP_FLAG; }

static bool decode_string_instruction(const ucontext_t *context, struct string_instruction *string) {
    const greg_t *registers = context->uc_mcontext.gregs;
    const uint8_t *code = (const uint8_t *)registers[REG_RIP];
    if (code[0] != REP || (code[1] != MOVSB && code[1] != STOSB) || registers[REG_EFL] & DIRECTION_FLAG) return false;
    *string = (struct string_instruction){registers[REG_RDI], code[1] == MOVSB ? registers[REG_RSI] : 0, registers[REG_RCX], registers[REG_RAX]};
    return !string->source || (string->target - string->source >= string->size && string->source - string->target >= string->size);
}

static void finish_string_instruction(ucontext_t *context, const struct string_instruction *string) {
    greg_t *registers = context->uc_mcontext.gregs;
    registers[REG_RDI] += string->size;
    if (string->source) registers[REG_RSI] += string->size;
    registers[REG_RCX] = 0; /* The instruction runs again, and has nothing left to do. */
}

#else

static bool decode_string_instruction(const ucontext_t *context, struct string_instruction *string) { return false; }
static void finish_string_instruction(ucontext_t *context, const struct string_instruction *string) {}

#if defined(__aarch64__)

enum { SYNDROME_RECORD = 0x45535201, WRITE_NOT_READ = 1 << 6, STEP_SLOTS = 8192 };
static const uint32_t BREAKPOINT = 0xD4200000, EXCLUSIVE_MASK = 0x3F800000, EXCLUSIVE = 0x08000000;
static __thread uint64_t address_after_step;

/* The kernel lists what it knows of the fault after the registers. */
static enum direction direction_of_fault(const ucontext_t *context) {
    const struct record { uint32_t kind, size; uint64_t syndrome; } *record = (const void *)context->uc_mcontext.__reserved;
    for (; record->kind && record->size; record = (const void *)((const char *)record + record->size))
        if (record->kind == SYNDROME_RECORD) return record->syndrome & WRITE_NOT_READ ? STORE : LOAD;
    return UNKNOWN_DIRECTION;
}

/* A program cannot single-step itself here. So a copy of the instruction runs, with a breakpoint after it.
 * An exclusive store fails after any signal, and would be tried for ever. The caller holds watch_lock. */
static bool begin_step(ucontext_t *context) {
    static uint32_t (*slots)[2];
    static unsigned steps;
    if (address_after_step) return true; /* The copy has reached another page. */
    const uint32_t instruction = *(const uint32_t *)context->uc_mcontext.pc;
    if (!slots) slots = mmap(NULL, STEP_SLOTS * sizeof *slots, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (slots == MAP_FAILED || (instruction & EXCLUSIVE_MASK) == EXCLUSIVE) return false;
    uint32_t *slot = slots[steps++ % STEP_SLOTS];
    slot[0] = instruction, slot[1] = BREAKPOINT;
    __builtin___clear_cache((char *)slot, (char *)(slot + 2));
    address_after_step = context->uc_mcontext.pc + sizeof instruction;
    context->uc_mcontext.pc = (uintptr_t)slot;
    return true;
}

static void end_step(ucontext_t *context) {
    context->uc_mcontext.pc = address_after_step;
    address_after_step = 0;
}

#else

static enum direction direction_of_fault(const ucontext_t *context) { return UNKNOWN_DIRECTION; }
static bool begin_step(ucontext_t *context) { return false; }
static void end_step(ucontext_t *context) {}

#endif
#endif

#if defined(__x86_64__)

static const bool can_make_raw_calls = true;
static void repeat_raw_call(ucontext_t *context) { context->uc_mcontext.gregs[REG_RIP] -= 2; }
static void finish_raw_call(ucontext_t *context, long result) { context->uc_mcontext.gregs[REG_RAX] = result; }

static void arguments_of_raw_call(const ucontext_t *context, long *given) {
    static const int registers[] = {REG_RDI, REG_RSI, REG_RDX, REG_R10, REG_R8, REG_R9};
    for (int at = 0; at < 6; at++) given[at] = context->uc_mcontext.gregs[registers[at]];
}

#elif defined(__aarch64__)

static const bool can_make_raw_calls = true;
static void repeat_raw_call(ucontext_t *context) { context->uc_mcontext.pc -= 4; }
static void finish_raw_call(ucontext_t *context, long result) { context->uc_mcontext.regs[0] = result; }
static void arguments_of_raw_call(const ucontext_t *context, long *given) { memcpy(given, context->uc_mcontext.regs, 6 * sizeof *given); }

#else

static const bool can_make_raw_calls = false;
static void repeat_raw_call(ucontext_t *context) {}
static void finish_raw_call(ucontext_t *context, long result) {}
static void arguments_of_raw_call(const ucontext_t *context, long *given) {}

#endif
