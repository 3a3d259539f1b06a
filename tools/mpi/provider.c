/* What no MPI's tests ask of the provider: refused and counted accesses, blocking reads, a target that sleeps,
 * and peers that are lost or absent. The target is a child process. */
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #holds), exit(1)))
#define POST(call) do { ssize_t code; while ((code = (call)) == -FI_EAGAIN) {} CHECK(code == 0); } while (0)

enum { WRITABLE = 7, READABLE = 8, PATIENCE = 20000 };
static struct fid_domain *domain;
static struct fid_av *av;
static struct fid_cq *cq;
static struct fid_ep *ep;
static struct fi_cq_tagged_entry done;
static struct fi_cq_err_entry failed;

static struct fid_ep *open_endpoint(struct fi_info *info, char name[64]) {
    struct fid_ep *opened;
    CHECK(!fi_endpoint(domain, info, &opened, NULL) && fi_enable(opened) == -FI_ENOAV);
    CHECK(!fi_ep_bind(opened, &av->fid, 0) && !fi_ep_bind(opened, &cq->fid, FI_SEND | FI_RECV));
    CHECK(!fi_enable(opened) && !fi_getname(&opened->fid, name, &(size_t){64}));
    return opened;
}

static struct fi_info *open_all(char name[64]) {
    struct fi_info *hints = fi_allocinfo(), *info;
    struct fid_fabric *fabric;
    hints->caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_RMA_EVENT | FI_DIRECTED_RECV | FI_FENCE;
    CHECK(fi_getinfo(FI_VERSION(1, 9), NULL, NULL, 0, hints, &info) == -FI_ENODATA);
    hints->caps &= ~FI_FENCE;
    CHECK(!fi_getinfo(FI_VERSION(1, 9), NULL, NULL, 0, hints, &info));
    CHECK(!strcmp(info->fabric_attr->prov_name, "farside") && !info->next);
    CHECK(!fi_fabric(info->fabric_attr, &fabric, NULL) && !fi_domain(fabric, info, &domain, NULL));
    struct fi_cq_attr attr = {.format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_UNSPEC};
    CHECK(!fi_av_open(domain, &(struct fi_av_attr){0}, &av, NULL) && !fi_cq_open(domain, &attr, &cq, NULL));
    ep = open_endpoint(info, name);
    return info;
}

/* The next completion's error number, or 0. */
static int outcome(void) {
    ssize_t count = fi_cq_sread(cq, &done, 1, NULL, PATIENCE);
    CHECK(count == 1 || (count == -FI_EAVAIL && fi_cq_readerr(cq, &failed, 0) == 1));
    return count == 1 ? 0 : failed.err;
}

static void be_target(int pipe) {
    static uint64_t words[1 << 18];
    struct fid_mr *mr;
    char name[64];
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    open_all(name);
    CHECK(!fi_mr_reg(domain, words, sizeof words, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, WRITABLE, 0, &mr, NULL));
    CHECK(!fi_mr_reg(domain, words, 8, FI_REMOTE_READ, 0, READABLE, 0, &mr, NULL));
    CHECK(fi_mr_reg(domain, words, 8, FI_REMOTE_READ, 0, READABLE, 0, &mr, NULL) == -FI_ENOKEY);
    CHECK(write(pipe, name, 64) == 64);
    for (;;) pause();
}

static void accesses(fi_addr_t target) {
    static uint64_t out[1 << 18], back[1 << 18];
    uint64_t one = 1, old;
    for (size_t i = 0; i < 1 << 18; i++) out[i] = i + 40;
    POST(fi_write(ep, out, sizeof out, NULL, target, 0, WRITABLE, NULL));
    CHECK(outcome() == 0 && done.flags == (FI_RMA | FI_WRITE));
    POST(fi_fetch_atomic(ep, &one, 1, NULL, &old, NULL, target, 0, WRITABLE, FI_UINT64, FI_SUM, NULL));
    CHECK(outcome() == 0 && old == out[0]++);

    POST(fi_write(ep, &one, 8, NULL, target, 0, 99, &one));
    CHECK(outcome() == FI_EKEYREJECTED && failed.op_context == &one);
    POST(fi_write(ep, &one, 8, NULL, target, 0, READABLE, NULL));
    CHECK(outcome() == FI_EACCES);
    POST(fi_atomic(ep, &one, 1, NULL, target, 0, READABLE, FI_UINT64, FI_SUM, NULL));
    CHECK(outcome() == FI_EACCES);
    POST(fi_read(ep, &old, 8, NULL, target, 1, READABLE, NULL));
    CHECK(outcome() == FI_EACCES);
    POST(fi_write(ep, out, 16, NULL, target, -8, WRITABLE, NULL));
    CHECK(outcome() == FI_EACCES);
    CHECK(fi_atomic(ep, &one, 1, NULL, target, 0, WRITABLE, FI_DOUBLE, FI_BOR, NULL) == -FI_EOPNOTSUPP);

    POST(fi_read(ep, back, sizeof back, NULL, target, 0, WRITABLE, NULL));
    CHECK(outcome() == 0 && !memcmp(out, back, sizeof out));
}

/* The forms with lists, and the others that no MPI calls. */
static void other_forms(fi_addr_t self, fi_addr_t target) {
    uint64_t value = 5, compared = 8, old = 0;
    struct iovec out = {&value, 8}, in = {&old, 8};
    struct fi_ioc operand = {&value, 1}, compare = {&compared, 1}, result = {&old, 1};
    struct fi_rma_ioc remote = {8, 1, WRITABLE};
    struct fi_msg_atomic message = {&operand, NULL, 1, target, &remote, 1, FI_UINT64, FI_SUM, &old, 0};
#define ENDS(call) do { POST(call); CHECK(outcome() == 0 && done.op_context == &old); } while (0)
#define GIVES(call, expected) do { old = 0; ENDS(call); CHECK(old == (expected)); } while (0)
#define WORD(op) target, 8, WRITABLE, FI_UINT64, op
    ENDS(fi_writev(ep, &out, NULL, 1, target, 8, WRITABLE, &old));
    GIVES(fi_readv(ep, &in, NULL, 1, target, 8, WRITABLE, &old), 5);
    ENDS(fi_atomicv(ep, &operand, NULL, 1, WORD(FI_SUM), &old));
    ENDS(fi_atomicmsg(ep, &message, 0));
    POST(fi_inject_atomic(ep, &value, 1, WORD(FI_SUM)));
    GIVES(fi_fetch_atomicv(ep, NULL, NULL, 1, &result, NULL, 1, WORD(FI_ATOMIC_READ), &old), 20);
    GIVES(fi_fetch_atomicmsg(ep, &message, &result, NULL, 1, 0), 20);
    value = 8, compared = 25;
    GIVES(fi_compare_atomic(ep, &value, 1, NULL, &compared, NULL, &old, NULL, WORD(FI_CSWAP), &old), 25);
    value = 9, compared = 8;
    GIVES(fi_compare_atomicv(ep, &operand, NULL, 1, &compare, NULL, 1, &result, NULL, 1, WORD(FI_CSWAP), &old), 8);
    value = 10, compared = 9, message.op = FI_CSWAP;
    GIVES(fi_compare_atomicmsg(ep, &message, &compare, NULL, 1, &result, NULL, 1, 0), 9);
    GIVES(fi_read(ep, &old, 8, NULL, target, 8, WRITABLE, &old), 10);

    ENDS(fi_tsendv(ep, &out, NULL, 1, self, 0x31, &old));
    GIVES(fi_trecvv(ep, &in, NULL, 1, self, 0x30, 1, &old), 10);
    ENDS(fi_sendmsg(ep, &(struct fi_msg){&out, NULL, 1, self, &old, 6}, FI_REMOTE_CQ_DATA | FI_DELIVERY_COMPLETE));
    GIVES(fi_recvv(ep, &in, NULL, 1, self, &old), 10);
    CHECK(done.data == 6);
}

/* The target counts each access that succeeds: by its kind for the endpoint, and if it writes for the memory. */
static void counted(struct fi_info *info) {
    struct fid_cntr *reads, *writes, *changes, **all[] = {&reads, &writes, &changes};
    for (int i = 0; i < 3; i++) CHECK(!fi_cntr_open(domain, &(struct fi_cntr_attr){0}, all[i], NULL));
    struct fid_ep *target;
    struct fid_mr *mr;
    uint64_t word = 0, one = 1, old;
    char name[64];
    fi_addr_t at;
    CHECK(!fi_endpoint(domain, info, &target, NULL) && !fi_ep_bind(target, &av->fid, 0));
    CHECK(!fi_ep_bind(target, &reads->fid, FI_REMOTE_READ) && !fi_ep_bind(target, &writes->fid, FI_REMOTE_WRITE));
    CHECK(!fi_enable(target) && !fi_getname(&target->fid, name, &(size_t){64}) && fi_av_insert(av, name, 1, &at, 0, NULL) == 1);
    CHECK(!fi_mr_reg(domain, &word, 8, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, WRITABLE, 0, &mr, NULL));
    CHECK(fi_mr_bind(mr, &cq->fid, FI_REMOTE_WRITE) == -FI_EINVAL && fi_mr_bind(mr, &changes->fid, FI_SEND) == -FI_EBADFLAGS);
    CHECK(!fi_mr_bind(mr, &changes->fid, FI_REMOTE_WRITE));

    POST(fi_write(ep, &one, 8, NULL, at, 0, WRITABLE, &old));
    CHECK(!fi_cntr_wait(changes, 1, PATIENCE) && word == 1 && outcome() == 0);
    POST(fi_write(ep, &one, 8, NULL, at, 1, WRITABLE, &old));
    CHECK(outcome() == FI_EACCES);
    ENDS(fi_atomic(ep, &one, 1, NULL, at, 0, WRITABLE, FI_UINT64, FI_SUM, &old));
    GIVES(fi_fetch_atomic(ep, &one, 1, NULL, &old, NULL, at, 0, WRITABLE, FI_UINT64, FI_SUM, &old), 2);
    GIVES(fi_fetch_atomic(ep, NULL, 1, NULL, &old, NULL, at, 0, WRITABLE, FI_UINT64, FI_ATOMIC_READ, &old), 3);
    GIVES(fi_read(ep, &old, 8, NULL, at, 0, WRITABLE, &old), 3);
    CHECK(fi_cntr_read(reads) == 3 && fi_cntr_read(writes) == 2 && fi_cntr_read(changes) == 3);
    CHECK(!fi_close(&mr->fid) && !fi_close(&target->fid));
    for (int i = 0; i < 3; i++) CHECK(!fi_close(&(*all[i])->fid));
}

/* An offset reaches beyond its key's memory only if keys are shared, and only into other registered memory. */
static void neighbours(fi_addr_t self) {
    uint64_t words[3] = {1, 2, 3}, old = 0;
    struct fid_mr *mrs[2];
    for (int i = 0; i < 2; i++) CHECK(!fi_mr_reg(domain, words + 2 * i, 8, FI_REMOTE_READ, 0, i, 0, mrs + i, NULL));
    POST(fi_read(ep, &old, 8, NULL, self, -16, 1, NULL));
    CHECK(getenv("FI_FARSIDE_SHARE_KEYS") ? outcome() == 0 && old == 1 : outcome() == FI_EACCES);
    POST(fi_read(ep, &old, 8, NULL, self, 8, 0, NULL));
    CHECK(outcome() == FI_EACCES);
    POST(fi_write(ep, &old, 8, NULL, self, 16, 0, NULL));
    CHECK(outcome() == FI_EACCES && !fi_close(&mrs[0]->fid) && !fi_close(&mrs[1]->fid));
}

/* A short untagged message completes before a tagged one that was sent after it. */
static void order(fi_addr_t self) {
    char first, second;
    POST(fi_recv(ep, &first, 1, NULL, self, &first));
    POST(fi_trecv(ep, &second, 1, NULL, self, 0, 0, &second));
    POST(fi_inject(ep, "a", 1, self));
    POST(fi_tinject(ep, "b", 1, self, 0));
    CHECK(outcome() == 0 && done.op_context == &first && outcome() == 0 && done.op_context == &second);
}

static void messages(fi_addr_t self) {
    char room[8] = "-------";
    POST(fi_tinjectdata(ep, "abcdef", 6, 5, self, 0x1ff));
    POST(fi_trecv(ep, room, 4, NULL, self, 0x100, 0xff, NULL));
    CHECK(outcome() == FI_ETRUNC && !strcmp(room, "abcd---"));
    CHECK(failed.len == 4 && failed.olen == 2 && failed.tag == 0x1ff && failed.data == 5);
    POST(fi_trecv(ep, room, 4, NULL, FI_ADDR_UNSPEC, 0, 0, room));
    failed.err_data = "read-only", failed.err_data_size = 10;
    CHECK(!fi_cancel(&ep->fid, room) && outcome() == FI_ECANCELED && failed.err_data_size == 0);
    CHECK(strstr(fi_cq_strerror(cq, failed.prov_errno, failed.err_data, NULL, 0), "error number"));
    CHECK(fi_cq_sread(cq, &done, 1, NULL, 20) == -FI_EAGAIN);
    CHECK(!fi_cq_signal(cq) && fi_cq_sread(cq, &done, 1, NULL, -1) == -FI_EAGAIN);
    CHECK(fi_tinject(ep, room, 1, 1000, 0) == -FI_EINVAL && fi_close(&cq->fid) == -FI_EBUSY);
}

int main(void) {
    int pipes[2];
    CHECK(!pipe(pipes));
    pid_t child = fork();
    if (child == 0) unsetenv("FI_FARSIDE_SHARE_KEYS"), be_target(pipes[1]);
    close(pipes[1]);
    char names[4][64] = {{0}}, room[8];
    fi_addr_t at[4];
    struct fi_info *info = open_all(names[0]);
    CHECK(read(pipes[0], names[1], 64) == 64 && !fi_close(&open_endpoint(info, names[2])->fid));
    CHECK(fi_av_insert(av, names, 4, at, 0, NULL) == 3 && at[3] == FI_ADDR_NOTAVAIL);
    messages(at[0]);
    accesses(at[1]);
    other_forms(at[0], at[1]);
    order(at[0]);
    counted(info);
    neighbours(at[0]);

    POST(fi_tsend(ep, room, 8, NULL, at[2], 0, NULL));
    CHECK(outcome() == FI_EHOSTUNREACH || failed.err == FI_ECONNREFUSED);
    POST(fi_trecv(ep, room, 8, NULL, at[1], 0, 0, room));
    POST(fi_recv(ep, room, 8, NULL, at[1], room));
    CHECK(!kill(child, SIGKILL) && waitpid(child, NULL, 0) == child);
    for (int i = 0; i < 2; i++) CHECK(outcome() == FI_ECONNRESET && failed.op_context == room);
    CHECK(strstr(fi_cq_strerror(cq, failed.prov_errno, failed.err_data, NULL, 0), "127.0.0.1"));
    POST(fi_tsend(ep, room, 8, NULL, at[1], 0, NULL));
    CHECK(outcome() == FI_ECONNRESET);
    CHECK(!fi_close(&ep->fid) && !fi_close(&cq->fid) && !fi_close(&av->fid) && !fi_close(&domain->fid));
    puts("passed");
}
