// Times an op as if each thread had a core. A thread's clock is its own processor time, a barrier sets all clocks to the
// latest, and the thread whose clock is earliest claims the next piece. This replaces four functions of ggml's.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <omp.h>
#include <pthread.h>
#include <stdbool.h>
#include <time.h>

enum { MOST = 256 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t  turns[MOST];

static double clocks[MOST], total;
static bool   is_claiming[MOST];
static int    n_stopped, n_barriers, counter;

static _Thread_local double since;

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &t);
    return t.tv_sec + 1e-9 * t.tv_nsec;
}

// the busiest thread's seconds between each two barriers, added up since the last call
double shares_taken(void) {
    const double res = total;
    total            = 0;
    return res;
}

// once all threads have stopped, the earliest that wants a piece goes on, or else they all pass the barrier
static int stop(bool is_barrier, int n_claimed) {
    const int    own = omp_get_thread_num(), n = omp_get_num_threads();
    const double taken = since ? now() - since : 0;

    pthread_mutex_lock(&mutex);

    const int barrier = n_barriers;

    clocks[own] += taken;
    is_claiming[own] = !is_barrier;

    if (++n_stopped == n) {
        int    first  = -1;
        double latest = 0;

        for (int i = 0; i < n; ++i) {
            first  = is_claiming[i] && (first < 0 || clocks[i] < clocks[first]) ? i : first;
            latest = clocks[i] > latest ? clocks[i] : latest;
        }

        if (first >= 0) {
            is_claiming[first] = false, n_stopped--;
            pthread_cond_signal(&turns[first]);
        } else {
            total += latest, n_stopped = 0, n_barriers++;

            for (int i = 0; i < n; ++i) {
                clocks[i] = 0;
                pthread_cond_signal(&turns[i]);
            }
        }
    }

    while (is_barrier ? barrier == n_barriers : is_claiming[own]) {
        pthread_cond_wait(&turns[own], &mutex);
    }

    const int res = counter;
    counter += n_claimed;

    pthread_mutex_unlock(&mutex);

    since = now();

    return res;
}

void ggml_barrier(void * pool) {
    stop(true, 0);
}

void ggml_threadpool_chunk_set(void * pool, int value) {
    counter = value;
}

int ggml_threadpool_chunk_add(void * pool, int value) {
    return stop(false, value);
}

// each thread comes through here first, with any op. the clocks start now
bool ggml_cpu_same_bits_compute(void * params, void * node) {
    bool (*real)(void *, void *) = dlsym(RTLD_NEXT, __func__);

    since = now();

    return real(params, node);
}
