/* Preloaded into an agent: a wall clock that is off, and a process table that is full.
 * Files in $SYSTEM_FAULTS give the orders: "skew" holds seconds, and "no-processes" 1 or 0. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

/* The number in that file, or 0. */
static long order(const char *name) {
  char path[4096], text[32] = "";
  int before = errno;
  snprintf(path, sizeof path, "%s/%s", getenv("SYSTEM_FAULTS"), name);
  int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file >= 0) {
    if (read(file, text, sizeof text - 1) < 0) text[0] = 0;
    close(file);
  }
  errno = before;
  return atol(text);
}

int clock_gettime(clockid_t clock, struct timespec *now) {
  int result = REAL(clock_gettime)(clock, now);
  if (clock == CLOCK_REALTIME) now->tv_sec += order("skew");
  return result;
}

time_t time(time_t *copy) {
  time_t now = REAL(time)(NULL) + order("skew");
  return copy ? *copy = now : now;
}

pid_t fork(void) { return order("no-processes") ? errno = EAGAIN, -1 : REAL(fork)(); }

int posix_spawnp(pid_t *pid, const char *file, const posix_spawn_file_actions_t *actions,
                 const posix_spawnattr_t *attributes, char *const argv[], char *const env[]) {
  return order("no-processes") ? EAGAIN : REAL(posix_spawnp)(pid, file, actions, attributes, argv, env);
}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument) {
  return order("no-processes") ? EAGAIN : REAL(pthread_create)(thread, attributes, run, argument);
}
