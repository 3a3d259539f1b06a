// When requests run, outside manual mode: within the call that makes it possible, or on a thread
// if they wait for a time.

#define _GNU_SOURCE
#include "stand_in.h"

#include <signal.h>
#include <time.h>

enum { SECOND = 1000000000, LATENESS = 200000 };

struct waiting waiting = TAILQ_HEAD_INITIALIZER(waiting);
static pthread_cond_t alarm_changed = PTHREAD_COND_INITIALIZER;
static uint64_t alarm_at = UINT64_MAX;
// A queue pair has failed, so its peer may have nothing more to wait for.
static bool any_failed;

uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * SECOND + time.tv_nsec;
}

void set_waiting(struct queue_pair *pair, bool waits) {
    if (waits && !pair->is_waiting) TAILQ_INSERT_TAIL(&waiting, pair, link);
    if (!waits && pair->is_waiting) TAILQ_REMOVE(&waiting, pair, link);
    pair->is_waiting = waits;
}

static void *keep_time(void *);

static void wake_at(struct queue_pair *pair, uint64_t time) {
    static pthread_t thread;
    if (!thread) {
        sigset_t all, before;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        REQUIRE(!pthread_create(&thread, NULL, keep_time, NULL), "cannot start a thread");
        pthread_sigmask(SIG_SETMASK, &before, NULL);
    }
    pair->wakes_at = time;
    if (time < alarm_at) alarm_at = time, pthread_cond_signal(&alarm_changed);
}

// False, with a wake-up arranged, if the time is still to come.
static bool has_come(struct queue_pair *pair, uint64_t time) {
    return now() >= time || (wake_at(pair, time), false);
}

static uint64_t book_wire(struct model *model, const struct send *send) {
    if (!model->rate) return 0;
    uint64_t start = MAX(model->wire_free_at, send->posted_at ?: now());
    return model->wire_free_at = start + (double)send->length * SECOND / model->rate;
}

static bool has_arrived(struct queue_pair *pair, struct send *send) {
    struct queue_pair *peer = peer_of(pair);
    if (!peer || is_local(send) || (!pair->model->rate && !peer->model->rate)) return true;
    if (!send->arrives_at) {
        uint64_t here = book_wire(pair->model, send);
        uint64_t there = peer->model == pair->model ? 0 : book_wire(peer->model, send);
        send->arrives_at = MAX(here, there);
    }
    return has_come(pair, send->arrives_at);
}

static bool is_out_of_retries(struct queue_pair *pair, struct send *send) {
    const struct ibv_qp_attr *here = &pair->attributes;
    if (!send->fails_at) send->fails_at = now() + (4096ul << here->timeout) * (here->retry_cnt + 1);
    return here->timeout && has_come(pair, send->fails_at);
}

// Whether it has now run, and succeeded.
static bool try_to_run(struct queue_pair *pair, struct send *send) {
    if (send->ran) return !send->status;
    enum obstacle in_the_way = obstacle(pair, send);
    if (in_the_way != CUT) send->fails_at = 0;
    if (in_the_way == CUT && is_out_of_retries(pair, send)) send->ran = true, send->status = IBV_WC_RETRY_EXC_ERR;
    if (in_the_way == CLEAR && has_arrived(pair, send)) run(pair, send, send->length);
    return send->ran && !send->status;
}

// Runs the writes and sends that wait behind reads, up to a fence, an atomic or a change of a window.
static void overtake_reads(struct queue_pair *pair) {
    for (uint64_t i = pair->completed + 1; i < pair->posted; i++) {
        struct send *send = slot(pair, i);
        if (send->request.send_flags & IBV_SEND_FENCE || is_atomic(send) || is_local(send)) return;
        if (!is_read(send) && !try_to_run(pair, send)) return;
    }
}

// Runs the writes to memory with relaxed ordering that follow the oldest write, the last first.
static void overtake_writes(struct queue_pair *pair) {
    struct queue_pair *peer = peer_of(pair);
    uint64_t end = pair->completed;
    for (unsigned access = IBV_ACCESS_REMOTE_WRITE; peer && end < pair->posted; end++) {
        struct send *send = slot(pair, end);
        if (send->request.opcode != IBV_WR_RDMA_WRITE || send->ran || !rdma_target(peer, send, access)) break;
        access |= IBV_ACCESS_RELAXED_ORDERING;
    }
    while (end > pair->completed + 1 && try_to_run(pair, slot(pair, end - 1))) end--;
}

static void advance(struct queue_pair *pair) {
    pair->wakes_at = 0;
    if (pair->interrupted) {
        struct ibv_wc wc = {.wr_id = pair->interrupted_id, .status = IBV_WC_WR_FLUSH_ERR};
        complete(pair->qp.recv_cq, (struct completion){wc, pair, 0}, false);
        raise_pair_event(pair, IBV_EVENT_QP_LAST_WQE_REACHED);
        pair->interrupted = false;
    }
    while (pair->completed < pair->posted) {
        struct send *send = slot(pair, pair->completed);
        if (pair->model->late && !is_cut(pair)) (is_read(send) ? overtake_reads : overtake_writes)(pair);
        bool succeeded = try_to_run(pair, send);
        if (!send->ran) break;
        finish_send(pair, send->status);
        if (!succeeded) fail(pair), any_failed = true;
    }
    set_waiting(pair, pair->completed < pair->posted || pair->interrupted);
}

static void resume(struct queue_pair *pair) {
    if (!manual && !pair->model->late) return advance(pair);
    set_waiting(pair, true);
    if (!manual) wake_at(pair, MIN(pair->wakes_at ?: UINT64_MAX, now() + LATENESS));
}

// Called when anything has happened for which any queue pair may have waited.
void retry_waiting(void) {
    do {
        any_failed = false;
        for (struct queue_pair *pair = TAILQ_FIRST(&waiting), *next; pair && !manual; pair = next) {
            next = TAILQ_NEXT(pair, link);
            resume(pair);
        }
    } while (any_failed);
}

// Called when this queue pair has new work, or what it waited for.
void schedule(struct queue_pair *pair) {
    resume(pair);
    if (any_failed && !pair->model->late) retry_waiting();
}

static void *keep_time(void *unused) {
    pthread_mutex_lock(&lock);
    for (;;) {
        uint64_t time = now();
        if (manual || alarm_at == UINT64_MAX) {
            alarm_at = UINT64_MAX;
            pthread_cond_wait(&alarm_changed, &lock);
        } else if (time < alarm_at) {
            struct timespec until = {alarm_at / SECOND, alarm_at % SECOND};
            pthread_cond_clockwait(&alarm_changed, &lock, CLOCK_MONOTONIC, &until);
        } else {
            alarm_at = UINT64_MAX;
            for (struct queue_pair *pair = TAILQ_FIRST(&waiting), *next; pair; pair = next) {
                next = TAILQ_NEXT(pair, link);
                if (pair->wakes_at > time) wake_at(pair, pair->wakes_at);
                else if (pair->wakes_at) advance(pair);
            }
            if (any_failed) retry_waiting();
        }
    }
    return unused;
}
