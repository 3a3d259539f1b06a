/* Passes checked messages of many sizes round a ring, makes a graph of it, and sums over it.
 * With "die", the last rank then kills itself while the others wait for it. With "die-unheard", they sleep. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank, size, wrong = 0, *out = malloc(4 << 20), *in = malloc(4 << 20);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank), MPI_Comm_size(MPI_COMM_WORLD, &size);
    int next = (rank + 1) % size, previous = (rank + size - 1) % size;
    for (int count = 1; count <= 1 << 20; count *= 4) {
        for (int i = 0; i < count; i++) out[i] = i * size + rank + count;
        MPI_Sendrecv(out, count, MPI_INT, next, 0, in, count, MPI_INT, previous, 0, MPI_COMM_WORLD,
                     MPI_STATUS_IGNORE);
        for (int i = 0; i < count; i++) wrong += in[i] != i * size + previous + count;
    }
    /* MPICH builds this with probes, and relies on its own message being found first. */
    for (int round = 0; round < 10; round++) {
        int sources, destinations, is_weighted, one[] = {1, 1, 1, 1};
        MPI_Comm graph;
        MPI_Dist_graph_create(MPI_COMM_WORLD, 1, &rank, (int[]){4}, (int[]){previous, rank, next, next}, one,
                              MPI_INFO_NULL, 0, &graph);
        MPI_Dist_graph_neighbors_count(graph, &sources, &destinations, &is_weighted);
        wrong += sources != 4 || destinations != 4;
        MPI_Comm_free(&graph);
    }
    /* A probe at any source finds a message, even if a send comes before each. */
    int found = 0, sent = 0, expected;
    for (; !found; sent++) {
        MPI_Send(out, 1, MPI_INT, next, 1, MPI_COMM_WORLD);
        MPI_Iprobe(MPI_ANY_SOURCE, 1, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
        MPI_Iprobe(MPI_ANY_SOURCE, 3, MPI_COMM_WORLD, &expected, MPI_STATUS_IGNORE);
    }
    MPI_Sendrecv(&sent, 1, MPI_INT, next, 2, &expected, 1, MPI_INT, previous, 2, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    while (expected--) MPI_Recv(in, 1, MPI_INT, previous, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (argc > 1) {
        if (rank == size - 1) raise(SIGKILL);
        while (!strcmp(argv[1], "die-unheard")) pause();
        MPI_Recv(in, 1, MPI_INT, size - 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    if (rank == 0) printf("%d ranks, %d wrong\n", size, wrong);
    return MPI_Finalize();
}
