// Runs ExecuTorch programs, and prints each dtype check that their kernels make.
// Standard input holds pairs of length-prefixed buffers: a program and its planned memory.
// For each pair, standard output gets one line: `name=dtype` words, then `ok` or `failed`.

#include <executorch/extension/data_loader/buffer_data_loader.h>
#include <executorch/runtime/executor/method.h>
#include <executorch/runtime/executor/program.h>
#include <executorch/runtime/platform/runtime.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <set>
#include <string>
#include <vector>

using namespace executorch::runtime;
using Buffer = std::vector<uint8_t>;

static std::set<std::string> switches;

void record_switch(const char* name, int dtype) {
  switches.insert(std::string(name) + "=" + std::to_string(dtype));
}

static bool read_buffer(Buffer& buffer) {
  uint32_t size;
  if (fread(&size, sizeof size, 1, stdin) != 1) return false;
  buffer.resize(size);
  return fread(buffer.data(), 1, size, stdin) == size;
}

static bool run_program(Buffer& file, Buffer& planned_memory) {
  executorch::extension::BufferDataLoader loader(file.data(), file.size());
  auto program = Program::load(&loader);
  if (!program.ok()) return false;
  Buffer method_memory(1 << 16), temporary_memory(1 << 16);
  MemoryAllocator method_allocator(method_memory.size(), method_memory.data());
  MemoryAllocator temporary_allocator(temporary_memory.size(), temporary_memory.data());
  Span<uint8_t> span(planned_memory.data(), planned_memory.size());
  HierarchicalAllocator planned_allocator({&span, 1});
  MemoryManager manager(&method_allocator, &planned_allocator, &temporary_allocator);
  auto method = program->load_method("forward", &manager);
  return method.ok() && method->execute() == Error::Ok;
}

int main() {
  runtime_init();
  Buffer file, planned_memory;
  while (read_buffer(file) && read_buffer(planned_memory)) {
    if (fork() == 0) {  // a kernel may abort
      if (!run_program(file, planned_memory)) _exit(1);
      for (const auto& entry : switches) dprintf(STDOUT_FILENO, "%s ", entry.c_str());
      _exit(0);
    }
    int status;
    wait(&status);
    dprintf(STDOUT_FILENO, status == 0 ? "ok\n" : "failed\n");
  }
}
