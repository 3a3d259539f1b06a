// Reserved queue pair numbers, for the stand-in's roce0 and the lab's rxe1. Preloaded in the lab,
// it lets the kernel's own RDMA-CM carry such a number.

#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>

enum { FIRST = 0xf00000, COUNT = 64 };

static atomic_bool taken[COUNT];

int mlx5dv_reserved_qpn_alloc(struct ibv_context *context, uint32_t *number) {
    const char *name = context->device->name;
    if (strcmp(name, "roce0") && strcmp(name, "rxe1")) return EOPNOTSUPP;
    for (int i = 0; i < COUNT; i++) {
        if (atomic_exchange(&taken[i], true)) continue;
        *number = FIRST + i;
        return 0;
    }
    return ENOMEM;
}

int mlx5dv_reserved_qpn_dealloc(struct ibv_context *context, uint32_t number) {
    (void)context;
    if (number - FIRST >= COUNT || !atomic_exchange(&taken[number - FIRST], false)) abort();
    return 0;
}
