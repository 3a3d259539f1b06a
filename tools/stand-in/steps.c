// Manual mode, in which a test's seed decides what happens next.

#include "stand_in.h"

// The smallest MTU. What is longer may be more than one packet.
enum { ONE_PACKET = 256 };

// The writes and sends that a queue pair had on their way to `target` when it stopped, with their bytes.
struct late_packets {
    struct late_packets *next;
    struct queue_pair *target;
    uint64_t landed, count;
    struct send sends[];
};

bool manual;
static struct late_packets *late;

void leave_late_packets(struct queue_pair *pair) {
    if (!manual || pair->qp.state != IBV_QPS_RTS || pair->has_stopped) return;
    pair->has_stopped = true;
    struct queue_pair *peer = peer_of(pair);
    if (!peer || peer == pair || peer->qp.state < IBV_QPS_RTR) return;
    struct late_packets *made = calloc(1, sizeof *made + (pair->posted - pair->completed) * sizeof(struct send));
    bool awaits_answer = false;
    for (uint64_t i = pair->completed; i < pair->posted; i++) {
        struct send *send = slot(pair, i);
        if (send->ran ? send->status != IBV_WC_SUCCESS : is_atomic(send) || is_local(send)) break;
        if (!send->ran && awaits_answer && send->request.send_flags & IBV_SEND_FENCE) break;
        awaits_answer |= is_read(send) || is_atomic(send);
        if (send->ran || is_read(send)) continue;
        if (transfer(pair, send, NULL, 0, send->length)) break;
        struct send *copy = &made->sends[made->count++];
        *copy = *send;
        copy->data = malloc(send->length + 1);
        transfer(pair, send, copy->data, 0, send->length);
    }
    if (!made->count) return free(made);
    made->target = peer;
    made->next = late;
    late = made;
}

static void lose(struct late_packets **link) {
    struct late_packets *packets = *link;
    *link = packets->next;
    for (uint64_t i = 0; i < packets->count; i++) free(packets->sends[i].data);
    free(packets);
}

// Those on their way to one queue pair, or all.
void lose_late_packets(struct queue_pair *target) {
    for (struct late_packets **link = &late; *link;) {
        if (!target || (*link)->target == target) lose(link);
        else link = &(*link)->next;
    }
}

static void land(struct late_packets *packets, bool is_lost) {
    struct send *send = &packets->sends[packets->landed++];
    bool goes_on = !is_lost && !deliver(NULL, packets->target, send, send->length);
    if (goes_on && packets->landed < packets->count) return;
    // A target that refused has failed, and may have put packets of its own in the list.
    struct late_packets **link = &late;
    while (*link != packets) link = &(*link)->next;
    lose(link);
}

// The next request to take effect, if it can.
static struct send *next_to_run(struct queue_pair *pair) {
    bool awaits_answer = false;
    for (uint64_t i = pair->completed; i < pair->posted; i++) {
        struct send *send = slot(pair, i);
        if (send->ran && send->status) return NULL;
        if (!send->ran) {
            bool is_fenced = awaits_answer && send->request.send_flags & IBV_SEND_FENCE;
            return !is_fenced && obstacle(pair, send) == CLEAR ? send : NULL;
        }
        awaits_answer |= is_read(send) || is_atomic(send);
    }
    return NULL;
}

static void run_part(struct queue_pair *pair, struct send *send) {
    bool is_split = (is_read(send) || is_write(send)) && send->length > ONE_PACKET && !send->moved;
    run(pair, send, is_split ? send->length / 2 : send->length);
}

static bool can_complete(struct queue_pair *pair) {
    struct send *oldest = slot(pair, pair->completed);
    enum obstacle in_the_way = obstacle(pair, oldest);
    return in_the_way == CUT || (in_the_way == CLEAR && oldest->ran);
}

static void complete_oldest(struct queue_pair *pair) {
    struct send *oldest = slot(pair, pair->completed);
    enum ibv_wc_status status = obstacle(pair, oldest) == CUT ? IBV_WC_RETRY_EXC_ERR : oldest->status;
    if (status) leave_late_packets(pair);
    finish_send(pair, status);
    if (status) fail(pair);
}

// Takes the possible step that has this number, if there is one. Otherwise it returns how many there are.
static uint64_t take_step(uint64_t wanted, bool loses) {
    uint64_t seen = 0;
    for (struct queue_pair *pair = TAILQ_FIRST(&waiting), *next; pair; pair = next) {
        next = TAILQ_NEXT(pair, link);
        if (pair->completed == pair->posted) {
            set_waiting(pair, pair->interrupted);
            continue;
        }
        struct send *send = next_to_run(pair);
        if (send && seen++ == wanted) return run_part(pair, send), 0;
        if (can_complete(pair) && seen++ == wanted) return complete_oldest(pair), 0;
    }
    for (struct late_packets *packets = late; packets; packets = packets->next) {
        bool listens = packets->target->qp.state != IBV_QPS_ERR && packets->target->model->port != FAILED;
        if (listens && seen++ == wanted) return land(packets, loses), 0;
    }
    return seen;
}

bool step(uint64_t choice) {
    uint64_t possible = take_step(UINT64_MAX, false);
    if (possible) take_step(choice % possible, choice / possible % 4 == 3);
    return possible;
}
