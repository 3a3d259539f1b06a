// Asynchronous events and completion channels. Taking an event never blocks.

#include "stand_in.h"

#include <sys/eventfd.h>
#include <unistd.h>

int open_events(struct events *events) {
    return events->fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);
}

void raise_event(struct events *events, struct ibv_async_event what) {
    struct event **end = &events->first;
    while (*end) end = &(*end)->next;
    *end = NEW(struct event, 1);
    (*end)->what = what;
    eventfd_write(events->fd, 1);
}

void raise_pair_event(struct queue_pair *pair, enum ibv_event_type type) {
    struct ibv_async_event what = {.element.qp = &pair->qp, .event_type = type};
    raise_event(&context_of(pair->qp.context)->events, what);
}

static struct ibv_async_event take(struct events *events, struct event **link) {
    struct event taken = **link;
    eventfd_t one;
    eventfd_read(events->fd, &one);
    free(*link);
    *link = taken.next;
    return taken.what;
}

void close_events(struct events *events) {
    while (events->first) take(events, &events->first);
    close(events->fd);
}

void forget_events(struct events *events, void *object) {
    for (struct event **link = &events->first; *link;) {
        if ((void *)(*link)->what.element.qp == object) take(events, link);
        else link = &(*link)->next;
    }
}

// Destroying an object waits until its events are acknowledged. Here the lock is simply held from
// taking an event to acknowledging it, so a caller that never does so hangs at its next call.
int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *out) {
    struct events *events = &context_of(context)->events;
    pthread_mutex_lock(&lock);
    if (!events->first) return pthread_mutex_unlock(&lock), errno = EAGAIN, -1;
    *out = take(events, &events->first);
    return 0;
}

void ibv_ack_async_event(struct ibv_async_event *event) {
    (void)event;
    pthread_mutex_unlock(&lock);
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context) {
    struct events *events = &((struct channel *)channel)->events;
    pthread_mutex_lock(&lock);
    if (!events->first) return pthread_mutex_unlock(&lock), errno = EAGAIN, -1;
    *cq = take(events, &events->first).element.cq;
    *cq_context = (*cq)->cq_context;
    return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {
    REQUIRE(cq && count == 1, "completion events are acknowledged one at a time");
    pthread_mutex_unlock(&lock);
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    LOCKED;
    struct channel *made = NEW(struct channel, 1);
    if (open_events(&made->events) < 0) return free(made), NULL;
    made->channel = (struct ibv_comp_channel){.context = context, .fd = made->events.fd};
    context_of(context)->users++;
    return &made->channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    LOCKED;
    REQUIRE(!channel->refcnt, "a channel is destroyed before its completion queues");
    close_events(&((struct channel *)channel)->events);
    context_of(channel->context)->users--;
    free(channel);
    return 0;
}
