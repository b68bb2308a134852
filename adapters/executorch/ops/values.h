// Builds the values of a kernel's stack, and calls the kernel. A reproducer includes this text.
#include <executorch/runtime/core/evalue.h>
#include <executorch/runtime/core/exec_aten/util/dim_order_util.h>
#include <executorch/runtime/kernel/kernel_runtime_context.h>
#include <executorch/runtime/kernel/operator_registry.h>
#include <executorch/runtime/platform/runtime.h>

#include <algorithm>
#include <vector>

using namespace executorch::runtime;
using executorch::aten::ScalarType;
using executorch::aten::Tensor;
using executorch::aten::TensorImpl;
using Values = std::vector<EValue*>;

void* allocate_bytes(size_t size);

// Definitions.
template <class T> T* allocate(size_t count = 1) { return static_cast<T*>(allocate_bytes(count * sizeof(T) + 1)); }
template <class T, class Items> T* copy_items(const Items& items) {
  return std::copy(items.begin(), items.end(), allocate<T>(items.size())) - items.size();
}
template <class T> EValue* make_value(T value) { return new (allocate<EValue>()) EValue(value); }
EValue* make_none() { return new (allocate<EValue>()) EValue(); }

template <class List> EValue* make_list_value(List list) { return make_value(new (allocate<List>()) List(list)); }

template <class T> EValue* make_array(std::vector<T> items) {
  return make_list_value(ArrayRef<T>(copy_items<T>(items), items.size()));
}

template <class T> EValue* make_list(Values items) {
  T* unwrapped = static_cast<T*>(memset(allocate<T>(items.size()), 0, items.size() * sizeof(T)));
  return make_list_value(BoxedEvalueList<T>(copy_items<EValue*>(items), unwrapped, items.size()));
}

EValue* make_integers(std::vector<int64_t> integers) {
  Values items;
  for (int64_t integer : integers) items.push_back(make_value(integer));
  return make_list<int64_t>(items);
}

EValue* make_tensor(ScalarType type, std::vector<int32_t> sizes, std::vector<uint8_t> dim_order, void* data,
                    TensorShapeDynamism dynamism) {
  int32_t* strides = allocate<int32_t>(sizes.size());
  dim_order_to_stride_nocheck(sizes.data(), dim_order.data(), sizes.size(), strides);
  return make_value(Tensor(new (allocate<TensorImpl>()) TensorImpl(
      type, sizes.size(), copy_items<int32_t>(sizes), data, copy_items<uint8_t>(dim_order), strides, dynamism)));
}

void poison_stack() {
  volatile int64_t words[2048];  // so that a kernel's uninitialized locals are the same in each run
  for (auto& word : words) word = 0x7f7f7f7f7f7f7f7f;
}

Error call_kernel(const char* name, Values stack, MemoryAllocator* temp_allocator) {
  std::vector<TensorMeta> metadata;  // the key by which a method looks up a kernel
  for (EValue* value : stack) {
    if (!value->isTensor()) continue;
    auto order = value->toTensor().dim_order();
    metadata.emplace_back(value->toTensor().scalar_type(), Span<uint8_t>(copy_items<uint8_t>(order), order.size()));
  }
  auto function = get_op_function_from_registry(name, {metadata.data(), metadata.size()});
  if (!function.ok()) return function.error();
  stack.push_back(make_none());  // for the return value
  KernelRuntimeContext context(nullptr, temp_allocator);
  void (*volatile call_without_inlining)() = poison_stack;
  call_without_inlining();
  (*function)(context, {stack.data(), stack.size()});
  return context.failure_state();
}
