/* Files in memory and on disk. */
#include "core.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* memfd_create's flags. glibc 2.17 has neither them nor the function. */
enum { CLOSE_ON_EXEC = 0x1, EXECUTABLE = 0x10 };

static int close_after_failure(int fd) {
  int cause = errno;
  close(fd);
  errno = cause;
  return -1;
}

int nn_memory_file(nn_bytes content) {
  /* Linux 6.3 and later may warn or refuse without EXECUTABLE, and earlier ones refuse it. */
  int fd = (int)syscall(SYS_memfd_create, "nnkiln", CLOSE_ON_EXEC | EXECUTABLE);
  if (fd < 0) fd = (int)syscall(SYS_memfd_create, "nnkiln", CLOSE_ON_EXEC);
  if (fd < 0) return -1;
  if (fd <= STDERR_FILENO) { /* a closed stream's number, to which others may yet write */
    int moved = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    if (moved < 0) return close_after_failure(fd);
    close(fd);
    fd = moved;
  }
  if (!nn_write_all(fd, content) || lseek(fd, 0, SEEK_SET)) return close_after_failure(fd);
  return fd;
}

bool nn_write_all(int fd, nn_bytes content) {
  for (size_t done = 0; done < content.size;) {
    ssize_t written = write(fd, content.data + done, content.size - done);
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) done += (size_t)written;
  }
  return true;
}

int nn_open(const char *path) {
  return open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* or a pipe would wait for a writer */
}

bool nn_map(int fd, nn_bytes *content) {
  struct stat facts;
  *content = (nn_bytes){0};
  if (fstat(fd, &facts)) return false;
  size_t size = (size_t)facts.st_size;
  if (!S_ISREG(facts.st_mode) || (off_t)size != facts.st_size) {
    errno = S_ISREG(facts.st_mode) ? EFBIG : S_ISDIR(facts.st_mode) ? EISDIR : EINVAL;
    return false;
  }
  if (!size) return true;
  void *data = mmap(NULL, size, PROT_READ, MAP_PRIVATE, fd, 0);
  if (data == MAP_FAILED) return false;
  *content = (nn_bytes){data, size};
  return true;
}

void nn_unmap(nn_bytes content) {
  if (content.data) munmap((void *)content.data, content.size);
}

/* Readers see the whole of the old file or the whole of the new one, even after a crash. */
bool nn_publish(const char *path, nn_bytes first, nn_bytes second) {
  static atomic_uint count;
  char *staged = NULL;
  int fd;
  do {
    free(staged);
    if (asprintf(&staged, "%s.%ld-%u", path, (long)getpid(), atomic_fetch_add(&count, 1)) < 0)
      return false;
    fd = open(staged, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  } while (fd < 0 && errno == EEXIST);
  bool is_done = fd >= 0 && nn_write_all(fd, first) && nn_write_all(fd, second) && !fsync(fd) &&
                 !rename(staged, path);
  int cause = errno;
  if (fd >= 0) close(fd);
  if (fd >= 0 && !is_done) unlink(staged);
  free(staged);
  errno = cause;
  return is_done;
}
