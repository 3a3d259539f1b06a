/* Makes each collective twice, as MPI_X and as the MPI's own PMPI_X, and compares every byte.
 * It prints how many calls farside should have taken, and how many it should have left. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_RANKS = 8, ROOM = 4 << 20 };
static int rank, size, taken, left;
static unsigned char *in, *ours, *theirs;
static size_t used;
static MPI_Comm comm;

static void require(int holds, const char *what, int line) {
    if (holds) return;
    fprintf(stderr, "rank %d, line %d: %s\n", rank, line, what);
    PMPI_Abort(MPI_COMM_WORLD, 1);
}

/* Small numbers that differ by rank, with some zeros, so that any order of a reduction is exact. */
static void fill(unsigned char *bytes, MPI_Datatype type, int seed) {
    int is_double = type == MPI_DOUBLE || type == MPI_DOUBLE_PRECISION;
    int is_float = type == MPI_FLOAT || type == MPI_REAL, width = 1;
    if (type != MPI_DATATYPE_NULL) MPI_Type_size(type, &width);
    for (size_t i = 0; i < used / width; i++) {
        int64_t value = (int64_t)((i * (rank + 2) + i / 7 + rank + seed) % 5) - 2;
        if (is_double) ((double *)bytes)[i] = value + 0.5;
        else if (is_float) ((float *)bytes)[i] = value + 0.5f;
        else if (type == MPI_DATATYPE_NULL) bytes[i] = i * 31 + i / 256 + rank * 7 + seed;
        else memcpy(bytes + i * width, &value, width);
    }
}

#define BOTH(counter, type, name, ...) do { \
    fill(in, type, 0), fill(ours, type, 1), memcpy(theirs, ours, used); \
    unsigned char *out = ours; \
    MPI_##name(__VA_ARGS__, comm), ++(counter); \
    out = theirs; \
    PMPI_##name(__VA_ARGS__, comm); \
    require(!memcmp(ours, theirs, compared), #name, __LINE__); \
} while (0)
#define MOVE(...) BOTH(taken, MPI_DATATYPE_NULL, __VA_ARGS__)

static void reductions(int count) {
    MPI_Datatype types[] = {
        MPI_SIGNED_CHAR, MPI_SHORT, MPI_INT, MPI_LONG, MPI_LONG_LONG, MPI_INT8_T, MPI_INT16_T,
        MPI_INT32_T, MPI_INT64_T, MPI_UNSIGNED_CHAR, MPI_UNSIGNED_SHORT, MPI_UNSIGNED,
        MPI_UNSIGNED_LONG, MPI_UNSIGNED_LONG_LONG, MPI_UINT8_T, MPI_UINT16_T, MPI_UINT32_T,
        MPI_UINT64_T, MPI_INTEGER, MPI_BYTE, MPI_FLOAT, MPI_DOUBLE, MPI_REAL, MPI_DOUBLE_PRECISION};
    MPI_Op ops[] = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX, MPI_BAND, MPI_BOR, MPI_BXOR,
                    MPI_LAND, MPI_LOR, MPI_LXOR};
    size_t compared = used = count * 8;
    for (int t = 0; t < 24; t++)
        for (int o = t == 19 ? 4 : 0; o < (t < 18 ? 10 : t < 20 ? 7 : 4); o++)
            BOTH(taken, types[t], Allreduce, in, out, count, types[t], ops[o]);
    BOTH(left, MPI_INT, Allreduce, in, out, count, MPI_2INT, MPI_MAXLOC);
    BOTH(left, MPI_FLOAT, Allreduce, in, out, count, MPI_C_FLOAT_COMPLEX, MPI_SUM);
}

static void sums(int count, int root) {
    int counts[MOST_RANKS];
    size_t compared = used = (count + 1) * size * size * sizeof(int);
    for (int i = 0; i < size; i++) counts[i] = count * i;
    BOTH(taken, MPI_INT, Reduce, in, out, count, MPI_INT, MPI_SUM, root);
    BOTH(taken, MPI_INT, Reduce, rank == root ? MPI_IN_PLACE : in, out, count, MPI_INT, MPI_SUM, root);
    BOTH(taken, MPI_INT, Allreduce, MPI_IN_PLACE, out, count, MPI_INT, MPI_SUM);
    BOTH(taken, MPI_INT, Reduce_scatter_block, in, out, count, MPI_INT, MPI_SUM);
    BOTH(taken, MPI_INT, Reduce_scatter, in, out, counts, MPI_INT, MPI_SUM);
    /* In place, what follows the result is undefined. */
    compared = count * sizeof(int);
    BOTH(taken, MPI_INT, Reduce_scatter_block, MPI_IN_PLACE, out, count, MPI_INT, MPI_SUM);
    compared *= rank;
    BOTH(taken, MPI_INT, Reduce_scatter, MPI_IN_PLACE, out, counts, MPI_INT, MPI_SUM);
}

/* One element of `type` is `per` of the `plain` type, which the other side uses. */
static void moves(int n, int root, MPI_Datatype type, int per, MPI_Datatype plain, int gap) {
    int counts[MOST_RANKS], at[MOST_RANKS], pairs[MOST_RANKS], pairs_at[MOST_RANKS];
    int plains[MOST_RANKS], plains_at[MOST_RANKS];
    for (int k = 0, end = 0, pairs_end = 0; k < size; k++) {
        int i = gap ? size - 1 - k : k;
        counts[i] = n * i, at[i] = end, end += counts[i] + gap;
        pairs[i] = n * ((i + rank) % 3), pairs_at[i] = pairs_end, pairs_end += pairs[i] + gap;
        plains[i] = pairs[i] * per, plains_at[i] = pairs_at[i] * per;
    }
    size_t compared = used = (n + 1) * size * size * 24;
    int own = counts[rank] * per, is_root = rank == root;
    MOVE(Bcast, out, rank % 2 ? n : n * per, rank % 2 ? type : plain, root);
    MOVE(Gather, in, n * per, plain, out, n, type, root);
    MOVE(Gather, is_root ? MPI_IN_PLACE : in, n * per, plain, out, n, type, root);
    MOVE(Gatherv, in, own, plain, out, is_root ? counts : NULL, is_root ? at : NULL, type, root);
    MOVE(Gatherv, is_root ? MPI_IN_PLACE : in, own, plain, out, counts, at, type, root);
    MOVE(Scatter, in, n, type, out, n * per, plain, root);
    MOVE(Scatter, in, n, type, is_root ? MPI_IN_PLACE : out, n * per, plain, root);
    MOVE(Scatterv, in, is_root ? counts : NULL, is_root ? at : NULL, type, out, own, plain, root);
    MOVE(Scatterv, in, counts, at, type, is_root ? MPI_IN_PLACE : out, own, plain, root);
    MOVE(Allgather, in, n * per, plain, out, n, type);
    MOVE(Allgather, MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, out, n, type);
    MOVE(Allgatherv, in, own, plain, out, counts, at, type);
    MOVE(Allgatherv, MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, out, counts, at, type);
    MOVE(Alltoall, in, n, type, out, n * per, plain);
    MOVE(Alltoall, MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, out, n, type);
    MOVE(Alltoallv, in, plains, plains_at, plain, out, pairs, pairs_at, type);
    MOVE(Alltoallv, MPI_IN_PLACE, NULL, NULL, MPI_DATATYPE_NULL, out, pairs, pairs_at, type);
#if MPI_VERSION >= 4
    MPI_Count large[MOST_RANKS];
    MPI_Aint large_at[MOST_RANKS];
    for (int i = 0; i < size; i++) large[i] = counts[i], large_at[i] = at[i];
    MOVE(Allgatherv_c, in, own, plain, out, large, large_at, type);
#endif
}

/* Rank 1 comes to the barrier only after a synchronous send, which rank 0's MPI must answer from within it. */
static void progress(void) {
    MPI_Request request = MPI_REQUEST_NULL;
    if (rank == 0) MPI_Irecv(ours, ROOM, MPI_BYTE, 1, 0, comm, &request);
    MPI_Barrier(comm);
    for (double start = MPI_Wtime(); rank == 1 && MPI_Wtime() < start + 0.05;) {}
    if (rank == 1) MPI_Ssend(in, ROOM, MPI_BYTE, 0, 0, comm);
    MPI_Barrier(comm), taken += 2;
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    comm = MPI_COMM_WORLD;
    MPI_Comm_rank(comm, &rank), MPI_Comm_size(comm, &size);
    require(size >= 2 && size <= 4, "it takes 2 to 4 ranks", __LINE__);
    in = calloc(ROOM, 1), ours = malloc(ROOM), theirs = malloc(ROOM);

    /* The first has a gap. The second has none, but its elements are in reverse order. */
    MPI_Datatype strided, reversed;
    MPI_Type_vector(2, 1, 2, MPI_INT, &strided), MPI_Type_commit(&strided);
    MPI_Type_create_indexed_block(2, 1, (int[]){1, 0}, MPI_INT, &reversed), MPI_Type_commit(&reversed);
    reductions(3);
    for (int i = 0; i < 3; i++) {
        int n = (int[]){0, 3, 10007}[i], root = i % size;
        sums(n, root);
        moves(n, root, MPI_INT, 1, MPI_INT, 0);
        moves(n, root, MPI_C_DOUBLE_COMPLEX, 1, MPI_C_DOUBLE_COMPLEX, 1);
        moves(n, root, strided, 2, MPI_INT, 1);
        moves(n, root, reversed, 2, MPI_INT, 0);
    }
    progress();

    /* A freed communicator's handle is given to the next, whose ranks are in another order. */
    for (int round = 0; round < 2; round++) {
        MPI_Comm_split(MPI_COMM_WORLD, 0, round ? rank : -rank, &comm);
        for (int call = 0; call < 20; call++) {
            size_t compared = used = 64;
            BOTH(*(call < 16 ? &left : &taken), MPI_INT, Allgather, in, 1, MPI_INT, out, 1, MPI_INT);
        }
        MPI_Comm_free(&comm);
    }

    int class;
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Error_class(MPI_Bcast(in, 1, MPI_INT, size, MPI_COMM_WORLD), &class), left++;
    require(class == MPI_ERR_ROOT, "a bad root is the MPI's to report", __LINE__);

    MPI_Type_free(&strided), MPI_Type_free(&reversed);
    if (rank == 0) printf("farside ran %d collectives, and left %d to the MPI\n", taken, left);
    return MPI_Finalize();
}
