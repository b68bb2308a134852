// An ExecuTorch kernel library for float32 tensors. `neg` is correct, and each other kernel has one
// injected fault. To build and check it:
//
//   c++ -shared -fPIC kernels.cpp -o libkernels.so $(python -m opconform.adapters.executorch)
//   opconform ops --runtime executorch libkernels.so

#include <cmath>

#include <executorch/extension/kernel_util/make_boxed_from_unboxed_functor.h>
#include <executorch/runtime/kernel/kernel_includes.h>

namespace example::native {

using namespace executorch::runtime;
using executorch::aten::ScalarType;
using executorch::aten::Tensor;

static bool is_supported(const Tensor& tensor) {
  return tensor.scalar_type() == ScalarType::Float && tensor.dim() <= kTensorDimensionLimit;
}

static bool has_same_layout(const Tensor& self, const Tensor& out) {
  return is_supported(self) && is_supported(out) && self.dim_order().equals(out.dim_order());
}

template <class Function>
static Tensor& map_elements(const Tensor& self, Tensor& out, Function function) {
  for (ssize_t index = 0; index < self.numel(); index++) {
    out.mutable_data_ptr<float>()[index] = function(self.const_data_ptr<float>()[index], index);
  }
  return out;
}

Tensor& neg_out(KernelRuntimeContext& context, const Tensor& self, Tensor& out) {
  ET_KERNEL_CHECK(context, has_same_layout(self, out), InvalidArgument, out);
  ET_KERNEL_CHECK(context, resize_tensor(out, self.sizes()) == Error::Ok, InvalidArgument, out);
  return map_elements(self, out, [](float value, ssize_t) { return -value; });
}

// Fault: the result of resize_tensor is not checked, so a small `out` overflows.
Tensor& abs_out(KernelRuntimeContext& context, const Tensor& self, Tensor& out) {
  ET_KERNEL_CHECK(context, has_same_layout(self, out), InvalidArgument, out);
  (void)resize_tensor(out, self.sizes());
  return map_elements(self, out, [](float value, ssize_t) { return std::fabs(value); });
}

// Fault: the dim order of `other` is ignored.
Tensor& mul_out(
    KernelRuntimeContext& context, const Tensor& self, const Tensor& other, Tensor& out) {
  ET_KERNEL_CHECK(context, has_same_layout(self, out) && is_supported(other), InvalidArgument, out);
  ET_KERNEL_CHECK(context, self.sizes().equals(other.sizes()), InvalidArgument, out);
  ET_KERNEL_CHECK(context, resize_tensor(out, self.sizes()) == Error::Ok, InvalidArgument, out);
  const float* factors = other.const_data_ptr<float>();
  return map_elements(self, out, [=](float value, ssize_t index) { return value * factors[index]; });
}

// Fault: the rank is not checked, and a dim past the limit is left out of the element count.
Tensor& ceil_out(KernelRuntimeContext& context, const Tensor& self, Tensor& out) {
  bool are_floats = self.scalar_type() == ScalarType::Float && out.scalar_type() == ScalarType::Float;
  ET_KERNEL_CHECK(context, are_floats && self.dim_order().equals(out.dim_order()), InvalidArgument, out);
  ET_KERNEL_CHECK(context, self.sizes().equals(out.sizes()), InvalidArgument, out);
  size_t count = 1;
  for (size_t dim = 0; dim < self.dim() && dim < kTensorDimensionLimit; dim++) count *= self.size(dim);
  for (size_t index = 0; index < count; index++) {
    out.mutable_data_ptr<float>()[index] = std::ceil(self.const_data_ptr<float>()[index]);
  }
  return out;
}

// Fault: a tie is rounded away from zero, where ATen rounds it to the even integer.
Tensor& round_out(KernelRuntimeContext& context, const Tensor& self, Tensor& out) {
  ET_KERNEL_CHECK(context, has_same_layout(self, out), InvalidArgument, out);
  ET_KERNEL_CHECK(context, resize_tensor(out, self.sizes()) == Error::Ok, InvalidArgument, out);
  return map_elements(self, out, [](float value, ssize_t) { return std::round(value); });
}

// Fault: the size of the temporary block counts elements, and not bytes.
Tensor& floor_out(KernelRuntimeContext& context, const Tensor& self, Tensor& out) {
  ET_KERNEL_CHECK(context, has_same_layout(self, out), InvalidArgument, out);
  ET_KERNEL_CHECK(context, resize_tensor(out, self.sizes()) == Error::Ok, InvalidArgument, out);
  float* copies = static_cast<float*>(context.allocate_temp(self.numel()).get());
  return map_elements(self, out, [=](float value, ssize_t index) { return copies[index] = std::floor(value); });
}

// Fault: a zero divisor aborts the process, where it should fail the context.
Tensor& divide_out(
    KernelRuntimeContext& context, const Tensor& self, int64_t divisor, Tensor& out) {
  ET_KERNEL_CHECK(context, has_same_layout(self, out), InvalidArgument, out);
  ET_KERNEL_CHECK(context, resize_tensor(out, self.sizes()) == Error::Ok, InvalidArgument, out);
  ET_CHECK_MSG(divisor != 0, "divisor must not be 0");
  return map_elements(self, out, [=](float value, ssize_t) { return value / divisor; });
}

} // namespace example::native

EXECUTORCH_LIBRARY(aten, "neg.out", example::native::neg_out);
EXECUTORCH_LIBRARY(aten, "abs.out", example::native::abs_out);
EXECUTORCH_LIBRARY(aten, "mul.out", example::native::mul_out);
EXECUTORCH_LIBRARY(aten, "ceil.out", example::native::ceil_out);
EXECUTORCH_LIBRARY(aten, "round.out", example::native::round_out);
EXECUTORCH_LIBRARY(aten, "floor.out", example::native::floor_out);
EXECUTORCH_LIBRARY(example, "divide.out", example::native::divide_out);
