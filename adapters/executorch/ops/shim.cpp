// Calls a registered kernel on arguments encoded as int64 words, and survives its abort or signal.
#include <executorch/runtime/platform/platform.h>
#include <setjmp.h>
#include <signal.h>
#include <unistd.h>

#include <cstring>
#include <string>

#include "values.h"

namespace {

// The tags of encoded values and the statuses of a call, as in kernel_calls.py.
enum ValueTag { NONE, INTEGER, DOUBLE, BOOLEAN, STRING, TENSOR, INTEGERS, DOUBLES, BOOLEANS, TENSORS, OPTIONAL_TENSORS };
enum Status { ASSERTION = -1, SIGNAL = -2, EXCEPTION = -3 };

alignas(64) char value_memory[1 << 22];
alignas(64) uint8_t temp_memory[1 << 26];
char signal_stack[1 << 16];
size_t used_byte_count;
const int64_t* cursor;
Values tensors;
const std::string REDZONE(64, '\xa5');
std::vector<char*> redzones;
std::string log_text;
sigjmp_buf crash_context;
volatile bool is_in_kernel;
int64_t* reply;
struct sigaction previous_actions[NSIG];

// Poisons each block, and puts a redzone after it.
struct GuardingAllocator : MemoryAllocator {
  int poison;
  explicit GuardingAllocator(int poison) : MemoryAllocator(sizeof temp_memory, temp_memory), poison(poison) {}
  void* allocate(size_t size, size_t alignment) override {
    if (size > sizeof temp_memory) return nullptr;
    char* block = static_cast<char*>(MemoryAllocator::allocate(size + REDZONE.size(), alignment));
    if (!block) return nullptr;
    REDZONE.copy(redzones.emplace_back(block + size), REDZONE.size());
    return memset(block, poison, size);
  }
};

template <class T> std::vector<T> read_items(size_t count) {
  std::vector<T> items;
  for (; count; --count, ++cursor) {
    if constexpr (std::is_same_v<T, double>) items.push_back(*reinterpret_cast<const double*>(cursor));
    else items.push_back(static_cast<T>(*cursor));
  }
  return items;
}
template <class T> std::vector<T> read_items() { return read_items<T>(*cursor++); }

EValue* read_value();
Values read_values() {
  Values values(*cursor++);
  for (EValue*& value : values) value = read_value();
  return values;
}

EValue* read_tensor() {
  auto type = static_cast<ScalarType>(*cursor++);
  auto dynamism = *cursor++ ? TensorShapeDynamism::STATIC : TensorShapeDynamism::DYNAMIC_BOUND;
  void* data = reinterpret_cast<void*>(*cursor++);
  auto sizes = read_items<int32_t>();
  return tensors.emplace_back(make_tensor(type, sizes, read_items<uint8_t>(sizes.size()), data, dynamism));
}

EValue* read_value() {
  switch (*cursor++) {
    case INTEGER: return make_value(*cursor++);
    case DOUBLE: return make_value(read_items<double>(1)[0]);
    case BOOLEAN: return make_value(*cursor++ != 0);
    case STRING: return make_array(read_items<char>());
    case TENSOR: return read_tensor();
    case INTEGERS: return make_integers(read_items<int64_t>());
    case DOUBLES: return make_array(read_items<double>());
    case BOOLEANS: return make_array(read_items<bool>());
    case TENSORS: return make_list<Tensor>(read_values());
    case OPTIONAL_TENSORS: return make_list<std::optional<Tensor>>(read_values());
    default: return make_none();
  }
}

void record_log(et_timestamp_t, et_pal_log_level_t level, const char* file, const char*, size_t line,
                const char* message, size_t length) {
  if (level != kError && level != kFatal) return;
  log_text += std::string(file) + ":" + std::to_string(line) + " " + std::string(message, length) + "\n";
}

void handle_abort() {
  if (is_in_kernel) siglongjmp(crash_context, ASSERTION);
  fputs(log_text.c_str(), stderr);
  abort();
}

void handle_signal(int number, siginfo_t* info, void*) {
  if (!is_in_kernel) {
    sigaction(number, &previous_actions[number], nullptr);
    raise(number);
    return;
  }
  reply[0] = number;
  reply[1] = reinterpret_cast<int64_t>(info->si_addr);
  siglongjmp(crash_context, SIGNAL);
}

// A signal inside malloc leaves its lock held, and the process would hang outside any call.
void exit_if_heap_is_locked() {
  auto previous_handler = signal(SIGALRM, [](int) { _exit(128 + reply[0]); });
  ualarm(100000, 0);
  void* volatile block = malloc(1 << 12);
  free(block);
  ualarm(0, 0);
  signal(SIGALRM, previous_handler);
}

}  // namespace

void* allocate_bytes(size_t size) {
  size = (size + 15) / 16 * 16;
  if ((used_byte_count += size) > sizeof value_memory) throw std::bad_alloc();
  return memset(value_memory + sizeof value_memory - used_byte_count, 0x7f, size);  // as in a reproducer
}

extern "C" {
#pragma GCC visibility push(default)

void initialize_shim() {
  runtime_init();
  register_pal(PalImpl::create(nullptr, handle_abort, nullptr, nullptr, record_log, nullptr, nullptr, __FILE__));
}

void install_signal_handlers() {
  stack_t stack = {.ss_sp = signal_stack, .ss_flags = 0, .ss_size = sizeof signal_stack};
  sigaltstack(&stack, nullptr);
  struct sigaction action = {};
  action.sa_sigaction = handle_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
  for (int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) sigaction(number, &action, &previous_actions[number]);
}

const char* get_kernel_name(size_t index) {
  auto kernels = get_registered_kernels();
  return index < kernels.size() ? kernels[index].name_ : nullptr;
}

bool has_overflowed_temp_memory() {
  return std::any_of(redzones.begin(), redzones.end(), [](char* start) { return REDZONE.compare(0, REDZONE.size(), start, REDZONE.size()); });
}

const char* get_log() { return log_text.c_str(); }

// Returns an `Error` or a `Status`. `reply_words` gets the number and the address of a signal, or
// else the final sizes and strides of each tensor.
int run_kernel(const char* name, const int64_t* words, int poison, int64_t* reply_words) {
  used_byte_count = 0;
  tensors.clear();
  redzones.clear();
  log_text.clear();
  cursor = words;
  reply = reply_words;
  int status = sigsetjmp(crash_context, 0);
  if (!status) {
    is_in_kernel = true;
    try {
      GuardingAllocator allocator(poison);
      status = static_cast<int>(call_kernel(name, read_values(), &allocator));
      for (EValue* value : tensors) {
        for (auto items : {value->toTensor().sizes(), value->toTensor().strides()})
          reply_words = std::copy(items.begin(), items.end(), reply_words);
      }
    } catch (const std::exception& error) {
      log_text = error.what();
      status = EXCEPTION;
    }
  }
  is_in_kernel = false;
  if (status == SIGNAL) exit_if_heap_is_locked();
  return status;
}

#pragma GCC visibility pop
}
