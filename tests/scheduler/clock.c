/* Preloaded into one process, it sets that process's wall clock a year ahead while the file
 * $CLOCK_AHEAD exists. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
    int status = (int)syscall(SYS_clock_gettime, clock, now);
    const char *flag = getenv("CLOCK_AHEAD");
    if (status == 0 && clock == CLOCK_REALTIME && flag && access(flag, F_OK) == 0) {
        now->tv_sec += 365L * 24 * 3600;
    }
    return status;
}
