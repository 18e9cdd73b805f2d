
/* ---- Which line of Python is making the call. Every symbol is weak, as the program need not be Python. ---- */

#define FROM_PYTHON __attribute__((weak))
FROM_PYTHON int Py_IsInitialized(void), PyGILState_Ensure(void), PyFrame_GetLineNumber(void *frame);
FROM_PYTHON void PyGILState_Release(int state), Py_IncRef(void *object), Py_DecRef(void *object), PyErr_Clear(void);
FROM_PYTHON void *PyGILState_GetThisThreadState(void), *PyEval_GetFrame(void);
FROM_PYTHON void *PyFrame_GetBack(void *frame), *PyFrame_GetCode(void *frame);
FROM_PYTHON void *PyObject_GetAttrString(void *object, const char *name);
FROM_PYTHON const char *PyUnicode_AsUTF8(void *text);

static bool is_library(const char *path); /* Generated. */

static bool is_python_thread(void) { return Py_IsInitialized && Py_IsInitialized() && PyGILState_GetThisThreadState(); }

static void put_in_python(struct buffer *buffer) { put_word(buffer, !Py_IsInitialized || is_python_thread()); }

/* Copies the name of the frame's function if that is one of torch_npu's, which tells its own tasks from the user's.
 * A dispatch mode only passes on what another function has issued. */
static void name_call(void *code, const char *path, char *call, size_t size) {
    if (!path || !strstr(path, "torch_npu/")) return;
    void *name = PyObject_GetAttrString(code, "co_name");
    const char *text = name ? PyUnicode_AsUTF8(name) : NULL;
    if (!text) PyErr_Clear();
    else if (strcmp(text, "__torch_dispatch__") != 0) snprintf(call, size, "%s", text);
    Py_DecRef(name);
}

/* Never on torch_npu's own threads: the main one can hold the GIL while it waits for them. */
static void put_line(struct buffer *buffer) {
    char line[TEXT_BYTES], call[64] = "";
    bool found = false;
    if (thread_connection() >= 0 && machine_is_checked && is_python_thread()) {
        int state = PyGILState_Ensure();
        void *frame = PyEval_GetFrame();
        for (Py_IncRef(frame); frame;) {
            void *code = PyFrame_GetCode(frame), *file = PyObject_GetAttrString(code, "co_filename");
            const char *path = file ? PyUnicode_AsUTF8(file) : NULL;
            if (!path) PyErr_Clear();
            bool had_call = call[0];
            if (!had_call) name_call(code, path, call, sizeof call);
            found = path && !is_library(path);
            /* An autograd thread has no frame of the user's, and then the line of that function stands. */
            if (found || (call[0] && !had_call))
                snprintf(line, sizeof line, "%s %s:%d", call, path, PyFrame_GetLineNumber(frame));
            void *outer = found ? NULL : PyFrame_GetBack(frame);
            Py_DecRef(file);
            Py_DecRef(code);
            Py_DecRef(frame);
            frame = outer;
        }
        PyGILState_Release(state);
    }
    put_string(buffer, found || call[0] ? line : NULL);
}
