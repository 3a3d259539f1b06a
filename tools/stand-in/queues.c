// Completion queues and receive queues.

#include "stand_in.h"

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *cq_context,
                             struct ibv_comp_channel *channel, int vector) {
    LOCKED;
    if (entries < 1 || entries > limits_of(context_of(context)->model).max_cqe || vector) return REFUSE(EINVAL);
    if (!lock_bytes(context_of(context)->model, ring_bytes(entries + 1, 64))) return REFUSE(ENOMEM);
    struct completion_queue *made = NEW(struct completion_queue, 1);
    made->cq = (struct ibv_cq){.context = context, .channel = channel, .cq_context = cq_context, .cqe = entries};
    made->ring = NEW(struct completion, entries);
    context_of(context)->users++;
    if (channel) channel->refcnt++;
    return &made->cq;
}

int ibv_destroy_cq(struct ibv_cq *cq) {
    LOCKED;
    struct completion_queue *queue = (void *)cq;
    REQUIRE(!queue->users, "a completion queue is destroyed before its queue pairs");
    if (cq->channel) {
        forget_events(&((struct channel *)cq->channel)->events, cq);
        cq->channel->refcnt--;
    }
    forget_events(&context_of(cq->context)->events, cq);
    context_of(cq->context)->users--;
    lock_bytes(context_of(cq->context)->model, -ring_bytes(cq->cqe + 1, 64));
    free(queue->ring);
    free(queue);
    return 0;
}

void complete(struct ibv_cq *cq, struct completion entry, bool solicited) {
    struct completion_queue *queue = (void *)cq;
    struct ibv_async_event event = {.element.cq = cq, .event_type = IBV_EVENT_CQ_ERR};
    if (!queue->overrun && queue->written - queue->polled == (uint64_t)cq->cqe) {
        queue->overrun = true;
        raise_event(&context_of(cq->context)->events, event);
    }
    if (queue->overrun) return;
    struct ibv_wc *wc = &entry.wc;
    if (wc->status) {
        // Only four fields are defined after a failure. The rest look as plausible as they can.
        *wc = (struct ibv_wc){.wr_id = wc->wr_id, .status = wc->status, .vendor_err = 0x88, .byte_len = 0x7fffffff,
                              .opcode = entry.frees ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_SEND,
                              .imm_data = ~0u, .wc_flags = ~0u};
        if (entry.pair->model->future && wc->status != IBV_WC_WR_FLUSH_ERR) wc->status = 99;
    }
    wc->qp_num = entry.pair->qp.qp_num;
    queue->ring[queue->written++ % cq->cqe] = entry;
    if (queue->armed == ARMED || (queue->armed == ARMED_FOR_SOLICITED && (solicited || wc->status))) {
        queue->armed = IDLE;
        raise_event(&((struct channel *)cq->channel)->events, event);
    }
}

static void free_slots(const struct completion *entry) {
    if (entry->frees) entry->pair->freed = entry->frees;
    else entry->pair->receives->freed++;
}

void erase_completions(struct ibv_cq *cq, struct queue_pair *pair) {
    struct completion_queue *queue = (void *)cq;
    uint64_t kept = queue->polled;
    for (uint64_t i = queue->polled; i < queue->written; i++) {
        struct completion *entry = &queue->ring[i % cq->cqe];
        if (entry->pair == pair) free_slots(entry);
        else queue->ring[kept++ % cq->cqe] = *entry;
    }
    queue->written = kept;
}

int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *out) {
    LOCKED;
    struct completion_queue *queue = (void *)cq;
    if (queue->overrun) return -EOVERFLOW;
    int count = 0;
    while (count < room && queue->polled < queue->written) {
        struct completion *entry = &queue->ring[queue->polled++ % cq->cqe];
        free_slots(entry);
        out[count++] = entry->wc;
    }
    return count;
}

int req_notify_cq(struct ibv_cq *cq, int solicited_only) {
    LOCKED;
    struct completion_queue *queue = (void *)cq;
    REQUIRE(cq->channel, "a completion queue without a channel is armed");
    if (queue->armed != ARMED) queue->armed = solicited_only ? ARMED_FOR_SOLICITED : ARMED;
    return 0;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *wanted) {
    LOCKED;
    uint32_t capacity = wanted->attr.max_wr, limit = limits_of(context_of(pd->context)->model).max_srq_wr;
    if (!capacity || capacity > limit || wanted->attr.max_sge > 1) return REFUSE(EINVAL);
    struct shared_queue *made = NEW(struct shared_queue, 1);
    made->srq = (struct ibv_srq){.context = pd->context, .pd = pd};
    made->receives = (struct receives){.ring = NEW(struct receive, capacity), .capacity = capacity};
    ((struct domain *)pd)->users++;
    return &made->srq;
}

int ibv_destroy_srq(struct ibv_srq *srq) {
    LOCKED;
    struct shared_queue *queue = (void *)srq;
    REQUIRE(!queue->users, "a shared receive queue is destroyed before its queue pairs");
    ((struct domain *)srq->pd)->users--;
    free(queue->receives.ring);
    free(queue);
    return 0;
}

static int add_receives(struct receives *queue, struct ibv_recv_wr *request, struct ibv_recv_wr **refused) {
    for (; request; request = request->next) {
        if (request->num_sge > 1) return *refused = request, EINVAL;
        if (queue->posted - queue->freed == queue->capacity) return *refused = request, ENOMEM;
        struct ibv_sge piece = request->num_sge ? *request->sg_list : (struct ibv_sge){0};
        REQUIRE(piece.length || !request->num_sge, "an empty piece means 2 GiB to some adapters");
        queue->ring[queue->posted++ % queue->capacity] = (struct receive){request->wr_id, piece};
    }
    return 0;
}

int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **refused) {
    LOCKED;
    struct queue_pair *pair = (void *)qp;
    REQUIRE(!qp->srq && qp->state != IBV_QPS_RESET, "a receive is posted to a queue pair that takes none");
    int error = add_receives(&pair->own, request, refused);
    if (qp->state == IBV_QPS_ERR) fail(pair);
    struct queue_pair *peer = TAILQ_EMPTY(&waiting) ? NULL : peer_of(pair);
    if (peer && peer->is_waiting) schedule(peer);
    return error;
}

int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *request, struct ibv_recv_wr **refused) {
    LOCKED;
    int error = add_receives(&((struct shared_queue *)srq)->receives, request, refused);
    retry_waiting();
    return error;
}
