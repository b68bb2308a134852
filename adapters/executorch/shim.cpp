// Runs a function of calls.h on arguments encoded as int64 words. The macro CALLS lists the functions.
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <executorch/runtime/kernel/operator_registry.h>

#include <cstdlib>
#include <cstring>
#include <tuple>
#include <vector>

namespace {

// Each array ends at a guard page, so a read past its end always crashes. The array and the redzone
// before it are poisoned with 0xA5. A sanitized build uses the heap, where AddressSanitizer detects more.
constexpr size_t SLOT_SIZE = 1 << 16;
constexpr size_t SLOT_COUNT = SANITIZED ? 0 : 32;
constexpr size_t REDZONE_SIZE = 16;
char* slots;
size_t used_slot_count;
std::vector<void*> heap_blocks;

void* allocate_bytes(size_t size) {
  if (used_slot_count == SLOT_COUNT || size + REDZONE_SIZE > SLOT_SIZE)
    return heap_blocks.emplace_back(memset(malloc(size), 0xA5, size));
  char* start = slots + 2 * SLOT_SIZE * used_slot_count++ + SLOT_SIZE - size;
  memset(start - REDZONE_SIZE, 0xA5, size + REDZONE_SIZE);
  return start;
}

template <class T> T* allocate(size_t count) {
  return count ? static_cast<T*>(allocate_bytes(count * sizeof(T))) : nullptr;
}

// Fallbacks for overloads that older releases lack. Overload resolution prefers a real one.
namespace et = executorch::runtime;
struct MissingOverload {};
bool extract_scalar_tensor(et::etensor::Tensor, void*) { throw MissingOverload(); }
template <class... OtherTypes>
bool tensor_is_type(et::etensor::Tensor, et::etensor::ScalarType, OtherTypes...) { throw MissingOverload(); }
template <class Kernels>
et::Result<et::OpFunction> get_op_function_from_registry(const char*, et::Span<const et::TensorMeta>, Kernels) {
  throw MissingOverload();
}

}  // namespace

#include "calls.h"

namespace {

// Special byte counts of a tensor, as in target.py.
constexpr int64_t NO_DATA = -1;
constexpr int64_t UNREAD_DATA = -2;  // the pattern is then an offset into `unread_data`

const int64_t* cursor;  // the next word to decode

template <class T> struct Reader {
  static T read() { return static_cast<T>(*cursor++); }
};
template <class T> T read_value() { return Reader<T>::read(); }

template <class T> ArrayRef<T> read_array(size_t count) {
  T* items = allocate<T>(count);
  for (size_t index = 0; index < count; ++index) {
    if constexpr (std::is_integral_v<T>) items[index] = static_cast<T>(*cursor++);
    else new (items + index) T(read_value<T>());
  }
  return {items, count};
}
template <class T> struct Reader<ArrayRef<T>> {
  static ArrayRef<T> read() { return read_array<T>(*cursor++); }
};
template <> const char* read_value() { return read_value<ArrayRef<char>>().data(); }  // null if it is empty
template <> TensorMeta read_value() {
  auto type = read_value<ScalarType>();
  return make_meta(type, read_value<ArrayRef<uint8_t>>());
}
template <> Lookup read_value() { return {read_value<const char*>(), read_value<ArrayRef<TensorMeta>>()}; }
template <> Kernel read_value() {
  const char* name = read_value<const char*>();
  const char* key = read_value<const char*>();
  return Kernel(name, key ? KernelKey(key) : KernelKey(), make_dummy_function(*cursor++));
}
template <> Tensor read_value() {
  auto type = read_value<ScalarType>();
  auto dynamism = read_value<TensorShapeDynamism>();
  int64_t rank = *cursor++;
  int64_t byte_count = *cursor++;
  int64_t pattern = *cursor++;
  void* data = nullptr;
  if (byte_count == UNREAD_DATA) data = unread_data + pattern % 8;
  else if (byte_count != NO_DATA) data = make_buffer(byte_count, pattern);
  auto sizes = read_array<int32_t>(rank);
  auto strides = read_array<int32_t>(rank);
  auto dim_order = read_array<uint8_t>(rank);
  return make_tensor(type, sizes, strides, dim_order, data, dynamism);
}

// A constructor, because the arguments in a braced list are evaluated from left to right.
struct Invocation {
  Text json;
  template <class Result, class... Arguments>
  Invocation(Result (*function)(Arguments...), Arguments... arguments)
      : json(to_json(function(arguments...))) {}
};
template <class Result, class... Arguments> Text invoke(Result (*function)(Arguments...)) {
  return Invocation{function, read_value<Arguments>()...}.json;
}
template <auto Function> Text run_function() { return invoke(Function); }
template <auto... Functions> constexpr Text (*function_table[])() = {run_function<Functions>...};

}  // namespace

extern "C" {
#pragma GCC visibility push(default)

void et_pal_abort() { std::longjmp(abort_context, 1); }
void et_pal_emit_log_message(et_timestamp_t, et_pal_log_level_t, const char*, const char*, size_t,
                             const char*, size_t) {}

void initialize_shim() {
  runtime_init();
  slots = static_cast<char*>(
      mmap(nullptr, 2 * SLOT_SIZE * SLOT_COUNT + SLOT_SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0));
  for (size_t slot = 0; slot < SLOT_COUNT; ++slot)
    mprotect(slots + 2 * SLOT_SIZE * slot, SLOT_SIZE, PROT_READ | PROT_WRITE);
}

// Returns the result as JSON, or "aborted", "refused" or "absent". words[0] is an index into CALLS.
const char* run_call(const int64_t* words) {
  static Text result;
  used_slot_count = 0;
  for (void* block : heap_blocks) free(block);
  heap_blocks.clear();
  cursor = words + 1;
  try {
    result = catch_abort(function_table<CALLS>[words[0]]);
  } catch (MissingOverload) {
    result = "absent";
  }
  return result.c_str();
}

// Like run_call, in a child process, because the kernel registry cannot be cleared. If the child
// crashes, this process ends with the same signal or status. Returns null if fork fails.
const char* run_call_in_child(const int64_t* words) {
  static char* shared_result = static_cast<char*>(
      mmap(nullptr, SLOT_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANON, -1, 0));
  pid_t child = fork();
  if (child < 0) return nullptr;
  if (child == 0) {
    strncpy(shared_result, run_call(words), 1024);
    _exit(0);
  }
  int status;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {}
  if (WIFSIGNALED(status)) raise(WTERMSIG(status));
  if (status) _exit(WEXITSTATUS(status));
  return shared_result;
}

#pragma GCC visibility pop
}
