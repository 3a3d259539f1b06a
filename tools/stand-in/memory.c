// Protection domains, registrations, memory windows and the locked-memory limit.

#include "stand_in.h"

#include <linux/capability.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

// A registration or a window. A window that is not bound has no range and no rights.
struct range {
    union {
        struct ibv_mr mr;
        struct ibv_mw mw;
    };
    struct ibv_pd *pd;
    char *start;
    uint64_t address, length;
    unsigned access;
    uint32_t rkey;
    bool is_window;
    // Of a registration: how many windows are bound to it.
    unsigned windows;
    // Of a bound window: its registration, and the one queue pair through which it is reached.
    struct range *under;
    struct queue_pair *pair;
};

// A key is a slot of this table, above a byte that tells local from remote, or one bind from the next.
static struct table ranges;
enum { LOCAL = 0x11, REMOTE = 0x77, PAGE = 4096 };
enum { REMOTE_CHANGE = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC };

unsigned failing_deregistrations;

static bool may_lock_anything(void) {
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[2];
    return !syscall(SYS_capget, &header, sets) && sets[0].effective & 1 << CAP_IPC_LOCK;
}

// False if the limit is in the way. A negative number gives bytes back.
bool lock_bytes(struct model *model, int64_t bytes) {
    struct rlimit limit;
    if (bytes > 0 && model->limited && !may_lock_anything() && !getrlimit(RLIMIT_MEMLOCK, &limit) &&
        total(LOCKED_BYTES) + bytes > limit.rlim_cur)
        return false;
    model->counts[LOCKED_BYTES] += bytes;
    return true;
}

// The whole pages of a ring, which has a power of two of bytes.
int64_t ring_bytes(uint64_t entries, uint64_t entry_size) {
    uint64_t bytes = PAGE;
    while (bytes < entries * entry_size) bytes *= 2;
    return entries ? bytes : 0;
}

static int64_t page_bytes(void *start, uint64_t length) {
    return ((uintptr_t)start % PAGE + length + PAGE - 1) / PAGE * PAGE;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    LOCKED;
    struct domain *made = NEW(struct domain, 1);
    made->pd.context = context;
    context_of(context)->users++;
    return &made->pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd) {
    LOCKED;
    struct domain *domain = (void *)pd;
    // What could not be deregistered keeps its domain, as it does in the kernel.
    if (domain->is_stuck) return context_of(pd->context)->users--, EBUSY;
    REQUIRE(!domain->users, "a protection domain is destroyed before its objects");
    context_of(pd->context)->users--;
    free(pd);
    return 0;
}

static void count_rights(const struct range *range, struct model *model, int64_t sign) {
    if (range->access & IBV_ACCESS_REMOTE_READ) model->counts[READABLE_BYTES] += sign * range->length;
    if (range->access & REMOTE_CHANGE) model->counts[WRITABLE_BYTES] += sign * range->length;
}

// libibverbs keeps registered pages from a child, and takes them for small ones unless told otherwise.
static bool can_leave_out_of_child(char *start, uint64_t length) {
    char *page = start - (uintptr_t)start % PAGE;
    if (getenv("RDMAV_HUGEPAGES_SAFE")) return true;
    return !madvise(page, page_bytes(start, length), MADV_DONTFORK) && !madvise(page, page_bytes(start, length), MADV_DOFORK);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t length, uint64_t address, unsigned access) {
    struct model *model = context_of(pd->context)->model;
    if (model->slow) usleep(3e6 * length / (64 << 20));
    LOCKED;
    if (model->port == FAILED) return REFUSE(EIO);
    if (!length || length > limits_of(model).max_mr_size || (address ^ (uintptr_t)start) % PAGE) return REFUSE(EINVAL);
    if (access & REMOTE_CHANGE && !(access & IBV_ACCESS_LOCAL_WRITE)) return REFUSE(EINVAL);
    if (access & IBV_ACCESS_REMOTE_ATOMIC && model->no_atomics) return REFUSE(EOPNOTSUPP);
    if (access & (IBV_ACCESS_MW_BIND | IBV_ACCESS_RELAXED_ORDERING) && model->no_windows) return REFUSE(EOPNOTSUPP);
    if (model->old_kernel && !can_leave_out_of_child(start, length)) return NULL;
    if (!lock_bytes(model, page_bytes(start, length))) return REFUSE(ENOMEM);
    struct range *made = NEW(struct range, 1);
    uint32_t slot = table_add(&ranges, made);
    *made = (struct range){.mr = {pd->context, pd, start, length, slot, slot << 8 | LOCAL, slot << 8 | REMOTE},
                           .pd = pd, .start = start, .address = address, .length = length, .access = access,
                           .rkey = slot << 8 | REMOTE};
    ((struct domain *)pd)->users++;
    model->counts[REGISTRATIONS]++;
    model->counts[REGISTERED_BYTES] += length;
    count_rights(made, model, 1);
    return &made->mr;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t length, int access) {
    return ibv_reg_mr_iova2(pd, start, length, (uintptr_t)start, access);
}

int ibv_dereg_mr(struct ibv_mr *mr) {
    LOCKED;
    struct range *range = (void *)mr;
    struct domain *domain = (void *)mr->pd;
    struct model *model = context_of(mr->context)->model;
    if (failing_deregistrations) return failing_deregistrations--, domain->is_stuck = true, EIO;
    if (range->windows) return domain->is_stuck = true, EBUSY;
    table_remove(&ranges, mr->handle);
    domain->users--;
    model->counts[REGISTERED_BYTES] -= range->length;
    count_rights(range, model, -1);
    lock_bytes(model, -page_bytes(range->start, range->length));
    free(range);
    return 0;
}

struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type) {
    LOCKED;
    if (context_of(pd->context)->model->no_windows || type != IBV_MW_TYPE_2) return REFUSE(EOPNOTSUPP);
    struct range *made = NEW(struct range, 1);
    uint32_t slot = table_add(&ranges, made);
    *made = (struct range){.mw = {pd->context, pd, slot << 8, slot, type}, .pd = pd, .rkey = slot << 8, .is_window = true};
    ((struct domain *)pd)->users++;
    return &made->mw;
}

static void unbind(struct range *window) {
    count_rights(window, window->pair->model, -1);
    window->under->windows--;
    window->pair->windows--;
    window->under = NULL;
    window->pair = NULL;
    window->length = window->access = 0;
}

int dealloc_mw(struct ibv_mw *mw) {
    LOCKED;
    struct range *window = (void *)mw;
    if (window->under) unbind(window);
    table_remove(&ranges, mw->handle);
    ((struct domain *)mw->pd)->users--;
    free(window);
    return 0;
}

static char *inside(const struct range *range, uint64_t address, uint64_t length) {
    uint64_t offset = address - range->address;
    return offset <= range->length && length <= range->length - offset ? range->start + offset : NULL;
}

static struct range *registration_of(struct ibv_pd *pd, uint32_t lkey) {
    struct range *found = table_get(&ranges, lkey >> 8);
    return found && !found->is_window && found->pd == pd && found->mr.lkey == lkey ? found : NULL;
}

int bind_window(struct queue_pair *pair, const struct send *send) {
    const struct ibv_mw_bind_info *to = &send->request.bind_mw.bind_info;
    struct range *window = table_get(&ranges, send->window_key >> 8);
    struct range *under = registration_of(pair->qp.pd, send->registration_key);
    uint32_t rkey = send->request.bind_mw.rkey;
    unsigned needed = IBV_ACCESS_MW_BIND | (to->mw_access_flags & REMOTE_CHANGE ? IBV_ACCESS_LOCAL_WRITE : 0);
    if (!window || !window->is_window || window->pd != pair->qp.pd || window->under || window->rkey != send->window_key ||
        rkey >> 8 != window->rkey >> 8 || !under || (under->access & needed) != needed || !to->length ||
        !inside(under, to->addr, to->length))
        return IBV_WC_MW_BIND_ERR;
    window->rkey = rkey;
    window->start = inside(under, to->addr, to->length);
    window->address = to->addr;
    window->length = to->length;
    window->access = to->mw_access_flags | (under->access & IBV_ACCESS_RELAXED_ORDERING);
    window->under = under;
    window->pair = pair;
    under->windows++;
    pair->windows++;
    pair->model->counts[BINDS]++;
    count_rights(window, pair->model, 1);
    return IBV_WC_SUCCESS;
}

int invalidate_window(struct queue_pair *pair, uint32_t rkey) {
    struct range *window = table_get(&ranges, rkey >> 8);
    if (!window || window->pair != pair || window->rkey != rkey) return IBV_WC_MW_BIND_ERR;
    unbind(window);
    return IBV_WC_SUCCESS;
}

// The memory that a piece names, or null if its key does not allow this access to all of it.
char *local_memory(struct queue_pair *pair, struct ibv_sge piece, unsigned access) {
    struct range *found = registration_of(pair->qp.pd, piece.lkey);
    return found && (found->access & access) == access ? inside(found, piece.addr, piece.length) : NULL;
}

// The same for a request that arrives at `pair`.
char *remote_memory(struct queue_pair *pair, uint32_t rkey, uint64_t address, uint64_t length, unsigned access) {
    struct range *found = table_get(&ranges, rkey >> 8);
    if (!found || found->pd != pair->qp.pd || found->rkey != rkey || (found->is_window && found->pair != pair)) return NULL;
    return pair->attributes.qp_access_flags & access && (found->access & access) == access ? inside(found, address, length) : NULL;
}
