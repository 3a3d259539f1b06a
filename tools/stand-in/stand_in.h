// The stand-in's objects. Each starts with, or ends in, the structure that its user sees.
// One lock guards them all.

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/queue.h>

#undef ibv_query_port
#undef ibv_reg_mr

extern pthread_mutex_t lock;

static inline void unlock(int *unused) {
    (void)unused;
    pthread_mutex_unlock(&lock);
}

// Holds the lock to the end of the block.
#define LOCKED __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock)
// For mistakes that an adapter would answer with a hang, a leak or corrupt data.
#define REQUIRE(holds, mistake) \
    ((holds) ? (void)0 : (fputs("stand-in: " mistake "\n", stderr), abort()))
#define REFUSE(number) (errno = (number), NULL)
#define NEW(type, count) ((type *)calloc((count), sizeof(type)))

enum { MAX_PIECES = 4, MAX_DEPTH = 16, GID_SLOTS = 16 };

// control.c says what each is.
enum count {
    REQUESTS, DOORBELLS, SENT_BYTES, WRITTEN_BYTES, READ_BYTES, NOT_READY, REGISTRATIONS, BINDS, CREATED_PAIRS,
    REGISTERED_BYTES, QUEUE_PAIRS, READABLE_BYTES, WRITABLE_BYTES, LOCKED_BYTES, COUNTS
};

// What sets a device apart, and its state. Zero stands for an ordinary RoCE adapter's value.
struct model {
    struct ibv_device device;
    bool infiniband, first_port_down, no_atomics, no_srq, doomed, small, late, slow, future;
    bool no_windows, null, limited, pod, old_kernel, rail;
    int open_error;

    enum { UP, DOWN, DROPPING, FAILED } port;
    uint64_t rate, wire_free_at, counts[COUNTS];
    struct context *contexts;
};

struct event {
    struct ibv_async_event what;
    struct event *next;
};

// The descriptor counts the events in the list.
struct events {
    int fd;
    struct event *first;
};

struct context {
    struct model *model;
    struct context *next;
    struct events events;
    unsigned users;
    bool dead;
    struct verbs_context extended;
};

struct domain {
    struct ibv_pd pd;
    unsigned users;
    // A deregistration has failed.
    bool is_stuck;
};

struct channel {
    struct ibv_comp_channel channel;
    struct events events;
};

struct receive {
    uint64_t id;
    struct ibv_sge piece;
};

// Counters only grow. A slot is in use from `posted` until its completion is polled.
struct receives {
    struct receive *ring;
    uint64_t capacity, posted, used, freed;
};

struct shared_queue {
    struct ibv_srq srq;
    struct receives receives;
    unsigned users;
};

struct send {
    struct ibv_send_wr request;
    struct ibv_sge pieces[MAX_PIECES];
    // Its bytes, if they have been copied from its pieces.
    char *data;
    // Of a bind: the keys that its window and its registration had when it was posted.
    uint32_t window_key, registration_key;
    uint64_t length, moved;
    // Nanoseconds, or 0 where there has been no need to know.
    uint64_t posted_at, arrives_at, fails_at;
    bool ran, found_no_receive;
    enum ibv_wc_status status;
};

struct queue_pair {
    struct ibv_qp qp;
    struct model *model;
    struct ibv_qp_cap cap;
    struct ibv_qp_attr attributes;
    struct send *ring;
    char *inlined;
    uint32_t max_message;
    unsigned windows;
    // Unlike its number, this is never used again. The second is that of a peer known to be in reach.
    uint64_t serial, peer_serial;
    uint64_t posted, completed, freed;
    struct receives own, *receives;
    // A shared receive that was being filled when the queue pair failed, and is not flushed yet.
    bool interrupted;
    uint64_t interrupted_id;
    bool is_waiting, has_stopped;
    uint64_t wakes_at;
    TAILQ_ENTRY(queue_pair) link;
};

struct completion {
    struct ibv_wc wc;
    struct queue_pair *pair;
    // Polling it frees the send slots before this one. A receive has 0.
    uint64_t frees;
};

struct completion_queue {
    struct ibv_cq cq;
    struct completion *ring;
    uint64_t written, polled;
    enum { IDLE, ARMED, ARMED_FOR_SOLICITED } armed;
    bool overrun;
    unsigned users;
};

// Gives out the lowest free slot, so that a stale key or number soon names something else.
struct table {
    void **slots;
    // No slot below `full` is free.
    uint32_t size, full;
};

static inline uint32_t table_add(struct table *table, void *item) {
    uint32_t slot = table->full;
    while (slot < table->size && table->slots[slot]) slot++;
    if (slot == table->size) table->slots = realloc(table->slots, ++table->size * sizeof item);
    table->slots[slot] = item;
    table->full = slot + 1;
    return slot;
}

static inline void table_remove(struct table *table, uint32_t slot) {
    table->slots[slot] = NULL;
    table->full = MIN(table->full, slot);
}

static inline void *table_get(const struct table *table, uint32_t slot) {
    return slot < table->size ? table->slots[slot] : NULL;
}

static inline struct context *context_of(struct ibv_context *context) {
    return (void *)((char *)context - offsetof(struct context, extended.context));
}

static inline struct send *slot(struct queue_pair *pair, uint64_t index) {
    return &pair->ring[index % pair->cap.max_send_wr];
}

static inline bool is_either(const struct send *send, enum ibv_wr_opcode one, enum ibv_wr_opcode other) {
    return send->request.opcode == one || send->request.opcode == other;
}

static inline bool is_read(const struct send *send) { return send->request.opcode == IBV_WR_RDMA_READ; }
static inline bool is_write(const struct send *send) { return is_either(send, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM); }
static inline bool is_local(const struct send *send) { return is_either(send, IBV_WR_BIND_MW, IBV_WR_LOCAL_INV); }

static inline bool is_atomic(const struct send *send) {
    return is_either(send, IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD);
}

static inline bool needs_receive(const struct send *send) {
    return is_either(send, IBV_WR_SEND, IBV_WR_SEND_WITH_IMM) || send->request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

// devices.c
struct model *model_named(const char *);
uint64_t total(enum count);
unsigned cabled_port(const struct model *);
struct ibv_device_attr limits_of(const struct model *);
int describe_port(const struct model *, unsigned port, struct ibv_port_attr *);
bool find_gid(const struct model *, unsigned port, unsigned index, struct ibv_gid_entry *);

// events.c
int open_events(struct events *);
void close_events(struct events *);
void raise_event(struct events *, struct ibv_async_event);
void raise_pair_event(struct queue_pair *, enum ibv_event_type);
void forget_events(struct events *, void *object);

// memory.c
extern unsigned failing_deregistrations;
bool lock_bytes(struct model *, int64_t bytes);
int64_t ring_bytes(uint64_t entries, uint64_t entry_size);
struct ibv_mw *alloc_mw(struct ibv_pd *, enum ibv_mw_type);
int dealloc_mw(struct ibv_mw *);
int bind_window(struct queue_pair *, const struct send *);
int invalidate_window(struct queue_pair *, uint32_t rkey);
char *local_memory(struct queue_pair *, struct ibv_sge, unsigned access);
char *remote_memory(struct queue_pair *, uint32_t rkey, uint64_t address, uint64_t length, unsigned access);

// queues.c
void complete(struct ibv_cq *, struct completion, bool solicited);
void erase_completions(struct ibv_cq *, struct queue_pair *);
int poll_cq(struct ibv_cq *, int, struct ibv_wc *);
int req_notify_cq(struct ibv_cq *, int);
int post_recv(struct ibv_qp *, struct ibv_recv_wr *, struct ibv_recv_wr **);
int post_srq_recv(struct ibv_srq *, struct ibv_recv_wr *, struct ibv_recv_wr **);

// queue_pairs.c
extern struct table pairs;
struct queue_pair *peer_of(struct queue_pair *);
bool is_cut(struct queue_pair *);

// schedule.c
// The queue pairs that have outstanding work.
extern TAILQ_HEAD(waiting, queue_pair) waiting;
uint64_t now(void);
void set_waiting(struct queue_pair *, bool);
void schedule(struct queue_pair *);
void retry_waiting(void);

// steps.c
extern bool manual;
bool step(uint64_t choice);
void leave_late_packets(struct queue_pair *);
void lose_late_packets(struct queue_pair *target);

// work.c
// A request that is stalled waits without end, and one that is cut off until its retries run out.
enum obstacle { CLEAR, STALLED, CUT };
enum obstacle obstacle(struct queue_pair *, struct send *);
void run(struct queue_pair *, struct send *, uint64_t to);
int deliver(struct queue_pair *, struct queue_pair *peer, struct send *, uint64_t to);
int transfer(struct queue_pair *, const struct send *, char *remote, uint64_t from, uint64_t to);
char *rdma_target(struct queue_pair *peer, const struct send *, unsigned access);
struct receive *next_receive(struct queue_pair *);
void finish_send(struct queue_pair *, enum ibv_wc_status);
int post_send(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);
void fail(struct queue_pair *);
