// The devices, their ports and their GID tables.

#include "stand_in.h"

#include <arpa/inet.h>

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

#define DEVICE(label, node, transport) \
    .device = {.name = label, .dev_name = "uverbs-" label, .node_type = node, .transport_type = transport}
#define ADAPTER(label) DEVICE(label, IBV_NODE_CA, IBV_TRANSPORT_IB)
#define RAIL(label) \
    .device = {.name = label, .dev_name = "uverbs-" label, .node_type = IBV_NODE_CA, .ibdev_path = SYSFS "/" label}, .rail = true

static struct model models[] = {
    // Lists each address under RoCE v1 and then v2, with holes between. Reserves QP numbers.
    {ADAPTER("roce0")},
    // Routes by LID. Its second port waits for a subnet manager. Empty GID slots read as fe80::.
    {ADAPTER("infiniband0"), .infiniband = true},
    {ADAPTER("second_port0"), .infiniband = true, .first_port_down = true},
    // 48 bytes inline, 64 KiB a message, 64 MiB a registration, and short queues. A request of 555
    // bytes is never answered. Work that would overrun its completion queue if it all failed aborts.
    {ADAPTER("small0"), .small = true},
    {ADAPTER("no_atomics0"), .no_atomics = true},
    // Works on a thread of its own, some time after a post. Writes and sends overtake reads, and
    // writes to memory with relaxed ordering overtake writes. A queue pair that fails is always in
    // the middle of a shared receive.
    {ADAPTER("late0"), .late = true},
    // Reports a node type, link layer, width, speed, status and event that no header has.
    {DEVICE("future0", 42, IBV_TRANSPORT_IB), .infiniband = true, .future = true},
    {DEVICE("iwarp0", IBV_NODE_RNIC, IBV_TRANSPORT_IWARP), .no_atomics = true},
    {DEVICE("efa0", IBV_NODE_UNSPECIFIED, IBV_TRANSPORT_UNSPECIFIED), .no_atomics = true},
    {ADAPTER("no_srq0"), .no_srq = true},
    // Reports a fatal error, and completes nothing more, when it is given a request of 666 bytes.
    {ADAPTER("doomed0"), .doomed = true},
    {ADAPTER("denied0"), .open_error = EACCES},
    // Takes three seconds for each 64 MiB that it registers, as a real one does for several gigabytes.
    {ADAPTER("slow0"), .slow = true},
    // Has no memory windows, and refuses relaxed ordering where it should ignore it.
    {ADAPTER("no_windows0"), .no_windows = true},
    // Reads and writes of more than 4 KiB check their keys, and move no bytes.
    {ADAPTER("null0"), .null = true},
    // Charges registrations and its own rings to the locked-memory limit, and has 828 bytes inline, as mlx5 does.
    {ADAPTER("rings0"), .limited = true},
    // Seen from a container. Its GIDs belong to other containers, but for 127.0.0.1 in the last slots.
    {ADAPTER("pod0"), .pod = true},
    // Cannot register part of an explicit huge page unless RDMAV_HUGEPAGES_SAFE is set.
    {ADAPTER("old_kernel0"), .old_kernel = true},
    // These are listed only if STAND_IN_DEVICES names them. All are in one subnet, but each reaches
    // only itself, and its packets to another are lost in silence. The first four are on NUMA node 0
    // with the even CPUs, and the rest on node 1 with the odd ones. Each two share a PCIe switch.
    {RAIL("rail0")}, {RAIL("rail1")}, {RAIL("rail2")}, {RAIL("rail3")},
    {RAIL("rail4")}, {RAIL("rail5")}, {RAIL("rail6")}, {RAIL("rail7")},
};
enum { MODELS = sizeof models / sizeof *models };

static unsigned number_of(const struct model *model) { return model - models + 1; }

static bool is_chosen(const struct model *model) {
    const char *list = getenv("STAND_IN_DEVICES"), *name = model->device.name;
    if (!list) return !model->rail;
    for (size_t length; *list; list += length + !!list[length]) {
        length = strcspn(list, ", ");
        if (length == strlen(name) && !memcmp(list, name, length)) return true;
    }
    return false;
}

struct model *model_named(const char *name) {
    int i = 0;
    while (i < MODELS && strcmp(name, models[i].device.name)) i++;
    REQUIRE(i < MODELS, "no device has that name");
    return &models[i];
}

uint64_t total(enum count which) {
    uint64_t sum = 0;
    for (int i = 0; i < MODELS; i++) sum += models[i].counts[which];
    return sum;
}

unsigned cabled_port(const struct model *model) { return model->first_port_down ? 2 : 1; }

const char *ibv_get_sysfs_path(void) { return "/nonexistent"; }

int ibv_fork_init(void) { return 0; }

struct ibv_device **ibv_get_device_list(int *count) {
    struct ibv_device **list = NEW(struct ibv_device *, MODELS + 1);
    int listed = 0;
    for (int i = 0; i < MODELS; i++)
        if (is_chosen(&models[i])) list[listed++] = &models[i].device;
    if (count) *count = listed;
    return list;
}

void ibv_free_device_list(struct ibv_device **list) { free(list); }

__be64 ibv_get_device_guid(struct ibv_device *device) {
    return htobe64(0x0200000000000000 + 0x100 * number_of((struct model *)device));
}

struct ibv_device_attr limits_of(const struct model *model) {
    bool small = model->small;
    return (struct ibv_device_attr){
        .fw_ver = "stand-in",
        .max_mr_size = small ? 64 << 20 : UINT64_MAX,
        .max_qp = 1 << 17, .max_cq = 1 << 17, .max_mr = 1 << 17, .max_pd = 1 << 17,
        .max_srq = model->no_srq ? 0 : 1 << 17,
        .max_qp_wr = small ? 128 : 1 << 15,
        .max_srq_wr = small ? 128 : 1 << 15,
        .max_cqe = small ? 4095 : (1 << 22) - 1,
        .max_sge = small ? 2 : MAX_PIECES, .max_sge_rd = 1, .max_srq_sge = 1,
        .max_qp_rd_atom = small ? 2 : MAX_DEPTH,
        .max_qp_init_rd_atom = small ? 2 : MAX_DEPTH,
        .device_cap_flags = model->no_windows ? 0 : IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B,
        .atomic_cap = model->no_atomics ? IBV_ATOMIC_NONE : IBV_ATOMIC_HCA,
        .phys_port_cnt = model->infiniband && !model->future ? 2 : 1,
    };
}

int describe_port(const struct model *model, unsigned port, struct ibv_port_attr *out) {
    if (port < 1 || port > limits_of(model).phys_port_cnt) return EINVAL;
    bool cabled = port == cabled_port(model), active = cabled && model->port != DOWN && model->port != FAILED;
    *out = (struct ibv_port_attr){
        .state = active ? IBV_PORT_ACTIVE : cabled || port == 1 ? IBV_PORT_DOWN : IBV_PORT_INIT,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = model->infiniband ? IBV_MTU_4096 : IBV_MTU_1024,
        .max_msg_sz = model->small ? 64 << 10 : 1 << 30,
        .gid_tbl_len = GID_SLOTS,
        .pkey_tbl_len = model->infiniband ? 4 : 1,
        .lid = model->infiniband && cabled ? 0x100 + number_of(model) : 0,
        .active_width = model->future ? 64 : 2,
        .active_speed = model->future ? 3 : 32,
        .link_layer = model->future ? 9 : model->infiniband ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET,
    };
    return 0;
}

bool find_gid(const struct model *model, unsigned port, unsigned index, struct ibv_gid_entry *out) {
    static const char *const prefixes[GID_SLOTS / 2] = {"fe80::", NULL, "::ffff:192.0.2.0", "2001:db8::"};
    bool is_own = model->pod && index / 2 == GID_SLOTS / 2 - 1;
    if (index >= GID_SLOTS) return false;
    const char *prefix = model->infiniband ? "fe80::" : is_own ? "::ffff:127.0.0.1" : prefixes[index / 2];
    if (!prefix) return false;
    *out = (struct ibv_gid_entry){.gid_index = index, .port_num = port};
    if (!model->infiniband) out->gid_type = index % 2 ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_ROCE_V1;
    inet_pton(AF_INET6, prefix, out->gid.raw);
    if (!is_own && !(model->infiniband && index)) out->gid.raw[15] = 10 * number_of(model) + port;
    // Another namespace's interface may have the number that "lo" has here.
    if (model->pod) out->ndev_ifindex = index < 6 || is_own ? 1 : 99999;
    return true;
}

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *out, size_t size) {
    REQUIRE(size >= sizeof *out, "a port's attributes do not fit");
    return describe_port(context_of(context)->model, port, out);
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *out) {
    struct ibv_port_attr whole;
    int error = query_port(context, port, &whole, sizeof whole);
    if (!error) memcpy(out, &whole, offsetof(struct ibv_port_attr, port_cap_flags2));
    return error;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *out) {
    *out = limits_of(context_of(context)->model);
    out->node_guid = out->sys_image_guid = ibv_get_device_guid(context->device);
    return 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *out) {
    struct ibv_gid_entry entry = {0};
    find_gid(context_of(context)->model, port, index, &entry);
    *out = entry.gid;
    return index < GID_SLOTS ? 0 : -1;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t room,
                             uint32_t flags, size_t entry_size) {
    const struct model *model = context_of(context)->model;
    if (flags || entry_size != sizeof *entries) return -EINVAL;
    // One device makes its callers read slot by slot.
    if (model->first_port_down) return -EOPNOTSUPP;
    size_t count = 0;
    struct ibv_gid_entry entry;
    for (unsigned port = 1; port <= limits_of(model).phys_port_cnt; port++) {
        for (unsigned index = 0; index < GID_SLOTS; index++) {
            if (!find_gid(model, port, index, &entry)) continue;
            if (count == room) return -EINVAL;
            entries[count++] = entry;
        }
    }
    return count;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *out) {
    static const uint16_t keys[] = {0xffff, 0, 0x0042, 0x8042};
    struct ibv_port_attr about;
    if (query_port(context, port, &about, sizeof about) || index >= about.pkey_tbl_len) return errno = EINVAL, -1;
    *out = htons(keys[index]);
    return 0;
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    LOCKED;
    struct model *model = (struct model *)device;
    if (model->open_error || model->port == FAILED) return REFUSE(model->open_error ?: EIO);
    struct context *made = NEW(struct context, 1);
    if (open_events(&made->events) < 0) return free(made), NULL;
    made->model = model;
    made->next = model->contexts;
    model->contexts = made;
    made->extended.sz = sizeof made->extended;
    made->extended.query_port = query_port;
    made->extended.context = (struct ibv_context){
        .device = device,
        .ops = {.poll_cq = poll_cq, .req_notify_cq = req_notify_cq, .post_send = post_send,
                .post_recv = post_recv, .post_srq_recv = post_srq_recv, .alloc_mw = alloc_mw, .dealloc_mw = dealloc_mw},
        .cmd_fd = -1,
        .async_fd = made->events.fd,
        .num_comp_vectors = 1,
        .abi_compat = __VERBS_ABI_IS_EXTENDED,
    };
    if (model->future) raise_event(&made->events, (struct ibv_async_event){.element.port_num = -1, .event_type = 77});
    return &made->extended.context;
}

int ibv_close_device(struct ibv_context *raw) {
    LOCKED;
    struct context *context = context_of(raw);
    REQUIRE(!context->users, "a context is closed before its objects");
    struct context **link = &context->model->contexts;
    while (*link != context) link = &(*link)->next;
    *link = context->next;
    close_events(&context->events);
    free(context);
    return 0;
}
