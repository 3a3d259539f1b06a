// Prints "near" if CPUs 0 and 1 share a cache just now, and "far" if they do not.
#define _GNU_SOURCE
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

// Handing a line over takes about 70 ns within a cache, and 250 ns between two.
enum { FAR_NS = 150, BATCHES = 10, TRIPS = 1000 };

int main(void) {
    _Atomic long *page = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    _Atomic long *ping = page, *pong = page + 32;
    int child = !fork();
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(child, &cpus);
    if (page == MAP_FAILED || sched_setaffinity(0, sizeof cpus, &cpus)) return perror("handover"), 1;
    alarm(10);
    double least = 1e18;
    for (long batch = 0, count = 1; batch < BATCHES; batch++) {
        struct timespec start, end;
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (int trip = 0; trip < TRIPS; trip++, count++) {
            if (!child) atomic_store_explicit(ping, count, memory_order_release);
            while (atomic_load_explicit(child ? ping : pong, memory_order_acquire) != count) {}
            if (child) atomic_store_explicit(pong, count, memory_order_release);
        }
        clock_gettime(CLOCK_MONOTONIC, &end);
        double each = ((end.tv_sec - start.tv_sec) * 1e9 + end.tv_nsec - start.tv_nsec) / TRIPS / 2;
        if (each < least) least = each;
    }
    if (!child) puts(least < FAR_NS ? "near" : "far");
}
