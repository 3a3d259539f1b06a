// Posts and runs sends, writes, reads and atomics.

#include "stand_in.h"

#include <unistd.h>

// Not a status: the request has to wait for its peer.
enum { STALLED = -1 };

static bool any_stalled, late_work;
static pthread_cond_t doorbell = PTHREAD_COND_INITIALIZER;

static void ring_doorbell(void);

static struct send *slot(struct queue_pair *pair, uint64_t index) {
    return &pair->ring[index % pair->cap.max_send_wr];
}

static bool is_atomic(const struct send *send) {
    return send->request.opcode == IBV_WR_ATOMIC_CMP_AND_SWP || send->request.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

static bool is_read(const struct send *send) { return send->request.opcode == IBV_WR_RDMA_READ; }

static void finish_send(struct queue_pair *pair, enum ibv_wc_status status) {
    static const enum ibv_wc_opcode opcodes[] = {IBV_WC_RDMA_WRITE, IBV_WC_RDMA_WRITE, IBV_WC_SEND, IBV_WC_SEND,
                                                 IBV_WC_RDMA_READ, IBV_WC_COMP_SWAP, IBV_WC_FETCH_ADD};
    struct send *send = slot(pair, pair->completed++);
    if (!status && !(send->request.send_flags & IBV_SEND_SIGNALED)) return;
    struct ibv_wc wc = {.wr_id = send->request.wr_id, .status = status, .opcode = opcodes[send->request.opcode],
                        .byte_len = is_read(send) || is_atomic(send) ? send->length : 0xdeadbeef};
    complete(pair->qp.send_cq, (struct completion){wc, pair, pair->completed}, false);
}

static struct receive *next_receive(struct queue_pair *pair) {
    struct receives *queue = pair->receives;
    return queue->used < queue->posted ? &queue->ring[queue->used % queue->capacity] : NULL;
}

static void finish_receive(struct queue_pair *pair, struct ibv_wc wc, bool solicited) {
    wc.wr_id = next_receive(pair)->id;
    pair->receives->used++;
    complete(pair->qp.recv_cq, (struct completion){wc, pair, 0}, solicited);
}

// Moves to the error state, and flushes what is outstanding.
void fail(struct queue_pair *pair) {
    if (pair->qp.srq && pair->qp.state != IBV_QPS_ERR) {
        pair->interrupted = pair->model->late && next_receive(pair);
        if (pair->interrupted) {
            pair->interrupted_id = next_receive(pair)->id;
            pair->receives->used++;
            ring_doorbell();
        } else {
            raise_pair_event(pair, IBV_EVENT_QP_LAST_WQE_REACHED);
        }
    }
    pair->qp.state = IBV_QPS_ERR;
    while (pair->completed < pair->posted) finish_send(pair, IBV_WC_WR_FLUSH_ERR);
    while (!pair->qp.srq && next_receive(pair)) finish_receive(pair, (struct ibv_wc){.status = IBV_WC_WR_FLUSH_ERR}, false);
}

// The peer turns a request down, and fails too.
static int refuse(struct queue_pair *pair, struct queue_pair *peer, int status) {
    raise_pair_event(peer, status == IBV_WC_REM_ACCESS_ERR ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR);
    if (peer != pair) fail(peer);
    return status;
}

// Copies between the request's pieces and `remote`.
static int transfer(struct queue_pair *pair, struct send *send, char *remote) {
    if (send->request.send_flags & IBV_SEND_INLINE) {
        if (send->length) memcpy(remote, send->inlined, send->length);
        return IBV_WC_SUCCESS;
    }
    bool inward = is_read(send) || is_atomic(send);
    for (struct ibv_sge *piece = send->pieces; piece < send->pieces + send->request.num_sge; remote += piece++->length) {
        char *local = translate(pair->qp.pd, piece->lkey, piece->addr, piece->length, inward ? IBV_ACCESS_LOCAL_WRITE : 0);
        if (!local) return IBV_WC_LOC_PROT_ERR;
        memmove(inward ? local : remote, inward ? remote : local, piece->length);
    }
    return IBV_WC_SUCCESS;
}

static char *target(struct queue_pair *peer, uint32_t key, uint64_t address, uint64_t length, unsigned access) {
    return peer->attributes.qp_access_flags & access ? translate(peer->qp.pd, key, address, length, access) : NULL;
}

// A plain load and store, so that it excludes no CPU's atomics.
static int run_atomic(struct queue_pair *pair, struct queue_pair *peer, struct send *send) {
    __auto_type atomic = send->request.wr.atomic;
    if (pair->model->no_atomics || send->length != 8) return IBV_WC_LOC_QP_OP_ERR;
    if (atomic.remote_addr % 8) return refuse(pair, peer, IBV_WC_REM_INV_REQ_ERR);
    volatile uint64_t *word = (void *)target(peer, atomic.rkey, atomic.remote_addr, 8, IBV_ACCESS_REMOTE_ATOMIC);
    if (!word) return refuse(pair, peer, IBV_WC_REM_ACCESS_ERR);
    uint64_t old = *word;
    int status = transfer(pair, send, (char *)&old);
    if (send->request.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) *word = old + atomic.compare_add;
    else if (old == atomic.compare_add) *word = atomic.swap;
    return status;
}

static int run_rdma(struct queue_pair *pair, struct queue_pair *peer, struct send *send) {
    if (!send->length) return IBV_WC_SUCCESS;
    unsigned access = is_read(send) ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
    char *remote = target(peer, send->request.wr.rdma.rkey, send->request.wr.rdma.remote_addr, send->length, access);
    return remote ? transfer(pair, send, remote) : refuse(pair, peer, IBV_WC_REM_ACCESS_ERR);
}

static int run_message(struct queue_pair *pair, struct queue_pair *peer, struct send *send) {
    struct ibv_sge room = next_receive(peer)->piece;
    char *remote = translate(peer->qp.pd, room.lkey, room.addr, room.length, IBV_ACCESS_LOCAL_WRITE);
    bool fits = send->length <= room.length;
    if (fits && (remote || !send->length)) return transfer(pair, send, remote);
    finish_receive(peer, (struct ibv_wc){.status = fits ? IBV_WC_LOC_PROT_ERR : IBV_WC_LOC_LEN_ERR}, false);
    return refuse(pair, peer, fits ? IBV_WC_REM_OP_ERR : IBV_WC_REM_INV_REQ_ERR);
}

static int run(struct queue_pair *pair, struct send *send) {
    struct queue_pair *peer = peer_of(pair);
    const struct ibv_qp_attr *here = &pair->attributes;
    struct ibv_port_attr port;
    describe_port(pair->model, here->port_num, &port);
    struct context *context = context_of(pair->qp.context);
    if (pair->model->doomed && send->length == 666 && !context->dead) {
        context->dead = true;
        raise_event(&context->events, (struct ibv_async_event){.event_type = IBV_EVENT_DEVICE_FATAL});
    }
    if (context->dead) return STALLED;
    if (send->length > port.max_msg_sz) return IBV_WC_LOC_LEN_ERR;
    if (!peer) return IBV_WC_RETRY_EXC_ERR;
    if (peer->qp.state < IBV_QPS_RTR || (pair->model->small && send->length == 555)) return STALLED;
    if (here->path_mtu != peer->attributes.path_mtu) return refuse(pair, peer, IBV_WC_REM_INV_REQ_ERR);
    if (is_read(send) || is_atomic(send)) {
        if (!here->max_rd_atomic || here->max_rd_atomic > peer->attributes.max_dest_rd_atomic)
            return refuse(pair, peer, IBV_WC_REM_INV_REQ_ERR);
        return is_read(send) ? run_rdma(pair, peer, send) : run_atomic(pair, peer, send);
    }
    enum ibv_wr_opcode opcode = send->request.opcode;
    if (opcode == IBV_WR_RDMA_WRITE) return run_rdma(pair, peer, send);
    if (!next_receive(peer)) return here->rnr_retry == 7 ? STALLED : IBV_WC_RNR_RETRY_EXC_ERR;

    bool writes = opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    int status = writes ? run_rdma(pair, peer, send) : run_message(pair, peer, send);
    struct ibv_wc wc = {.opcode = writes ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV, .byte_len = send->length,
                        .imm_data = send->request.imm_data, .wc_flags = opcode == IBV_WR_SEND ? 0 : IBV_WC_WITH_IMM};
    if (!status) finish_receive(peer, wc, send->request.send_flags & IBV_SEND_SOLICITED);
    return status;
}

// Whether it has now run, and succeeded.
static bool try_to_run(struct queue_pair *pair, struct send *send) {
    if (!send->ran) {
        int status = run(pair, send);
        if (status == STALLED) return any_stalled = true, false;
        send->status = status;
        send->ran = true;
    }
    return !send->status;
}

// Runs the writes and sends that wait behind reads, up to a fence or an atomic.
static void overtake_reads(struct queue_pair *pair) {
    for (uint64_t i = pair->completed + 1; i < pair->posted; i++) {
        struct send *send = slot(pair, i);
        if (send->request.send_flags & IBV_SEND_FENCE || is_atomic(send)) return;
        if (!is_read(send) && !try_to_run(pair, send)) return;
    }
}

static void advance(struct queue_pair *pair) {
    if (pair->interrupted) {
        struct ibv_wc wc = {.wr_id = pair->interrupted_id, .status = IBV_WC_WR_FLUSH_ERR};
        complete(pair->qp.recv_cq, (struct completion){wc, pair, 0}, false);
        raise_pair_event(pair, IBV_EVENT_QP_LAST_WQE_REACHED);
        pair->interrupted = false;
    }
    while (pair->completed < pair->posted) {
        struct send *send = slot(pair, pair->completed);
        if (pair->model->late && is_read(send)) overtake_reads(pair);
        bool succeeded = try_to_run(pair, send);
        if (!send->ran) return;
        finish_send(pair, send->status);
        if (!succeeded) fail(pair), any_stalled = true;
    }
}

static void advance_all(bool late) {
    for (uint32_t i = 0; i < pairs.size; i++) {
        struct queue_pair *pair = pairs.slots[i];
        if (pair && pair->model->late == late) advance(pair);
    }
}

static void *run_late_work(void *unused) {
    pthread_mutex_lock(&lock);
    for (;;) {
        while (!late_work) pthread_cond_wait(&doorbell, &lock);
        pthread_mutex_unlock(&lock);
        usleep(200);
        pthread_mutex_lock(&lock);
        late_work = false;
        advance_all(true);
    }
    return unused;
}

static void ring_doorbell(void) {
    static pthread_t thread;
    REQUIRE(thread || !pthread_create(&thread, NULL, run_late_work, NULL), "cannot start a thread");
    late_work = true;
    pthread_cond_signal(&doorbell);
}

void retry_stalled(void) {
    if (!any_stalled) return;
    any_stalled = false;
    advance_all(false);
    late_work = true;
    pthread_cond_signal(&doorbell);
}

static int add_send(struct queue_pair *pair, struct ibv_send_wr *request) {
    if (request->opcode > IBV_WR_ATOMIC_FETCH_AND_ADD) return EINVAL;
    if (pair->posted - pair->freed == pair->cap.max_send_wr || (uint32_t)request->num_sge > pair->cap.max_send_sge) return ENOMEM;
    struct send *send = slot(pair, pair->posted);
    send->request = *request;
    send->length = send->ran = 0;
    if (is_read(send) && request->num_sge > 1) return EINVAL;
    for (int i = 0; i < request->num_sge; i++) {
        struct ibv_sge piece = send->pieces[i] = request->sg_list[i];
        REQUIRE(piece.length, "an empty piece means 2 GiB to some adapters");
        if (request->send_flags & IBV_SEND_INLINE) {
            REQUIRE(!is_read(send) && !is_atomic(send), "only sends and writes can be inline");
            if (send->length + piece.length > pair->cap.max_inline_data) return ENOMEM;
            memcpy(send->inlined + send->length, (void *)piece.addr, piece.length);
        }
        send->length += piece.length;
    }
    pair->posted++;
    return 0;
}

// How many entries a completion queue would need if all its queue pairs failed now.
static uint64_t worst_case(struct ibv_cq *cq) {
    struct completion_queue *queue = (void *)cq;
    uint64_t entries = queue->written - queue->polled;
    for (uint32_t i = 0; i < pairs.size; i++) {
        struct queue_pair *pair = pairs.slots[i];
        if (pair && pair->qp.send_cq == cq) entries += pair->posted - pair->completed;
    }
    return entries;
}

int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused) {
    LOCKED;
    struct queue_pair *pair = (void *)qp;
    REQUIRE(qp->state >= IBV_QPS_RTS, "work is posted before the queue pair is ready to send");
    int error = 0;
    while (request && !(error = add_send(pair, request))) request = request->next;
    if (error) *refused = request;
    REQUIRE(!pair->model->small || worst_case(qp->send_cq) <= (uint64_t)qp->send_cq->cqe, "a failure would overrun a completion queue");
    if (qp->state == IBV_QPS_ERR) {
        fail(pair);
    } else if (pair->model->late) {
        ring_doorbell();
    } else {
        advance(pair);
    }
    return error;
}
