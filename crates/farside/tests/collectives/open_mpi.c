// The collectives of open_mpi.rs, on the same inputs, through MPI. Reports a hash of each result.
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>

enum { COUNT = 1009, MOST_RANKS = 8, ROOT = 1, BYTES = COUNT * MOST_RANKS * 8 };
#define WORLD MPI_COMM_WORLD
#define LENGTH(array) (int)(sizeof(array) / sizeof *(array))
static int rank, ranks;
static _Alignas(8) uint8_t in[BYTES], out[BYTES];

static void report(const char *what, const char *type, int bytes) {
    uint64_t hash = 0;
    for (int at = 0; at < bytes; at++) hash = hash * 1000003 ^ out[at];
    printf("report: %d %s %s %llu\n", rank, what, type, (unsigned long long)hash);
    fflush(stdout);
}

// Sets where each block starts, and returns the total.
static int lay_out(const int *counts, int *starts) {
    int total = 0;
    for (int other = 0; other < ranks; total += counts[other++]) starts[other] = total;
    return total;
}

static void reductions(void) {
    struct { const char *name; MPI_Datatype type; int size; } types[] = {
        {"u8", MPI_UINT8_T, 1},   {"i8", MPI_INT8_T, 1},   {"u16", MPI_UINT16_T, 2}, {"i16", MPI_INT16_T, 2},
        {"u32", MPI_UINT32_T, 4}, {"i32", MPI_INT32_T, 4}, {"u64", MPI_UINT64_T, 8}, {"i64", MPI_INT64_T, 8}};
    struct { const char *name; MPI_Op op; } ops[] = {
        {"Sum", MPI_SUM},   {"Product", MPI_PROD}, {"Min", MPI_MIN},  {"Max", MPI_MAX}, {"BitAnd", MPI_BAND},
        {"BitOr", MPI_BOR}, {"BitXor", MPI_BXOR},  {"And", MPI_LAND}, {"Or", MPI_LOR},  {"Xor", MPI_LXOR}};
    for (int t = 0; t < LENGTH(types); t++) {
        for (int o = 0; o < LENGTH(ops); o++) {
            char name[32];
            int bytes = COUNT * types[t].size;
            snprintf(name, sizeof name, "%s-%s", types[t].name, ops[o].name);
            MPI_Allreduce(in, out, COUNT, types[t].type, ops[o].op, WORLD);
            report("allreduce", name, bytes);
            MPI_Reduce(in, out, COUNT, types[t].type, ops[o].op, ROOT, WORLD);
            report("reduce", name, rank == ROOT ? bytes : 0);
            MPI_Reduce_scatter_block(in, out, COUNT, types[t].type, ops[o].op, WORLD);
            report("reduce_scatter", name, bytes);
        }
    }
}

static void movements(void) {
    int counts[MOST_RANKS], starts[MOST_RANKS], sent[MOST_RANKS], sent_starts[MOST_RANKS];
    for (int at = 0; at < COUNT; at++) out[at] = in[at];
    MPI_Bcast(out, COUNT, MPI_BYTE, ROOT, WORLD);
    report("broadcast", "u8", COUNT);
    MPI_Gather(in, COUNT, MPI_BYTE, out, COUNT, MPI_BYTE, ROOT, WORLD);
    report("gather", "u8", rank == ROOT ? COUNT * ranks : 0);
    MPI_Scatter(in, COUNT, MPI_BYTE, out, COUNT, MPI_BYTE, ROOT, WORLD);
    report("scatter", "u8", COUNT);
    MPI_Allgather(in, COUNT, MPI_BYTE, out, COUNT, MPI_BYTE, WORLD);
    report("allgather", "u8", COUNT * ranks);
    MPI_Alltoall(in, COUNT, MPI_BYTE, out, COUNT, MPI_BYTE, WORLD);
    report("alltoall", "u8", COUNT * ranks);

    for (int other = 0; other < ranks; other++) counts[other] = other % 3 * COUNT;
    int total = lay_out(counts, starts);
    MPI_Gatherv(in, counts[rank], MPI_BYTE, out, counts, starts, MPI_BYTE, ROOT, WORLD);
    report("gatherv", "u8", rank == ROOT ? total : 0);
    MPI_Scatterv(in, counts, starts, MPI_BYTE, out, counts[rank], MPI_BYTE, ROOT, WORLD);
    report("scatterv", "u8", counts[rank]);
    MPI_Allgatherv(in, counts[rank], MPI_BYTE, out, counts, starts, MPI_BYTE, WORLD);
    report("allgatherv", "u8", total);

    for (int other = 0; other < ranks; other++) {
        sent[other] = (rank + 2 * other) % 3 * COUNT;
        counts[other] = (other + 2 * rank) % 3 * COUNT;
    }
    lay_out(sent, sent_starts);
    total = lay_out(counts, starts);
    MPI_Alltoallv(in, sent, sent_starts, MPI_BYTE, out, counts, starts, MPI_BYTE, WORLD);
    report("alltoallv", "u8", total);
}

int main(void) {
    MPI_Init(0, 0);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    if (ranks <= ROOT || ranks > MOST_RANKS) MPI_Abort(WORLD, 2);
    // Runs of zeros give the logical operators something to tell apart.
    for (uint64_t at = 0; at < BYTES; at++)
        in[at] = at / 8 >> rank & 1 ? 0 : (at * 8 + rank + 1) * 0x9e3779b97f4a7c15 >> 56;
    reductions();
    movements();
    return MPI_Finalize();
}
