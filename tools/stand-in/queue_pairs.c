// Queue pairs, their states, and whether two of them reach each other.

#include "stand_in.h"

struct table pairs;
enum { FIRST_NUMBER = 0x100 };

static void count_user(struct ibv_qp *qp, int change) {
    ((struct domain *)qp->pd)->users += change;
    ((struct completion_queue *)qp->send_cq)->users += change;
    ((struct completion_queue *)qp->recv_cq)->users += change;
    if (qp->srq) ((struct shared_queue *)qp->srq)->users += change;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted) {
    LOCKED;
    const struct model *model = context_of(pd->context)->model;
    struct ibv_device_attr limits = limits_of(model);
    struct ibv_qp_cap cap = wanted->cap;
    REQUIRE(model->device.transport_type == IBV_TRANSPORT_IB, "a device that cannot be driven is used");
    if (!cap.max_send_wr || cap.max_send_wr > (uint32_t)limits.max_qp_wr || cap.max_recv_wr > (uint32_t)limits.max_qp_wr ||
        cap.max_send_sge > (uint32_t)limits.max_sge || cap.max_inline_data > (model->small ? 48 : MAX_INLINE) ||
        wanted->send_cq->context != pd->context || wanted->recv_cq->context != pd->context || wanted->sq_sig_all)
        return REFUSE(EINVAL);

    struct queue_pair *made = NEW(struct queue_pair, 1);
    made->qp = (struct ibv_qp){.context = pd->context, .qp_context = wanted->qp_context, .pd = pd,
                               .send_cq = wanted->send_cq, .recv_cq = wanted->recv_cq, .srq = wanted->srq,
                               .qp_num = FIRST_NUMBER + table_add(&pairs, made), .qp_type = wanted->qp_type};
    made->model = model;
    made->cap = cap;
    made->ring = NEW(struct send, cap.max_send_wr);
    made->own = (struct receives){.ring = NEW(struct receive, cap.max_recv_wr), .capacity = cap.max_recv_wr};
    made->receives = wanted->srq ? &((struct shared_queue *)wanted->srq)->receives : &made->own;
    count_user(&made->qp, 1);
    return &made->qp;
}

int ibv_destroy_qp(struct ibv_qp *qp) {
    LOCKED;
    struct queue_pair *pair = (void *)qp;
    erase_completions(qp->send_cq, pair);
    erase_completions(qp->recv_cq, pair);
    forget_events(&context_of(qp->context)->events, qp);
    pair->receives->freed += pair->interrupted;
    count_user(qp, -1);
    pairs.slots[qp->qp_num - FIRST_NUMBER] = NULL;
    free(pair->ring);
    free(pair->own.ring);
    free(pair);
    retry_stalled();
    return 0;
}

static int initialise(struct queue_pair *pair, const struct ibv_qp_attr *to, int mask) {
    struct ibv_port_attr port;
    if (mask != (IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) || pair->qp.state > IBV_QPS_INIT ||
        describe_port(pair->model, to->port_num, &port) || to->pkey_index >= port.pkey_tbl_len)
        return EINVAL;
    if (to->qp_access_flags & IBV_ACCESS_REMOTE_ATOMIC && pair->model->no_atomics) return EOPNOTSUPP;
    pair->attributes = *to;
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
    retry_stalled();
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
    if (port.state != IBV_PORT_ACTIVE || from->model->infiniband != to->model->infiniband) return false;
    if (from->model->infiniband) return here->ah_attr.dlid == port.lid;
    find_gid(from->model, here->port_num, here->ah_attr.grh.sgid_index, &source);
    find_gid(to->model, there->port_num, there->ah_attr.grh.sgid_index, &target);
    return source.gid_type == target.gid_type && !memcmp(&here->ah_attr.grh.dgid, &target.gid, 16);
}

// The other end, which may not be connected yet. Null if no answer can ever come.
struct queue_pair *peer_of(struct queue_pair *pair) {
    struct queue_pair *peer = table_get(&pairs, pair->attributes.dest_qp_num - FIRST_NUMBER);
    if (!peer || peer->qp.state == IBV_QPS_ERR) return NULL;
    return peer->qp.state < IBV_QPS_RTR || (reaches(pair, peer) && reaches(peer, pair)) ? peer : NULL;
}
