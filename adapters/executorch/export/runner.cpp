// Runs the method "forward" of a program: runner DIRECTORY POISON_BYTE LIBRARY...
//
// DIRECTORY holds program.pte, and the memory of each input in input-N. The runner adds the memory
// of each output in output-N, and `events`, which has one JSON object on each line.

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include <executorch/extension/data_loader/buffer_data_loader.h>
#include <executorch/runtime/executor/method.h>
#include <executorch/runtime/executor/program.h>
#include <executorch/runtime/platform/runtime.h>

using namespace executorch::runtime;
using executorch::aten::Tensor;
using executorch::aten::TensorImpl;

namespace {

constexpr size_t kAlignment = 16;
constexpr size_t kMethodArenaSize = 1 << 22;
constexpr int kSetupFailure = 125;
FILE* events;

[[noreturn]] void fail_setup(const char* message) {
  fprintf(stderr, "%s\n", message);
  _exit(kSetupFailure);
}

// Returns aligned memory that ends less than kAlignment bytes before an inaccessible page.
Span<uint8_t> allocate_guarded(size_t size) {
  size_t page_size = getpagesize();
  size_t aligned_size = (size + kAlignment - 1) / kAlignment * kAlignment;
  size_t mapped_size = (aligned_size / page_size + 1) * page_size;
  void* mapping = mmap(
      nullptr, mapped_size + page_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (mapping == MAP_FAILED) fail_setup("cannot allocate the program's memory");
  uint8_t* guard_page = static_cast<uint8_t*>(mapping) + mapped_size;
  mprotect(guard_page, page_size, PROT_NONE);
  return {guard_page - aligned_size, size};
}

Span<uint8_t> read_file(const std::string& path) {
  FILE* file = fopen(path.c_str(), "rb");
  if (!file) fail_setup(("cannot read " + path).c_str());
  fseek(file, 0, SEEK_END);
  Span<uint8_t> content = allocate_guarded(ftell(file));
  rewind(file);
  fread(content.data(), 1, content.size(), file);
  fclose(file);
  return content;
}

void exit_on_error(Error error) {
  if (error == Error::Ok) return;
  fprintf(events, "{\"error_code\": %u}\n", static_cast<unsigned>(error));
  _exit(0);
}

template <typename Value>
Value unwrap_result(Result<Value> result) {
  exit_on_error(result.error());
  return std::move(result.get());
}

template <typename Values>
std::string format_list(Values values) {
  std::string text;
  for (auto value : values) text += (text.empty() ? "" : ", ") + std::to_string(value);
  return "[" + text + "]";
}

void set_input(Method& method, size_t index, Span<uint8_t> memory) {
  TensorInfo info = unwrap_result(method.method_meta().input_tensor_meta(index));
  auto* tensor = new TensorImpl(
      info.scalar_type(),
      info.sizes().size(),
      const_cast<int32_t*>(info.sizes().data()),
      memory.data(),
      const_cast<uint8_t*>(info.dim_order().data()));
  exit_on_error(method.set_input(Tensor(tensor), index));
}

void write_output(const EValue& value, const std::string& path) {
  if (!value.isTensor()) return;
  const Tensor& tensor = value.toTensor();
  FILE* file = fopen(path.c_str(), "wb");
  if (!file) fail_setup(("cannot write " + path).c_str());
  fwrite(tensor.const_data_ptr(), 1, tensor.nbytes(), file);
  fclose(file);
  fprintf(
      events,
      "{\"output\": {\"path\": \"%s\", \"dtype_code\": %d, \"sizes\": %s, \"dim_order\": %s}}\n",
      path.c_str(),
      static_cast<int>(tensor.scalar_type()),
      format_list(tensor.sizes()).c_str(),
      format_list(tensor.dim_order()).c_str());
}

} // namespace

int main(int argc, char** argv) {
  rlimit no_core_file = {0, 0};
  setrlimit(RLIMIT_CORE, &no_core_file);
  runtime_init();
  for (int index = 3; index < argc; index++) {
    if (!dlopen(argv[index], RTLD_NOW | RTLD_GLOBAL)) fail_setup(dlerror());
  }
  if (chdir(argv[1]) || !(events = fopen("events", "w"))) fail_setup("cannot write the events");
  setvbuf(events, nullptr, _IONBF, 0);

  fputs("{\"stage\": \"load\"}\n", events);
  Span<uint8_t> content = read_file("program.pte");
  executorch::extension::BufferDataLoader loader(content.data(), content.size());
  Program program = unwrap_result(Program::load(&loader));
  MethodMeta meta = unwrap_result(program.method_meta("forward"));
  std::vector<Span<uint8_t>> buffers;
  for (size_t index = 0; index < meta.num_memory_planned_buffers(); index++) {
    buffers.push_back(allocate_guarded(unwrap_result(meta.memory_planned_buffer_size(index))));
    memset(buffers.back().data(), atoi(argv[2]), buffers.back().size());
  }
  HierarchicalAllocator planned_memory({buffers.data(), buffers.size()});
  MemoryAllocator method_allocator(kMethodArenaSize, allocate_guarded(kMethodArenaSize).data());
  MemoryManager memory_manager(&method_allocator, &planned_memory);
  Method method = unwrap_result(program.load_method("forward", &memory_manager));

  fputs("{\"stage\": \"execute\"}\n", events);
  for (size_t index = 0; index < method.inputs_size(); index++) {
    set_input(method, index, read_file("input-" + std::to_string(index)));
  }
  exit_on_error(method.execute());
  for (size_t index = 0; index < method.outputs_size(); index++) {
    write_output(method.get_output(index), "output-" + std::to_string(index));
  }
  fputs("{\"error_code\": 0}\n", events);
  _exit(0);
}
