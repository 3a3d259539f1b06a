// The stand-in's objects. Each starts with, or ends in, the structure that its user sees.
// One lock guards them all.

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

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

enum { MAX_PIECES = 4, MAX_INLINE = 220, MAX_DEPTH = 16, GID_SLOTS = 16 };

// What sets a device apart. Zero stands for an ordinary RoCE adapter's value.
struct model {
    struct ibv_device device;
    bool infiniband, first_port_down, no_atomics, no_srq, doomed, small, late, slow, future;
    int open_error;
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
    const struct model *model;
    struct events events;
    unsigned users;
    bool dead;
    struct verbs_context extended;
};

struct domain {
    struct ibv_pd pd;
    unsigned users;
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
    char inlined[MAX_INLINE];
    uint64_t length;
    bool ran;
    enum ibv_wc_status status;
};

struct queue_pair {
    struct ibv_qp qp;
    const struct model *model;
    struct ibv_qp_cap cap;
    struct ibv_qp_attr attributes;
    struct send *ring;
    uint64_t posted, completed, freed;
    struct receives own, *receives;
    // A shared receive that was being filled when the queue pair failed, and is not flushed yet.
    bool interrupted;
    uint64_t interrupted_id;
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
    uint32_t size;
};

static inline uint32_t table_add(struct table *table, void *item) {
    uint32_t slot = 0;
    while (slot < table->size && table->slots[slot]) slot++;
    if (slot == table->size) table->slots = realloc(table->slots, ++table->size * sizeof item);
    table->slots[slot] = item;
    return slot;
}

static inline void *table_get(const struct table *table, uint32_t slot) {
    return slot < table->size ? table->slots[slot] : NULL;
}

static inline struct context *context_of(struct ibv_context *context) {
    return (void *)((char *)context - offsetof(struct context, extended.context));
}

// devices.c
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
char *translate(struct ibv_pd *, uint32_t key, uint64_t address, uint64_t length, unsigned access);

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

// work.c
int post_send(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);
void fail(struct queue_pair *);
void retry_stalled(void);
