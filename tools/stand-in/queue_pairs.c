// Queue pairs, their states, and whether two of them reach each other.

#include "stand_in.h"

struct table pairs;
enum { FIRST_NUMBER = 0x100 };

static void count_user(struct ibv_qp *qp, int change) {
    context_of(qp->context)->model->counts[QUEUE_PAIRS] += change;
    ((struct domain *)qp->pd)->users += change;
    ((struct completion_queue *)qp->send_cq)->users += change;
    ((struct completion_queue *)qp->recv_cq)->users += change;
    if (qp->srq) ((struct shared_queue *)qp->srq)->users += change;
}

// A send entry has room for binding a window, and then for its pieces or its inline bytes.
static int64_t rings_of(struct ibv_qp_cap cap) {
    uint64_t entry = roundup(192 + MAX(16 * cap.max_send_sge, 4 + cap.max_inline_data), 64);
    return ring_bytes(cap.max_send_wr, entry) + ring_bytes(cap.max_recv_wr, 16);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted) {
    LOCKED;
    static uint64_t serial;
    struct model *model = context_of(pd->context)->model;
    struct ibv_device_attr limits = limits_of(model);
    struct ibv_qp_cap cap = wanted->cap;
    REQUIRE(model->device.transport_type == IBV_TRANSPORT_IB, "a device that cannot be driven is used");
    if (!cap.max_send_wr || cap.max_send_wr > (uint32_t)limits.max_qp_wr || cap.max_recv_wr > (uint32_t)limits.max_qp_wr ||
        cap.max_send_sge > (uint32_t)limits.max_sge || cap.max_inline_data > (model->small ? 48 : model->limited ? 828 : 220) ||
        wanted->send_cq->context != pd->context || wanted->recv_cq->context != pd->context || wanted->sq_sig_all)
        return REFUSE(EINVAL);
    if (model->port == FAILED) return REFUSE(EIO);
    if (!lock_bytes(model, rings_of(cap))) return REFUSE(ENOMEM);

    struct queue_pair *made = NEW(struct queue_pair, 1);
    made->qp = (struct ibv_qp){.context = pd->context, .qp_context = wanted->qp_context, .pd = pd,
                               .send_cq = wanted->send_cq, .recv_cq = wanted->recv_cq, .srq = wanted->srq,
                               .qp_num = FIRST_NUMBER + table_add(&pairs, made), .qp_type = wanted->qp_type};
    made->model = model;
    made->cap = cap;
    made->ring = NEW(struct send, cap.max_send_wr);
    made->inlined = malloc(cap.max_send_wr * cap.max_inline_data + 1);
    made->serial = ++serial;
    made->own = (struct receives){.ring = NEW(struct receive, cap.max_recv_wr), .capacity = cap.max_recv_wr};
    made->receives = wanted->srq ? &((struct shared_queue *)wanted->srq)->receives : &made->own;
    count_user(&made->qp, 1);
    model->counts[CREATED_PAIRS]++;
    return &made->qp;
}

int ibv_destroy_qp(struct ibv_qp *qp) {
    LOCKED;
    struct queue_pair *pair = (void *)qp;
    REQUIRE(!pair->windows, "a queue pair is destroyed while a window is bound to it, which some devices refuse");
    leave_late_packets(pair);
    lose_late_packets(pair);
    set_waiting(pair, false);
    lock_bytes(pair->model, -rings_of(pair->cap));
    erase_completions(qp->send_cq, pair);
    erase_completions(qp->recv_cq, pair);
    forget_events(&context_of(qp->context)->events, qp);
    pair->receives->freed += pair->interrupted;
    count_user(qp, -1);
    table_remove(&pairs, qp->qp_num - FIRST_NUMBER);
    free(pair->inlined);
    free(pair->ring);
    free(pair->own.ring);
    free(pair);
    retry_waiting();
    return 0;
}

static int initialise(struct queue_pair *pair, const struct ibv_qp_attr *to, int mask) {
    struct ibv_port_attr port;
    if (mask != (IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) || pair->qp.state > IBV_QPS_INIT ||
        describe_port(pair->model, to->port_num, &port) || to->pkey_index >= port.pkey_tbl_len)
        return EINVAL;
    if (to->qp_access_flags & IBV_ACCESS_REMOTE_ATOMIC && pair->model->no_atomics) return EOPNOTSUPP;
    pair->attributes = *to;
    pair->max_message = port.max_msg_sz;
    return 0;
}

static int start_receiving(struct queue_pair *pair, const struct ibv_qp_attr *to, int mask) {
    struct ibv_qp_attr *now = &pair->attributes;
    const struct ibv_ah_attr *vector = &to->ah_attr;
    struct ibv_port_attr port;
    struct ibv_gid_entry source;
    describe_port(pair->model, now->port_num, &port);
    if (mask != (IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER) ||
        pair->qp.state != IBV_QPS_INIT || vector->port_num != now->port_num || to->path_mtu > port.active_mtu ||
        to->max_dest_rd_atomic > limits_of(pair->model).max_qp_rd_atom ||
        (vector->is_global ? !find_gid(pair->model, now->port_num, vector->grh.sgid_index, &source) : !pair->model->infiniband))
        return EINVAL;
    now->ah_attr = *vector;
    now->path_mtu = to->path_mtu;
    now->dest_qp_num = to->dest_qp_num;
    now->rq_psn = to->rq_psn;
    now->max_dest_rd_atomic = to->max_dest_rd_atomic;
    return 0;
}

static int start_sending(struct queue_pair *pair, const struct ibv_qp_attr *to, int mask) {
    if (mask != (IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY) ||
        pair->qp.state != IBV_QPS_RTR || to->max_rd_atomic > limits_of(pair->model).max_qp_init_rd_atom)
        return EINVAL;
    pair->attributes.sq_psn = to->sq_psn;
    pair->attributes.max_rd_atomic = to->max_rd_atomic;
    pair->attributes.timeout = to->timeout;
    pair->attributes.retry_cnt = to->retry_cnt;
    pair->attributes.rnr_retry = to->rnr_retry;
    return 0;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *to, int mask) {
    LOCKED;
    struct queue_pair *pair = (void *)qp;
    int others = mask ^ IBV_QP_STATE, error = EINVAL;
    if (to->qp_state == IBV_QPS_INIT) error = initialise(pair, to, others);
    if (to->qp_state == IBV_QPS_RTR) error = start_receiving(pair, to, others);
    if (to->qp_state == IBV_QPS_RTS) error = start_sending(pair, to, others);
    if (to->qp_state == IBV_QPS_ERR && !others) error = 0, fail(pair);
    if (!error) qp->state = to->qp_state;
    retry_waiting();
    return error;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *now, int mask, struct ibv_qp_init_attr *initial) {
    LOCKED;
    (void)mask;
    *now = ((struct queue_pair *)qp)->attributes;
    now->qp_state = qp->state;
    *initial = (struct ibv_qp_init_attr){.cap = ((struct queue_pair *)qp)->cap};
    return 0;
}

// Whether packets from one queue pair carry the other's address, number, sequence and partition.
static bool reaches(const struct queue_pair *from, const struct queue_pair *to) {
    const struct ibv_qp_attr *here = &from->attributes, *there = &to->attributes;
    struct ibv_port_attr port;
    struct ibv_gid_entry source, target;
    if (there->dest_qp_num != from->qp.qp_num || here->pkey_index / 2 != there->pkey_index / 2) return false;
    if (from->qp.state == IBV_QPS_RTS && here->sq_psn != there->rq_psn) return false;
    describe_port(to->model, there->port_num, &port);
    if (there->port_num != cabled_port(to->model) || from->model->infiniband != to->model->infiniband) return false;
    if (from->model->infiniband) return here->ah_attr.dlid == port.lid;
    find_gid(from->model, here->port_num, here->ah_attr.grh.sgid_index, &source);
    find_gid(to->model, there->port_num, there->ah_attr.grh.sgid_index, &target);
    return source.gid_type == target.gid_type && !memcmp(&here->ah_attr.grh.dgid, &target.gid, 16);
}

static struct queue_pair *addressee(const struct queue_pair *pair) {
    return table_get(&pairs, pair->attributes.dest_qp_num - FIRST_NUMBER);
}

// The other end, which may not be connected yet. Null if no answer can ever come.
struct queue_pair *peer_of(struct queue_pair *pair) {
    struct queue_pair *peer = addressee(pair);
    if (!peer || peer->qp.state == IBV_QPS_ERR) return NULL;
    if (peer->serial == pair->peer_serial || peer->qp.state < IBV_QPS_RTR) return peer;
    if (!reaches(pair, peer) || !reaches(peer, pair)) return NULL;
    if (pair->qp.state == IBV_QPS_RTS && peer->qp.state == IBV_QPS_RTS) pair->peer_serial = peer->serial;
    return peer;
}

// Whether packets are lost on the way between the two ends.
bool is_cut(struct queue_pair *pair) {
    if (pair->model->port != UP) return true;
    struct queue_pair *peer = addressee(pair);
    if (!peer || peer->model == pair->model) return false;
    bool is_lost = peer->model->port != UP || pair->model->rail || peer->model->rail;
    // The number may have gone to a stranger.
    return is_lost && (peer->qp.state < IBV_QPS_RTR || addressee(peer) == pair);
}
