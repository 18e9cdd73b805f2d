/* Additions that do nothing. torch_npu prefers a vendor's operators to CANN's, so only its own cost is left. */
#include <stdint.h>

static int prepare(uint64_t *workspace_bytes, void **executor) {
    *workspace_bytes = 0, *executor = executor;
    return 0;
}

int aclnnAddGetWorkspaceSize(void *self, void *other, void *alpha, void *out, uint64_t *bytes, void **executor) {
    return prepare(bytes, executor);
}

int aclnnInplaceAddGetWorkspaceSize(void *self, void *other, void *alpha, uint64_t *bytes, void **executor) {
    return prepare(bytes, executor);
}

int aclnnAdd(void) { return 0; }
int aclnnInplaceAdd(void) { return 0; }
