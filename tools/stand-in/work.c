// Posts requests, and does what they ask. schedule.c and steps.c decide when.

#include "stand_in.h"

// Completes the oldest outstanding request.
void finish_send(struct queue_pair *pair, enum ibv_wc_status status) {
    static const enum ibv_wc_opcode opcodes[] = {IBV_WC_RDMA_WRITE, IBV_WC_RDMA_WRITE, IBV_WC_SEND, IBV_WC_SEND,
                                                 IBV_WC_RDMA_READ, IBV_WC_COMP_SWAP, IBV_WC_FETCH_ADD,
                                                 IBV_WC_LOCAL_INV, IBV_WC_BIND_MW};
    struct send *send = slot(pair, pair->completed++);
    if (!status && !(send->request.send_flags & IBV_SEND_SIGNALED)) return;
    struct ibv_wc wc = {.wr_id = send->request.wr_id, .status = status, .opcode = opcodes[send->request.opcode],
                        .byte_len = is_read(send) || is_atomic(send) ? send->length : 0xdeadbeef};
    complete(pair->qp.send_cq, (struct completion){wc, pair, pair->completed}, false);
}

struct receive *next_receive(struct queue_pair *pair) {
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
    leave_late_packets(pair);
    if (pair->qp.srq && pair->qp.state != IBV_QPS_ERR) {
        pair->interrupted = pair->model->late && !manual && next_receive(pair);
        if (pair->interrupted) {
            pair->interrupted_id = next_receive(pair)->id;
            pair->receives->used++;
            schedule(pair);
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

// Copies the request's bytes from `from` to `to` between its pieces and `remote`, where its first
// byte belongs. If `remote` is null, it only checks the keys.
int transfer(struct queue_pair *pair, const struct send *send, char *remote, uint64_t from, uint64_t to) {
    if (send->data) {
        if (remote) memcpy(remote + from, send->data + from, to - from);
        return IBV_WC_SUCCESS;
    }
    bool inward = is_read(send) || is_atomic(send);
    uint64_t at = 0;
    for (const struct ibv_sge *piece = send->pieces; piece < send->pieces + send->request.num_sge; at += piece++->length) {
        char *local = local_memory(pair, *piece, inward ? IBV_ACCESS_LOCAL_WRITE : 0);
        if (!local) return IBV_WC_LOC_PROT_ERR;
        uint64_t first = MAX(from, at), end = MIN(to, at + piece->length);
        if (!remote || first >= end) continue;
        local += first - at;
        memmove(inward ? local : remote + first, inward ? remote + first : local, end - first);
    }
    return IBV_WC_SUCCESS;
}

// A plain load and store, so that it excludes no CPU's atomics.
static int run_atomic(struct queue_pair *pair, struct queue_pair *peer, struct send *send) {
    __auto_type atomic = send->request.wr.atomic;
    if (pair->model->no_atomics || send->length != 8) return IBV_WC_LOC_QP_OP_ERR;
    if (atomic.remote_addr % 8) return refuse(pair, peer, IBV_WC_REM_INV_REQ_ERR);
    volatile uint64_t *word = (void *)remote_memory(peer, atomic.rkey, atomic.remote_addr, 8, IBV_ACCESS_REMOTE_ATOMIC);
    if (!word) return refuse(pair, peer, IBV_WC_REM_ACCESS_ERR);
    uint64_t old = *word;
    int status = transfer(pair, send, (char *)&old, 0, 8);
    if (send->request.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) *word = old + atomic.compare_add;
    else if (old == atomic.compare_add) *word = atomic.swap;
    return status;
}

char *rdma_target(struct queue_pair *peer, const struct send *send, unsigned access) {
    return remote_memory(peer, send->request.wr.rdma.rkey, send->request.wr.rdma.remote_addr, send->length, access);
}

static int run_rdma(struct queue_pair *pair, struct queue_pair *peer, struct send *send, uint64_t to) {
    if (!send->length) return IBV_WC_SUCCESS;
    char *remote = rdma_target(peer, send, is_read(send) ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE);
    if (!remote) return refuse(pair, peer, IBV_WC_REM_ACCESS_ERR);
    return transfer(pair, send, peer->model->null && send->length > 4096 ? NULL : remote, send->moved, to);
}

static int run_message(struct queue_pair *pair, struct queue_pair *peer, struct send *send) {
    struct ibv_sge room = next_receive(peer)->piece;
    char *remote = local_memory(peer, room, IBV_ACCESS_LOCAL_WRITE);
    bool fits = send->length <= room.length;
    if (fits && (remote || !send->length)) return transfer(pair, send, remote, 0, send->length);
    finish_receive(peer, (struct ibv_wc){.status = fits ? IBV_WC_LOC_PROT_ERR : IBV_WC_LOC_LEN_ERR}, false);
    return refuse(pair, peer, fits ? IBV_WC_REM_OP_ERR : IBV_WC_REM_INV_REQ_ERR);
}

// Lets a write or send land as far as byte `to`. A late packet has no `pair`.
int deliver(struct queue_pair *pair, struct queue_pair *peer, struct send *send, uint64_t to) {
    if (needs_receive(send) && !next_receive(peer)) return IBV_WC_RNR_RETRY_EXC_ERR;
    int status = is_write(send) ? run_rdma(pair, peer, send, to) : run_message(pair, peer, send);
    if (status || !needs_receive(send) || to < send->length) return status;
    struct ibv_wc wc = {.opcode = is_write(send) ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV, .byte_len = send->length,
                        .imm_data = send->request.imm_data,
                        .wc_flags = send->request.opcode == IBV_WR_SEND ? 0 : IBV_WC_WITH_IMM};
    finish_receive(peer, wc, send->request.send_flags & IBV_SEND_SOLICITED);
    return IBV_WC_SUCCESS;
}

static bool is_dead(struct queue_pair *pair) {
    return context_of(pair->qp.context)->dead || pair->model->port == FAILED;
}

enum obstacle obstacle(struct queue_pair *pair, struct send *send) {
    struct context *context = context_of(pair->qp.context);
    if (pair->model->doomed && send->length == 666 && !context->dead) {
        context->dead = true;
        raise_event(&context->events, (struct ibv_async_event){.event_type = IBV_EVENT_DEVICE_FATAL});
    }
    if (is_dead(pair)) return STALLED;
    if (is_local(send)) return CLEAR;
    if (is_cut(pair)) return CUT;
    struct queue_pair *peer = peer_of(pair);
    if (send->ran || !peer) return CLEAR;
    if (peer->qp.state < IBV_QPS_RTR || (pair->model->small && send->length == 555)) return STALLED;
    if (!needs_receive(send) || next_receive(peer)) return CLEAR;
    pair->model->counts[NOT_READY] += !send->found_no_receive;
    send->found_no_receive = true;
    return pair->attributes.rnr_retry == 7 ? STALLED : CLEAR;
}

static int outcome(struct queue_pair *pair, struct send *send, uint64_t to) {
    if (send->request.opcode == IBV_WR_BIND_MW) return bind_window(pair, send);
    if (send->request.opcode == IBV_WR_LOCAL_INV) return invalidate_window(pair, send->request.invalidate_rkey);
    struct queue_pair *peer = peer_of(pair);
    const struct ibv_qp_attr *here = &pair->attributes;
    if (send->length > pair->max_message) return IBV_WC_LOC_LEN_ERR;
    if (!peer) return IBV_WC_RETRY_EXC_ERR;
    if (here->path_mtu != peer->attributes.path_mtu) return refuse(pair, peer, IBV_WC_REM_INV_REQ_ERR);
    if (!is_read(send) && !is_atomic(send)) return deliver(pair, peer, send, to);
    if (!here->max_rd_atomic || here->max_rd_atomic > peer->attributes.max_dest_rd_atomic)
        return refuse(pair, peer, IBV_WC_REM_INV_REQ_ERR);
    return is_read(send) ? run_rdma(pair, peer, send, to) : run_atomic(pair, peer, send);
}

// Lets a request that has no obstacle take effect, as far as byte `to`.
void run(struct queue_pair *pair, struct send *send, uint64_t to) {
    send->status = outcome(pair, send, to);
    send->ran = send->status || to == send->length;
    if (send->status || is_atomic(send)) return;
    pair->model->counts[is_read(send) ? READ_BYTES : is_write(send) ? WRITTEN_BYTES : SENT_BYTES] += to - send->moved;
    send->moved = to;
}

static int add_send(struct queue_pair *pair, struct ibv_send_wr *request) {
    if (request->opcode > (pair->model->no_windows ? IBV_WR_ATOMIC_FETCH_AND_ADD : IBV_WR_BIND_MW)) return EINVAL;
    if (pair->posted - pair->freed == pair->cap.max_send_wr || (uint32_t)request->num_sge > pair->cap.max_send_sge) return ENOMEM;
    struct send *send = slot(pair, pair->posted);
    send->request = *request;
    send->data = request->send_flags & IBV_SEND_INLINE ? pair->inlined + (send - pair->ring) * pair->cap.max_inline_data : NULL;
    send->length = send->moved = send->arrives_at = send->fails_at = 0;
    send->ran = send->found_no_receive = false;
    send->posted_at = pair->model->rate ? now() : 0;
    if (is_read(send) && request->num_sge > 1) return EINVAL;
    if (request->opcode == IBV_WR_BIND_MW) {
        if (request->bind_mw.bind_info.length > 1ul << 31) return EOPNOTSUPP;
        if (request->imm_data) return EINVAL;
        send->window_key = request->bind_mw.mw->rkey;
        send->registration_key = request->bind_mw.bind_info.mr->lkey;
    }
    for (int i = 0; i < request->num_sge; i++) {
        struct ibv_sge piece = send->pieces[i] = request->sg_list[i];
        REQUIRE(piece.length, "an empty piece means 2 GiB to some adapters");
        if (send->data) {
            REQUIRE(!is_read(send) && !is_atomic(send), "only sends and writes can be inline");
            if (send->length + piece.length > pair->cap.max_inline_data) return ENOMEM;
            memcpy(send->data + send->length, (void *)piece.addr, piece.length);
        }
        send->length += piece.length;
    }
    pair->posted++;
    pair->model->counts[REQUESTS]++;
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
    pair->model->counts[DOORBELLS]++;
    REQUIRE(!pair->model->small || worst_case(qp->send_cq) <= (uint64_t)qp->send_cq->cqe, "a failure would overrun a completion queue");
    if (qp->state == IBV_QPS_ERR) fail(pair);
    else schedule(pair);
    return error;
}
