// Protection domains and registrations.

#include "stand_in.h"

#include <unistd.h>

struct registration {
    struct ibv_mr mr;
    uint64_t address;
    unsigned access;
};

// A key is a slot of this table, above a byte that tells local from remote.
static struct table registrations;
enum { LOCAL = 0x11, REMOTE = 0x77 };
enum { REMOTE_CHANGE = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC };

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    LOCKED;
    struct domain *made = NEW(struct domain, 1);
    made->pd.context = context;
    context_of(context)->users++;
    return &made->pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd) {
    LOCKED;
    REQUIRE(!((struct domain *)pd)->users, "a protection domain is destroyed before its objects");
    context_of(pd->context)->users--;
    free(pd);
    return 0;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t length, uint64_t address, unsigned access) {
    const struct model *model = context_of(pd->context)->model;
    if (model->slow && length >= 64 << 20) sleep(3);
    LOCKED;
    if (!length || length > limits_of(model).max_mr_size || (address ^ (uintptr_t)start) % 4096) return REFUSE(EINVAL);
    if (access & REMOTE_CHANGE && !(access & IBV_ACCESS_LOCAL_WRITE)) return REFUSE(EINVAL);
    if (access & IBV_ACCESS_REMOTE_ATOMIC && model->no_atomics) return REFUSE(EOPNOTSUPP);
    struct registration *made = NEW(struct registration, 1);
    uint32_t slot = table_add(&registrations, made);
    struct ibv_mr mr = {pd->context, pd, start, length, slot, slot << 8 | LOCAL, slot << 8 | REMOTE};
    *made = (struct registration){mr, address, access};
    ((struct domain *)pd)->users++;
    return &made->mr;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t length, int access) {
    return ibv_reg_mr_iova2(pd, start, length, (uintptr_t)start, access);
}

int ibv_dereg_mr(struct ibv_mr *mr) {
    LOCKED;
    registrations.slots[mr->handle] = NULL;
    ((struct domain *)mr->pd)->users--;
    free(mr);
    return 0;
}

// The memory that a key and address name, or null if they do not allow this access to all of it.
char *translate(struct ibv_pd *pd, uint32_t key, uint64_t address, uint64_t length, unsigned access) {
    struct registration *found = table_get(&registrations, key >> 8);
    if (!found || found->mr.pd != pd || (found->access & access) != access) return NULL;
    if (key != (access & ~IBV_ACCESS_LOCAL_WRITE ? found->mr.rkey : found->mr.lkey)) return NULL;
    uint64_t offset = address - found->address;
    if (offset > found->mr.length || length > found->mr.length - offset) return NULL;
    return (char *)found->mr.addr + offset;
}
