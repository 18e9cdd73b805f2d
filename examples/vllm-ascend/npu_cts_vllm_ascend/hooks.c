/* torch_npu takes a pluggable allocator only as two symbols of a library. allocator.py points these at Python. */
#include <stddef.h>

void *(*allocate)(size_t size, int device);
void (*release)(void *address);

void *my_malloc(size_t size, int device, void *stream) { return allocate(size, device); }
void my_free(void *address, size_t size, int device, void *stream) { release(address); }
