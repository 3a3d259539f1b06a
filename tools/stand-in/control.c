// What a test can ask of the stand-in. It finds these calls by dlsym in the loaded libibverbs.so.1,
// as control.rs does. They act on the whole process, so a test that uses them needs the device, or
// for the calls that name none the process, to itself. An unknown name aborts.
//
// uint64_t stand_in_count(const char *device, const char *name)
//     A count on one device, or on all if `device` is NULL. These only grow:
//       requests, doorbells       work requests on send queues, and the calls that posted them
//       sent_bytes, written_bytes, read_bytes     moved by SEND, WRITE and READ, at the initiator
//       receiver_not_ready        requests that found no receive posted, at the initiator
//       registrations, binds, created_queue_pairs
//     These are as of now:
//       registered_bytes, queue_pairs
//       readable_bytes, writable_bytes    what remote keys and bound windows lend, each counted whole
//       locked_bytes              the pages of registrations, and rings as mlx5 lays them out
//       flows                     different flow labels among connected queue pairs
//
// void stand_in_set_port(const char *device, int state)
//     0: up. 1: down, with a port event at every context, and another on return. 2: it drops packets
//     in silence. 3: the device fails for good, with DEVICE_FATAL, and completes nothing more.
//     A request from or to a port that is not up waits. It runs if the port returns within the queue
//     pair's timeout and retries, and otherwise fails with RETRY_EXC_ERR.
//
// void stand_in_set_rate(const char *device, uint64_t bytes_a_second)
//     Requests from or to the device take turns on one wire of this rate. With 0 they run at once.
//
// void stand_in_set_manual(bool)
// bool stand_in_step(uint64_t choice)
//     In manual mode there is no clock, and no request advances but by a step. `choice` picks one of
//     the steps that are possible, and the result is false if there is none. A step is one of these:
//       - A request takes effect. A WRITE or READ of more than 256 bytes does so in two halves.
//       - The oldest request that has taken effect is acknowledged, and completes.
//       - The oldest request on a port that is not up fails, whether it has taken effect or not.
//       - A WRITE or SEND whose queue pair has failed or been destroyed still lands, or is lost
//         with all behind it. It can land while the target is alive and not in error.
//
// void stand_in_fail_deregistration(unsigned count)
//     The next `count` calls of ibv_dereg_mr fail with EIO, and leave their memory registered.

#include "stand_in.h"

static const char *const count_names[COUNTS] = {
    [REQUESTS] = "requests", [DOORBELLS] = "doorbells", [SENT_BYTES] = "sent_bytes",
    [WRITTEN_BYTES] = "written_bytes", [READ_BYTES] = "read_bytes", [NOT_READY] = "receiver_not_ready",
    [REGISTRATIONS] = "registrations", [BINDS] = "binds", [CREATED_PAIRS] = "created_queue_pairs",
    [REGISTERED_BYTES] = "registered_bytes", [QUEUE_PAIRS] = "queue_pairs", [READABLE_BYTES] = "readable_bytes",
    [WRITABLE_BYTES] = "writable_bytes", [LOCKED_BYTES] = "locked_bytes",
};

static bool has_flow(const struct queue_pair *pair, const struct model *model) {
    return pair && pair->qp.state == IBV_QPS_RTS && (!model || pair->model == model);
}

static uint64_t count_flows(const struct model *model) {
    uint64_t flows = 0;
    for (uint32_t i = 0; i < pairs.size; i++) {
        struct queue_pair *pair = pairs.slots[i];
        bool is_new = has_flow(pair, model);
        for (uint32_t j = 0; is_new && j < i; j++) {
            struct queue_pair *other = pairs.slots[j];
            is_new = !has_flow(other, model) ||
                     other->attributes.ah_attr.grh.flow_label != pair->attributes.ah_attr.grh.flow_label;
        }
        flows += is_new;
    }
    return flows;
}

uint64_t stand_in_count(const char *device, const char *name) {
    LOCKED;
    struct model *model = device ? model_named(device) : NULL;
    if (!strcmp(name, "flows")) return count_flows(model);
    enum count which = 0;
    while (which < COUNTS && strcmp(name, count_names[which])) which++;
    REQUIRE(which < COUNTS, "no count has that name");
    return model ? model->counts[which] : total(which);
}

void stand_in_set_port(const char *device, int state) {
    LOCKED;
    struct model *model = model_named(device);
    REQUIRE(state >= UP && state <= FAILED, "a port has no such state");
    if (model->port == FAILED) return;
    bool is_seen = state == FAILED || (state == DOWN) != (model->port == DOWN);
    struct ibv_async_event event = {
        .element.port_num = cabled_port(model),
        .event_type = state == FAILED ? IBV_EVENT_DEVICE_FATAL : state == DOWN ? IBV_EVENT_PORT_ERR : IBV_EVENT_PORT_ACTIVE};
    model->port = state;
    for (struct context *context = model->contexts; context && is_seen; context = context->next)
        raise_event(&context->events, event);
    retry_waiting();
}

void stand_in_set_rate(const char *device, uint64_t bytes_a_second) {
    LOCKED;
    model_named(device)->rate = bytes_a_second;
}

void stand_in_set_manual(bool on) {
    LOCKED;
    manual = on;
    if (!on) lose_late_packets(NULL);
    retry_waiting();
}

bool stand_in_step(uint64_t choice) {
    LOCKED;
    REQUIRE(manual, "a step is taken outside manual mode");
    return step(choice);
}

void stand_in_fail_deregistration(unsigned count) {
    LOCKED;
    failing_deregistrations = count;
}
