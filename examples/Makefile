# Links as programs written for CANN do. Source set_env.sh first.
FLAGS = -Wall -Wextra -Werror -pedantic -I$(ASCEND_HOME_PATH)/include
LIBS = -L$(ASCEND_HOME_PATH)/lib64 -Wl,--copy-dt-needed-entries -lhccl

all: first threads mpi survive

first: first.c
	$(CC) -std=c11 $(FLAGS) $< -o $@ $(LIBS) -lascendcl

threads: threads.c
	$(CC) -std=c11 $(FLAGS) $< -o $@ $(LIBS) -lascendcl -pthread

mpi: mpi.cc
	mpicxx -std=c++11 $(FLAGS) $< -o $@ $(LIBS) -lacl_rt -lmsprofiler

survive: survive.c
	$(CC) -std=c11 $(FLAGS) $< -o $@ $(LIBS) -lascendcl
