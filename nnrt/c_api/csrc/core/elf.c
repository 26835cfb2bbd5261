/* Checks a library before dlopen sees it, since one that is damaged would end the process. */
#include "core.h"

#include <link.h>

#if defined __x86_64__
enum { OWN_MACHINE = EM_X86_64 };
#elif defined __aarch64__
enum { OWN_MACHINE = EM_AARCH64 };
#elif defined __arm__
enum { OWN_MACHINE = EM_ARM };
#elif defined __riscv
enum { OWN_MACHINE = EM_RISCV };
#endif

enum { OWN_CLASS = sizeof(void *) == 8 ? ELFCLASS64 : ELFCLASS32 };

/* What runtime/seal.py puts before the section table. */
typedef struct seal {
  char magic[8];
  uint64_t file_bytes;
  uint64_t checksum;
} seal;

static bool holds_range(nn_bytes file, uint64_t offset, uint64_t size) {
  return offset <= file.size && size <= file.size - offset;
}

/* A copy, since the caller's buffer need not be aligned. */
static ElfW(Shdr) section_at(nn_bytes file, const ElfW(Ehdr) *header, size_t index) {
  ElfW(Shdr) section;
  memcpy(&section, file.data + header->e_shoff + index * sizeof section, sizeof section);
  return section;
}

static bool is_whole(nn_bytes file, const ElfW(Ehdr) *header) {
  ElfW(Phdr) segment;
  if (!holds_range(file, header->e_phoff, header->e_phnum * sizeof segment) ||
      !holds_range(file, header->e_shoff, header->e_shnum * sizeof(ElfW(Shdr))) ||
      header->e_shstrndx >= header->e_shnum)
    return false;
  for (size_t i = 0; i < header->e_phnum; i++) {
    memcpy(&segment, file.data + header->e_phoff + i * sizeof segment, sizeof segment);
    if (!holds_range(file, segment.p_offset, segment.p_filesz)) return false;
  }
  return true;
}

static bool find_section(nn_bytes file, const ElfW(Ehdr) *header, const char *name,
                         ElfW(Shdr) *found) {
  uint64_t names = section_at(file, header, header->e_shstrndx).sh_offset;
  size_t name_bytes = strlen(name) + 1;
  for (size_t i = 0; i < header->e_shnum; i++) {
    ElfW(Shdr) section = section_at(file, header, i);
    uint64_t at = names + section.sh_name;
    if (holds_range(file, at, name_bytes) && !memcmp(file.data + at, name, name_bytes)) {
      *found = section;
      return true;
    }
  }
  return false;
}

static uint32_t extend_crc32(uint32_t crc, const uint8_t *first, const uint8_t *end) {
  const uint32_t polynomial = 0xedb88320;
  uint32_t table[256];
  for (uint32_t byte = 0; byte < 256; byte++) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; bit++)
      table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? polynomial : 0);
  }
  crc = ~crc;
  while (first < end) crc = crc >> 8 ^ table[(crc ^ *first++) & 0xff];
  return ~crc;
}

/* A library without a seal passes. The checksum leaves out the weights and the seal. */
static bool matches_seal(nn_bytes file, const ElfW(Ehdr) *header) {
  seal found;
  if (header->e_shoff < sizeof found) return true;
  nn_bytes front = {file.data, header->e_shoff - sizeof found};
  memcpy(&found, front.data + front.size, sizeof found);
  if (memcmp(found.magic, "NNKSEAL\1", sizeof found.magic) || found.file_bytes != file.size)
    return true;
  ElfW(Shdr) weights = {0};
  find_section(file, header, ".nnkiln.weights", &weights);
  if (!holds_range(front, weights.sh_offset, weights.sh_size)) return false;
  const uint8_t *weights_at = file.data + weights.sh_offset;
  uint32_t crc = extend_crc32(0, file.data, weights_at);
  crc = extend_crc32(crc, weights_at + weights.sh_size, front.data + front.size);
  crc = extend_crc32(crc, file.data + header->e_shoff, file.data + file.size);
  return crc == found.checksum;
}

nn_status nn_check_library(nn_bytes library, nn_why *why) {
  const nn_status invalid = OH_NN_INVALID_FILE;
  ElfW(Ehdr) header;
  ElfW(Shdr) description;
  if (library.size < sizeof header || memcmp(library.data, ELFMAG, SELFMAG))
    return nn_explain(why, invalid, "it is not a library; give one from `nnkiln compile`");
  memcpy(&header, library.data, sizeof header);
  if (header.e_ident[EI_CLASS] != OWN_CLASS || header.e_machine != OWN_MACHINE)
    return nn_explain(why, invalid, "it is for another architecture; make it for the target %s",
                      nn_own_target);
  if (!is_whole(library, &header))
    return nn_explain(why, invalid, "it is cut short, at %zu bytes; copy it again", library.size);
  if (!find_section(library, &header, ".nnkiln", &description))
    return nn_explain(why, invalid, "it has no .nnkiln section, so nnkiln did not compile it");
  if (!matches_seal(library, &header))
    return nn_explain(why, invalid, "it does not match its checksum; copy it or compile it again");
  return OH_NN_SUCCESS;
}
