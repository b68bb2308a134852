// Calls a kernel function with the values on a stack, converted to the types of its parameters.
#pragma once

#include <executorch/runtime/core/evalue.h>
#include <executorch/runtime/kernel/kernel_includes.h>
#include <executorch/runtime/kernel/operator_registry.h>

#include <type_traits>
#include <utility>

namespace opconform {

using executorch::aten::ArrayRef;
using executorch::aten::Tensor;
using executorch::runtime::EValue;
using executorch::runtime::Kernel;
using executorch::runtime::KernelRuntimeContext;
using executorch::runtime::Span;

// `Span<EValue*>`, or `EValue**` in older releases.
template <class Stack>
Stack deduce_stack(void (*)(KernelRuntimeContext&, Stack));
using Stack = decltype(deduce_stack(executorch::runtime::OpFunction()));

template <class Value>
struct Converter {
  static Value convert(EValue& value) { return value.to<Value>(); }
};

template <>
struct Converter<Tensor> {
  static Tensor& convert(EValue& value) { return value.toTensor(); }
};

template <class Item>
struct Converter<executorch::aten::optional<Item>> {
  static auto convert(EValue& value) { return value.toOptional<Item>(); }
};

template <>
struct Converter<ArrayRef<executorch::aten::optional<Tensor>>> {
  static auto convert(EValue& value) { return value.toListOptionalTensor(); }
};

template <class Result, class... Parameters, size_t... indices>
void call_with_indices(
    Result (*function)(KernelRuntimeContext&, Parameters...),
    KernelRuntimeContext& context,
    Stack stack,
    std::index_sequence<indices...>) {
  function(context, Converter<std::decay_t<Parameters>>::convert(*stack[indices])...);
}

template <class Result, class... Parameters>
void call_unboxed(
    Result (*function)(KernelRuntimeContext&, Parameters...),
    KernelRuntimeContext& context,
    Stack stack) {
  call_with_indices(function, context, stack, std::index_sequence_for<Parameters...>());
}

} // namespace opconform
