// Exposes the C++-only parts of PyTorch's dispatcher: RegisterOperators, boxed kernels, and the
// check of a kernel's signature. A function that can fail returns the error message, or null.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/op_registration/op_registration.h>

#include <map>

using at::Tensor;
using Ints = c10::ArrayRef<int64_t>;
using Tensors = c10::ArrayRef<Tensor>;

namespace {

void (*log_callback)(const char*) = nullptr;
void log_call(const std::string& entry) { log_callback(entry.c_str()); }
std::string get_backend(const Tensor& tensor) { return tensor.is_meta() ? "Meta" : "CPU"; }
Tensor make_cpu_tensor() { return Tensor(at::detail::empty_cpu({1}, at::kFloat)); }
Tensor make_meta_tensor() { return Tensor(at::detail::empty_meta({1}, at::kFloat)); }

// Test kernels. Stored cases refer to them by these names.
int64_t increment(const Tensor&, int64_t n) { log_call(__func__); return n + 1; }
int64_t decrement(const Tensor&, int64_t n) { log_call(__func__); return n - 1; }
int64_t add(Tensor, int64_t a, int64_t b) { log_call(__func__); return a + b; }
int64_t zero(Tensor) { log_call(__func__); return 0; }
void nothing(const Tensor&) { log_call(__func__); }
void nothing_of_two(Tensor, Tensor) { log_call(__func__); }
std::tuple<> empty_tuple(const Tensor&) { log_call(__func__); return {}; }
Tensor same_by_reference(const Tensor& t) { log_call(__func__); return t; }
Tensor same_by_value(Tensor t) { log_call(__func__); return t; }
std::tuple<Tensor, Tensor> twice(Tensor t) { log_call(__func__); return {t, t}; }
std::tuple<Tensor, int64_t> with_zero(Tensor t) { log_call(__func__); return {t, 0}; }
std::vector<Tensor> list_tensors(const Tensor& a, const Tensor& b, const Tensor& c) {
  log_call(__func__);
  return {a, b, c};
}
std::vector<int64_t> list_ints(const Tensor&, int64_t a, int64_t b, int64_t c) {
  log_call(__func__);
  return {a, b, c};
}
std::tuple<Tensor, int64_t, std::vector<Tensor>> assorted(Tensor) {
  log_call(__func__);
  return {make_meta_tensor(), 5, {make_cpu_tensor(), make_meta_tensor()}};
}
int64_t count_ints(Tensor, Ints items) { log_call(__func__); return items.size(); }
int64_t count_tensors(Tensors items) { log_call(__func__); return items.size(); }
void note_by_reference(const Tensor& t) { log_call(c10::str(__func__, " ", get_backend(t))); }
void note_by_value(Tensor t) { log_call(c10::str(__func__, " ", get_backend(t))); }
void note_int(Tensor, int64_t n) { log_call(c10::str(__func__, " ", n)); }
void note_int_count(Tensor, Ints items) { log_call(c10::str(__func__, " ", items.size())); }
void note_tensor_count(Tensors items) { log_call(c10::str(__func__, " ", items.size())); }

using KernelRegistrar = void (*)(c10::RegisterOperators&, const char*);
#define ENTRY(kernel) \
  {#kernel, [](c10::RegisterOperators& registrar, const char* schema) { std::move(registrar).op(schema, &kernel); }}
const std::map<std::string, KernelRegistrar> kernel_registrars = {
    ENTRY(increment), ENTRY(decrement), ENTRY(add), ENTRY(zero), ENTRY(nothing), ENTRY(nothing_of_two),
    ENTRY(empty_tuple), ENTRY(same_by_reference), ENTRY(same_by_value), ENTRY(twice), ENTRY(with_zero),
    ENTRY(list_tensors), ENTRY(list_ints), ENTRY(assorted), ENTRY(count_ints), ENTRY(count_tensors),
    ENTRY(note_by_reference), ENTRY(note_by_value), ENTRY(note_int), ENTRY(note_int_count),
    ENTRY(note_tensor_count)};

// Replaces the arguments on the stack with those at `returned_indices`.
struct EchoKernel final : c10::OperatorKernel {
  std::string name;
  std::vector<int> returned_indices;
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    log_call(name);
    auto arguments = torch::jit::pop(*stack, op.schema().arguments().size());
    for (int index : returned_indices) stack->push_back(arguments.at(index));
  }
};

std::map<int, std::shared_ptr<void>> registrations;

// Runs `action`, and returns the message that it returns or throws, or null if there is none.
template <class Action>
const char* capture_error(Action action) {
  static std::string message;
  try {
    std::optional<std::string> returned_message = action();
    if (!returned_message) return nullptr;
    message = *returned_message;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}

}  // namespace

extern "C" {

void set_log_callback(void (*callback)(const char*)) { log_callback = callback; }

void release_registration(int registration_id) { registrations.erase(registration_id); }

// `strings` alternates between a schema and the name of its kernel.
const char* register_legacy(int registration_id, const char** strings, int count) {
  return capture_error([&] {
    auto registrar = std::make_shared<c10::RegisterOperators>();
    for (int index = 0; index < count; index += 2)
      kernel_registrars.at(strings[index + 1])(*registrar, strings[index]);
    registrations[registration_id] = registrar;
    return std::nullopt;
  });
}

const char* register_boxed(int registration_id, const char* op, const char* key, const char* name,
                           const char* signature, const int* returned_indices, int count) {
  return capture_error([&] {
    auto kernel = std::make_unique<EchoKernel>();
    kernel->name = name;
    kernel->returned_indices.assign(returned_indices, returned_indices + count);
    auto inferred_schema =
        signature ? std::make_unique<c10::FunctionSchema>(torch::jit::parseSchema(signature)) : nullptr;
    registrations[registration_id] = std::make_shared<c10::RegistrationHandleRAII>(
        c10::Dispatcher::singleton().registerImpl(
            torch::jit::parseName(op), c10::parseDispatchKey(key),
            c10::KernelFunction::makeFromBoxedFunctor(std::move(kernel)), std::nullopt,
            std::move(inferred_schema), "shim"));
    return std::nullopt;
  });
}

const char* find_difference(const char* declared, const char* kernel) {
  return capture_error([&] {
    return c10::findSchemaDifferences(torch::jit::parseSchema(declared),
                                      torch::jit::parseSchema(kernel));
  });
}

}  // extern "C"
