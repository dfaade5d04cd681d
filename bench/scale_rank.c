/* One rank for scale.py. After each stage it reports, and sleeps until it gets SIGUSR1. */
#define _POSIX_C_SOURCE 200809L
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "hccl/hcclx.h"

static HcclComm comm;
static aclrtStream stream;
static sigset_t go_on;

static void Check(int code) {
  if (code == 0) return;
  const char* message = aclGetRecentErrMsg();
  fprintf(stderr, "error %d: %s\n", code, message ? message : "");
  exit(1);
}

static void Report(int right) {
  printf("%d %s\n", getpid(), right ? "ok" : "wrong");
  Check(fflush(stdout));
  int received;
  Check(sigwait(&go_on, &received));
}

static void AllReduceAndReport(uint32_t count) {
  uint32_t rank, ranks;
  Check(HcclGetRankId(comm, &rank));
  Check(HcclGetRankSize(comm, &ranks));
  void* buffer;
  Check(aclrtMalloc(&buffer, count * sizeof(uint32_t), ACL_MEM_MALLOC_HUGE_FIRST));
  uint32_t* values = buffer;
  for (uint32_t i = 0; i < count; ++i) values[i] = rank + i;
  Check(HcclAllReduce(buffer, buffer, count, HCCL_DATA_TYPE_INT32, HCCL_REDUCE_SUM, comm, stream));
  Check(aclrtSynchronizeStream(stream));
  uint32_t wrong = 0;
  for (uint32_t i = 0; i < count; ++i) wrong += values[i] != ranks * i + ranks * (ranks - 1) / 2;
  Report(wrong == 0);
  Check(aclrtFree(buffer));
}

/* Another rank has been killed. */
static void FailAndShrink(void) {
  int32_t value = 0;
  const int failed =
      HcclAllReduce(&value, &value, 1, HCCL_DATA_TYPE_INT32, HCCL_REDUCE_SUM, comm, stream) != 0 ||
      aclrtSynchronizeStream(stream) != 0;
  const char* message = aclGetRecentErrMsg();
  Report(failed && message != NULL && strstr(message, "died") != NULL);
  HcclComm survivors;
  Check(HcclxCommShrink(comm, -1, &survivors));
  Check(HcclCommDestroy(comm));
  comm = survivors;
}

int main(void) {
  sigemptyset(&go_on);
  sigaddset(&go_on, SIGUSR1);
  Check(sigprocmask(SIG_BLOCK, &go_on, NULL));
  Check(aclInit(NULL));
  Check(HcclxCommInitFromEnv(&comm));
  Check(aclrtCreateStream(&stream));
  AllReduceAndReport(2);
  AllReduceAndReport(1 << 18);
  FailAndShrink();
  AllReduceAndReport(2);
  Check(HcclCommDestroy(comm));
  Check(aclrtDestroyStream(stream));
  Check(aclFinalize());
  return 0;
}
