/* An MPI job whose ranks ask for SIGUSR1. With `watch COMMAND...`, a monitor that quits on that signal.
   With `quit`, a runtime that does so. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

static void hear(int number) { write(1, "heard\n", 6); }
static void quit(int number) { _exit(9); }

int main(int count, char **words) {
  int rank, sum, status;
  if (count > 2) {
    if (fork() == 0) execvp(words[2], words + 2);
    signal(SIGUSR1, quit);
    wait(&status);
    return WEXITSTATUS(status);
  }
  if (count > 1) {
    signal(SIGUSR1, quit);
    write(1, "up\n", 3);
    while (access("go", F_OK)) usleep(50000);
    return 0;
  }
  MPI_Init(&count, &words);
  signal(SIGUSR1, hear);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  if (rank == 0) write(1, "up\n", 3);
  while (access("go", F_OK)) usleep(50000);
  MPI_Finalize();
  return sum != 1;
}
