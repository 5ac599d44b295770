/* Maps a model as a program does that has llama.cpp's loader linked into it. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sys/mman.h>

int main(int argc, char** argv) {
  const int fd = open(argv[argc - 1], O_RDONLY);
  return mmap(0, 4096, PROT_READ, MAP_SHARED | MAP_POPULATE, fd, 0) == MAP_FAILED;
}
